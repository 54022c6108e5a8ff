"""Which changes of a number's spelling are edits."""

import pytest

from orchestrator.plan.rows import Plan

AS_A_NUMBER = 'command = "echo {{ x }}"'
IN_A_PATH = 'command = "echo {{ data }}"\n[values]\ndata = "data/v{{ x }}"'


def test_inputs_hold_what_released_versions_stored(sweep):
    config = """command = "echo {{ name }} {{ names }} {{ args | flags }}"
[values]
name = "v{{ a }}-{{ b }}-{{ c }}"
names = ["{{ name }}/x", "{{ a | text }}x", "{{ 'v' ~ b }}"]
[args]
bias = "{{ d | switch }}"
"""
    study = sweep('a,b,c,d\n1.10,2.0,"128,256",FALSE\n', config)
    inputs = Plan.load(study.sheet, None).rows[0].inputs
    assert (inputs["a"], inputs["c"], inputs["args.bias"]) == ("1.1", "128256", "false")
    assert inputs["name"] == "v1.1-2-128256"
    assert inputs["names"] == "[v1.1-2-128256/x, 1.10x, v2]"


def test_a_parents_value_is_compared_by_its_number_too(sweep):
    config = """command = "echo {{ data }}"
values.data = "v{{ parent.x if parent else x }}"
branch.parent = "{{ trunk }}"
"""
    branch = Plan.load(sweep("x,trunk\n1.10,\n2,0\n", config).sheet, None).rows[1]
    assert (branch.scope["data"], branch.inputs["data"]) == ("v1.10", "v1.1")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("config", "edits"),
    [
        (AS_A_NUMBER, {"2.50 2.5": False, "007 7": False, "1.1 1.10": True, "8 08": True}),
        (IN_A_PATH, {"0.0010 1e-3": False, "0.2 0.20": False, "3.0 3": False, "1.10 1.1": True}),
    ],
)
def test_saving_is_no_edit_and_another_version_is_one(local, config, edits):
    before, after = zip(*map(str.split, edits), strict=True)
    local.write("x\n" + "\n".join(before) + "\n", config)
    local.submit("--wait")
    local.write("x,idx\n" + "".join(f"{text},{idx}\n" for idx, text in enumerate(after)))
    assert [row["stale"] for row in local.rows()] == list(edits.values())
    said = local.submit("--dry-run").stdout
    shown = {pair: f"x {pair.replace(' ', ' → ')}" in said for pair in edits}
    assert shown == edits


@pytest.mark.processes
def test_a_copied_row_with_another_zero_is_a_row_of_its_own(local):
    local.write("x\n1.1\n", IN_A_PATH)
    local.submit("--wait")
    local.write("x,idx\n1.10,0\n1.1,0\n")
    local.submit("--wait")
    assert [(line["x"], line["idx"]) for line in local.cells()] == [("1.10", "1"), ("1.1", "0")]
    assert "data/v1.1\n" in local.log(0) and "data/v1.10\n" in local.log(1)
    assert "1.10" in local.sweep("results").stdout
