import openpyxl
import pytest

from orchestrator.model.errors import InputError
from orchestrator.sheet import read_sheet, write_table


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".XLSX"])
def test_an_exported_table_reads_back(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    rows = [[0, -2.5, 'café, "x"\ty'], [3 * 10**19, float("nan"), None]]
    write_table(path, ["idx", "loss", "note"], rows)
    values = [[cell.value for cell in line.cells.values()] for line in read_sheet(path).lines]
    assert values == [rows[0], [3 * 10**19]]


def test_exported_text_is_never_a_formula(tmp_path):
    for name in ("out.csv", "out.xlsx"):
        write_table(tmp_path / name, ["reason"], [["=1+1"]])
    assert (tmp_path / "out.csv").read_text() == "reason\n'=1+1\n"
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


@pytest.mark.parametrize(
    ("name", "message"), [("out.ods", ".csv, .tsv or .xlsx"), ("no/out.csv", "cannot be written")]
)
def test_a_bad_destination_is_explained(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_table(tmp_path / name, ["a"], [])
