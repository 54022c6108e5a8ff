from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from orchestrator.model.errors import InputError
from orchestrator.scaling import fit
from orchestrator.scaling.law import Law
from tests.public_data import public
from tests.scaling.synthetic import TRUTH, isoflop_table

COUPLED = Law(E=1.7, A=8000.0, B=11000.0, alpha=0.27, beta=0.24, k=0.55)
PUBLIC = {
    "Chinchilla": ("epoch_chinchilla.csv", {"drop_worst": 5}),
    "BigCode": ("bigcode_losses.csv", {}),
    "Gadre et al., C4": ("gadre_overtraining.csv", {"where": "dataset == 'c4_original'"}),
    "Gadre et al., RedPajama": ("gadre_overtraining.csv", {"where": "dataset == 'rpj'"}),
    "Gadre et al., RefinedWeb": ("gadre_overtraining.csv", {"where": "dataset == 'rw_original'"}),
    "datablations": ("datablations.csv", {"where": "tokens <= 4 * unique_tokens"}),
    "hadasah/scaling_laws": ("misfitting_spreadsheet.csv", {"loss": "C4 Eval Loss"}),
}


def measured_line(title):
    name, options = PUBLIC[title]
    whole = fit(public(f"tables/{name}"), resamples=2, **options)
    runs = pd.DataFrame({key: getattr(whole.runs, key) for key in ("params", "tokens", "loss")})
    is_top = whole.runs.budget > 0.101 * whole.runs.budget.max()
    rest, real = fit(runs[~is_top], resamples=100), runs.loss[is_top]
    said = pd.DataFrame(
        [vars(rest.at(run.params, run.tokens).loss) for run in runs[is_top].itertuples()],
        real.index,
    )
    error = (said.value / real - 1).abs().mean()
    assert 100 * error == pytest.approx(whole.form_holdout.error_pct, abs=0.01)
    sizes = [held.size_error_pct for held in (whole.holdout, whole.form_holdout)]
    cells = [
        f"{len(real)} of {len(runs)}",
        f"{whole.holdout.error_pct:.2f}%",
        f"{error:.2%}",
        str(real.between(said.low, said.high).sum()),
        f"{((said.high - said.low) / 2 / said.value).mean():.1%}",
        *(f"{size:.0f}%" if size else "none" for size in sizes),
    ]
    return f"| {title} | {' | '.join(cells)} |"


@pytest.mark.parametrize("title", PUBLIC)
def test_the_documented_errors_and_coverage_are_the_measured_ones(title):
    page = (Path(__file__).parents[2] / "docs/reference/fitting.md").read_text(encoding="utf-8")
    assert measured_line(title) in page.splitlines()


def test_runs_from_a_plain_law_are_predicted_by_the_plain_form():
    result = fit(isoflop_table(), resamples=20)
    assert (result.form.name, result.to_dict()["form"]["k"]) == ("plain", 1)
    assert result.at(7e10, 1.4e12).loss.value == pytest.approx(TRUTH.loss(7e10, 1.4e12), rel=1e-5)


def test_runs_from_a_coupled_law_give_back_its_losses_and_its_optimal_size():
    table = isoflop_table()
    result = fit(table.assign(val_loss=COUPLED.loss(table.params, table.tokens)), resamples=20)
    assert (result.form.name, result.law.k) == ("coupled", 1)
    assert result.at(7e10, 1.4e12).loss.value == pytest.approx(COUPLED.loss(7e10, 1.4e12), rel=3e-3)
    sizes = np.geomspace(1e8, 1e12, 10_001)
    best = sizes[COUPLED.loss(sizes, 1e22 / 6 / sizes).argmin()]
    assert result.predict(1e22).form_params == pytest.approx(best, rel=0.03)


def test_one_run_has_a_wider_interval_than_the_law_and_it_widens_with_distance():
    result = fit(isoflop_table(noise=0.01), resamples=50)
    near, far = result.at(1e9, 2e10), result.at(1e11, 2e12)
    assert near.loss.low < near.law.low < near.law.high < near.loss.high
    assert far.loss.high / far.loss.low > near.loss.high / near.loss.low


@pytest.mark.slow
@pytest.mark.parametrize("law", [TRUTH, COUPLED], ids=["plain", "coupled"])
@pytest.mark.parametrize(("budgets", "sizes"), [(3, 4), (5, 7)])
def test_the_interval_of_the_best_size_holds_the_true_one(law, budgets, sizes):
    table, held = isoflop_table(np.geomspace(1e18, 1e21, budgets), sizes), []
    for seed in range(60):
        noise = np.exp(np.random.default_rng(seed).normal(0, 0.01, len(table)))
        runs = table.assign(val_loss=law.loss(table.params, table.tokens) * noise)
        size = fit(runs, resamples=100).predict(1e22).form.params
        held.append(size.low <= law.optimal_params(1e22) <= size.high)
    print("coverage:", np.mean(held))
    assert np.mean(held) >= 0.9


def test_six_runs_are_enough_for_a_prediction():
    table = isoflop_table((1e18, 1e19), sizes=3, noise=0.01)
    loss = fit(table, resamples=50).at(1e9, 2e10).loss
    assert 1 < loss.low < TRUTH.loss(1e9, 2e10) < loss.high < 5


@pytest.mark.parametrize("params", [0, -1, np.nan, np.inf])
def test_a_run_that_cannot_exist_is_refused(params):
    with pytest.raises(InputError, match="is not a run"):
        fit(isoflop_table(), resamples=2).at(params, 1e9)
