import pandas as pd
import pytest

from orchestrator.scaling import fit
from orchestrator.scaling.law import Law
from orchestrator.scaling.screen import screen
from orchestrator.scaling.summary import abbreviated, figures, span
from tests.scaling.report.reader import answer, column
from tests.scaling.synthetic import isoflop_table, table_of

COUPLED = Law(E=1.6, A=9e4, B=3e4, alpha=0.31, beta=0.24, k=0.5)


@pytest.mark.parametrize("form", ["plain", "coupled"])
def test_any_budget_gets_the_answer_of_the_form_that_predicts(visit, form):
    table = isoflop_table(noise=0.001)
    if form == "coupled":
        table = table.assign(val_loss=COUPLED.loss(table.params, table.tokens))
    page, fitted = visit(table), fit(table)
    assert fitted.form.name == form
    assert figures(float(fitted.form.law.E)) in page.inner_text(".formula")
    assert f"grows as C{fitted.form.law.size_exponent:.2f}" in page.inner_text("#budget")
    for typed in ("3e17", "7.5e19", "1E+23", "2e26"):
        page.fill("#budget input[type=text]", typed)
        best = fitted.predict(float(typed))
        run = fitted.at(best.form_params, best.form_tokens).loss
        (size, sizes), (tokens, _), loss = answer(page)
        assert (size, tokens) == (abbreviated(best.form_params), abbreviated(best.form_tokens))
        assert loss == [figures(run.value), f"{figures(run.low)} to {figures(run.high)}"]
        assert sizes == span(best.form.params, abbreviated)
    page.fill("#budget input[type=text]", "1e40")
    assert answer(page)[0][1] == "too far to tell"
    page.fill("#budget input[type=text]", "lots")
    assert "such as 1e21" in page.inner_text("#budget")


def test_the_budget_has_the_answer_and_the_doubts_of_the_screen_of_fit(visit):
    sizes = [1e8 * 1.3**n for n in range(9)]
    table = table_of(sizes, [20 * size for size in sizes], noise=0.01)
    page, said = visit(table, predict=[1e24]), " ".join(screen(fit(table, predict=[1e24])).split())
    (size, sizes), (tokens, _), (loss, losses) = answer(page)
    assert f"1e24 {size} ({sizes}) {tokens} {loss} ({losses})" in said
    doubts = page.locator("#budget li").all_inner_texts()
    assert f"What to doubt: - {' - '.join(doubts)} 9 runs." in said


def test_after_back_or_a_reload_the_fields_and_their_answers_are_as_they_were(visit):
    base = isoflop_table([1e18, 1e19, 1e20], sizes=3)
    other = base.assign(optimizer="muon", params=base.params / 2)
    page = visit(pd.concat([base.assign(optimizer="adamw"), other]), by="optimizer")

    def seen():
        page.locator("#rows td").first.wait_for()
        fields = page.eval_on_selector_all("input, select", "all => all.map(each => each.value)")
        return fields, answer(page), page.inner_text("#best"), column(page, "idx")

    at_first = seen()
    page.fill("#budget input[type=text]", "7e18")
    page.select_option("#budget select", "muon")
    page.fill("#filter input", "val_loss < 3")
    typed = seen()
    assert all(now != then for now, then in zip(typed, at_first, strict=True))
    page.goto("about:blank")
    page.go_back()
    assert seen() == typed
    page.locator("#budget input[type=range]").press("ArrowRight")
    slid = seen()
    page.reload()
    assert seen() == slid != typed
