import shutil

import numpy as np
import pandas as pd
import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from orchestrator.scaling import fit
from orchestrator.scaling.report import report
from orchestrator.scaling.summary import optimum_cells
from tests.cli.test_pruning import study
from tests.project import until
from tests.public_data import public
from tests.scaling.synthetic import BusySweep, isoflop_table
from tests.scaling.test_cooldowns import TREE

MARKUP = "</td></script><img src=x onerror=\"document.title='ran'\"> $x^2$ {{ 7 * 7 }} &amp;"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report, and checks at the end that the page asked for nothing and logged nothing."""
    path, pages, requests, complaints = tmp_path / "report.html", [], [], []

    def visit(source, device={}, **options):  # noqa: B006
        report(source, **options).save(path)
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.goto(path.as_uri())
        page.locator(".drawn").wait_for()
        return page

    yield visit
    for page in pages:
        page.close()
    assert (set(requests), complaints) == ({path.as_uri()}, [])


def figures_in(page):
    return page.eval_on_selector_all("figure:has(svg)", "all => all.map(figure => figure.id)")


def column(page, name):
    place = page.locator("#rows th").all_inner_texts().index(name) + 1
    return page.locator(f"#rows tbody td:nth-child({place})").all_inner_texts()


def matching(page, query):
    page.fill("#filter input", query)
    return [int(idx) for idx in column(page, "idx")]


def click_dot(page, figure, symbol, number, tap=False):
    """With the real pointer, on the spot where the dot is drawn."""
    plot = page.locator(f"#{figure} .plot")
    place = plot.evaluate("(p, s) => p.data.findIndex(t => t.marker?.symbol == s)", symbol)
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box = (
        plot.locator(".scatterlayer .trace").nth(place).locator(".point").nth(number).bounding_box()
    )
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if tap:
        page.touchscreen.tap(*spot)
    else:
        page.mouse.move(*spot)
        page.locator(f"#{figure} .hovertext").wait_for()
        page.mouse.click(*spot)
    page.locator("#picked").wait_for()


def test_bigcodes_page_shows_its_law_and_its_table_sorts(visit):
    page = visit(public("tables/bigcode_losses.csv"))
    assert "0.6891" in page.inner_text(".formula")
    assert page.locator("#law code").first.inner_text() == "valid_loss"
    assert figures_in(page) == ["isoflop", "frontier", "optimal-size", "residuals"]
    page.click("#rows th:has-text('param_count')")
    sizes = [float(size.replace(",", "")) for size in column(page, "param_count")]
    assert (len(sizes), sizes) == (94, sorted(sizes))
    page.click("#rows th:has-text('param_count')")
    assert column(page, "param_count")[0] == "7,302.6"
    assert matching(page, "beaten") == [53]


def test_any_budget_gets_the_answer_that_fit_gives(visit):
    table = isoflop_table(noise=0.01)
    page, fitted = visit(table), fit(table)
    for typed in ("3e17", "7.5e19", "1E+23", "2e26"):
        page.fill("#budget input[type=text]", typed)
        lines = [line.split("\t") for line in page.locator("#budget tr").all_inner_texts()]
        assert lines[1:] == [line[1:] for line in optimum_cells([fitted.predict(float(typed))])[1:]]
    page.fill("#budget input[type=text]", "lots")
    assert "such as 1e21" in page.inner_text("#budget")


def test_the_filter_matches_values_and_conditions(visit, tmp_path):
    (tmp_path / "t.csv").write_text(
        "name,tokens,lr,val_loss\na 1,589824,1e-4,2.19999999\nb,1.3B,3e-4,2.2\nc,5898240,,nan\n"
    )
    page = visit(tmp_path / "t.csv")
    for query, rows in {
        "589824": [0],
        "589,824": [0],
        "1.3e9": [1],
        "val_loss < 2.2": [0],
        "VAL_LOSS<=2.2 tokens > 1M": [1],
        "lr == 0.0003 or name = 'a 1'": [0, 1],
        "name != b and nan": [2],
        "val_loss <": [0, 1, 2],
        "loss < 3": [],
    }.items():
        assert matching(page, query) == rows, query
    assert "no column loss" in page.inner_text("#filter")
    assert "row 0" in page.inner_text("#best")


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
    law = fit(table).law
    misses = 100 * (table.val_loss / law.loss(table.params, table.tokens) - 1)
    assert list(map(float, column(page, "residual %"))) == pytest.approx(list(misses), abs=0.006)
    click_dot(page, "frontier", "circle-open", 0, tap=True)
    assert "left out (diverged: its loss blew up)" in page.inner_text("#picked")


def test_curves_are_picked_out_zoomed_and_read_at_a_step(visit):
    sweep = BusySweep()
    page = visit(sweep)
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


def test_groups_show_their_multipliers_and_each_size_its_best_rate(visit):
    base = isoflop_table(noise=0.002).assign(data="old")
    both = pd.concat([base, base.assign(data="new", params=base.params / 2)])
    rates = {1e-4: 1.02, 2e-4: 1, 4e-4: 1.03}
    table = pd.concat(both.assign(lr=lr, val_loss=both.val_loss * k) for lr, k in rates.items())
    page = visit(table, by="data")
    assert "new: 2.0" in page.inner_text("#multipliers")
    assert figures_in(page)[-2:] == ["groups", "rates"]
    assert set(page.locator("#best-rates td:nth-child(3)").all_inner_texts()) == {"0.0002"}
    assert len(matching(page, "fit = used")) == 56
    sizes = [page.inner_text("#budget b >> nth=0")]
    page.select_option("#budget select", "new")
    assert page.inner_text("#budget b >> nth=0") not in sizes


def test_a_real_tree_shows_its_branches_its_scores_and_what_status_says_needs_you(visit, local):
    rows = "5,,,1e6,5e6\n10,0,5,1e6,10e6\n15,1,5,1e6,15e6\n"
    local.write(f"steps,after,cool,params,tokens\n{rows}", TREE)
    local.submit("--wait", code=1)
    page = visit(Sweep(local.sheet))
    assert {"branches", "score-eval_hellaswag_acc", "timeline"} <= set(figures_in(page))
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
    assert MARKUP in page.text_content("details")
    assert "<b>k</b>" in page.text_content("#groups .legend")
    click_dot(page, "optimal-size", "circle", 4)
    assert "<a href=x>5</a>" in page.text_content("#optimal-size .hovertext")
    assert page.locator("img, svg a").count() == 0


@pytest.mark.parametrize(
    ("done", "plots"),
    [(0, ["loss-curves", "timeline"]), (4, ["sizes", "isoflop", "loss-curves", "timeline"])],
)
def test_a_sweep_too_young_to_fit_still_gets_a_page(done, plots):
    made = report(BusySweep(done))
    assert made.fit is None
    assert [plot.name for plot in made.plots] == plots
    assert f"{done} of 28" in made.html()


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
