"""Rows that share a job, on a partition of a real Slurm that gives only whole nodes."""

import json
import re
import time

import pytest

from tests.project import STAND_IN, until

WHOLE = '[resources]\ngpus = 1\npartition = "whole"\ntime = "10m"\n'
HOLDS = "--hold-at 2 --steps 4"
WAITS = "echo waiting; until [ -e go ]; do sleep 0.2; done"
SEES = 'echo "sees $CUDA_VISIBLE_DEVICES on $MASTER_PORT"'


def workers(cluster):
    return [job for job in cluster.jobs() if ".pack_" in job[2]]


def seen_by(project, idx):
    gpus, port = re.findall(r"sees (\S*) on (\d+)", project.log(idx))[-1]
    return gpus.split(",") if gpus else [], port


def all_hold(project, rows):
    until(lambda: all("still here" in project.log(idx) for idx in rows))


def finish(project):
    (project.folder / "go").touch()
    return [line["status"] for line in project.wait_for_sheet()]


@pytest.mark.main_flow
def test_rows_of_unlike_sizes_share_a_node_and_a_freed_place_takes_the_next(slurm, cluster):
    config = WHOLE.replace("gpus = 1\n", "")
    slurm.write(
        "n,gpus\n" + "".join(f"{n},{gpus}\n" for n, gpus in enumerate([4, 2, 1, 1, 1, 2])),
        f"command = '{SEES}; {STAND_IN} --n {{{{ n }}}} {HOLDS}'\n{config}",
    )
    said = slurm.submit().stdout
    assert "6 rows will be packed" in said and "Without packing it would be 8.0." in said
    all_hold(slurm, range(4))
    gpus, ports = zip(*(seen_by(slurm, idx) for idx in range(4)), strict=True)
    assert list(map(len, gpus)) == [4, 2, 1, 1]
    assert sorted(gpu for own in gpus for gpu in own) == list("01234567")
    assert len(set(ports)) == 4
    [(job, *_)] = workers(cluster)
    assert [row["status"] for row in slurm.rows()[4:]] == ["queued"] * 2

    slurm.sweep("cancel", 2, "--yes")
    all_hold(slurm, [4])
    assert seen_by(slurm, 4)[0] == gpus[2]
    assert finish(slurm) == ["done", "done", "cancelled", "done", "done", "done"]
    assert {each["job_id"] for idx in range(6) for each in slurm.history(idx)} == {job}
    assert [len(slurm.starts(idx)) for idx in range(6)] == [1] * 6

    until(lambda: not cluster.jobs())
    completed = f"sacct -XnP -j {job} -s CD -S now-1hours -E now -o ElapsedRaw".split()
    seconds = until(lambda: cluster.run(*completed))
    spend = json.loads(slurm.sweep("status", "--json").stdout)["spend"]
    assert spend["spent"] < spend["billed"] == pytest.approx(8 * int(seconds) / 3600)


@pytest.mark.main_flow
def test_on_a_preemption_every_row_saves_and_continues(slurm, cluster):
    slurm.trains(3, HOLDS, WHOLE)
    slurm.submit()
    all_hold(slurm, range(3))
    cluster.preempt(workers(cluster)[0][0])
    assert [line["status"] for line in slurm.wait_for_sheet()] == ["done"] * 3
    for idx in range(3):
        first, second = slurm.history(idx)
        assert (first["reason"], first["step"], second["first_step"]) == ("preempted", 2, 3)


@pytest.mark.slow
def test_a_crash_a_hang_and_a_time_limit_each_harm_only_their_own_row(slurm):
    slurm.write(
        "mishap,time,pace\ncrash,10m,0\nhang,10m,0\nnone,40s,0.5\nnone,10m,0.3\n",
        "command = '''{% if mishap == 'crash' %}kill -SEGV $${% endif %}\n"
        f"{STAND_IN} --steps 90 --pace {{{{ pace }}}} {{% if mishap == 'hang' %}}--hold-at 5"
        "{% endif %}'''\n"
        + WHOLE.replace('time = "10m"\n', "")
        + '[retry]\nhang_after = "10s"\nwarn_before = "10s"\n',
    )
    slurm.submit()
    assert [line["status"] for line in slurm.wait_for_sheet(200)] == ["failed", *["done"] * 3]
    reasons = [[each["reason"] for each in slurm.history(idx)] for idx in (1, 2, 3)]
    assert reasons == [["hang", None], ["timeout", None], [None]]


@pytest.mark.slow
def test_a_worker_that_cannot_write_a_log_keeps_its_running_rows(slurm, small_disk):
    disk = small_disk(slurm.folder / "logs")
    config = WHOLE.replace("gpus = 1", "gpus = 4") + "[slurm]\npack_nodes = 1\n"
    slurm.write("n\n0\n1\n2\n", f"command = '{WAITS}; {STAND_IN} --n {{{{ n }}}}'\n{config}")
    slurm.submit()
    until(lambda: all("waiting" in slurm.log(idx) for idx in (0, 1)))
    disk.fill()
    disk.use_up_inodes()
    slurm.sweep("cancel", 0, "--yes")
    until(lambda: list(slurm.folder.glob(".sweep/s/slots/slot-*_2")))
    time.sleep(2)  # The worker has taken the slot, and now fails to create its log.
    disk.free()
    assert finish(slurm) == ["cancelled", "done", "done"]
    assert [each["reason"] for each in slurm.history(1)] == [None]


@pytest.mark.slow
def test_rows_say_that_no_worker_can_be_launched_and_go_on_once_one_can(small_disk, own_cluster):
    slurm, cluster = own_cluster()
    disk = small_disk(slurm.folder / "logs")
    cluster.run("scontrol", "update", "PartitionName=whole", "State=DOWN")
    slurm.trains(2, "", WHOLE)
    slurm.submit()
    disk.use_up_inodes()
    cluster.run("scontrol", "update", "PartitionName=whole", "State=UP")
    until(lambda: "could not launch" in slurm.sweep("status").stdout, 120)
    until(lambda: not workers(cluster))
    disk.free()
    slurm.submit()
    assert [line["status"] for line in slurm.wait_for_sheet()] == ["done"] * 2


def test_one_packed_row_is_paused_entered_and_edited(slurm, cluster):
    slurm.write(
        "n,gpus\n0,1\n1,1\n",
        f"command = '{SEES}; {STAND_IN} --n {{{{ n }}}} {HOLDS}'\n"
        + 'tuning = ["gpus"]\n'
        + WHOLE.replace("gpus = 1\n", ""),
    )
    slurm.shim(
        "nvidia-smi", 'for n in 0 1 2 3 4 5 6 7; do echo "$n, GPU-$n, 50, 10, 80, H100"; done'
    )
    slurm.submit()
    all_hold(slurm, range(2))
    [gpu] = seen_by(slurm, 1)[0]
    assert slurm.sweep("shell", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout.split() == [gpu]
    used = json.loads(slurm.sweep("gpus", 1, "--json").stdout)["gpus"]
    assert [str(each["gpu"]) for each in used] == [gpu]

    slurm.sweep("pause", 1, "--now")
    until(lambda: slurm.history(1)[0]["ended"])
    slurm.sheet.write_text(slurm.sheet.read_text().replace("\n1,1", "\n1,2"))
    slurm.submit()
    slurm.sweep("resume", 1)
    slurm.wait_for(1, status="done")
    assert len(seen_by(slurm, 1)[0]) == 2 and slurm.history(1)[1]["first_step"] == 3
    assert slurm.row(0)["status"] == "running"
    assert finish(slurm) == ["done"] * 2 and len(slurm.starts(0)) == 1


def test_the_rows_of_a_worker_that_is_killed_continue_in_another(slurm, cluster):
    slurm.trains(2, HOLDS, WHOLE)
    slurm.submit()
    all_hold(slurm, range(2))
    [worker] = slurm.processes("worker")
    worker.kill()
    assert [line["status"] for line in slurm.wait_for_sheet(240)] == ["done"] * 2
    assert [len({each["job_id"] for each in slurm.history(idx)}) for idx in range(2)] == [2, 2]


@pytest.mark.parametrize(("wall", "least"), [(-1, "00:44:00"), (30, "00:30:00")])
def test_a_worker_accepts_no_less_time_than_several_rows_take_unless_a_qos_says_so(
    slurm, cluster, wall, least
):
    limit = ("sacctmgr", "-i", "modify", "qos", "normal", "set")
    slurm.trains(64, config=f"{WHOLE}[slurm]\noptions = ['--begin=now+900']\nkeeper = false")
    cluster.run(*limit, f"MaxWall={wall}", check=False)
    try:
        slurm.submit()
    finally:
        cluster.run(*limit, "MaxWall=-1", check=False)
    assert f"TimeMin={least}" in cluster.run("scontrol", "show", "job", workers(cluster)[0][0])


def test_four_rows_share_a_gpu_on_any_partition(slurm, cluster):
    slurm.write(
        "n,gpus\n" + "".join(f"{n},0.25\n" for n in range(6)) + "6,1\n",
        f"command = '{SEES}; {STAND_IN} --n {{{{ n }}}} {HOLDS}'\n[slurm]\npack = true\n",
    )
    slurm.submit()
    all_hold(slurm, range(7))
    gpus = [gpu for idx in range(7) for gpu in seen_by(slurm, idx)[0]]
    assert sorted(map(gpus.count, set(gpus))) == [1, 2, 4]
    assert cluster.run("squeue", "-h", "-j", workers(cluster)[0][0], "-o", "%b").endswith("gpu:3")
    assert finish(slurm) == ["done"] * 7


def test_branches_and_stages_run_in_their_trunks_job_without_a_keeper(slurm, cluster):
    slurm.write(
        "steps,trunk\n3,\n6,0\n",
        f"command = '{STAND_IN} --steps {{{{ steps }}}}"
        "{% if parent %} --init {{ parent.run_dir }}/step{% endif %}'\n"
        f'{WHOLE}[slurm]\nkeeper = false\n[branch]\nparent = "{{{{ trunk }}}}"\n'
        "[after.eval]\ncommand = 'echo {\\\"score\\\": 1}'\n",
    )
    slurm.submit()
    until(lambda: [line.get("eval_status") for line in slurm.cells()] == ["done"] * 2)
    assert len({each["job_id"] for idx in range(2) for each in slurm.history(idx)}) == 1
    until(lambda: not cluster.jobs(), 20)


def test_the_cap_counts_jobs_and_the_bill_is_known_without_accounting(own_cluster):
    project, cluster = own_cluster(accounting=0)
    project.trains(10, HOLDS, f"{WHOLE}[slurm]\nmax_queued = 3\npack_nodes = 2\n")
    project.submit()
    all_hold(project, range(8))
    [(job, *_)] = workers(cluster)
    assert finish(project) == ["done"] * 10
    until(lambda: not cluster.jobs())
    took = re.search(r"RunTime=00:(\d+):(\d+)", cluster.run("scontrol", "show", "job", job))
    billed = json.loads(project.sweep("status", "--json").stdout)["spend"]["billed"]
    assert billed * 3600 / 8 == pytest.approx(60 * int(took[1]) + int(took[2]), abs=4)


@pytest.mark.main_flow
def test_without_packing_the_idle_gpus_are_shown_and_count_against_the_budget(slurm):
    config = f'budget_gpu_hours = 2\n{WHOLE}[slurm]\npack = false\nkeeper_partition = "whole"\n'
    slurm.trains(3, HOLDS, config)
    spec = json.loads(slurm.sweep("doctor", "--json", "--sheet", "s.csv", code=None).stdout)
    found = {each["check"]: each for each in spec["findings"]}
    assert "pack = true" in found["billing"]["cure"]
    assert 'keeper_partition = "main"' in found["keeper's bill"]["cure"]
    said = slurm.submit().stdout
    assert "4.0 GPU-hours within" in said and "it would be 1.3." in said
    assert [row["status"] for row in slurm.rows()[1:]] == ["waiting"] * 2
    assert finish(slurm) == ["done"] * 3
    assert "for GPUs that stood idle" in slurm.sweep("status").stdout
