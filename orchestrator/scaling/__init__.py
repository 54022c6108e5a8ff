"""From a compute budget to a sheet, and from its results to a scaling law.

Running a sweep imports none of this. The HTML report is in `orchestrator.scaling.report`.
"""

from orchestrator.scaling.answers import Comparison, Estimate, Fit, Optimum, Prediction
from orchestrator.scaling.bracketing import extend
from orchestrator.scaling.designs import Shape, design, grid, read_shapes
from orchestrator.scaling.fitting import compare, fit
from orchestrator.scaling.multipliers import Multiplier
from orchestrator.scaling.pairs import Pairs
from orchestrator.scaling.tuning import Best, best

__all__ = [
    "Best",
    "Comparison",
    "Estimate",
    "Fit",
    "Multiplier",
    "Optimum",
    "Pairs",
    "Prediction",
    "Shape",
    "best",
    "compare",
    "design",
    "extend",
    "fit",
    "grid",
    "read_shapes",
]
