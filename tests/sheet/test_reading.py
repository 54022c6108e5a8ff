import subprocess
import sys

import pytest

from orchestrator.model.errors import InputError
from orchestrator.sheet import canonical, read_sheet
from tests.public_data import public

CLEAN = "name,Learning Rate,batch\ncafé,0.0003,1024\n×,0.5,2048\n"
ROWS = [
    {"name": "café", "learning_rate": "0.0003", "batch": "1024"},
    {"name": "×", "learning_rate": "0.5", "batch": "2048"},
]


def rows(path):
    """What scripts would get, with ? for a cell that they would be refused."""
    return [
        {name: "?" if cell.problem else str(cell.value) for name, cell in line.cells.items()}
        for line in read_sheet(path).lines
    ]


def column(path, name):
    return [row.get(name) for row in rows(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_read_alike(saved, encoding, end):
    assert rows(saved(CLEAN.replace("\n", end), encoding=encoding)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "name;learning rate;BATCH\ncafé;3,00E-04;1.024\n×;0,5;2.048",
        'name,learning_rate,batch\ncafé,"0,0003",1.024\n×,"0,5",2.048\n',
        '"name","learning_rate","batch"\n"café","3.00E-04","1,024"\n"×",".5","2048.0"\n',
        ",name,,learning_rate,batch\n0,café,,0.0003,1024\n,,,,\n\n1,×,a note,0.5,2048\n",
        "Scaling runs\n" + CLEAN,
        "Scaling runs,,\n,,\n" + CLEAN,
        "Scaling runs, March\n\n" + CLEAN,
        "Scaling runs, March\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Owner:,Ada\nBudget:,5000\n" + CLEAN,
        "Model,,\n" + CLEAN,
        CLEAN.replace("café", "-,(per step),[tokens]\ncafé"),
        CLEAN.replace("×", "name,Learning Rate,batch\n# the big one\n×"),
        CLEAN + "Total,,3072\n",
    ],
)
def test_a_sheet_as_people_save_it_reads_like_a_clean_one(saved, text):
    assert rows(saved(text)) == ROWS


def test_lines_are_numbered_as_a_spreadsheet_shows_them(saved):
    sheet = read_sheet(saved('Title\n\nlr,note\n1,"two\nlines"\n\n2,\n'))
    assert [line.number for line in sheet.lines] == [4, 6]
    assert sheet.lines[0].cells["note"].text == "two\nlines"
    assert list(sheet.lines[1].cells) == ["lr"]


def test_a_lone_command_column_keeps_its_commas_semicolons_and_quotes(saved):
    commands = ["python a.py --layers 1,2", "cd x; make | tee", '"$PYTHON" a.py', 'echo "a,b"']
    path = saved("\n".join(["Command", *commands, '"echo ""x"", y"']))
    assert column(path, "command") == [*commands, 'echo "x", y']


@pytest.mark.parametrize("notes", [["a; b"], ["it's; $HOME", "x; y"], ["a, b", "plain"]])
def test_a_lone_column_of_text_keeps_its_separators(saved, notes):
    assert column(saved("\n".join(["note", *notes])), "note") == notes


def test_a_lone_column_may_have_decimal_commas(saved):
    assert column(saved("lr\n0,001\n0,5\n"), "lr") == ["0.001", "0.5"]


def test_semicolons_in_commands_do_not_become_the_separator(saved):
    path = saved("name,command\na,cd x; make; make test\nb,cd y; make; make test\n")
    assert column(path, "name") == ["a", "b"]


def test_a_list_of_devices_is_not_a_decimal(saved):
    assert column(saved('devices,seed\n"0,1",1\n"2,3",2\n'), "devices") == ["0,1", "2,3"]


@pytest.mark.parametrize("text", ["a;b\n1.024;7\n", "a;b\n1.024;0,5\n3;0,25\n4;0.5\n"])
def test_a_number_that_the_sheet_does_not_settle_is_not_guessed(saved, text):
    assert "1.024 could be 1.024 or 1024" in read_sheet(saved(text)).lines[0].cells["a"].problem


def test_among_words_a_number_stays_as_typed(saved):
    assert column(saved("version\n1.10\nmain\n12e34\n"), "version") == ["1.10", "main", "12e34"]


def test_a_stand_in_leaves_its_column_numeric(saved):
    assert column(saved("steps\n1.00E+05\nTBD\n#REF!\n"), "steps") == ["100000", "TBD", "?"]


@pytest.mark.parametrize("word", ["TBD", "ask Ada"])
def test_a_word_in_a_column_does_not_change_the_other_cells_fingerprints(saved, word):
    sheet = read_sheet(saved(f"a;b\n1,00E+05;x\n0,50;x\n1.024;x\n{word};x\n"))
    forms = [canonical(line.cells["a"].value) for line in sheet.lines]
    assert forms == ["100000", "0.5", "1024", word]


@pytest.mark.parametrize("text", ["#REF!", "#DIV/0!", "#N/A", "#BEZUG!", "#####", "=A2*2"])
def test_a_broken_formula_is_a_problem_of_its_cell_alone(saved, text):
    path = saved(f"a,b,colour\n1,{text},#FAEBDD\n")
    assert rows(path) == [{"a": "1", "b": "?", "colour": "#FAEBDD"}]
    assert text in read_sheet(path).lines[0].cells["b"].problem


def test_two_headers_with_one_name_are_not_confused(saved):
    first, second = read_sheet(saved("LR,seed,lr\n1,2,3\n,2,3\n")).lines
    assert 'A ("LR") and C ("lr")' in first.cells["lr"].problem
    assert second.cells["lr"].problem
    assert not first.cells["seed"].problem


def test_an_unquoted_comma_does_not_shift_values_silently(saved):
    path = saved("batch,opt\n512,adam\n1,024,adam\n256,adam, then sgd\n")
    assert rows(path)[1:] == [{"batch": "?", "opt": "?"}, {"batch": "256", "opt": "?"}]


def test_a_note_past_the_last_column_is_left_alone(saved):
    assert column(saved("lr,seed\n0.1,1\n0.2,2,try again\n"), "seed") == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n,,\n", "it is empty"),
        ("1,2\n3,4\n", "line 1 holds values, not column names"),
        ('a,b\n1,"oops\n2,"fine"\n', "line 2, column B: a quote opens and never closes"),
        (b"a,b\n1,\0\0\0", "not text"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old .xls workbook"),
        (b"PK\x03\x04 cut off", "not a complete Excel workbook"),
        pytest.param("a\n" + "1\n" * 100_001, "more than 100,000 rows", id="rows"),
        pytest.param("a," * 1001, "more than 1,000 columns", id="columns"),
    ],
)
def test_an_unusable_file_is_refused_by_name_with_the_cause(saved, content, message):
    with pytest.raises(InputError, match=f"runs.csv: .*{message}"):
        read_sheet(saved(content))


def test_an_outsize_file_is_refused_unread(saved):
    path = saved("a\n")
    with path.open("ab") as file:
        file.truncate(2**36)
    with pytest.raises(InputError, match="larger than 64 MB"):
        read_sheet(path)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_sheet(tmp_path / "gone.csv")


def test_a_plain_csv_needs_no_heavy_import(saved):
    script = (
        "import sys, pathlib; from orchestrator.sheet import read_sheet;"
        "read_sheet(pathlib.Path(sys.argv[1]));"
        "assert not {'lxml', 'openpyxl', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, saved("a,b\n1,2\n")], check=True)


def test_the_bigcode_sheet_gives_what_megatron_accepts():
    table = rows(public("tables/bigcode_sheet.csv"))
    assert len(table) == 116
    assert (table[0]["compute"], table[0]["learning_rate"]) == (str(3 * 10**18), "0.0003")


def test_a_research_groups_working_sheet_loads():
    sheet = read_sheet(public("tables/misfitting_spreadsheet.csv"))
    first = sheet.lines[0].cells
    assert (first["params"].value, str(first["params"].value)) == (12_000_000, "12M")
    assert sheet.lines[2].cells["avg_train_loss"].value == 5.166
    broken = [cell for line in sheet.lines for cell in line.cells.values() if cell.text == "#REF!"]
    assert broken
    assert all(cell.problem for cell in broken)


def test_a_row_that_is_commented_out_and_an_average_are_not_runs(saved):
    sheet = read_sheet(saved("lr,seed\n0.1,1\n# 0.2,2\n#0.3,3\n#4,4\nAverage,2.5\n"))
    assert [line.number for line in sheet.lines] == [2, 5]
