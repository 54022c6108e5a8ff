"""What a reader does with the page, and the tables that the tests show."""

import pandas as pd

from tests.scaling.synthetic import isoflop_table

PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


def tuned_table():
    """Three rates with two seeds each. 2e-4 is best on average, but 4e-4 has the luckiest seed."""
    base = isoflop_table([1e18, 1e19, 1e20], sizes=3, noise=0.002)
    factors = {1e-4: (1.02, 1.03), 2e-4: (0.999, 1.001), 4e-4: (0.99, 1.05)}
    tables = (
        base.assign(lr=lr, seed=seed, val_loss=base.val_loss * factor)
        for lr, by_seed in factors.items()
        for seed, factor in enumerate(by_seed)
    )
    return pd.concat(tables, ignore_index=True)


def figures_in(page):
    return page.eval_on_selector_all(
        "figure:not([hidden]):has(svg)", "all => all.map(figure => figure.id)"
    )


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


def answer(page):
    """The best size, tokens and loss for the typed budget, each with its interval."""
    return [line.split("\t")[1:3] for line in page.locator("#budget tr").all_inner_texts()[1:]]
