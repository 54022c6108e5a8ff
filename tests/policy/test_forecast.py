import random
from statistics import fmean, median

import pytest

from orchestrator.model.curve import BriefCurve
from orchestrator.policy.forecast import FEWEST, Forecaster
from tests.policy.real_curves import as_noisy_training, groups, until


def figures(done, finished=None, seen_as=lambda curve: curve):
    """Mean error, coverage and median half-width, with other groups' runs as the finished ones."""
    everything, draw, found = groups(), random.Random(1), []
    for group in everything:
        others = [seen_as(c) for each in everything if each is not group for c in each.values()]
        forecaster = Forecaster(draw.sample(others, finished) if finished else others)
        for curve in group.values():
            forecast = forecaster.forecast(until(seen_as(curve), done * curve.total_steps))
            assert forecast or finished
            found += [(forecast, curve.val[-1][1])] if forecast else []
    return (
        fmean(abs(each.value / final - 1) for each, final in found),
        fmean(each.low <= final <= each.high for each, final in found),
        median(each.high / each.value - 1 for each, _ in found),
    )


@pytest.mark.parametrize(
    ("done", "error", "width"), [(0.3, 0.014, 0.05), (0.5, 0.0055, 0.015), (0.8, 0.0006, 0.002)]
)
def test_on_real_curves_the_forecast_is_near_and_its_interval_holds(done, error, width):
    found = figures(done)
    assert found[0] < error and found[1] >= 0.95 and found[2] < width


@pytest.mark.parametrize("finished", [FEWEST, 10, 20])
def test_the_interval_holds_with_few_finished_runs(finished):
    assert figures(0.5, finished)[1] >= 0.9


def test_noisy_training_losses_serve_too():
    error, coverage, _ = figures(0.5, seen_as=lambda c: as_noisy_training(c, 0.005, str(c.val)))
    assert error < 0.006 and coverage >= 0.9


def a_curve(level, total=100):
    return BriefCurve(total, val=[(s * total // 10, level + 1 / s) for s in range(1, 11)])


def test_there_is_none_too_early_from_too_few_runs_or_for_a_much_longer_run():
    finished = [a_curve(3 + n / 10) for n in range(FEWEST)]
    half = until(a_curve(3.25), 50)
    assert Forecaster(finished).forecast(half).value == pytest.approx(3.35, abs=0.005)
    assert Forecaster(finished[1:]).forecast(half) is None
    assert Forecaster(finished).forecast(until(half, 10)) is None
    assert Forecaster(finished).forecast(until(a_curve(3.25, 1000), 500)) is None
    assert Forecaster(finished).forecast(BriefCurve(100, val=[(20, 1), (50, -1)])) is None
