"""From a compute budget to a sheet, and from its results to a scaling law.

Running a sweep imports none of this. The HTML report is in `orchestrator.scaling.report`.
"""

from orchestrator.scaling.designs import Shape, design, grid, read_shapes
from orchestrator.scaling.fitting import Estimate, Fit, Optimum, fit

__all__ = ["Estimate", "Fit", "Optimum", "Shape", "design", "fit", "grid", "read_shapes"]
