import re
import zipfile
from datetime import date, time, timedelta

import openpyxl
import pytest
from openpyxl.chart import LineChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from orchestrator.model.errors import InputError
from orchestrator.sheet import Delayed, read_sheet

TAB = "xl/worksheets/sheet1.xml"
RUNS = [["lr", "seed"], [0.1, 1], [0.2, 2]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.xlsx"


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def parts(path):
    with zipfile.ZipFile(path) as package:
        return {name: package.read(name) for name in package.namelist()}


def rewrite(path, pattern, replacement):
    """Puts into the first tab what openpyxl cannot write."""
    content = parts(path)
    content[TAB], count = re.subn(pattern, replacement, content[TAB])
    assert count
    with zipfile.ZipFile(path, "w") as package:
        for name, data in content.items():
            package.writestr(name, data)


def values(path):
    return [[cell.value for cell in line.cells.values()] for line in read_sheet(path).lines]


def test_a_workbook_reads_like_a_csv(path):
    row = [3e-4, 3e19, "1,024", "007", False, time(2), timedelta(hours=48), date(2025, 3, 1)]
    workbook([["Scaling runs"], [], [None, *"abcdefgh"], [], [None, *row]]).save(path)
    rewrite(path, rb"0\.0003", b"2.9999999999999997E-4")
    (line,) = read_sheet(path).lines
    assert line.number == 5
    assert " ".join(str(cell.value) for cell in line.cells.values()) == (
        "0.0003 30000000000000000000 1024 007 FALSE 02:00:00 48:00:00 2025-03-01"
    )


def test_a_formula_gives_the_value_that_excel_shows(path):
    workbook([["a", "b"], [0.1, "=A2*30"]]).save(path)
    rewrite(path, rb"<v ?/>|<v></v>", b"<v>3.0000000000000004</v>")
    assert values(path) == [[0.1, 3]]


@pytest.mark.parametrize("stored", [b"", b"<v>0</v>"])
def test_a_formula_that_was_never_computed_is_a_problem(path, stored):
    workbook([["a", "b"], [2, "=A2*3"]]).save(path)
    rewrite(path, rb"<v ?/>|<v></v>", stored)
    assert "=A2*3 has no computed value" in read_sheet(path).lines[0].cells["b"].problem


def test_numbers_pasted_as_text_with_decimal_commas_are_not_misread(path):
    workbook([["lr", "steps"], ["0,0003", "100.000"]]).save(path)
    cells = read_sheet(path).lines[0].cells
    assert cells["lr"].value == 0.0003
    assert "100.000 could be" in cells["steps"].problem


def test_cells_without_addresses_are_read_and_written(path, edit):
    workbook(RUNS).save(path)
    rewrite(path, rb' r="\w+"', b"")
    edit(path, {3: {"loss": 2.5}})
    assert values(path) == [[0.1, 1], [0.2, 2, 2.5]]


def test_a_cell_merged_down_belongs_to_each_of_its_rows(path):
    book = workbook(RUNS)
    book.active.merge_cells("A2:A3")
    book.save(path)
    assert values(path) == [[0.1, 1], [0.1, 2]]


def test_the_first_table_is_read_past_a_cover_page_and_hidden_tabs(path):
    book = workbook(RUNS)
    book.create_sheet("About", 0).append(["Ask Ada before editing"])
    hidden = book.create_sheet("Lookup", 0)
    hidden.sheet_state = "hidden"
    for row in [["x", "y"], [8, 9]]:
        hidden.append(row)
    book.active = 1
    book.save(path)
    assert values(path) == RUNS[1:]


def test_a_tab_named_runs_wins(path):
    book = workbook(RUNS)
    tab = book.create_sheet("Runs")
    for row in [["x"], [8]]:
        tab.append(row)
    book.save(path)
    assert values(path) == [[8]]


def test_formulas_values_formats_tabs_and_charts_survive(path, edit):
    book = workbook([["lr", "twice"], [0.1, "=A2*2"]])
    book.active["A2"].number_format = "0.00E+00"
    book.active["B1"].font = Font(bold=True)
    chart = LineChart()
    chart.add_data(Reference(book.active, 1, 1, 1, 2))
    book.active.add_chart(chart, "H2")
    book.create_sheet("Notes").append(["keep me"])
    book.save(path)
    rewrite(path, rb"<v ?/>|<v></v>", b"<v>0.2</v>")
    before = parts(path)

    assert edit(path, {2: {"loss": 2.5, "reason": "=1+1\x1b"}}) == path

    after = parts(path)
    assert list(after) == list(before)
    assert {name for name in after if after[name] != before[name]} <= {TAB, "xl/workbook.xml"}
    tab = openpyxl.load_workbook(path).active
    assert [cell.value for cell in tab[2]] == [0.1, "=A2*2", 2.5, "=1+1"]
    assert (tab["A2"].number_format, tab["D2"].data_type) == ("0.00E+00", "s")
    assert tab["D1"].font.bold
    assert openpyxl.load_workbook(path, data_only=True).active["B2"].value == 0.2


def test_a_filter_grows_so_that_sorting_takes_our_columns_along(path, edit):
    book = workbook(RUNS)
    book.active.auto_filter.ref = "A1:B3"
    book.save(path)
    edit(path, {2: {"idx": 0}})
    assert openpyxl.load_workbook(path).active.auto_filter.ref == "A1:C3"


def test_a_table_grows_too(path, edit):
    book = workbook(RUNS)
    book.active.add_table(Table(displayName="Runs", ref="A1:B3"))
    book.save(path)
    edit(path, {2: {"idx": 0}})
    table = openpyxl.load_workbook(path).active.tables["Runs"]
    assert (table.ref, table.autoFilter.ref) == ("A1:C3", "A1:C3")
    assert table.column_names == ["lr", "seed", "idx"]


@pytest.mark.parametrize(
    "build",
    [
        lambda tab: tab.protection.enable(),
        lambda tab: tab.merge_cells("C2:D2"),
        lambda tab: tab.cell(2, 3, "=A2"),
    ],
)
def test_results_go_beside_a_workbook_that_they_would_harm(path, edit, build):
    book = workbook([["lr", "seed", "loss"], *RUNS[1:]])
    build(book.active)
    book.save(path)
    before = path.read_bytes()
    beside = edit(path, {2: {"loss": 2.5, "idx": 0}})
    assert path.read_bytes() == before
    assert beside.name == "runs.results.csv"
    assert beside.read_text() == "lr,seed,loss,idx\n0.1,1,2.5,0\n0.2,2,,\n"


def test_a_half_saved_workbook_delays_the_write(path, edit):
    workbook(RUNS).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(Delayed, match="half-saved"):
        edit(path, {2: {"idx": 0}})


def test_a_workbook_that_unpacks_too_far_is_refused(path):
    workbook(RUNS).save(path)
    with zipfile.ZipFile(path, "a") as package:
        package.writestr("xl/media/film.bin", b"")
        package.getinfo("xl/media/film.bin").file_size = 3 << 30
    with pytest.raises(InputError, match="unpacks to more than 200 MB"):
        read_sheet(path)


def test_a_workbook_of_too_many_rows_is_refused(path):
    workbook(RUNS).save(path)
    rewrite(path, rb"(?=</sheetData>)", b"<row><c><v>1</v></c></row>" * 101_000)
    with pytest.raises(InputError, match="more than 100,000 rows"):
        read_sheet(path)


@pytest.mark.parametrize("footer", [["mean", "=AVERAGE(B2:B3)"], ["=SUM($A$2:$A$3)"]])
def test_a_line_that_sums_up_its_columns_is_not_a_run(path, footer):
    workbook([*RUNS, footer, ["=MAX(A2:A3)+1", "=SUM(A2:A3)"]]).save(path)
    assert [line.number for line in read_sheet(path).lines] == [2, 3, 5]


def test_a_first_tab_of_notes_in_two_columns_is_passed_over(path):
    book = workbook([["Column", "Meaning"], ["lr", "The peak learning rate"]])
    tab = book.create_sheet("Data")
    for row in RUNS:
        tab.append(row)
    book.save(path)
    assert [column.name for column in read_sheet(path).columns] == ["lr", "seed"]
