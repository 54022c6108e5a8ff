"""`submit` says what it assumed about the sheet's lines."""

import json

import pytest

CONFIG = "command = 'echo {{ n }}'"


def test_submit_names_each_line_that_it_passes_over_and_the_header(local):
    local.write("Scaling study,March,draft\nn,lr,seed\n1,0.1,1\n# 2,0.1,1\nTotal,,9\n", CONFIG)
    screen = local.submit("--dry-run").stdout
    assert "Line 2 was taken for the header. To choose another" in screen
    assert "skipped  line 5: Total, 9\n         It sums up the rows above. To run it," in screen
    report = json.loads(local.submit("--json", "--wait").stdout)
    assert (report["started"], report["header_line"]) == ([0], 2)
    passed_over = {each["line"]: each["reason"] for each in report["passed_over"]}
    assert passed_over == {1: "title", 4: "comment", 5: "summary"}


def test_many_skipped_lines_are_named_by_number(local):
    local.write("n\n1\n" + "# later\n" * 30, CONFIG)
    assert "also 8-32" in local.submit("--dry-run").stdout


@pytest.mark.parametrize("row", ["1,0.1", "small,high"])
def test_a_title_taken_for_the_header_is_named_as_the_cause(local, row):
    local.write(f"Scaling,March\nn,lr\n{row}\n", CONFIG)
    assert "If line 2 is the header" in local.submit("--dry-run", code=2).stderr
    local.write(f"Scaling,March\nn,lr,idx\n{row}\n")
    assert "would submit 1 row" in local.submit("--dry-run").stdout
