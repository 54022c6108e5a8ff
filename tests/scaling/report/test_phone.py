import pandas as pd

from tests.scaling.report.reader import PHONE, click_dot, column, tuned_table
from tests.scaling.synthetic import BusySweep

OVERPRINTED = """() => [...document.querySelectorAll(".xaxislayer-above, .yaxislayer-above")]
  .flatMap((axis) => {
    const labels = [...axis.querySelectorAll("text")];
    const boxes = labels.map((label) => label.getBoundingClientRect());
    const meet = (a, b) => a.left < b.right && b.left < a.right
      && a.top < b.bottom && b.top < a.bottom;
    const isBad = labels.length < 2
      || boxes.some((a, n) => boxes.slice(n + 1).some((b) => meet(a, b)));
    return isBad ? [[axis.closest("figure").id, ...labels.map((label) => label.textContent)]] : [];
  })"""
IS_IN_SIGHT = """(cell) => {
  const box = cell.getBoundingClientRect();
  return cell.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


def wide_table():
    """It has 60 columns, and three runs of one size that blew up."""
    table = tuned_table()
    table.loc[[4, 13, 40], "val_loss"] = 9, 11, 30
    table.insert(0, "run", [f"gpt-{n}-of-the-study" for n in table.index])
    settings = pd.DataFrame({f"setting_{n}": n for n in range(54)}, index=table.index)
    return pd.concat([table, settings], axis=1)


def test_outliers_on_one_spot_are_all_named_and_then_read_in_the_table(visit):
    page = visit(wide_table(), PHONE)
    click_dot(page, "frontier", "circle-open", 4, tap=True)
    assert page.locator("#picked li").count() == 3
    assert all(f"val_loss {loss} " in page.inner_text("#picked") for loss in (9, 11, 30))
    page.tap("#picked a")
    assert column(page, "idx") == ["4", "13", "40"]
    page.locator("#rows .scroll").evaluate("box => box.scrollLeft = box.scrollWidth")
    for line in page.locator("#rows tbody tr").all():
        cells = line.locator("td")
        assert all(cells.nth(n).evaluate(IS_IN_SIGHT) for n in (0, 1, -1))
    assert page.inner_text("#rows td.name") == "gpt-4-of-the-study"
    page.tap("#rows .all")
    assert len(column(page, "idx")) == 54


def test_no_table_of_answers_is_cut_and_no_labels_overprint(visit):
    table = tuned_table().assign(global_batch_size=1024, val_loss=lambda t: t.val_loss / 4)
    page = visit(pd.concat([table, table.assign(global_batch_size=2048)]), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for box in page.locator("#best-rates .scroll, #budget .wide").all():
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.evaluate(OVERPRINTED) == []
    for figure in ("rates", "frontier"):
        before = page.text_content(f"#{figure} .xaxislayer-above")
        for _ in range(3):
            page.tap(f"#{figure} [data-title='Zoom in']")
        assert page.text_content(f"#{figure} .xaxislayer-above") != before
    assert page.evaluate(OVERPRINTED) == []


def test_a_zoom_outlasts_taps_and_a_filter(visit):
    page = visit(BusySweep().report(), PHONE)
    assert page.evaluate(OVERPRINTED) == []
    ranges = "all => all.map(plot => [plot.layout.xaxis.range, plot.layout.yaxis.range])"
    plots = page.locator("#residuals .plot, #loss-curves .plot")
    whole = plots.evaluate_all(ranges)
    for plot in plots.all():
        plot.locator("[data-title='Zoom']").tap()
        plot.locator("[data-title='Zoom in']").tap()
    zoomed = plots.evaluate_all(ranges)
    assert all(now != then for now, then in zip(zoomed, whole, strict=True))
    page.fill("#filter input", "idx < 20")
    for plot in plots.all():
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        page.wait_for_timeout(400)
        box = plot.locator(".nsewdrag").bounding_box()
        for share in (0.3, 0.5):
            page.touchscreen.tap(box["x"] + share * box["width"], box["y"] + 40)
    page.tap("#best button")
    page.wait_for_timeout(400)
    assert plots.evaluate_all(ranges) == zoomed
