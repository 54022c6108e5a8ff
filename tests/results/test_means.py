"""`results --by`, and how a table for a paper is rounded."""

import json

import pytest

from orchestrator import Sweep
from orchestrator.results.rounding import rounded_columns

CONFIG = """
env.SIZE = "{{ size }}"
command = '''echo '{"step": 1, "val_loss": 2.{{ seed }}{{ wd }}, "acc": 0.{{ seed }}}' '''
after.eval.command = '''test {{ seed }} != 4 && echo '{"arc": {{ seed }}.5}' '''
"""


def test_means_cover_metrics_and_scores_and_say_what_else_the_rows_differ_in(local):
    local.write("size,wd,seed\n1,0,1\n1,0,2\n1,0,4\n2,0,1\n2,5,1\n", CONFIG)
    local.submit("--wait", code=1)
    done = local.sweep("results", "--by", "size", "--json")
    seeds, unlike = json.loads(done.stdout)["rows"]
    assert (seeds["count"], seeds["acc_mean"]) == (3, pytest.approx(0.7 / 3))
    assert (seeds["eval_arc_mean"], seeds["eval_arc_count"]) == (2, 2)
    assert seeds["eval_arc_std"] == pytest.approx(0.5**0.5) and "acc_count" not in seeds
    assert (seeds["also_differ_in"], unlike["also_differ_in"], unlike["acc_std"]) == (None, "wd", 0)
    assert "also differ in wd" in done.stderr
    assert "also_differ_in" not in Sweep(local.sheet).results(by="size", pool="wd")
    flags = "--by", "size,wd", "--columns", "wd,val_loss", "--sort", "-val_loss"
    assert "differ" not in local.sweep("results", *flags, "-o", "t.tex").stderr
    assert (local.folder / "t.tex").read_text().splitlines()[2:6] == [
        r"wd & val\_loss \\",
        r"\hline",
        r"0 & 2.23 $\pm$ 0.15 \\",
        r"5 & 2.15 \\",
    ]
    local.sweep("results", "--by", "size", "--pool", "wd", "-o", "t.md")
    assert (local.folder / "t.md").read_text().splitlines()[::2] == [
        "| size | val_loss | count | acc | eval_arc | eval_arc_count |",
        "| 1 | 2.233 ± 0.153 | 3 | 0.233 ± 0.153 | 2.00 ± 0.71 | 2 |",
    ]


def spelt(values, measured):
    cells = rounded_columns([{"x": value} for value in values], measured)["x"]
    return [getattr(cell, "value", cell) for cell in cells]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2.23333333, 3.0, None, "nan"], ["2.233", "3.000", None, "nan"]),
        ([2.50012, 2.50031], ["2.50012", "2.50031"]),
        ([123456.789, 98765.4], ["123457", "98765"]),
        ([1000.0, 20, 0], ["1000", "20", "0"]),
        ([2.9999e-5, 0.0], ["3e-5", "0"]),
        ([2.5, 2.75, 1.2345678e12], ["2.500", "2.750", "1.235e12"]),
        ([-0.51234, 12.3, 14.1], ["-0.51", "12.30", "14.10"]),
    ],
)
def test_a_column_of_figures_has_one_number_of_decimals(values, expected):
    assert spelt(values, {"x"}) == expected


def test_settings_stay_distinct_and_whole_numbers_stay_whole():
    values = [0.1 + 0.2, 3e-05, 3 * 10**19, 124439808, 4096, True]
    assert spelt(values, ()) == ["0.3", "3e-5", "3e19", "124439808", "4096", True]
    assert spelt([0.9999999, 0.99999999], ()) == ["0.9999999", "0.99999999"]
