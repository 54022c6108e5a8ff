"""Every row is a row, the header is the header, and both stay so after write-back."""

import pytest

from orchestrator.model.errors import InputError
from orchestrator.sheet import read_sheet
from tests.sheet.test_workbooks import RUNS, rewrite, workbook

ALL_ROWS = [
    "pooling,lr\nMax,0.1\nAverage,0.1\nCLS,0.1\n",
    "pooling,lr\nMax,0.1\nCLS,0.1\nAverage,0.1\n",
    "pooling,lr\nAverage,0.1\nMax,0.2\n",
    "pooling,lr\nMax,0.1\nMin,0.3\nAverage,0.2\nCLS,0.4\n",
    "pooling,seed\nMax,1\nMax,2\nAverage,1\nAverage,2\n",
    "pooling,seed\nMax,1\nCLS,2\nAverage,3\n",
    "pooling,lr,k\nMax,0.1,3\nAverage,0.2,\n",
    "pool,lr\n2,0.1\n4,0.1\nAverage,0.1\n",
    "pooling\nMax\nAverage\nTotal\n",
    "reduction,lr\nMean,0.1\nNone,0.2\nTotal,0.5\n",
    "note,pooling,lr\nx,Max,0.1\n,Average,0.3\n",
    "aug\n(none)\nflip\n-\n*\n[]\n",
    "aug,norm\n(none),-\nflip,layer\n-,-\n[crop],(rms)\n",
    "warmup,decay\n(default),(none)\n100,0.1\n-,-\n",
    "dropout,aug\n-,-\n0.1,flip\n",
    "warmup,decay\n-,-\n100,0.1\n",
    "colour,n\n#1e90ff,1\n#1e3,2\n#fff,3\nred,4\n",
    "model,lr\nmodel,\nbig,0.1\n",
    "sort_by,lr\nidx,0.1\nname,0.2\n",
    "sort_by,opt\nidx,adam\nname,sgd\n",
    "sort_by,group_by\nname,size\nidx,status\n",
    "sort_by\nsweep_idx\nIDX\n",
    "mode\ncommand\nchat\n",
    "Model Name,Peak Rate,Steps\nbase,default,auto\nbig,0.1,100\n",
]
SKIPS = [
    ("name,batch\na,100\nb,200\nTotal,300\n", {4: "summary"}),
    ("name,batch\na,100\nb,200\nTotal,300\nAverage,150\n", {4: "summary", 5: "summary"}),
    ("name;loss\na;3,1\nb;3,2\nc;3,25\nAverage;3,18\n", {5: "summary"}),
    ("name,lr,batch\na,0.1,100\nTotal,,999\n", {3: "summary"}),
    ("lr,batch\n0.1,100\nSubtotal,100\n0.2,5\nTotal:,1\n", {3: "summary", 5: "summary"}),
    ("name,batch\na,100\nTotal,=SUM(B2:B2)\n", {3: "summary"}),
    ("lr,seed\n0.1,1\n# 0.2,2\n#0.3,3\n", {3: "comment", 4: "comment"}),
    ("lr,seed\n0.1,1\nlr,seed\n0.2,2\n", {3: "repeated_header"}),
    ("lr\n0.1\nlr\n0.2\n", {3: "repeated_header"}),
    ("lr,wait\n---,:---:\n-,(ms)\n0.1,1\n", {2: "rule", 3: "units"}),
    ("name,lr,batch\n,-,-\na,0.1,64\n", {2: "units"}),
    ("Scaling study,March,draft\nn,lr,seed\n1,0.1,1\n", {1: "title"}),
    ("Scaling study,March\nn,lr,seed\n1,0.1,1\n", {1: "title"}),
    ("Scaling study,March,draft,v2\nn,lr,seed\n1,0.1,1\n", {1: "title"}),
    ("Scaling,March\nidx,n\n7,1\n", {1: "title"}),
    ("Scaling,March\nopt,decay,idx\nadam,cosine\n", {1: "title"}),
    ("Study,2024\nn,lr,idx\n1,0.1\n", {1: "title"}),
    ("Runs\ncommand\npython a.py\n", {1: "title"}),
]


def layout(path):
    sheet = read_sheet(path)
    skipped = {each.line: each.reason for each in sheet.skipped}
    return sheet.header_line, [line.number for line in sheet.lines], skipped


@pytest.mark.parametrize(("text", "skipped"), [(text, {}) for text in ALL_ROWS] + SKIPS)
@pytest.mark.parametrize("results", [{}, {"status": "done", "attempts": 1, "val_loss": 2.5}])
def test_only_what_is_plainly_no_run_is_skipped_before_and_after_write_back(
    saved, edit, text, skipped, results
):
    path = saved(text)
    header, *rows = (n for n in range(1, text.count("\n") + 1) if n not in skipped)
    assert layout(path) == (header, rows, skipped)
    edit(path, {number: {"idx": idx, **results} for idx, number in enumerate(rows)})
    assert layout(path) == (header, rows, skipped)


@pytest.mark.parametrize("line", ["Total,300", "name,batch", "---,---"])
def test_a_note_at_its_right_makes_a_line_a_row(saved, line):
    assert layout(saved(f"name,batch\na,100\nb,200\n{line},run this\n")) == (1, [2, 3, 4], {})


def test_an_idx_column_makes_the_first_line_the_header_again(saved):
    assert layout(saved("Batch Size,Max Steps,idx\nsmall,long\n32,100\n")) == (1, [2, 3], {})


def test_a_title_that_could_be_the_header_leaves_a_rival(saved):
    sheet = read_sheet(saved("Scaling,March\nn,lr\n1,0.1\n"))
    assert (sheet.header_line, sheet.rival_header) == (1, 2)


def test_a_workbooks_footer_is_named_and_a_run_with_such_a_formula_is_kept(tmp_path):
    path = tmp_path / "runs.xlsx"
    workbook([*RUNS, ["=MAX(A2:A3)", 3], ["mean", "=AVERAGE(B2:B4)"]]).save(path)
    assert layout(path) == (1, [2, 3, 4], {5: "summary_formula"})


@pytest.mark.parametrize("flag", ["--encoding=latin1", "charset=cp1252", "# coding: utf-16"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["café", "×±§¶ – €"])
def test_a_cell_that_names_an_encoding_is_only_a_cell(saved, edit, flag, encoding, word):
    path = saved(f"name,flag\n{word},{flag}\n", encoding=encoding)
    assert read_sheet(path).lines[0].cells["name"].text == word
    edit(path, {2: {"idx": 0}})
    assert path.read_bytes() == f"name,flag,idx\n{word},{flag},0\n".encode(encoding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filler", "limit"),
    [
        *(
            (blank, "1,100,000 lines")
            for blank in ["\n", "\r", "\r\n", " \t\n", ",,\n", '""," "\n']
        ),
        *((cell, "1,000 columns") for cell in [",", '"",']),
    ],
)
def test_sixty_megabytes_of_nothing_are_refused(saved, filler, limit):
    with pytest.raises(InputError, match=f"more than {limit}"):
        read_sheet(saved("lr,seed\n0.1,1\n" + filler * (60_000_000 // len(filler))))


@pytest.mark.slow
def test_the_million_empty_lines_that_excel_can_save_are_read(saved):
    assert layout(saved("lr,seed\n0.1,1\n" + ",\n" * 1_048_574)) == (1, [2], {})


@pytest.mark.parametrize("empty", [b"<row/>", b"<row><c></c></row>"])
def test_a_workbook_of_empty_rows_is_refused(tmp_path, empty):
    path = tmp_path / "runs.xlsx"
    workbook(RUNS).save(path)
    rewrite(path, rb"</sheetData>", empty * 2_100_000 + b"</sheetData>")
    with pytest.raises(InputError, match="more than 2,000,000 empty rows and cells"):
        read_sheet(path)


@pytest.mark.parametrize(
    ("rest", "refused"),
    [
        ("\nSGD,,\nmomentum,lr,score\n0.9,0.1,0.6\n", [5, 6, 7]),
        ("\nwidth,depth\n64,2\n", [5, 6]),
        ("beta,lr\n0.9,0.1\n", [4, 5]),
        ("\nLR,optimizer\n0.1,sgd\n", [5, 6]),
        ("\nSGD,,\n0.1,0.9,0.6\n", [5]),
        ("SGD,,\nlr,beta,score\n0.1,0.9,0.6\n", [4]),
        ("\n0.1,0.9,0.6\n", []),
        ("\ncosine,0.9,\n0.1,0.9,0.6\n", []),
        ("\nauto,auto,\n0.1,0.9,0.6\n", []),
    ],
)
def test_a_second_table_or_a_heading_is_never_given_to_a_script(saved, rest, refused):
    sheet = read_sheet(saved("lr,beta,score\n0.001,0.9,0.7\n0.003,0.9,0.8\n" + rest))
    assert [line.number for line in sheet.lines if line.cells["lr"].problem] == refused


def test_a_second_table_is_still_refused_once_its_lines_have_indexes(saved):
    sheet = read_sheet(saved("lr,beta,idx\n0.1,0.9,0\n\nSGD,,1\nmomentum,lr,2\n0.9,0.1,3\n"))
    assert [line.number for line in sheet.lines if line.cells["lr"].problem] == [4, 5, 6]
