import numpy as np
import pandas as pd
import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from orchestrator.scaling import fit
from orchestrator.scaling.report import laws_of, report, report_of_results
from orchestrator.scaling.sources import load
from tests.cli.test_pruning import study
from tests.project import until
from tests.public_data import public
from tests.scaling.report.reader import PHONE, click_dot, column, figures_in, matching
from tests.scaling.synthetic import BusySweep, isoflop_table
from tests.scaling.test_cooldowns import TREE

MARKUP = "</td></script><img src=x onerror=\"document.title='ran'\"> $x^2$ {{ 7 * 7 }} &amp;"


def test_bigcodes_page_shows_its_law_and_its_table_sorts(visit):
    page = visit(public("tables/bigcode_losses.csv"))
    assert "0.8033" in page.inner_text(".formula")
    assert "0.6891" in page.text_content("#law details")
    assert page.locator("#law code").first.inner_text() == "valid_loss"
    assert figures_in(page) == ["isoflop", "frontier", "optimal-size", "residuals"]
    page.click("#rows th:has-text('param_count')")
    sizes = [float(size.replace(",", "")) for size in column(page, "param_count")]
    assert (len(sizes), sizes) == (94, sorted(sizes))
    page.click("#rows th:has-text('param_count')")
    assert column(page, "param_count")[0] == "7,302.6"
    assert matching(page, "beaten") == [53]


def test_a_dot_leads_to_its_rows_under_a_filter_with_seeds_and_with_a_repeated_idx(visit):
    once = isoflop_table(noise=0.01).assign(idx=np.arange(28) % 7, tag=range(28))
    twice = once.assign(seed=1, tag=once.tag + 100, val_loss=once.val_loss * 1.001)
    page = visit(pd.concat([once.assign(seed=0), twice]))
    assert matching(page, "tag = 3") == [3]
    click_dot(page, "residuals", "circle", 16)
    assert column(page, "tag") == ["16", "116"]
    page.click("#picked button")
    assert column(page, "tag") == ["3"]


def test_on_a_dark_phone_it_fits_names_the_best_row_and_says_why_a_run_was_left_out(visit):
    table = isoflop_table(noise=0.002).assign(status="done", notes="a long note " * 20)
    table.loc[9, ["status", "val_loss"]] = "diverged", 11
    page = visit(table, PHONE | {"color_scheme": "dark"})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 23, 29)"
    assert f"row {table.val_loss.idxmin()}," in page.inner_text("#best")
    assert page.locator("#best").bounding_box()["y"] < 300
    law = fit(table).form.law
    misses = 100 * (table.val_loss / law.loss(table.params, table.tokens) - 1)
    assert list(map(float, column(page, "residual %"))) == pytest.approx(list(misses), abs=0.006)
    click_dot(page, "frontier", "circle-open", 0, tap=True)
    assert "left out (diverged: its loss blew up)" in page.inner_text("#picked")


def test_curves_are_picked_out_zoomed_and_read_at_a_step(visit):
    sweep = BusySweep()
    page = visit(sweep.report())
    assert page.locator(".tile b").all_inner_texts()[1:5] == ["21 of 28", "1,234", "56", "789"]
    assert figures_in(page)[-2:] == ["loss-curves", "timeline"]
    assert "preempted (6)" in page.text_content("#timeline")
    plot, lines = page.locator("#loss-curves .plot"), page.locator(".reading tr")
    assert lines.count() == 8
    plot.scroll_into_view_if_needed()
    page.fill("#filter input", "idx = 5")
    until(lambda: page.wait_for_timeout(50) or lines.count() == 1)
    page.fill("#filter input", "idx = 5 or idx = 6")
    page.fill(".reading input[type=number]", "1000")
    until(lambda: page.wait_for_timeout(50) or lines.count() == 2)
    wanted = sweep.curves().query("idx in (5, 6) and step == 1000").train_loss
    assert lines.locator("b").all_inner_texts() == [f"{loss:#.4g}" for loss in wanted]
    lines.first.locator("button").click()
    assert lines.count() == 1
    before = plot.evaluate("plot => plot.layout.xaxis.range")
    plot.locator("[data-title='Zoom in']").click()
    low, high = plot.evaluate("plot => plot.layout.xaxis.range")
    assert before[0] < low < high < before[1]


def test_a_real_tree_shows_its_branches_its_scores_and_what_status_says_needs_you(visit, local):
    rows = "5,,,1e6,5e6\n10,0,5,1e6,10e6\n15,1,5,1e6,15e6\n"
    local.write(f"steps,after,cool,params,tokens\n{rows}", TREE)
    local.submit("--wait", code=1)
    page = visit(Sweep(local.sheet))
    assert {"branches", "score-eval_hellaswag_acc", "timeline"} <= set(figures_in(page))
    click_dot(page, "score-eval_hellaswag_acc", "circle-open", 0)
    assert "eval_hellaswag_acc 0.3 · " in page.inner_text("#picked")
    assert "a trunk, not cooled down" in page.inner_text("#picked")
    click_dot(page, "score-eval_hellaswag_acc", "circle", 0)
    assert "a branch of row 0, from step 5" in page.inner_text("#picked")
    assert column(page, "eval_hellaswag_acc") == ["0.3"]
    screen = local.sweep("status", "--all").stdout.split("\n\n")[1]
    assert "row 2 failed in eval" in screen
    assert page.inner_text("#needs-you").split() == screen.split()


@pytest.mark.slow
def test_a_running_row_shows_its_forecast(visit, local):
    study(local, "1,1,3.25,100\n" + "".join(f"1,1,3.{n},-1\n" for n in range(6)), config="")
    local.submit()
    until(lambda: [row["status"] for row in local.rows()].count("done") == 6)
    forecast = until(lambda: local.row()["forecast"])
    page = visit(Sweep(local.sheet))
    assert f"{forecast['value']:.3f}" in page.inner_text("#forecasts")
    page.select_option("#loss-curves figcaption select", "validation-curves")
    assert page.locator("#loss-curves .errorbar path").count() == 1


def test_text_from_the_sheet_stays_text(visit, tmp_path):
    table = isoflop_table().assign(notes=MARKUP, status="done", reason=MARKUP, **{MARKUP: 1})
    table = table.assign(name=[f"<a href=x>{n}</a>" for n in range(28)], kind="<b>k</b>")
    table.loc[0, "status"], table.loc[1, "status"] = "failed", MARKUP
    path = tmp_path / "<img src=x>.csv"
    table.to_csv(path, index=False)
    page = visit(path, by="kind")
    assert page.inner_text("h1") == path.name
    assert set(column(page, "notes")) == {MARKUP}
    assert MARKUP in page.text_content("#rows details")
    assert "<b>k</b>" in page.text_content("#groups .legend")
    click_dot(page, "optimal-size", "circle", 4)  # Rows 0 and 1 are not known to have finished.
    assert "<a href=x>6</a>" in page.text_content("#optimal-size .hovertext")
    assert matching(page, "<img src=y> = 1") == []
    assert page.locator("img, svg a").count() == 0


@pytest.mark.parametrize(
    ("done", "plots"),
    [(0, ["loss-curves", "timeline"]), (4, ["sizes", "isoflop", "loss-curves", "timeline"])],
)
def test_a_sweep_too_young_to_fit_still_gets_a_page(done, plots):
    made = BusySweep(done).report()
    assert made.fit is None
    assert [plot.name for plot in made.plots] == plots
    assert f"{done} of 28" in made.html()


def test_a_law_that_was_fitted_to_earlier_rows_is_drawn_with_todays():
    earlier, table = load(isoflop_table()[:20]), load(isoflop_table())
    made = report_of_results(table, table.options, laws_of(earlier, {"resamples": 20}), None)
    dots = [s for chart in made.charts for s in chart.series if s.kind == "dots" and s.rows]
    assert {(len(each.x), len(each.y)) for each in dots[-3:]} == {(28, 28)}
    assert "20 runs." in made.html()


def test_a_sheet_with_no_results_is_listed(visit):
    page = visit(public("tables/bigcode_sheet.csv"))
    assert "no row has a loss yet" in page.inner_text("#law")
    page.click("#rows .more")
    assert len(column(page, "idx")) == 116


def test_a_column_that_was_asked_for_must_exist():
    with pytest.raises(InputError, match="no column `perplexity`"):
        report(isoflop_table(), loss="perplexity")


@pytest.mark.parametrize(
    ("format", "magic"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")]
)
@pytest.mark.thorough
def test_a_report_replaces_its_own_files_and_no_others(tmp_path, format, magic):
    made, page = report(isoflop_table()[:5]), tmp_path / "page.html"
    for _ in range(2):
        (figure,) = made.save(page, figures=tmp_path / "figures", format=format)
    assert figure.read_bytes().startswith(magic)
    assert b"/Type3" not in figure.read_bytes()

    figure.write_text("mine")
    with pytest.raises(InputError, match="not from an earlier report"):
        made.save(page, figures=figure.parent, format=format)
    assert figure.read_text() == "mine"
    made.save(page, figures=figure.parent, format=format, force=True)
    assert figure.read_bytes().startswith(magic)


def export_with_scores(rows, scores):
    table = isoflop_table(sizes=rows // 4, noise=0.002)
    table = table.assign(status="done", attempts=1, gpu_hours=1.0, eval_status="done")
    names = [f"eval_mmlu_task{n}_acc" for n in range(scores - 1)] + ["eval_mmlu_acc"]
    cells = np.random.default_rng(0).random((rows, scores))
    return pd.concat([table, pd.DataFrame(cells, columns=names)], axis=1)


def test_any_of_1200_scores_is_found_in_a_table_that_shows_few_at_once(visit, tmp_path):
    table = export_with_scores(24, 1200)
    page, last = visit(table), "eval_mmlu_task1198_acc"
    assert (tmp_path / "report.html").stat().st_size < 3e6
    assert page.locator("#rows th").count() == 80
    assert "score-eval_mmlu_acc" in figures_in(page)
    assert matching(page, f"{last} > 0.5") == list(table.index[table[last] > 0.5])
    assert min(map(float, column(page, last))) > 0.5
    page.fill("#filter input", "")
    page.fill("#rows input", "task777_ val_loss")
    headers = page.locator("#rows th").all_inner_texts()
    assert headers == ["idx", "val_loss", "eval_mmlu_task777_acc"]


@pytest.mark.thorough
def test_a_page_stays_small_and_says_how_many_columns_it_leaves_out():
    made = report(export_with_scores(240, 1200))
    page = made.html()
    assert len(page) < 4e6
    assert "leaves out 630 columns" in page
    assert '"eval_mmlu_acc":[' in page
