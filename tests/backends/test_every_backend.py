"""Promises that hold on every backend. More, marked alike, are beside the features they test."""

import json

import pytest

from tests.project import STAND_IN, on_every_backend, until

CAP = "local.jobs = 1\nslurm.max_queued = 3\nkubernetes.max_queued = 3\n"


@pytest.fixture
def project(backend, request):
    project = request.getfixturevalue(backend)
    project.env["CUDA_VISIBLE_DEVICES"] = "0,1" if backend == "local" else ""
    return project


@on_every_backend
def test_a_running_row_can_be_followed_and_entered(project):
    project.trains(1, "--hold-at 2", '[env]\nWORD = "ours"')
    project.submit()
    project.wait_for(step=2)
    assert "still here" in project.sweep("tail", 0).stdout
    inside = project.sweep("shell", 0, "--", "bash", "-c", "echo $WORD $PWD; exit 7", code=7)
    assert inside.stdout == f"ours {project.folder}\n"
    with project.start("tail", 0, "-f") as tail:
        (project.folder / "go").touch()
        assert '"val_loss": 2.0' in tail.communicate(timeout=120)[0]


@pytest.mark.slow
@on_every_backend
def test_under_a_cap_rows_run_one_by_one_and_an_edit_reaches_the_one_that_waits(project):
    command = f"echo has $SWEEP_GPUS_PER_NODE; {STAND_IN} --hold-at 2 --loss {{{{ level }}}}"
    project.write("level,gpus\n3,1\n4,1\n5,1\n", f"command = '{command}'\ntuning = ['gpus']\n{CAP}")
    project.submit()
    project.wait_for(step=2)
    assert [row["attempts"] for row in project.rows()] == [1, 0, 0]
    project.sheet.write_text(project.sheet.read_text().replace("4,1", "4,2").replace("5,1", "6,1"))
    project.submit("--stale")
    (project.folder / "go").touch()
    until(lambda: [line["val_loss"] for line in project.cells()] == ["3.0", "4.0", "6.0"], 240)
    assert "has 2" in project.log(1)


@pytest.mark.slow
@on_every_backend
def test_the_budget_holds_back_the_rows_that_would_pass_it_until_it_is_raised(project):
    config = 'resources.gpus = 1\nresources.time = "1h"\nbudget_gpu_hours = '
    project.trains(2, "--hold-at 2", f"{config}1.5")
    project.submit()
    project.wait_for(step=2)
    assert project.row(1)["note"] == "it would pass budget_gpu_hours"
    project.trains(2, "--hold-at 2", f"{config}3")
    project.submit()
    project.wait_for(1, step=2)
    (project.folder / "go").touch()
    assert {line["status"] for line in project.wait_for_sheet()} == {"done"}
    assert json.loads(project.sweep("status", "--json").stdout)["spend"]["billed"] > 0


@pytest.mark.slow
@on_every_backend
def test_a_row_that_exits_0_short_of_its_target_continues_and_one_that_crashes_fails(project):
    command = f"python -c '1 / {{{{ n }}}}' && {STAND_IN} --steps 4 --quit-after 2"
    project.write("n\n0\n1\n", f'command = "{command}"')
    project.submit()
    ends = [(line["status"], line["attempts"]) for line in project.wait_for_sheet(240)]
    assert ends == [("failed", "1"), ("done", "2")]
    assert "ZeroDivisionError" in project.row()["error"]
