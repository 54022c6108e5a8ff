"""A column of ours becomes the user's when they make it so, and nothing typed in it is lost."""

import pytest

from tests.project import until


def reporting(decay):
    line = f'{{"step": 1, "val_loss": {{{{ n }}}}, "decay": {decay} }}'
    return f"command = '''echo '{line}' '''"


@pytest.fixture
def finished(local):
    local.write("n\n1\n", reporting(0.1))
    local.submit("--wait")
    until(lambda: not local.processes())
    return local


def test_what_is_typed_on_a_new_row_stays_and_a_copys_results_go(finished):
    header, first = finished.sheet.read_text().splitlines()
    typed = {"n": "2", "decay": "0.3", "train_loss": "9"}
    added = ",".join(typed.get(name, "") for name in header.split(","))
    finished.write(f"{header}\n{first}\n{added}\n{first}\n")
    finished.sweep("results")
    names = ("status", "decay", "sweep_decay", "train_loss", "val_loss")
    assert [tuple(map(line.get, names)) for line in finished.cells()] == [
        ("done", "0.1", "0.1", "", "1.0"),
        ("new", "0.3", "", "9", ""),
        ("new", "0.1", "", "", ""),
    ]


def test_a_column_that_a_script_comes_to_read_is_the_users(finished):
    finished.write("n,decay,step,idx\n1,0.25,2,0\n", reporting("{{ decay * step }}"))
    finished.submit("--stale", "--wait")
    [line] = finished.cells()
    assert (line["decay"], line["step"]) == ("0.25", "2")
    assert (line["sweep_decay"], line["sweep_step"]) == ("0.5", "1")


@pytest.mark.parametrize("column", ["status", "reason", "val_loss"])
def test_a_column_that_came_with_a_colleagues_old_copy_is_theirs(finished, column):
    finished.write(f"n,{column}\n1,approved\n")
    finished.sweep("results")
    finished.sweep("results")
    [line] = finished.cells()
    assert line[column] == "approved"
    assert f"sweep_{column}" in line
