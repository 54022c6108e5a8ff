import shutil

import pytest

from orchestrator.scaling.report import Report, report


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
        made = source if isinstance(source, Report) else report(source, **options)
        made.save(path)
        pages.append(page := browser.new_page(offline=True, **device))
        page.set_default_timeout(120_000)  # A busy machine takes long to draw.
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
