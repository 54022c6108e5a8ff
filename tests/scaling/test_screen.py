import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from orchestrator.scaling import fit
from orchestrator.scaling.screen import screen
from orchestrator.scaling.summary import abbreviated
from tests.public_data import public
from tests.scaling.synthetic import isoflop_table, table_of
from tests.scaling.test_forms import COUPLED


def coupled_table():
    table = isoflop_table()
    return table.assign(val_loss=COUPLED.loss(table.params, table.tokens))


@pytest.mark.parametrize(
    ("name", "options", "laws"),
    [
        ("bigcode_losses.csv", {"at": [(7e9, 2e12)], "predict": [1e22]}, 1),
        ("datablations.csv", {"where": "tokens <= 4 * unique_tokens"}, 1),
        ("misfitting_spreadsheet.csv", {"loss": "C4 Eval Loss"}, 1),
        ("lr_grid.csv", {}, 1),
        ("gadre_overtraining.csv", {}, 3),
        ("gadre_overtraining.csv", {"by": "dataset", "baseline": "rpj"}, 3),
    ],
)
def test_a_public_table_fits_one_screen_with_one_law_for_each_kind(name, options, laws):
    lines = screen(fit(public(f"tables/{name}"), resamples=50, **options)).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert sum(line.startswith("  L = ") for line in lines) == laws


def test_the_documented_screen_is_the_real_one():
    page = (Path(__file__).parents[2] / "docs/reference/fitting.md").read_text(encoding="utf-8")
    assert screen(fit(public("tables/epoch_chinchilla.csv"), drop_worst=5)) in page


def test_the_best_size_and_the_error_are_those_of_the_formula_on_the_screen():
    result = fit(coupled_table(), predict=[1e23], resamples=20)
    text = screen(result)
    formula = re.search(r"L = (.*)", text)[1].replace("^", "**")
    sizes = np.geomspace(1e9, 1e12, 10_001)
    losses = eval(formula, {"N": sizes, "D": 1e23 / 6 / sizes})
    size, loss = re.search(r"1e23 +([\d.]+)B .* ([\d.]+) \(", text).groups()
    assert float(size) * 1e9 == pytest.approx(sizes[losses.argmin()], rel=0.01)
    assert float(loss) == pytest.approx(losses.min(), abs=0.002)
    assert f"Held-out error {result.form_holdout.error_pct:.2f}%" in text
    plain = abbreviated(result.predict(1e23).params.value)
    assert plain not in text and plain in screen(result, verbose=True)


def test_a_run_that_was_asked_about_comes_first_and_a_far_one_is_doubted():
    text = screen(fit(isoflop_table(), at=[(7e10, 1.4e12)], resamples=20))
    assert text.splitlines()[1].split()[:2] == ["70B", "1.4T"]
    assert "best size" not in text and "2.8 decades of compute beyond" in text


def test_rows_that_were_left_out_are_counted_and_verbose_names_them():
    result = fit(isoflop_table().assign(status=["failed", "done"] * 14), resamples=20)
    assert "Left out: 14 unfinished." in screen(result) and "0, 2, 4" not in screen(result)
    assert "failed: rows 0, 2, 4" in screen(result, verbose=True)


def test_groups_with_long_names_stay_within_80_columns():
    names = [f"/shared/recipes/{'long-' * 6}{n}.yaml" for n in range(2)]
    table = pd.concat(isoflop_table(noise=0.01, seed=n).assign(recipe=names[n]) for n in range(2))
    result = fit(table, by="recipe", predict=[1e22], at=[(7e9, 2e12)], resamples=20)
    assert max(map(len, screen(result).splitlines())) <= 80
    assert screen(result).count(f"{names[1]}:\n") == 3


@pytest.mark.parametrize(
    "table",
    [
        isoflop_table().assign(val_loss=2.0),
        isoflop_table([1e19], sizes=9),
        table_of(np.geomspace(1e7, 1e10, 9), np.geomspace(2e8, 2e11, 9)),
        isoflop_table().eval("val_loss = 10 - val_loss"),
    ],
)
def test_runs_that_give_no_good_law_are_doubted_without_naming_the_plain_laws_parameters(table):
    text = screen(fit(table, resamples=20))
    assert "do not pin the law down" in text
    assert not re.search(r"\b(alpha|beta|nan|inf)\b", text)
