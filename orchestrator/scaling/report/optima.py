"""The best run for each of many budgets, by the form of the law that predicts."""

from dataclasses import dataclass

import numpy as np

from orchestrator.scaling.forms import Z_95, Form
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, Floats, interval

_QUARTILES_APART = 1.349  # In standard deviations.


@dataclass(frozen=True)
class Optima:
    """Each field has three lines: the estimates, and the low and high ends of their intervals."""

    params: Floats
    loss: Floats  # Its interval is for one real run.


def optima_of(form: Form, flops: Floats) -> Optima:
    product, params = flops / FLOPS_PER_PARAM_TOKEN, form.law.optimal_params(flops)
    sizes = np.log([law.optimal_params(flops) for law in form.refits]).mean(axis=0)
    if form.name == "plain":
        ends = interval(np.exp(sizes))
    else:  # A few refits of the coupled form run wild, so their quartiles give the spread.
        spread = np.ptp(np.quantile(sizes, [0.25, 0.75], axis=0), axis=0) / _QUARTILES_APART
        ends = params * np.exp(Z_95 * np.outer([-1, 1], spread))
    reach = np.exp(Z_95 * np.outer([0, -1, 1], form.run_spread(params, product / params)))
    return Optima(np.vstack([params, ends.clip(1, product)]), form.law.optimal_loss(flops) * reach)
