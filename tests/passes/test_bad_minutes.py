"""A disk that is full, or a package that is away, for a while. The disks are really full."""

import os
import time

import pytest

from tests.project import STAND_IN, until

QUICK = '[slurm]\nkeeper_every = "3s"\n'


def reasons(project, idx=0):
    return [attempt["reason"] for attempt in project.history(idx)]


def test_a_run_is_never_done_on_a_log_that_could_not_be_written(slurm, small_disk):
    disk = small_disk(slurm.folder / "logs")
    waits = "until [ -e go ]; do sleep 0.2; done; yes | head -c 20000 || true"
    slurm.write("n\n0\n", f"command = '{waits}; {STAND_IN} --steps 20 --quit-after 5'\n{QUICK}")
    slurm.submit()
    slurm.wait_for(attempts=1)
    disk.fill()
    (slurm.folder / "go").touch()
    row = slurm.wait_for(reason="unfinished")
    assert row["status"] != "done"
    assert "log could not be written: No space left" in row["error"]
    disk.free()
    assert slurm.wait_for(status="done", timeout=180)["step"] == 20


@pytest.mark.slow
def test_a_full_disk_explains_a_crash_though_it_has_room_again_when_slurm_answers(
    slurm, cluster, small_disk
):
    disk = small_disk(slurm.folder / "logs")
    crashes = "until [ -e go ]; do sleep 0.2; done; seq 9999 || { touch crashed; exit 1; }"
    slurm.write("n\n0\n", f"command = 'touch began; {crashes}; {STAND_IN}'\n{QUICK}")
    slurm.submit()
    until((slurm.folder / "began").exists)
    cluster.stop("slurmctld")
    disk.fill()
    (slurm.folder / "go").touch()
    until((slurm.folder / "crashed").exists)
    time.sleep(3)
    disk.free()
    cluster.up()
    assert slurm.wait_for_sheet(180)[0]["status"] == "done"
    assert reasons(slurm) == ["unfinished", None]


@pytest.mark.parametrize("what", ["space", "inodes"])
def test_rows_that_start_on_a_full_disk_are_tried_again(slurm, cluster, small_disk, what):
    disk = small_disk(slurm.folder / "logs")
    slurm.trains(3, config=QUICK)
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        slurm.submit()
        disk.fill() if what == "space" else disk.use_up_inodes()
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    until(lambda: "will be tried again" in slurm.sweep("status").stdout, every=1)
    errors = until(lambda: [row["error"] for row in slurm.rows() if row["error"]])
    assert ("may be full" if what == "space" else "log") in errors[0]
    disk.free()
    assert {(line["status"], line["attempts"]) for line in slurm.wait_for_sheet()} == {
        ("done", "1")
    }


def test_the_keeper_outlasts_a_sweep_folder_without_inodes(slurm, cluster, small_disk):
    disk = small_disk(slurm.folder / ".sweep")
    slurm.trains(2, "--hold-at 1", f"{QUICK}max_queued = 1")
    slurm.submit()
    slurm.wait_for(step=1)
    disk.use_up_inodes()
    keeper = ("squeue", "-h", "-t", "all", "-O", "RestartCnt")
    until(lambda: max(map(int, cluster.run(*keeper).split())) >= 2, every=1)
    disk.free()
    (slurm.folder / "go").touch()
    assert [line["status"] for line in slurm.wait_for_sheet()] == ["done", "done"]


def test_rows_outlast_a_package_that_is_away_and_the_cause_is_named(slurm, cluster):
    # A package of the same name that lacks the runner stands for a reinstall half done.
    slurm.env["PYTHONPATH"] = str(slurm.folder / "site")
    slurm.trains(3, config=QUICK)
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        slurm.submit()
        (slurm.folder / "site/orchestrator").mkdir(parents=True)
        (slurm.folder / "site/orchestrator/__init__.py").touch()
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    until(lambda: all(name.endswith(".keeper") for _, _, name in cluster.jobs()))
    (slurm.folder / "site").rename(slurm.folder / "mended")
    assert "No module named orchestrator.runner" in slurm.row()["error"]
    assert {(line["status"], line["attempts"]) for line in slurm.wait_for_sheet()} == {
        ("done", "1")
    }


@pytest.mark.parametrize("backend", ["slurm", "local"])
def test_cancel_stops_the_jobs_on_a_full_disk(request, small_disk, backend):
    project = request.getfixturevalue(backend)
    disk = small_disk(project.folder / ".sweep")
    project.trains(2, "--hold-at 1")
    project.submit()
    project.wait_for(1, step=1)
    disk.fill()
    assert "cannot be written" in project.sweep("cancel", "all").stderr
    trainers = [pid for idx in (0, 1) for _, pid in project.starts(idx)]
    until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in trainers))  # noqa: PTH110
    disk.free()


@pytest.mark.slow
def test_an_outcome_that_cannot_be_written_for_over_a_minute_is_not_lost(slurm, small_disk):
    disk = small_disk(slurm.folder / ".sweep")
    slurm.trains(1, "--hold-at 1", QUICK)
    slurm.submit()
    slurm.wait_for(step=1)
    disk.fill()
    (slurm.folder / "go").touch()
    time.sleep(120)
    until(lambda: "disk may be full" in (slurm.row()["note"] or ""))
    disk.free()
    assert slurm.wait_for_sheet()[0]["status"] == "done"
    assert reasons(slurm) == [None]
