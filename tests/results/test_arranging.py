"""`results --columns` and `--sort`, and tables for a paper."""

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.model.errors import InputError
from orchestrator.results.markup import latex, markdown

SHEET = "seed,Model Size,time,width\n7,1.3B,10h,3\n7,,2h,1\n7,900M,2h,2\n"


@pytest.fixture
def made(sweep):
    return sweep(SHEET, "command = 'true {{ width }}'")


def results(*flags, code=0):
    done = CliRunner().invoke(main, ["results", "--sheet", "s.csv", *flags])
    assert done.exit_code == code, done.output
    return [line.split() for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("sort", "order"),
    [("Model Size", [2, 0, 1]), ("-model_size", [0, 2, 1]), ("time,-width", [2, 1, 0])],
)
def test_rows_are_sorted_by_value_with_empty_cells_last(made, sort, order):
    assert made.records(sort=sort, columns="idx") == [{"idx": idx} for idx in order]
    assert [int(line[0]) for line in results("--sort", sort)[1:]] == order


def test_columns_are_chosen_on_the_screen_and_in_groups(made):
    assert results("--columns", "width,model_size", "--sort", "-width")[:2] == [
        ["width", "model_size"],
        ["3", "1.3B"],
    ]
    assert made.results(by="width", sort=["width"], columns=["width"]).to_dict("list") == {
        "width": [1, 2, 3]
    }
    with pytest.raises(InputError, match="Did you mean 'width'"):
        made.results(columns="widht")
    results("--curves", "--sort", "step", code=2)


def test_columns_that_differ_come_first(made, tmp_path):
    assert results()[0][:4] == ["idx", "model_size", "time", "width"]
    results("-o", "t.md")
    assert (tmp_path / "t.md").read_text().startswith("| idx | model_size | time | width | seed |")


def test_text_stays_text_in_markdown_and_latex():
    rows = [["[a](b) | <i>_x_</i>\n`c`", 0.5], [r"\input{x} 5% --a ~^$&#", None]]
    assert markdown(["my_note", "n"], rows).splitlines()[:3] == [
        "| my_note | n |",
        "| --- | --: |",
        r"| \[a\](b) \| \<i\>\_x\_\</i\> \`c\` | 0.5 |",
    ]
    lines = latex(["my_note", "n"], rows).splitlines()
    assert (lines[0], lines[2], lines[4][:3]) == (r"\begin{tabular}{lr}", r"my\_note & n \\", "{[}")
    assert lines[5] == (
        r"\textbackslash{}input\{x\} 5\% -{}-a \textasciitilde{}\textasciicircum{}\$\&\# &  \\"
    )
