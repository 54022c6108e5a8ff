"""Preemption on real Slurm. No test makes a pass: the runner and the keeper do it all."""

import threading

import pytest

from tests.project import until

WHOLE_NODE = "[resources]\ngpus = 8\n"


def row_jobs(cluster):
    return [job for job in cluster.jobs() if job[2].startswith("s.") and "keeper" not in job[2]]


@pytest.mark.parametrize("partition", ["main", "cancel"])
@pytest.mark.parametrize("on_term", ["save", "die", "ignore"])
def test_a_preempted_row_continues_from_its_checkpoint(slurm, cluster, partition, on_term):
    flags = f"--steps 10 --hold-at 4 --on-term {on_term}"
    slurm.trains(1, flags, WHOLE_NODE + f'partition = "{partition}"')
    slurm.submit()
    row = slurm.wait_for(step=4)
    preemption = threading.Thread(target=cluster.preempt, args=[row["job_id"]])
    preemption.start()
    at_once = []

    def sheet_says_done():
        at_once.append(len(row_jobs(cluster)))
        return slurm.cells()[0]["status"] == "done"

    until(sheet_says_done, timeout=120)
    preemption.join()
    assert max(at_once) == 1
    assert [(a["first_step"], a["step"], a["reason"]) for a in slurm.history()] == [
        (1, 4, "preempted"),
        (5, 10, None),
    ]
    done = slurm.row()
    assert (done["reason"], done["val_loss"], done["run_dir"]) == (None, 2.0, row["run_dir"])
    assert len(list(slurm.folder.glob("logs/s/*idx_0-*.out"))) == 2


@pytest.mark.main_flow
def test_tail_follows_a_row_across_its_attempts_and_ends_with_it(slurm, cluster):
    slurm.trains(1, "--steps 6 --hold-at 3", WHOLE_NODE)
    slurm.submit()
    row = slurm.wait_for(step=3)
    with slurm.start("tail", "0", "-f", "-n", "1000") as tail:
        cluster.preempt(row["job_id"])
        out, _ = tail.communicate(timeout=90)
    steps = [int(line.split()[1][:-1]) for line in out.splitlines() if "train_loss" in line]
    assert steps == [1, 2, 3, 4, 5, 6]


@pytest.mark.main_flow
def test_a_program_with_no_target_that_exits_0_on_the_notice_is_not_done(slurm, cluster):
    command = 'trap "exit 0" TERM; echo up; [ $SWEEP_ATTEMPT = 2 ] || { sleep 600 & wait; }'
    slurm.write("n\n1\n", f"command = '{command}'\n{WHOLE_NODE}")
    slurm.submit()
    until(lambda: "up" in slurm.log())
    cluster.preempt(slurm.row()["job_id"])
    slurm.wait_for(status="done", attempts=2)


def test_requeueing_the_last_task_of_an_array_leaves_the_others_alone(slurm, cluster):
    slurm.trains(2, "--steps 6 --hold-at 3", WHOLE_NODE)
    slurm.submit()
    slurm.wait_for(0, step=3)
    cluster.preempt(slurm.wait_for(1, step=3)["job_id"])
    slurm.wait_for(1, status="done", attempts=2)
    assert slurm.wait_for(0, status="running")["attempts"] == 1


def test_a_job_requeued_by_hand_is_not_taken_for_cancelled(slurm, cluster):
    slurm.trains(1, "--steps 6 --hold-at 3")
    slurm.submit()
    cluster.run("scontrol", "requeue", slurm.wait_for(step=3)["job_id"])
    slurm.wait_for(status="done", attempts=2)
    assert slurm.history()[0]["reason"] == "preempted"


def test_a_site_that_sends_the_user_signal_on_preemption_works_too(own_cluster):
    project, cluster = own_cluster(
        accounting=0, extra_conf="SlurmctldParameters=preempt_send_user_signal"
    )
    project.trains(1, "--steps 6 --hold-at 3", WHOLE_NODE + 'time = "1h"')
    project.submit()
    cluster.preempt(project.wait_for(step=3)["job_id"])
    project.wait_for(status="done", attempts=2)
    assert project.history()[0]["reason"] == "preempted"
