"""Pruning and forecasts, through the real command."""

import json
import sys
from pathlib import Path

import pytest

from tests.project import on_every_backend, until

LEARNER = f"{sys.executable} -S {Path(__file__).parents[1] / 'learner.py'}"
PRUNE = '[prune]\nby = ["size"]\nover = "lr"\n'


def study(project, rows, config=PRUNE, flags=""):
    command = f"{LEARNER} --level {{{{ level }}}} --hold {{{{ hold }}}} {flags}"
    top = f'command = "{command}"\nlocal.jobs = 4\nslurm.keeper_every = "5s"\n'
    project.write("size,lr,level,hold\n" + rows, top + config)


def stored(project, name="state.json"):
    return json.loads((project.folder / ".sweep/s" / name).read_text())


@pytest.mark.slow
@on_every_backend
def test_a_beaten_row_saves_is_no_failure_and_is_left_alone_after_a_retry(backend, request):
    project = request.getfixturevalue(backend)
    study(project, "1,1e-3,3.2,80\n1,2e-3,3,-1\n", PRUNE + '[after.eval]\ncommand = "true"\n')
    assert "differ in hold, level" in " ".join(project.submit("--wait").stderr.split())
    row = project.row()
    assert (row["status"], row["reason"], row["beaten_by"]) == ("cancelled", "pruned", 1)
    assert "beaten by row 1, whose validation loss" in project.sweep("show", 0).stdout
    screen = project.sweep("status").stdout
    assert "Pruned: 1 row" in screen and "Needs you" not in screen and "waiting" not in screen
    assert project.cells()[0]["reason"] == "pruned"
    until((project.folder / "runs/s/idx_0-run1/saved").exists)
    project.sweep("retry", 0)
    project.wait_for(status="running", attempts=2)
    project.submit()
    assert project.row()["status"] == "running"
    (project.folder / "go").touch()
    project.submit("--wait")
    assert project.row()["stages"]["eval"]["status"] == "done"
    assert project.history()[1]["first_step"] == 81
    assert len(stored(project, "attempts/idx_0-run1/curve")["val"]) == 20


@pytest.mark.slow
def test_training_losses_in_metric_files_serve_and_a_stale_row_is_left_alone(local):
    config = '[logs]\nfiles = ["metrics.jsonl"]\n'
    study(local, "1,1,3.2,80\n1,2,3.1,80\n1,4,3,80\n", config, "--file")
    local.submit()
    until(lambda: all(row["step"] == 80 for row in local.rows()))
    local.sheet.write_text(local.sheet.read_text().replace("3.1,80", "3.15,80"))
    with (local.folder / "s.toml").open("a") as file:
        file.write(PRUNE)
    local.submit()
    assert "row 2, whose training loss" in local.wait_for(reason="pruned")["error"]
    assert local.row(1)["status"] == "running"


@pytest.mark.slow
def test_a_running_row_gets_a_forecast_without_prune(local):
    study(local, "1,1,3.25,100\n" + "".join(f"1,1,3.{n},-1\n" for n in range(6)), config="")
    local.submit()
    forecast = until(lambda: local.row()["forecast"])
    assert forecast["low"] <= 3.35 + 10 / 209 <= forecast["high"] < 3.45
    assert "forecast" in local.sweep("status").stdout
    assert "ends at 3.39" in local.sweep("show", 0).stdout
    assert local.row(1)["forecast"] is None


@pytest.mark.parametrize(
    ("table", "code", "said"),
    [
        ('by = ["size"]', 2, "needs a learning rate"),
        ('over = "lrr"', 2, "over names 'lrr', which is no column"),
        ('over = "lr"\nby = ["sise"]', 2, "by names 'sise'"),
        ('over = "lr"\nby = ["LR"]', 2, "both `by` and `over`"),
        ('over = "lr"\npool = "sise"', 2, "pool names 'sise'"),
        ('over = "lr"\nby = ["size"]\npool = ["size"]', 2, "both `by` and `pool`"),
        ('over = "size"', 2, "needs a number in size, not 'big'"),
        ('over = "lr"\nby = ["level"]', 0, "will stop nothing"),
    ],
)
def test_submit_says_what_is_wrong_with_the_table(local, table, code, said):
    study(local, "big,1,3,-1\nbig,2,4,-1\n", f"[prune]\n{table}\n")
    assert said in " ".join(local.submit("--dry-run", code=code).stderr.split())
