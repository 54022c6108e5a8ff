"""The law L = E + A/N^α + B/D^β, and what it says about a budget of C = 6ND FLOPs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

FLOPS_PER_PARAM_TOKEN = 6
USUAL_TOKENS_PER_PARAM = 20  # Where Hoffmann et al. found the optimum.
PARAMETERS = ("E", "A", "B", "alpha", "beta")


@dataclass(frozen=True, eq=False)
class Law:
    """One law, or a bootstrap's worth of them: the fields broadcast against the arguments."""

    E: Floats
    A: Floats
    B: Floats
    alpha: Floats
    beta: Floats

    def loss(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        n, d = np.asarray(params, float), np.asarray(tokens, float)
        return np.asarray(self.E + self.A / n**self.alpha + self.B / d**self.beta)

    @property
    def size_exponent(self) -> Floats:
        """The optimal size grows as compute to this power, and the tokens as the rest."""
        return self.beta / (self.alpha + self.beta)

    def optimal_params(self, flops: ArrayLike) -> Floats:
        product = np.asarray(flops, float) / FLOPS_PER_PARAM_TOKEN
        balance = np.log(self.alpha * self.A / (self.beta * self.B)) / (self.alpha + self.beta)
        # A law with a flat term puts its optimum at no size at all, or past any float.
        log_params = np.clip(balance + self.size_exponent * np.log(product), 0, np.log(product))
        return np.asarray(np.exp(log_params))

    def optimal_tokens(self, flops: ArrayLike) -> Floats:
        return np.asarray(np.divide(flops, FLOPS_PER_PARAM_TOKEN * self.optimal_params(flops)))

    def optimal_loss(self, flops: ArrayLike) -> Floats:
        return self.loss(self.optimal_params(flops), self.optimal_tokens(flops))


def interval(samples: Floats) -> Floats:
    """The low and high ends of the central 95% of a bootstrap, whose laws run along axis 0."""
    return np.quantile(samples, [0.025, 0.975], axis=0)
