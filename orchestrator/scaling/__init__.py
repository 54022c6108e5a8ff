"""From a compute budget to a sheet, and from its results to a scaling law.

The core imports none of this. The page and its figures are in `orchestrator.scaling.report`.
"""

from orchestrator.scaling.designs import design, grid
from orchestrator.scaling.fitting import Estimate, Fit, Optimum, fit
from orchestrator.scaling.shapes import Shape, read_shapes

__all__ = ["Estimate", "Fit", "Optimum", "Shape", "design", "fit", "grid", "read_shapes"]
