"""Slurm that is slow, down, forgetful or odd. A shim stands in only for what it will not do."""

import os
import signal

import pytest

from tests.project import until

NO_KEEPER = "[slurm]\nkeeper = false\n"


def test_a_sbatch_that_times_out_but_did_queue_is_adopted(slurm, cluster):
    # The controller freezes just as the rows are submitted, and wakes once sbatch has given up.
    controller = cluster.pid("slurmctld")
    slurm.shim(
        "sbatch",
        """[[ $* = *.keeper* ]] && exec $REAL "$@"
        >submitting; until [[ -e frozen ]]; do sleep 0.1; done
        $REAL "$@"; code=$?; echo $code >>codes; exit $code""",
    )
    slurm.trains(3)
    with slurm.start("submit", "s.csv") as submit:
        until((slurm.folder / "submitting").exists)
        os.kill(controller, signal.SIGSTOP)
        try:
            (slurm.folder / "frozen").touch()
            until((slurm.folder / "codes").exists)
        finally:
            os.kill(controller, signal.SIGCONT)
        assert "Traceback" not in submit.communicate()[1]
    assert {line["status"] for line in slurm.wait_for_sheet()} == {"done"}
    assert (slurm.folder / "codes").read_text().split().count("1") == 1
    assert [len(slurm.starts(idx)) for idx in range(3)] == [1, 1, 1]


def test_a_sbatch_that_hangs_is_given_up_and_the_rows_go_out_later(slurm):
    slurm.env["SWEEP_SLURM_TIMEOUT"] = "5"
    hang_once = "[[ $* != *.keeper* && ! -e hung ]] && { >hung; sleep 600; }"
    slurm.shim("sbatch", f'{hang_once}\nexec $REAL "$@"')
    slurm.trains(2)
    assert "no answer" in slurm.submit(code=1).stderr
    assert {line["status"] for line in slurm.wait_for_sheet()} == {"done"}
    assert [len(slurm.starts(idx)) for idx in range(2)] == [1, 1]


def test_lost_replies_for_several_arrays_double_no_row(slurm):
    lose = "sleep 1; echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    record = 'echo "$@" >>calls; $REAL "$@" >/dev/null'
    slurm.shim("sbatch", f'[[ $* = *.keeper* ]] && exec $REAL "$@"\n{record}; {lose}')
    slurm.trains(6, config='[resources]\ncpus = "{{ 1 + n }}"')
    slurm.submit(code=None)
    assert {line["status"] for line in slurm.wait_for_sheet()} == {"done"}
    assert len((slurm.folder / "calls").read_text().splitlines()) == 6
    assert [len(slurm.starts(idx)) for idx in range(6)] == [1] * 6


def test_banners_and_a_cluster_name_in_replies_are_passed_over(slurm):
    banner = "echo 'Welcome! Maintenance on 12 | 13 May; job 999 is not yours'"
    slurm.shim("sbatch", f'{banner}\n$REAL "$@" | sed "s/$/;testbed/"; {banner}')
    for name in ("squeue", "sacct", "sinfo"):
        slurm.shim(name, f'{banner}\nexec $REAL "$@"')
    slurm.trains(2)
    slurm.submit("--wait")
    assert [len(slurm.starts(idx)) for idx in range(2)] == [1, 1]


def test_while_the_controller_is_down_nothing_fails_and_nothing_runs_locally(slurm, cluster):
    slurm.trains(1, "--hold-at 1", NO_KEEPER)
    slurm.submit()
    slurm.wait_for(step=1)
    cluster.stop("slurmctld")
    assert slurm.row()["status"] == "unknown"
    (slurm.folder / "other.csv").write_text("command\ntouch ran\n")
    refused = slurm.sweep("submit", "other.csv", "--backend", "auto", code=1)
    assert "Slurm does not answer" in refused.stderr
    cluster.up()
    (slurm.folder / "go").touch()
    slurm.wait_for(status="done", attempts=1)
    assert not (slurm.folder / "ran").exists()


@pytest.mark.parametrize(
    "squeue",
    ["exit 0", "exit 1", '$REAL "$@" | sed -E "s/RUNNING|PENDING/LEVITATING/"'],
    ids=["empty", "failed", "unfamiliar"],
)
def test_a_squeue_that_makes_no_sense_fails_and_resubmits_nothing(slurm, cluster, squeue):
    slurm.trains(2, "--hold-at 1", "[resources]\ngpus = 32\n" + NO_KEEPER)
    slurm.submit()
    slurm.wait_for(step=1)
    before = cluster.jobs()
    slurm.shim("squeue", squeue)
    for _ in range(3):
        slurm.submit(code=None)
    assert [row["status"] for row in slurm.rows()] == ["unknown", "unknown"]
    assert cluster.jobs() == before
    (slurm.folder / "bin/squeue").unlink()
    (slurm.folder / "go").touch()
    slurm.submit("--wait")
    assert [len(slurm.starts(idx)) for idx in range(2)] == [1, 1]


def test_a_reused_job_id_is_neither_believed_nor_cancelled(slurm, cluster):
    slurm.trains(1, config='[slurm]\nkeeper = false\noptions = ["--hold"]')
    slurm.submit()
    job_id = slurm.row()["job_id"]
    cluster.run("scontrol", "update", f"JobId={job_id}", "JobName=somebody-elses")
    assert slurm.row()["status"] != "queued"
    slurm.sweep("cancel", "0")
    assert [job[0] for job in cluster.jobs()] == [job_id]


@pytest.mark.slow
def test_without_accounting_and_after_slurm_forgets_outcomes_still_count(own_cluster):
    project, cluster = own_cluster(accounting=0, min_job_age=2)
    commands = "true\nexit 3\n[ $SWEEP_ATTEMPT = 2 ] || { trap '' TERM; echo up; sleep 600; }\n"
    project.write(f"command\n{commands}", NO_KEEPER + '[resources]\ngpus = 8\npartition = "cancel"')
    project.submit()
    until(lambda: "up" in project.log(2))
    cluster.preempt(project.row(2)["job_id"])
    until(lambda: not cluster.jobs("-t", "all"), timeout=200)
    project.submit("--wait", code=1)
    assert [(row["status"], row["attempts"]) for row in project.rows()] == [
        ("done", 1),
        ("failed", 1),
        ("done", 2),
    ]


def test_a_sweep_cannot_be_changed_from_another_cluster(slurm):
    slurm.trains(1, "--hold-at 1")
    slurm.submit()
    assert "cannot be seen from" in slurm.submit("--backend", "local", code=2).stderr
    slurm.env["SLURM_CLUSTER_NAME"] = "elsewhere"
    assert "on cluster testbed" in slurm.sweep("cancel", "0", code=2).stderr
    assert slurm.row()["status"] == "unknown"


def test_a_drained_partition_only_makes_rows_wait(slurm, cluster):
    slurm.trains(1, config='[resources]\npartition = "cancel"')
    cluster.run("scontrol", "update", "PartitionName=cancel", "State=DRAIN")
    try:
        slurm.submit(code=1)
        assert slurm.row()["status"] == "waiting"
    finally:
        cluster.run("scontrol", "update", "PartitionName=cancel", "State=UP")
    slurm.submit("--wait")
