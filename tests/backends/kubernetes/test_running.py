"""Rows on the real cluster, as an ordinary user, and what befalls their pods."""

import json
import pwd
import re

import pytest

from tests.backends.kubernetes.rows import await_training, finish, left, saves, seen, write_row
from tests.project import until
from tests.testbed import users


def test_a_row_on_two_pods_saves_on_both_when_one_is_preempted_and_the_keeper_continues_it(
    kubernetes,
):
    cluster = kubernetes.cluster
    cluster.kubectl("create", "secret", "generic", "wandb", "--from-literal=WANDB_API_KEY=ours")
    kubernetes.configure(secrets='["wandb"]')
    kubernetes.env |= {"UNASKED": "of-the-shell", "HF_TOKEN": "hf_of-the-shell"}
    write_row(kubernetes, config='[env]\nASKED = "$(HOME) $$"')
    assert "to Kubernetes (default@" in kubernetes.submit().stdout
    await_training(kubernetes, attempt=1)

    for rank in (0, 1):
        found = seen(kubernetes, 1, rank)
        assert found["uid"] == pwd.getpwnam(users.USER).pw_uid and found["shm"] > 1 << 30
        assert found["env"]["WANDB_API_KEY"] == "ours" and "ASKED" in found["env"]
        assert "of-the-shell" not in json.dumps(found)
        assert found["env"]["SWEEP_HOSTS"].split(",")[rank] == found["env"]["SWEEP_POD_IP"]
    stored = (path.read_bytes() for path in kubernetes.folder.rglob("*") if path.is_file())
    assert not any(b"of-the-shell" in content for content in stored)

    cluster.preempt(cluster.pods()[1])
    line = finish(kubernetes)
    assert (line["status"], line["val_loss"]) == ("done", "2.5")
    assert saves(kubernetes, 1) == [1, 1] and "rank 1 is up" in kubernetes.log()
    assert [each["reason"] for each in kubernetes.history()] == ["preempted", None]
    assert "Kubernetes preempted a pod of the job" in kubernetes.log()
    until(lambda: not cluster.names("jobs,pods"))


@pytest.mark.slow
def test_a_row_saves_and_continues_after_an_eviction_a_suspension_and_a_deleted_pod(kubernetes):
    cluster = kubernetes.cluster
    write_row(kubernetes)
    kubernetes.submit()
    await_training(kubernetes, 1)
    cluster.evict(cluster.pods()[0])
    await_training(kubernetes, 2)
    job = kubernetes.row()["job_id"]
    cluster.suspend(job)
    assert "suspended" in kubernetes.wait_for(status="queued")["note"]
    cluster.suspend(job, False)
    await_training(kubernetes, 3)
    assert kubernetes.row()["job_id"] == job
    cluster.kubectl("delete", "pod", cluster.pods()[1], "--wait=false")
    await_training(kubernetes, 4)
    assert finish(kubernetes)["status"] == "done"
    assert [saves(kubernetes, attempt) for attempt in (1, 2, 3)] == [[1, 1]] * 3
    assert re.findall("sweep: preempted: (.*)", kubernetes.log()) == [
        "Kubernetes evicted a pod of the job",
        "the Job was suspended",
        "Kubernetes stopped a pod of the job",
    ]


@pytest.mark.slow
def test_the_time_limit_leaves_out_the_queue_and_has_every_rank_save(kubernetes):
    cluster = kubernetes.cluster
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=0")
    write_row(kubernetes, config='time = "25s"')
    kubernetes.submit()
    until(lambda: "quota" in (kubernetes.row()["note"] or ""))
    kubernetes.run("sleep", "25")
    cluster.kubectl("delete", "quota", "gpus")
    await_training(kubernetes, 2)
    assert finish(kubernetes)["status"] == "done"
    assert saves(kubernetes, 1) == [1, 1] and kubernetes.history()[0]["reason"] == "timeout"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_row_continues_on_the_other_node_when_one_dies(kubernetes, rank):
    write_row(kubernetes, gpus=8)
    kubernetes.submit()
    await_training(kubernetes, 1)
    dead = seen(kubernetes, 1, rank)["env"]["SWEEP_POD_NODE"]
    kubernetes.cluster.fail(dead)
    await_training(kubernetes, 2)
    assert finish(kubernetes)["status"] == "done"
    assert kubernetes.history()[0]["reason"] == "node_failure"
    assert dead not in {seen(kubernetes, 2, each)["env"]["SWEEP_POD_NODE"] for each in (0, 1)}


@pytest.mark.slow
def test_pods_that_were_given_up_for_dead_kill_their_trainers_without_a_save(kubernetes):
    write_row(kubernetes, nodes=1, gpus=8)
    kubernetes.submit()
    await_training(kubernetes, 1, nodes=1)
    # The trainer runs on, while its runner and its node's kubelet are frozen.
    node = seen(kubernetes, 1, 0)["env"]["SWEEP_POD_NODE"]
    with kubernetes.cluster.frozen(node, "kubelet", "orchestrator.runner"):
        await_training(kubernetes, 2, nodes=1)
        old = left(kubernetes, "alive-1-0")
        old.unlink()
        kubernetes.run("sleep", "2")
        assert not old.exists()
    assert finish(kubernetes)["status"] == "done"
    assert not left(kubernetes, "saved-1-0").exists() and len(kubernetes.history()) == 2


@pytest.mark.slow
def test_a_row_that_gets_only_some_pods_trains_nothing_and_gives_them_back(kubernetes):
    cluster = kubernetes.cluster
    kubernetes.configure(gang_timeout='"15s"')
    cluster.occupy(gpus=8)
    write_row(kubernetes)
    kubernetes.submit()
    (pod,) = until(cluster.pods)
    assert kubernetes.row()["status"] == "queued"
    until(lambda: "gave their nodes back" in (kubernetes.row()["note"] or ""))
    until(lambda: pod not in cluster.pods())
    assert not left(kubernetes, "").exists()
    cluster.kubectl("delete", "pod", "occupant", "--now")
    assert finish(kubernetes)["status"] == "done" and len(kubernetes.history()) == 1


@pytest.mark.slow
def test_deleting_its_job_cancels_a_row_and_deleting_the_keepers_pod_loses_nothing(kubernetes):
    cluster = kubernetes.cluster
    write_row(kubernetes)
    kubernetes.submit()
    await_training(kubernetes, 1)
    cluster.kubectl("delete", "pod", "-l=sweep-id,!sweep-row")
    cluster.kubectl("delete", "job", kubernetes.row()["job_id"])
    assert kubernetes.wait_for_sheet(240)[0]["status"] == "cancelled"
    assert len(kubernetes.history()) == 1


@pytest.mark.slow
def test_an_error_on_the_second_pod_fails_the_row_with_that_error(kubernetes):
    command = 'if ((SWEEP_NODE_RANK)); then python -c "1 / {{ n }}"; else sleep 600; fi'
    kubernetes.write("n\n0\n", f"command = '{command}'\n[resources]\nnodes = 2")
    kubernetes.submit()
    assert "ZeroDivisionError" in kubernetes.wait_for(status="failed")["error"]
