"""A sweep goes on when its keeper cannot: jobs make passes as they end, and keepers persist."""

import shutil
import sys

import pytest

from orchestrator.store.lock import locked
from tests.project import until

NEVER_STARTS = '[slurm]\nkeeper_options = ["--hold"]\n'


def keeper_jobs(cluster):
    return [job for job, _, name in cluster.jobs() if name.endswith(".keeper")]


def limit(cluster, *limits):
    cluster.run("sacctmgr", "-i", "modify", "qos", "normal", "set", *limits)


def test_rows_that_fail_alike_are_paused_though_the_keeper_waits_behind_them(own_cluster):
    project, cluster = own_cluster()
    limit(cluster, "MaxJobsPerUser=2")
    project.write("n\n" + "".join(f"{n}\n" for n in range(40)), "command = 'trian {{ n }}'")
    project.submit()
    until(lambda: project.cells()[-1]["status"] == "waiting")
    assert 5 <= sum(line["status"] == "failed" for line in project.cells()) <= 10
    assert "Paused" in project.sweep("status").stdout


def test_the_sheet_is_written_as_each_row_ends_while_rows_fill_the_nodes(slurm):
    config = '[slurm]\noptions = ["--exclusive"]\n[resources]\nnodes = 4'
    slurm.write("command\ntrue\nsleep 600\nsleep 601\n", config)
    slurm.submit()
    until(lambda: slurm.cells()[0]["status"] == "done")


@pytest.mark.parametrize("keeper", [NEVER_STARTS, "[slurm]\nkeeper = false\n"])
def test_jobs_refill_the_queue_and_fill_the_sheet_with_no_keeper(slurm, keeper):
    slurm.trains(3, config=f"{keeper}max_queued = 1")
    slurm.submit()
    assert [(line["status"], line["attempts"]) for line in slurm.wait_for_sheet()] == [
        ("done", "1")
    ] * 3


def test_a_site_that_wants_a_gpu_in_every_job_is_named_and_the_rows_finish(own_cluster):
    project, cluster = own_cluster()
    limit(cluster, "MinTRESPerJob=gres/gpu=1")
    config = '[resources]\ngpus = 1\n[slurm]\nmax_queued = 3\nkeeper_every = "2s"'
    project.trains(3, "--hold-at 1", config)
    project.submit()
    until(lambda: "keeper_options" in project.sweep("status").stdout)
    (project.folder / "go").touch()
    assert {line["status"] for line in project.wait_for_sheet()} == {"done"}


@pytest.mark.main_flow
def test_the_keeper_is_an_array_so_that_no_sibling_cluster_can_take_it(own_cluster):
    project, cluster = own_cluster(accounting=0)
    project.trains(1, "--hold-at 1", '[slurm]\nkeeper_every = "3s"')
    project.submit()
    first = keeper_jobs(cluster)
    successors = until(lambda: set(keeper_jobs(cluster)) - set(first))
    assert {job.partition("_")[2] for job in [*first, *successors]} == {"0"}
    (project.folder / "go").touch()
    assert project.wait_for_sheet()[0]["status"] == "done"


def test_the_keeper_takes_no_size_from_the_profile(slurm, cluster):
    slurm.env |= {"SBATCH_GRES": "gpu:8", "SBATCH_EXCLUSIVE": "", "SBATCH_PARTITION": "cancel"}
    slurm.trains(1, "--hold-at 1")
    slurm.submit()
    asks = cluster.run("scontrol", "show", "job", *keeper_jobs(cluster))
    assert "Partition=cancel" in asks
    assert "gpu" not in asks.replace(str(slurm.folder), "")
    assert "Exclusive=NODE" not in asks


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_state_that_cannot_be_read_for_a_while_ends_no_keeper(slurm, cluster, damage):
    slurm.trains(2, "--hold-at 1", '[slurm]\nmax_queued = 1\nkeeper_every = "2s"')
    slurm.submit()
    state, log = slurm.folder / ".sweep/s/state.json", slurm.folder / ".sweep/s/keeper.log"
    slurm.wait_for(step=1)
    with locked(state.with_name("lock")):
        whole = state.read_bytes()
        state.unlink() if damage == "missing" else state.write_bytes(whole[:100])
    (slurm.folder / "go").touch()
    until(lambda: log.exists() and log.read_text().count("is damaged") >= 2)
    until(lambda: all(name.endswith(".keeper") for _, _, name in cluster.jobs()))
    state.write_bytes(whole)
    assert [line["status"] for line in slurm.wait_for_sheet()] == ["done", "done"]


def test_a_submit_from_a_moved_installation_replaces_the_keeper_and_the_queued_jobs(slurm, cluster):
    old = slurm.folder / "venv"
    old.symlink_to(sys.prefix)
    slurm.trains(2, config='[slurm]\noptions = ["--hold"]')
    submit = [old / "bin/python", "-m", "orchestrator", "submit", "s.csv"]
    slurm.run(*submit)
    before = keeper_jobs(cluster)
    old.unlink()
    slurm.submit()
    after = keeper_jobs(cluster)
    assert len(after) == 1
    assert after != before

    def release_all():
        for job, _, name in cluster.jobs():
            if not name.endswith(".keeper"):
                cluster.run("scontrol", "release", job, check=False)
        return all(line["status"] == "done" for line in slurm.cells())

    cluster.run("scontrol", "update", f"JobId={after[0]}", "StartTime=now+5")
    until(release_all, timeout=150, every=2)
    assert "venv/bin/python" in "".join(log.read_text() for log in slurm.folder.glob("logs/s/job*"))


@pytest.mark.parametrize(("sweeps", "cap"), [(3, 6), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_sweeps_that_share_a_small_cap_all_finish(own_cluster, sweeps, cap):
    project, _ = own_cluster(max_submit_jobs=cap)
    project.trains(4, "--hold-at 1", '[slurm]\nkeeper_every = "5s"')
    names = ["s", "t", "u"][:sweeps]
    for name in names[1:]:
        for suffix in ("csv", "toml"):
            shutil.copy(project.folder / f"s.{suffix}", project.folder / f"{name}.{suffix}")
    said = [project.sweep("submit", f"{name}.csv").stderr for name in names]
    assert ("leaves this sweep no place" in said[-1]) is (sweeps == 3)
    (project.folder / "go").touch()
    for name in names:
        project.sheet = project.folder / f"{name}.csv"
        lines = project.wait_for_sheet(timeout=300)
        assert {(line["status"], line["attempts"]) for line in lines} == {("done", "1")}


def test_a_submit_that_can_queue_nothing_and_has_no_sweep_to_help_it_fails(own_cluster):
    project, _ = own_cluster(max_submit_jobs=1)
    hold = ["sbatch", "--hold", "-o", "/dev/null", "--wrap", "true"]
    project.run(*hold)
    project.trains(1)
    assert "Submit again when" in project.submit(code=1).stderr


def test_after_scancel_of_all_the_users_jobs_the_sheet_says_so_and_nothing_starts(own_cluster):
    project, cluster = own_cluster(extra_conf="KillWait=30")
    project.trains(4, "--hold-at 1", "[resources]\ngpus = 32\n[slurm]\nmax_queued = 4")
    project.submit()
    project.wait_for(step=1)
    project.run("scancel", "--me")
    until(lambda: not cluster.jobs())
    statuses = [line["status"] for line in project.cells()]
    assert statuses == ["cancelled", "cancelled", "waiting", "waiting"]
