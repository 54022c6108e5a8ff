"""After write-back, no formula of a workbook keeps a value that it computed from the old cells."""

import re
import zipfile

import openpyxl
import pytest
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.formula import ArrayFormula
from openpyxl.worksheet.table import Table

from orchestrator import Sweep
from orchestrator.mirror.merge import Offer, merge
from orchestrator.sheet import read_sheet, write_back
from tests.sheet.test_workbooks import parts, rewrite, values, workbook

LOSS = {2: {"loss": 2.5}}  # That is B2.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.xlsx"


def saved(path, formula, second=None):
    """A workbook with the formula in C2, in which each formula was last computed as 7."""
    book = workbook([["lr", "loss", "x"], [0.1, None, formula], [0.2, None, second]])
    book.active.title = "runs"
    book.active.add_table(Table(displayName="Runs", ref="A1:C3"))
    other = book.create_sheet("Bo's tab")
    other.append(["=runs!B2*2", "=runs!A2*2"])
    other.sheet_state = "hidden"
    book.defined_names["losses"] = DefinedName("losses", attr_text="runs!$B$2:$B$3")
    book.defined_names["rates"] = DefinedName("rates", attr_text="runs!$A$2:$A$3")
    book.save(path)
    content = parts(path)
    with zipfile.ZipFile(path, "w") as package:
        for name, data in content.items():
            package.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>7</v>", data))


def computed(path, address, tab="runs"):
    return openpyxl.load_workbook(path, data_only=True)[tab][address].value


@pytest.mark.parametrize(
    "formula",
    [
        *("=EXP(B2)", "=MIN($B:$B)", "=SUM(2:2)", "=SUM(A1:B9)", "=runs!b2", "=C3", "=MIN(losses)"),
        *("='Bo''s tab'!A1", "=SUM('runs:Bo''s tab'!A1)", "=Runs[[#This Row],[loss]]"),
        *("=SUM(Runs[[lr]:[loss]])", "=SUM(Runs)", '=INDIRECT("B"&ROW())', "=OFFSET(A2,0,1)"),
        *("=SUM(A2:INDEX(A:A,3))", "=unknown_name"),
    ],
)
def test_a_formula_that_may_read_a_changed_cell_loses_its_value(path, edit, formula):
    saved(path, formula, "=B2+1")
    assert edit(path, LOSS) == path
    assert values(path)[0] == [0.1, 2.5, formula]
    assert [computed(path, each, "Bo's tab") for each in ("A1", "B1")] == [None, 7]


@pytest.mark.parametrize(
    "formula",
    [
        *("=A2*2", "=B3", "=LOG10(A2)", '=LEN("B2")', "=ROW(B2)", "=MAX(rates)", "=RAND()"),
        *("='Bo''s tab'!B1", "='Bo''s tab'!B2", "=[1]runs!B2", "=Runs[[#This Row],[lr]]"),
        "=_xlfn.LET(_xlpm.b,A2,_xlpm.b*2)",
    ],
)
def test_any_other_formula_keeps_its_value(path, edit, formula):
    saved(path, formula)
    edit(path, LOSS)
    assert values(path)[0] == [0.1, 2.5, 7]


def test_a_formula_that_was_filled_down_is_followed_in_each_row(path, edit):
    saved(path, "=B2+$A$2", "=second")
    rewrite(path, rb"<f>B2", b'<f t="shared" si="0" ref="C2:C3">B2')
    rewrite(path, rb"<f>second</f>", b'<f t="shared" si="0"/>')
    edit(path, {3: {"loss": 2.5}})
    assert [computed(path, each) for each in ("C2", "C3")] == [7, None]


def test_all_the_cells_of_an_array_formula_lose_their_values(path, edit):
    saved(path, ArrayFormula("C2:C3", "=EXP(B2:B3)"), 7)
    edit(path, LOSS)
    assert [computed(path, each) for each in ("C2", "C3")] == [None, None]


def test_a_spare_line_of_formulas_that_give_nothing_does_not_become_a_run(path, edit):
    workbook([["lr", "loss", "rank"], [0.1], [None, None, '=IF(A3="","",RANK(B3,B:B))']]).save(path)
    rewrite(path, rb'<c r="C3"', b'<c r="C3" t="str"')
    edit(path, LOSS)
    assert values(path) == [[0.1, 2.5]]


def test_a_setting_never_loses_its_value_and_the_file_beside_has_no_old_one(path, backup):
    saved(path, "=B2*2")
    before = path.read_bytes()
    beside = write_back(path, lambda _: LOSS, backup, inputs={"x"})
    assert path.read_bytes() == before and values(beside)[0] == [0.1, 2.5, 7]
    rewrite(path, rb"</sheetData>", b'</sheetData><sheetProtection sheet="1"/>')
    assert values(write_back(path, lambda _: LOSS, backup))[0] == [0.1, 2.5]


def test_a_dropped_value_is_no_edit_of_a_mirror_and_makes_no_row_stale(path, sweep):
    saved(path, "=EXP(B2)")
    rewrite(path, rb">loss<", b">status<")
    path.with_suffix(".toml").write_text("command = 'true {{ lr }}'")
    original, made = path.read_bytes(), Sweep(path)
    made.submit()
    made.wait()
    assert read_sheet(path).lines[0].cells["x"].problem
    assert [(each["status"], each["stale"]) for each in made.records()] == [("done", False)] * 2
    assert merge(path, Offer(original, original, [], [])).mirror_edits == []
