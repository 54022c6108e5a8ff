"""The best run for each of many budgets, by the form of the law that predicts."""

from dataclasses import dataclass

import numpy as np

from orchestrator.scaling.forms import Z_95, Form
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, Floats


@dataclass(frozen=True)
class Optima:
    """Each field has three lines: the estimates, and the low and high ends of their intervals."""

    params: Floats
    loss: Floats  # Its interval is for one real run.


def optima_of(form: Form, flops: Floats) -> Optima:
    product, params = flops / FLOPS_PER_PARAM_TOKEN, form.law.optimal_params(flops)
    reach = np.exp(Z_95 * np.outer([0, -1, 1], form.run_spread(params, product / params)))
    return Optima(np.vstack([params, form.sizes_for(flops)]), form.law.optimal_loss(flops) * reach)
