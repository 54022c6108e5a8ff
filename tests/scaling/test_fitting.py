import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

from orchestrator.model.errors import InputError
from orchestrator.scaling import fit
from orchestrator.scaling.descent import HUBER_DELTA
from orchestrator.scaling.law import PARAMETERS, interval, solve
from tests.public_data import public
from tests.scaling.synthetic import TRUTH, isoflop_table, table_of


def test_the_chinchilla_fit_matches_epoch_ais():
    result = fit(public("tables/epoch_chinchilla.csv"), drop_worst=5).to_dict()
    assert result["n"] == 240
    assert result["objective"] == pytest.approx(0.00101827403, abs=1e-10)
    assert (round(result["alpha"], 4), round(result["beta"], 4)) == (0.3473, 0.3672)
    assert [result[name] for name in "EAB"] == pytest.approx([1.8172, 477.84, 2143.9], rel=1e-3)
    assert result["stderr"]["alpha"] == pytest.approx(0.015, rel=0.1)
    assert result["stderr"]["beta"] == pytest.approx(0.021, rel=0.1)
    assert result["isoflop"]["size_exponent"] == pytest.approx(0.49, abs=0.03)
    assert result["pinned"]


@pytest.mark.parametrize(
    ("name", "options", "error_pct"),
    [
        ("epoch_chinchilla.csv", {"drop_worst": 5}, 0.95),
        ("bigcode_losses.csv", {}, 2.15),
        ("gadre_overtraining.csv", {"where": "dataset == 'c4_original'"}, 2.65),
        ("gadre_overtraining.csv", {"where": "dataset == 'rpj'"}, 1.18),
        ("gadre_overtraining.csv", {"where": "dataset == 'rw_original'"}, 1.51),
        ("datablations.csv", {"where": "tokens <= 4 * unique_tokens"}, 1.13),
        ("misfitting_spreadsheet.csv", {"loss": "C4 Eval Loss"}, 2.07),
    ],
)
def test_the_top_decade_of_a_public_table_is_predicted_within_3_percent(name, options, error_pct):
    holdout = fit(public(f"tables/{name}"), resamples=20, **options).holdout
    assert holdout.error_pct == pytest.approx(error_pct, abs=0.01)
    assert holdout.error_pct < 3


def test_exact_losses_give_back_their_law():
    result = fit(isoflop_table(), resamples=20)
    for name in PARAMETERS:
        assert result.estimate(name).value == pytest.approx(getattr(TRUTH, name), rel=1e-4)
    assert result.holdout.n == 7
    assert result.holdout.error_pct < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_a_general_optimiser_finds_nothing_better(seed):
    params, tokens, loss = isoflop_table(noise=0.02, seed=seed).to_numpy().T
    solution = solve(params, tokens, loss)

    def residuals(point):
        floor, a, b, alpha, beta = point
        return np.log((floor + np.exp(a) / params**alpha + np.exp(b) / tokens**beta) / loss)

    truth = [TRUTH.E, np.log(TRUTH.A), np.log(TRUTH.B), TRUTH.alpha, TRUTH.beta]
    rival = least_squares(residuals, truth, loss="huber", f_scale=HUBER_DELTA, bounds=(0, 30))
    assert solution.objective <= rival.cost * (1 + 1e-8)


@pytest.mark.parametrize(
    ("budgets", "sizes", "tables"),
    [
        (3, 4, 100),
        pytest.param(3, 4, 500, marks=pytest.mark.slow),
        pytest.param(5, 7, 500, marks=pytest.mark.slow),
        pytest.param(8, 10, 500, marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_95_percent_intervals_cover_the_truth_about_that_often(budgets, sizes, tables):
    def quantities(law):
        return [*(getattr(law, name) for name in PARAMETERS), law.optimal_params(1e22)]

    covered = []
    for seed in range(tables):
        table = isoflop_table(np.geomspace(1e18, 1e21, budgets), sizes, noise=0.01, seed=seed)
        resampled = solve(*table.to_numpy().T, resamples=200).resampled
        low, high = interval(np.hstack(quantities(resampled)))
        covered.append((low <= quantities(TRUTH)) & (quantities(TRUTH) <= high))
    coverage = np.mean(covered, axis=0)
    print("coverage:", coverage)
    assert coverage.min() >= 0.88
    assert coverage.mean() == pytest.approx(0.95, abs=0.03)


def test_the_optimum_is_the_lowest_loss_on_its_budget():
    optimum = fit(isoflop_table(), resamples=20).predict(1e23)
    sizes = np.geomspace(1e9, 1e12, 100_001)
    losses = TRUTH.loss(sizes, 1e23 / 6 / sizes)
    assert optimum.params.value == pytest.approx(sizes[losses.argmin()], rel=1e-3)
    assert optimum.loss.value == pytest.approx(losses.min())
    assert 6 * optimum.params.value * optimum.tokens.value == pytest.approx(1e23)
    assert optimum.isoflop_params == pytest.approx(optimum.params.value, rel=0.01)


def test_a_budget_with_runs_on_one_side_only_has_no_minimum():
    table = isoflop_table().drop(index=[0, 1, 2, 3])
    minima = [curve.minimum for curve in fit(table, resamples=20).curves]
    assert [minimum is not None for minimum in minima] == [False, True, True, True]


def test_budgets_counted_another_way_still_make_curves():
    table = isoflop_table().assign(compute=np.repeat([2e18, 2e19, 2e20, 2e21], 7))
    result = fit(table, resamples=20)
    assert [curve.budget for curve in result.curves] == [2e18, 2e19, 2e20, 2e21]
    assert result.curves[0].minimum.flops == pytest.approx(1e18)
    assert "`compute` is not 6 × parameters × tokens" in result.cautions[0]


BUDGETS = np.repeat([1e18, 1e19, 1e20, 1e21], 7)


def attention(table):
    """A run's FLOPs over its 6ND, which is far above 1 for a small model."""
    return 1 + (3e8 / table.params) ** 0.45


@pytest.mark.parametrize(
    "flops",
    [
        lambda t: BUDGETS * attention(t),
        lambda t: 6 * t.params * attention(t),
        lambda t: np.full(28, 3e14),
    ],
    ids=["with attention", "for one token", "a second"],
)
def test_runs_that_were_planned_by_6nd_make_curves_whatever_their_flops_count(flops):
    result = fit(isoflop_table().assign(flops=flops), resamples=2)
    assert [curve.budget for curve in result.curves] == pytest.approx([1e18, 1e19, 1e20, 1e21])
    assert result.frontier.size_exponent == pytest.approx(TRUTH.size_exponent, abs=0.01)


@pytest.mark.parametrize(
    "columns",
    [
        {"budget": BUDGETS},
        {"flops": [None, *BUDGETS[1:]]},
        {"compute": lambda t: 6 * t.params * t.tokens, "target_flops": BUDGETS},
    ],
)
def test_runs_that_were_planned_by_another_count_make_curves_by_its_column(columns):
    sizes = isoflop_table()
    table = table_of(sizes.params, sizes.tokens / attention(sizes)).assign(**columns)
    result = fit(table, resamples=2)
    assert [curve.budget for curve in result.curves] == [1e18, 1e19, 1e20, 1e21]
    assert len(result.minima) == 4


def test_a_budget_with_few_runs_counts_and_a_budget_of_tokens_does_not():
    uneven = pd.concat([isoflop_table([1e18], sizes=15), isoflop_table([1e19, 1e20], sizes=5)])
    assert len(fit(uneven, resamples=2).minima) == 3
    grid = table_of(np.repeat([1e7, 3e7, 2e8], 3), np.tile([1e9, 5e9, 7e10], 3))
    assert fit(grid.assign(budget=grid.tokens), resamples=2).curves == []


def test_twelve_tiny_runs_do_not_pin_the_law_down():
    losses = [2.786, 2.489, 2.371, 2.702, 2.441, 2.082, 2.577, 2.288, 1.902, 2.525, 2.196, 1.787]
    params, tokens = np.repeat([1760, 6592, 25472, 100096], 3), [65536, 196608, 589824] * 4
    result = fit(pd.DataFrame({"params": params, "tokens": tokens, "loss": losses}), resamples=200)
    assert not result.pinned
    assert result.doubts[0].startswith("Any alpha from 0.0")
    assert result.columns.params_unit == 1


@pytest.mark.parametrize(
    ("table", "doubt"),
    [
        (table_of(np.geomspace(1e7, 1e10, 9), np.geomspace(2e8, 2e11, 9)), "grow together"),
        (isoflop_table([1e19], sizes=9), "share one budget"),
        (isoflop_table().assign(val_loss=2.0), "does not fall over these model sizes"),
    ],
)
def test_runs_that_cannot_separate_size_from_tokens_say_so(table, doubt):
    result = fit(table, resamples=50)
    assert not result.pinned
    assert doubt in " ".join(result.doubts)


def test_too_few_runs_are_refused_with_what_was_left_out():
    table = isoflop_table().assign(status=["done"] * 4 + ["running"] * 24)
    with pytest.raises(InputError, match=r"needs 6 finished runs, and has 4\. Left out: 24 unfin"):
        fit(table)


def test_two_model_sizes_are_refused():
    with pytest.raises(InputError, match="needs 3 different model sizes, and has 2"):
        fit(table_of(np.repeat([1e7, 1e8], 4), np.tile([1e8, 1e9, 1e10, 1e11], 2)))
