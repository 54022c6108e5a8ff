import pandas as pd
import pytest

from orchestrator.scaling import compare, fit
from orchestrator.scaling.report import report
from orchestrator.scaling.summary import abbreviated, comparison_cells, figures
from tests.scaling.report.reader import (
    PHONE,
    answer,
    click_dot,
    column,
    figures_in,
    matching,
    tuned_table,
)
from tests.scaling.synthetic import isoflop_table, table_of


def legend(page, figure):
    return page.locator(f"#{figure} .legendtext").all_text_contents()


def test_all_of_the_page_follows_the_chosen_group(visit):
    adamw = tuned_table().assign(optimizer="adamw")
    sizes = [1e8 * 1.5**n for n in range(8)]
    muon = table_of(sizes, [20 * size for size in sizes]).assign(optimizer="muon", lr=1e-3, seed=0)
    table = pd.concat([adamw, muon, muon[:2].assign(optimizer="soap")], ignore_index=True)
    page, laws = visit(table, by="optimizer"), fit(table, by="optimizer").groups
    assert "Filter" not in page.inner_text("header")
    assert page.inner_text("#best").startswith("Best for optimizer adamw: mean")
    assert "grow together" not in page.inner_text("#budget")
    assert figures_in(page) == [
        "groups",
        "isoflop",
        "frontier",
        "optimal-size",
        "residuals",
        "rates",
    ]
    assert legend(page, "groups") == ["adamw", "muon", "soap"]
    assert "×" in page.inner_text("#multipliers")
    assert len(matching(page, "fit = used")) == 18 + 8

    page.select_option("#budget select", "muon")
    law = laws["muon"].form.law
    assert page.input_value("header select") == page.input_value("#filter select") == "muon"
    assert page.inner_text("#best").startswith("Best for optimizer muon: row 61,")
    assert figures(float(law.E)) in page.inner_text("#law")
    assert figures(float(laws["adamw"].form.law.E)) not in page.inner_text("#law")
    assert f"C{law.size_exponent:.2f}" in page.inner_text("#budget")
    assert "grow together" in page.inner_text("#budget")
    flops = float(page.input_value("#budget input[type=text]"))
    assert answer(page)[0][0] == abbreviated(float(law.optimal_params(flops)))
    assert "No two runs" in page.inner_text("#best-rates")
    page.locator("#residuals-muon .point").first.wait_for()
    assert not page.is_visible("#residuals")
    assert "optimizer muon" in page.inner_text("#residuals-muon h2")
    click_dot(page, "residuals-muon", "circle", 3)
    assert column(page, "idx") == ["57"]

    page.select_option("#filter select", "soap")
    assert "No law yet for this group, which has 2 usable runs" in page.inner_text("#law")
    assert answer(page) == []


def test_the_best_row_and_the_best_rates_are_means_over_seeds_and_say_so(visit):
    table = tuned_table().rename(columns={"params": "width"}).drop(columns="tokens")
    table = table[table.width.isin(table.width[[1, 4, 7]])].reset_index(drop=True)
    page = visit(table)
    seeds = table[(table.lr == 2e-4) & (table.width == table.width.max())]
    assert table.val_loss.idxmin() not in seeds.index
    said = f"val_loss {seeds.val_loss.mean():.5g}"
    assert page.inner_text("#best b") == f"Best: mean {said} over 2 seeds"
    page.click("#best button")
    assert column(page, "idx") == list(map(str, seeds.index))
    assert f"Mean of 2 seeds: {said}" in page.inner_text("#picked")
    last = page.locator("#best-rates tbody tr").last.locator("td").all_inner_texts()
    assert [cell.split("\n") for cell in last] == [
        [abbreviated(table.width.max()), "rows 8, 11"],
        ["0.0002"],
        [f"{seeds.val_loss.mean():.5g}", "mean of 2 seeds"],
    ]
    assert legend(page, "rates") == list(map(abbreviated, table.width[:3]))
    colours = "plot => plot.data.filter(each => each.showlegend).map(each => each.marker.color)"
    assert len(set(page.locator("#rates .plot").evaluate(colours))) == 3


@pytest.mark.parametrize("word", ["diverged", "pruned"])
def test_the_survivor_of_settings_that_lost_a_seed_is_not_the_best(word):
    table = tuned_table().assign(status="done")
    table.loc[(table.lr == 4e-4) & (table.seed == 1), "status"] = word
    [group] = report(table).groups
    assert [row.values["lr"] for row in group.winner.rows] == [2e-4, 2e-4]


def test_rates_are_told_apart_by_the_other_settings():
    table = tuned_table()
    table = table[table.params == table.params[0]]
    made = report(pd.concat([table.assign(batch=32), table.assign(batch=64)]))
    [rates] = [chart for chart in made.charts if chart.name == "rates"]
    labels = [series.label for series in rates.series if series.label]
    assert (rates.legend, labels) == ("batch", ["32", "64"])


def two_optimizers(adamw_runs=9):
    adamw = isoflop_table([1e18, 1e19, 1e20], sizes=3, noise=0.002).assign(optimizer="adamw")
    muon = adamw.assign(optimizer="muon", val_loss=adamw.val_loss * 0.98)
    return pd.concat([adamw[:adamw_runs], muon], ignore_index=True)


def pair_cells(page):
    return [line.split("\t") for line in page.locator("#pairs tr").all_inner_texts()]


def test_matched_pairs_come_before_the_multipliers_and_fit_a_phone(visit):
    page = visit(two_optimizers(), PHONE, by="optimizer")
    assert page.inner_text("#conclusions") == "muon reached a lower loss than adamw."
    assert pair_cells(page) == comparison_cells(compare(two_optimizers(), by="optimizer"))
    assert pair_cells(page)[1][:2] == ["muon", "9 of 9"]
    assert (
        page.locator("#pairs").bounding_box()["y"] < page.locator("div.groups").bounding_box()["y"]
    )
    assert page.locator("#pairs .wide").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_baseline_with_no_law_still_has_its_pairs_and_the_other_groups_their_laws(visit):
    page = visit(two_optimizers(adamw_runs=4), by="optimizer")
    name, won, _, multiplier = pair_cells(page)[1]
    assert (name, won, multiplier) == ("muon", "4 of 4", "cannot be estimated")
    assert "No law yet for this group" in page.inner_text("#law")
    assert answer(page) == []
    page.select_option("#budget select", "muon")
    law = compare(two_optimizers(adamw_runs=4), by="optimizer").groups["muon"].form.law
    flops = float(page.input_value("#budget input[type=text]"))
    assert answer(page)[0][0] == abbreviated(float(law.optimal_params(flops)))


def test_pairs_are_shown_with_no_law_at_all_and_there_is_no_table_without_pairs():
    table = two_optimizers()
    assert "<td>3 of 3</td>" in report(table[table.index % 9 < 3], by="optimizer").html()
    table.loc[table.optimizer == "muon", "params"] *= 1.5
    page = report(table, by="optimizer").html()
    assert 'id="pairs"' not in page
    assert "there are no pairs" in page


def test_a_comparison_of_datasets_warns_of_their_scales_once():
    assert report(two_datasets(), by="dataset").html().count("on different scales") == 1


def two_datasets():
    prose = isoflop_table([1e18, 1e19, 1e20], sizes=3).assign(dataset="prose")
    return pd.concat([prose, prose.assign(dataset="code", val_loss=prose.val_loss / 2)])


def test_each_dataset_has_its_own_law_and_best_row_and_no_multiplier(visit):
    page = visit(two_datasets())
    assert page.inner_text("#best").startswith("Best for dataset prose: row 7,")
    assert "×" not in page.inner_text("#multipliers")
    assert "--pool dataset" in page.inner_text("#multipliers")
    page.select_option("header select", "code")
    assert page.inner_text("#best").startswith("Best for dataset code: row 16,")
    law = fit(two_datasets()).groups["code"].form.law
    assert figures(float(law.E)) in page.inner_text("#law")


@pytest.mark.parametrize("dropped", [[], ["params", "tokens"]])
def test_unlike_data_are_kept_apart_also_where_there_is_no_law(dropped):
    table = two_datasets()[:-5].drop(columns=dropped)
    made = report(table)
    assert made.why_no_fit
    assert {g.name: g.winner.rows[0].idx for g in made.groups} == {"prose": 7, "code": 12}
    assert not any(group.excluded for group in made.groups)
    assert "Best for dataset prose: row 7," in made.html()
    assert [g.winner.rows[0].idx for g in report(table, pool="dataset").groups] == [12]


@pytest.mark.thorough
def test_each_groups_figures_are_saved_under_names_of_their_own(tmp_path):
    table = two_datasets()[::2]
    table = pd.concat([table, table[:2].assign(dataset="../Code")])
    saved = report(table).save(tmp_path / "page.html", figures=tmp_path, format="svg")
    assert [path.stem for path in saved] == ["groups", "sizes", "sizes-code", "sizes-_code"]
    assert "../Code" in saved[-1].read_text()
