import math
import random

import pytest

from orchestrator.model.attempt import Progress
from tests.trainer_logs.reading import read, steps

CALM = [3.0, 2.6, 2.4, 2.3, 2.2, 2.1, 2.0, 2.0, 2.0, 2.0]


@pytest.mark.parametrize("ending", [[math.nan], [math.inf], [7.0] * 5, [9, 1e3, 50, 1e6, 80]])
def test_a_loss_that_blows_up_and_stays_up_has_diverged(ending):
    assert read(*steps(CALM + ending)).fault.reason == "diverged"


@pytest.mark.parametrize("ending", [[9.0] * 4, [9.0] * 30 + [2.1], [math.nan, 2.0], [2.9] * 30])
def test_a_spike_or_a_drift_has_not(ending):
    assert read(*steps(CALM + ending)).fault is None


def test_a_spike_must_last_longer_in_a_longer_run():
    assert read(*steps(CALM + [7.0] * 50, first=30_000)).fault is None
    assert read(*steps(CALM + [7.0] * 400, first=30_000)).fault.reason == "diverged"


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.expovariate(50),
        lambda rng: rng.gauss(-3, 2),
        lambda rng: rng.uniform(0.05, 2.5),
        lambda rng: rng.uniform(20, 200),
    ],
)
def test_noise_is_not_divergence(draw):
    for seed in range(30):
        rng = random.Random(seed)
        assert read(*steps([draw(rng) for _ in range(150)])).fault is None


def test_divergence_is_judged_across_a_resume():
    earlier = Progress(step=100, best_loss=2.0)
    assert read(*steps([7.0] * 6, first=101), earlier=earlier).fault.reason == "diverged"


def test_an_attempt_that_starts_over_is_not_held_to_the_earlier_level():
    assert read(*steps([7.0] * 20), earlier=Progress(step=100, best_loss=2.0)).fault is None


@pytest.mark.parametrize("second_stage", [[], steps(CALM)])
def test_the_rule_nan_lets_a_loss_rise_but_not_become_nan(second_stage):
    lines = [*second_stage, *steps(CALM + [7.0] * 9)]
    assert '[logs] divergence = "nan"' in read(*lines).fault.message
    assert read(*lines, divergence="nan").fault is None
    fault = read(*lines, *steps([math.nan], first=20), divergence="nan").fault
    assert fault.message == "The loss became NaN at step 20"
