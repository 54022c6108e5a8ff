import os
import shutil
import signal

import psutil
import pytest

from tests.project import STAND_IN, until
from tests.testbed import NODES


@pytest.mark.main_flow
def test_a_row_on_a_failed_node_continues_elsewhere(slurm, cluster):
    slurm.trains(1, "--steps 6 --hold-at 3")
    slurm.submit()
    slurm.wait_for(step=3)
    node = slurm.history()[0]["nodes"][0]
    cluster.fail(node)
    slurm.wait_for(status="done", attempts=2)
    first, second = slurm.history()
    assert (first["reason"], second["first_step"]) == ("node_failure", 4)
    assert second["nodes"] != [node]


def test_a_step_that_outlives_its_requeue_is_ended_by_the_next_claim(slurm, cluster):
    slurm.trains(1, "--steps 6 --hold-at 3")
    slurm.submit()
    slurm.wait_for(step=3)
    node = slurm.history()[0]["nodes"][0]
    os.kill(cluster.pid(node), signal.SIGKILL)
    cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    survivor = slurm.starts()[0][1]
    assert psutil.pid_exists(survivor)
    until(lambda: len(slurm.starts()) == 2)
    assert not psutil.pid_exists(survivor)
    slurm.wait_for(status="done", attempts=2)


def test_a_node_that_fails_several_rows_is_avoided(slurm):
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    command = (
        f"if [ $SLURMD_NODENAME = {NODES[0]} ]; then echo {fault}; exit 1; fi; {STAND_IN} --pace 2"
    )
    slurm.write("n\n" + "1\n" * 12, f"command = '{command}'\n[resources]\ngpus = 4")
    slurm.submit()
    assert {line["status"] for line in slurm.wait_for_sheet()} == {"done"}
    assert slurm.history()[0]["reason"] == "gpu_fault"
    assert NODES[0] in slurm.sweep("status").stdout


@pytest.mark.main_flow
def test_a_job_held_after_a_failed_launch_is_released(own_cluster, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text(
        f"#!/bin/sh\n[ -e {tmp_path}/failed ] && exit 0\n>{tmp_path}/failed\nexit 1\n"
    )
    prolog.chmod(0o755)
    project, cluster = own_cluster(accounting=0, extra_conf=f"Prolog={prolog}")
    project.trains(1, config='[slurm]\nkeeper_every = "10s"')
    project.submit()
    until(lambda: "held" in cluster.run("squeue", "-h", "-o", "%r"))
    assert project.wait_for_sheet()[0]["status"] == "done"


def test_a_job_that_can_never_start_is_reported_and_takes_a_mended_request(slurm):
    # With a QOS the time limit cannot be judged beforehand, and Slurm accepts the job.
    slurm.trains(1, config='[resources]\ntime = "30d"\nqos = "normal"')
    slurm.submit()
    said = "row 0 cannot start: it asks for more than its partition allows"
    until(lambda: said in slurm.sweep("status").stdout)
    assert "renewed" not in slurm.submit().stdout
    slurm.trains(1, config='[resources]\ntime = "1d"\nqos = "normal"')
    assert "renewed  row 0" in slurm.submit().stdout
    slurm.wait_for(status="done", attempts=1)


def test_a_row_killed_for_its_memory_fails_and_is_not_retried(slurm):
    command = "python -c \"import time; x = b'x' * 400_000_000; time.sleep(600)\""
    slurm.write("mem\n150M\n", f"command = '''{command}'''")
    slurm.submit()
    row = slurm.wait_for(status="failed")
    assert (row["reason"], row["attempts"]) == ("out_of_memory", 1)


def test_a_job_whose_log_folder_was_deleted_is_sent_again(slurm, cluster):
    slurm.trains(1, config='[slurm]\nkeeper_every = "3s"')
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        slurm.submit()
        shutil.rmtree(slurm.folder / "logs")
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    assert slurm.wait_for_sheet()[0]["status"] == "done"
