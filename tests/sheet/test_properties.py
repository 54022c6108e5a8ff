"""Generated sheets, written by the csv module and openpyxl, and checked by them afterwards."""

import contextlib
import csv
import io
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.model.errors import InputError
from orchestrator.sheet import canonical, column_name, parse_value, read_sheet, write_back

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

HEADER = ["Learning Rate", "steps", "note"]
notes = st.text("ab é×,;\t|\"'\n=", max_size=12).map(lambda text: f"n{text}".strip())
rates = st.integers(1, 99).map(lambda digits: digits / 10**5)
tables = st.lists(st.tuples(rates, st.integers(0, 10**12), notes), min_size=1, max_size=5)
results = st.one_of(st.integers(-9, 10**9), st.floats(0, 20), notes)
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t"),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
titles = st.sampled_from([[], [["Scaling runs"]], [["Scaling runs, March"], []]])


@contextlib.contextmanager
def scratch(name):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


def forms(path):
    return [[canonical(c.value) for c in line.cells.values()] for line in read_sheet(path).lines]


def check_round_trip(path, table, result):
    def merge(sheet):
        return {line.number: {"result": result} for line in sheet.lines}

    expected = [[canonical(value) for value in row] for row in table]
    assert forms(path) == expected
    write_back(path, merge, path.with_name("first"))
    assert forms(path) == [[*row, canonical(result)] for row in expected]
    write_back(path, merge, path.with_name("second"))
    assert not path.with_name("second").exists()


@seeded
@given(tables, dialects, encodings, titles, st.sampled_from(".,"), results)
def test_any_csv_reads_right_and_keeps_its_cells(table, dialect, encoding, title, mark, result):
    rows = [[f"{rate:.2E}".replace(".", mark), str(steps), note] for rate, steps, note in table]
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([*title, HEADER, *rows])
    with scratch("runs.csv") as path:
        path.write_bytes(text.getvalue().encode(encoding))
        check_round_trip(path, table, result)
        with path.open(encoding=encoding, newline="") as file:
            assert [row[:3] for row in csv.reader(file, **dialect)] == [*title, HEADER, *rows]


@settings(seeded, max_examples=25)
@given(tables, titles, results)
def test_any_workbook_reads_right_and_keeps_its_cells(table, title, result):
    book = openpyxl.Workbook()
    for row in [*title, HEADER, *table]:
        book.active.append(row)
    with scratch("runs.xlsx") as path:
        book.save(path)
        check_round_trip(path, table, result)
        tab = openpyxl.load_workbook(path).active
        assert list(tab.iter_rows(len(title) + 2, max_col=3, values_only=True)) == table


@settings(seeded, max_examples=300)
@given(st.one_of(st.binary(max_size=40), st.text('a1,;\t"\r\n .=#e-', max_size=40).map(str.encode)))
def test_any_bytes_give_a_sheet_or_a_message(data):
    with scratch("runs.csv") as path, contextlib.suppress(InputError):
        path.write_bytes(data)
        read_sheet(path)


@seeded
@given(st.one_of(st.integers(-(10**30), 10**30), st.floats(-1e30, 1e30)))
def test_a_number_and_its_text_have_one_canonical_form(number):
    assert canonical(parse_value(str(number))) == canonical(number)


@pytest.mark.thorough
@seeded
@given(st.text())
def test_any_header_gives_an_identifier(header):
    assert column_name(header).isidentifier()


@pytest.mark.thorough
@settings(seeded, max_examples=300)
@given(st.sampled_from(["a,b\n", "command\n"]), st.text('a1,"\r\n ', max_size=20))
def test_adding_a_column_to_any_text_loses_no_character(header, body):
    with scratch("runs.csv") as path, contextlib.suppress(InputError):
        path.write_bytes(f"{header}x\n{body}".encode())
        before = forms(path)
        write_back(path, lambda sheet: {2: {"idx": None}}, path.with_name("backup"))
        assert forms(path) == before
        remaining = iter(path.read_bytes().decode())
        assert all(character in remaining for character in body)
