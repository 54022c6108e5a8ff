import shutil

import pytest

from orchestrator.model.errors import InputError
from orchestrator.scaling.report import report
from tests.public_data import public
from tests.scaling.synthetic import BusySweep, isoflop_table

MARKUP = "</td></script><img src=x onerror=\"document.title='ran'\"> $x^2$ {{ 7 * 7 }} &amp;"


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
    path, page = tmp_path / "report.html", browser.new_page(offline=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def visit(source):
        report(source).save(path)
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert (requests, complaints) == ([path.as_uri()], [])


def figures_in(page):
    return page.eval_on_selector_all("figure:has(svg)", "all => all.map(figure => figure.id)")


def column(page, name):
    place = page.locator("#rows th").all_inner_texts().index(name) + 1
    return page.locator(f"#rows tr:visible td:nth-child({place})").all_inner_texts()


def test_bigcodes_page_shows_its_law_and_its_table_sorts_and_filters(visit):
    page = visit(public("tables/bigcode_losses.csv"))
    assert "0.6891" in page.inner_text(".formula")
    assert page.locator("#law code").first.inner_text() == "valid_loss"
    assert figures_in(page) == ["isoflop", "frontier", "optimal-size", "residuals"]

    page.click("#rows th:has-text('param_count')")
    sizes = [float(size.replace(",", "")) for size in column(page, "param_count")]
    assert (len(sizes), sizes) == (94, sorted(sizes))
    page.click("#rows th:has-text('param_count')")
    assert column(page, "param_count")[0] == "7,302.6"

    page.fill("#rows input", "beaten")
    assert column(page, "idx") == ["53"]

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_busy_sweep_shows_its_progress_spend_curves_and_preemptions(visit):
    page = visit(BusySweep())
    assert page.locator(".tile b").all_inner_texts()[:4] == ["21 of 28", "1,234", "56", "789"]
    assert figures_in(page)[-2:] == ["loss-curves", "timeline"]
    assert page.locator("#loss-curves a").count() == 23
    assert "preempted (6)" in page.text_content("#timeline svg")
    assert column(page, "in the fit")[20:23] == ["used", "diverged", "unfinished"]

    dot = page.locator("#residuals a").nth(3)
    assert dot.locator("title").text_content().startswith("idx: 3\n")
    dot.dispatch_event("click")
    assert page.inner_text("tr:target td") == "3"


def test_text_from_the_sheet_stays_text(visit, tmp_path):
    table = isoflop_table().assign(notes=MARKUP, status="done", reason=MARKUP, **{MARKUP: 1})
    table.loc[0, "status"], table.loc[1, "status"] = "failed", MARKUP
    path = tmp_path / "<img src=x>.csv"
    table.to_csv(path, index=False)
    page = visit(path)
    assert page.inner_text("h1") == path.name
    assert set(column(page, "notes")) == {MARKUP}
    assert MARKUP in page.text_content("details")
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(
    ("done", "plots"),
    [(0, ["loss-curves", "timeline"]), (4, ["sizes", "isoflop", "loss-curves", "timeline"])],
)
def test_a_sweep_too_young_to_fit_still_gets_a_page(done, plots):
    made = report(BusySweep(done))
    assert made.fit is None
    assert [plot.name for plot in made.plots] == plots
    assert f"{done} of 28" in made.html()


def test_a_sheet_with_no_results_is_listed():
    page = report(public("tables/bigcode_sheet.csv")).html()
    assert "no row has a loss yet" in page
    assert page.count('<tr id="row-') == 116


def test_a_column_that_was_asked_for_must_exist():
    with pytest.raises(InputError, match="no column `perplexity`"):
        report(isoflop_table(), loss="perplexity")


@pytest.mark.parametrize(("format", "magic"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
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
