"""Which ends short of the target are done."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import orchestrator
from tests.frameworks.test_stops import LIGHTNING, TIME_LIMIT
from tests.project import until
from tests.results.test_reparse import outcomes, reparse, reported, run

REAL = f"{sys.executable} {Path(__file__).with_name('real_trainers.py')}"


def test_a_trainer_that_may_end_early_is_done_and_flagged(local):
    run(local, [reported(1, 40), reported(1, 100)], "may_end_early = true")
    assert [(r["status"], r["step"], r["attempts"], r["ended_early"]) for r in local.rows()] == [
        ("done", 40, 1, True),
        ("done", 100, 1, False),
    ]
    assert "row 0: done, but ended early" in local.sweep("status").stdout
    assert "ended_early" in local.sweep("results").stdout
    assert [line["ended_early"] for line in local.cells()] == ["yes", ""]
    exported = json.loads(local.sweep("results", "--json").stdout)["rows"]
    assert [row["ended_early"] for row in exported] == [True, False]


def test_a_trainer_that_may_end_early_continues_after_its_time_limit(local):
    first, second = reported(1, 40)[-1], reported(1, 60)[-1]
    (local.folder / "train.py").write_text(
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
        "is_first = os.environ['SWEEP_ATTEMPT'] == '1'\n"
        f"print({first!r} if is_first else {second!r}, flush=True)\n"
        "time.sleep(60 * is_first)\n"
    )
    local.write("time\n4s\n", "command = 'python train.py'\n[logs]\nmay_end_early = true")
    local.submit("--wait")
    assert (local.row()["attempts"], local.row()["step"]) == (2, 60)


@pytest.mark.slow
@pytest.mark.torch
def test_hugging_faces_early_stopping_is_done_in_one_attempt(local):
    command = f"{REAL} early_stopping {{{{ run_dir }}}}"
    sheet = f"command\n{command}\n{command} 1\n{command} >/dev/null 2>&1\n"
    local.write(sheet, '[logs]\nfiles = ["**/events.out.tfevents.*"]')
    local.submit("--wait")
    names = ("status", "attempts", "step", "total_steps", "ended_early", "val_loss")
    assert [tuple(row[name] for name in names) for row in local.rows()] == [
        ("done", 1, 40, 100, True, val_loss) for val_loss in (2.75, 2.5, 2.75)
    ]
    assert outcomes(local) == reparse(local)


def test_an_attempt_that_its_framework_interrupted_is_unfinished_with_no_target(local):
    run(local, [[*LIGHTNING, TIME_LIMIT]], "may_end_early = true")
    assert (local.row()["status"], local.row()["reason"]) == ("failed", "unfinished")
    assert "when Lightning's max_time stopped it" in local.row()["error"]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("how", "status", "ended_early", "cause"),
    [
        ("never", "done", False, ""),
        ("silent", "done", True, ""),
        ("verbose", "done", True, ""),
        ("max_time", "failed", False, "Lightning's max_time"),
        ("signal", "failed", False, "a signal to Lightning"),
    ],
)
def test_the_real_lightning_is_believed_on_why_it_stopped(local, how, status, ended_early, cause):
    command = f"{REAL} lightning_that_stops {{{{ run_dir }}}} {{{{ how }}}}"
    local.write(f"how\n{how}\n", f'command = "{command}"\n[retry]\nmax_stalls = 1')
    local.submit("--wait", code=None)
    row = local.row()
    assert (row["status"], row["ended_early"]) == (status, ended_early)
    assert cause in (row["error"] or "")
    assert cause or (row["step"], row["val_step"], row["val_loss"]) == (9, 9, 2.25)


@pytest.mark.parametrize("missing", ["agent.py", "watch.bash"])
def test_a_row_goes_on_if_a_reinstall_takes_a_file_of_sweep_as_it_starts(local, missing):
    package = local.folder / "site/orchestrator"
    shutil.copytree(Path(orchestrator.__file__).parent, package)
    local.env["PYTHONPATH"] = str(package.parent)
    content = (file := package / "runner" / missing).read_bytes()
    file.unlink()
    local.trains(1, config="[retry]\nmax_stalls = 50")
    local.submit()
    assert until(lambda: local.history(0) and local.history(0)[0]["reason"]) == "unfinished"
    file.write_bytes(content)
    assert local.wait_for_sheet()[0]["status"] == "done"


def test_a_row_goes_on_if_that_file_is_back_before_its_runner_looks(local):
    package = local.folder / "site/orchestrator"
    shutil.copytree(Path(orchestrator.__file__).parent, package)
    away = (file := package / "runner/watch.bash").rename(local.folder / "away")
    restore = local.folder / "restore.sh"
    restore.write_text(f"[[ -z $SWEEP_WATCH ]] || trap 'cp {away} {file}' EXIT\n")
    local.env |= {"PYTHONPATH": str(package.parent), "BASH_ENV": str(restore)}
    local.trains(1)
    local.submit()
    assert local.wait_for_sheet()[0]["status"] == "done"
    assert local.history(0)[0]["reason"] == "unfinished"
