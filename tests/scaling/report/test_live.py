from contextlib import contextmanager

import pytest

from tests.live import MARKUP, order, served, write_trainer
from tests.mirror.test_laptop import laptop  # noqa: F401
from tests.project import until
from tests.scaling.report.reader import PHONE, answer, column
from tests.scaling.synthetic import isoflop_table

RANGES = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"
LAST_STEPS = "plot => plot.data?.filter(each => each.name).map(each => each.x.at(-1))"


@contextmanager
def opened(browser, live, **device):
    """The page is loaded once, asks only its own server, and sends no Referer."""
    requests, errors = [], []
    with browser.new_context(**device) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("response", lambda response: response.ok or errors.append(response.status))
        page.goto(live.url)
        page.locator("#connection", has_text="Live").wait_for()
        yield page
        assert all(each.url.startswith(f"http://127.0.0.1:{live.port}/") for each in requests)
        assert [each.is_navigation_request() for each in requests].count(True) == 1
        assert not any(each.headers.get("referer") for each in requests)
        assert (errors, page.locator("img").count()) == ([], 0)


def soon(page, condition):
    """Playwright hears the page only while it waits itself."""
    return until(lambda: page.wait_for_timeout(200) or condition(), timeout=180, every=0)


def test_rows_start_fail_and_end_in_place_under_a_filter_and_a_zoom(browser, local):
    local.write("n\n0\n1\n2\n", write_trainer(local.folder) + "local.jobs = 2")
    local.submit()
    with served(local) as live, opened(browser, live) as page:
        plot = page.locator("#loss-curves .plot")
        soon(page, lambda: plot.evaluate(LAST_STEPS) == [10, 10])
        assert column(page, "status")[:2] == ["running", "running"]
        whole = plot.evaluate(RANGES)
        plot.locator("[data-title='Zoom in']").click()
        zoomed = plot.evaluate(RANGES)
        assert zoomed != whole
        page.click("#rows th:has-text('idx')", click_count=2)
        page.click("#at-work button[value='1']")
        page.locator("#row .log", has_text='"step": 10,').wait_for()

        order(local.folder, 1, "fail")
        page.locator("#row .error", has_text=f"ValueError: {MARKUP}").wait_for()
        assert page.inner_text("#row .attempts tbody tr").endswith("1 to 10\terror")
        page.click("#row .close")
        assert "row 1 failed" in page.inner_text("#needs-you")
        assert MARKUP in page.inner_text("#needs-you")

        page.fill("#filter input", "status != failed")
        order(local.folder, 0, 100)
        soon(page, lambda: column(page, "status") == ["running", "done"])
        soon(page, lambda: plot.evaluate(LAST_STEPS) == [100, 10])
        assert column(page, "idx") == ["2", "0"]
        assert page.evaluate("document.activeElement.value") == "status != failed"
        assert plot.evaluate(RANGES) == zoomed
        assert page.inner_text("#best b") == "Best: row 0, with val_loss 2"
        history = [" ".join(each.split()) for each in page.locator("#history tr").all_inner_texts()]
        for event in ("0-2 submitted by", "1 failed", "2 started", "0 done"):
            assert any(event in line for line in history), history

        plot.locator("[data-title='Reset axes']").click()
        soon(page, lambda: 10 ** plot.evaluate(RANGES)[0][1] >= 100)
        live.stop()
        page.locator("#connection.fault", has_text="does not answer").wait_for()


@pytest.mark.slow
def test_a_law_appears_and_the_readers_choices_outlast_new_rows_on_a_phone(browser, local):
    lines = isoflop_table(noise=0.002).assign(n=range(28)).to_csv(index=False).splitlines()
    local.write("\n".join([*lines[:4], ""]), "command = 'false {{ params }} {{ tokens }} {{ n }}'")
    local.submit("--adopt")

    def adopt(new):
        header, *old = local.sheet.read_text().splitlines()
        names = lines[0].split(",")
        cells = (dict(zip(names, line.split(","), strict=True)) for line in new)
        added = [",".join(each.get(name, "") for name in header.split(",")) for each in cells]
        local.write("\n".join([header, *added, *old, ""]))  # Each old row gets another place.
        local.submit("--adopt")

    with served(local) as live, opened(browser, live, **PHONE) as page:
        assert "No law yet" in page.inner_text("#law")
        adopt(lines[4:20])
        page.locator("#residuals .point").first.wait_for()
        page.fill("#budget input[type=text]", "7e22")
        page.tap("#law summary")
        page.tap("#best button")
        page.locator("#residuals [data-title='Zoom in']").tap()
        plot = page.locator("#residuals .plot")
        before = answer(page), column(page, "n"), plot.evaluate(RANGES)
        adopt(lines[20:])
        page.locator("#law", has_text="28 runs").wait_for(timeout=600_000)
        soon(page, lambda: plot.evaluate("plot => plot.data.at(-2).x.length") == 28)
        assert answer(page) != before[0] and page.input_value("[name=budget]") == "7e22"
        assert (column(page, "n"), plot.evaluate(RANGES)) == before[1:]
        assert page.locator("#law details").evaluate("details => details.open")
        assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.slow
def test_a_laptops_page_follows_a_preemption_on_slurm(browser, laptop, slurm, cluster):  # noqa: F811
    laptop.write("n\n0\n1\n", write_trainer(laptop.there))
    slurm.run("true")  # This gives the new folder to the testbed's user.
    with served(laptop, "--sheet", "s.csv") as live, opened(browser, live) as page:
        assert column(page, "status") == ["new", "new"]
        laptop.submit()
        soon(page, lambda: column(page, "status") == ["running", "running"])
        page.click("#rows button[value='0']")
        page.locator("#row .log", has_text='"step": 10,').wait_for()
        cluster.preempt(laptop.row()["job_id"])
        page.locator("#row .attempts", has_text="preempted").wait_for()
        order(laptop.there, 0, 100)
        order(laptop.there, 1, "fail")
        soon(page, lambda: column(page, "status") == ["done", "failed"])
        page.locator("#row .log", has_text='"val_loss": 2.0').wait_for()
        assert page.locator("#row .attempts tbody tr").count() == 2
        assert "preempted" in page.text_content("#history")
        assert laptop.server.logins == 1
