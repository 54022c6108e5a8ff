import json

import pytest

from tests.project import STAND_IN, until


def keepers(cluster):
    return [job for job in cluster.jobs() if job[2].endswith(".keeper")]


@pytest.mark.slow
def test_sixty_rows_finish_under_a_cap_of_ten_after_one_submit(own_cluster):
    project, cluster = own_cluster(max_submit_jobs=10)
    for _ in range(3):
        cluster.run("sbatch", "--hold", "-o", "/dev/null", "--wrap", "true")
    project.trains(60)
    assert "rows 5-59 will wait" in project.submit().stdout
    lines = project.wait_for_sheet(timeout=400)
    assert {(line["status"], line["attempts"]) for line in lines} == {("done", "1")}
    until(lambda: len(cluster.jobs()) == 3)


def test_a_cap_that_cannot_be_read_costs_no_retry(own_cluster):
    project, _ = own_cluster(max_submit_jobs=6)
    project.shim("sacctmgr", "exit 1")
    project.trains(12, config='[resources]\ncpus = "{{ 1 + n % 2 }}"\n[retry]\nmax_stalls = 1')
    project.submit()
    lines = project.wait_for_sheet(timeout=200)
    assert {(line["status"], line["attempts"]) for line in lines} == {("done", "1")}


@pytest.mark.main_flow
def test_the_keeper_is_small_has_its_own_place_and_is_revived_by_submit(slurm, cluster):
    config = '[resources]\ngpus = 8\naccount = "root"\n[slurm]\nkeeper_partition = "cancel"'
    slurm.trains(1, "--hold-at 1", config)
    slurm.submit()
    [(first, _, _)] = keepers(cluster)
    asks = cluster.run("squeue", "-h", "-j", first, "-o", "%P %a %C %l %b")
    assert asks == "cancel root 1 10:00 N/A"
    slurm.submit()
    assert [job[0] for job in keepers(cluster)] == [first]
    cluster.run("scancel", first)
    assert "The keeper is gone" in slurm.sweep("status").stdout
    slurm.submit()
    assert len(keepers(cluster)) == 1
    assert "The keeper is gone" not in slurm.sweep("status").stdout
    slurm.sweep("cancel", "all")
    until(lambda: not cluster.jobs())


def test_what_the_keeper_submits_inherits_nothing_of_its_job(slurm):
    config = '[slurm]\nmax_queued = 1\nkeeper_options = ["--mem=700M", "--cpus-per-task=3"]'
    slurm.write("n\n0\n1\n", f"command = 'env >env-{{{{ n }}}}; {STAND_IN}'\n{config}")
    slurm.submit()
    slurm.wait_for_sheet()

    def names(idx):
        lines = (slurm.folder / f"env-{idx}").read_text().splitlines()
        return {line.partition("=")[0] for line in lines if line.startswith("SLURM")}

    assert names(1) == names(0)
    assert "SLURM_MEM_PER_NODE" not in names(1)


def test_a_keeper_killed_before_it_has_a_successor_is_its_own(slurm):
    kill_once = "[[ $(ps -o args= $PPID) = *orchestrator.keeper* && ! -e killed ]]"
    kill_once += " && { >killed; kill -9 $PPID; }"
    slurm.shim("squeue", f'{kill_once}\nexec $REAL "$@"')
    slurm.trains(2, config="[slurm]\nmax_queued = 1")
    slurm.submit()
    assert [line["status"] for line in slurm.wait_for_sheet()] == ["done", "done"]
    assert (slurm.folder / "killed").exists()


def test_where_the_keeper_is_refused_the_user_is_told_and_watch_does_its_work(slurm):
    slurm.trains(2, config='[slurm]\nmax_queued = 1\nkeeper_partition = "nowhere"')
    assert "The keeper could not be queued" in slurm.submit().stderr
    slurm.sweep("watch")
    assert [line["status"] for line in slurm.cells()] == ["done", "done"]


def test_a_pass_asks_squeue_once_and_sacct_at_most_once(slurm, cluster):
    slurm.trains(6, "--hold-at 1", "[resources]\ngpus = 8\n[slurm]\nkeeper = false")
    slurm.submit()
    cluster.run("scancel", slurm.wait_for(5, status="queued")["job_id"])
    for name in ("squeue", "sacct"):
        slurm.shim(name, f'echo {name} >>calls; exec $REAL "$@"')
    slurm.submit()
    assert (slurm.folder / "calls").read_text().split() == ["squeue", "sacct"]


@pytest.mark.main_flow
def test_rows_that_fail_alike_pause_the_rest_until_retry(slurm, cluster):
    config = "notify = 'echo $SWEEP_EVENT >>events'\n[resources]\ngpus = 32"
    slurm.write(
        "n\n" + "".join(f"{n}\n" for n in range(40)),
        f"command = 'sleep 1; trian {{{{ n }}}}'\n{config}",
    )
    slurm.submit()
    until(lambda: not cluster.jobs(), timeout=200)
    status = slurm.sweep("status").stdout
    assert "Paused" in status
    assert status.count("trian: command not found") == 1
    assert slurm.row(39)["status"] == "waiting"
    assert (slurm.folder / "events").read_text().split()[-1] == "paused"
    (slurm.folder / "s.toml").write_text(
        f"command = 'true {{{{ n }}}}'\n{config.replace('32', '1')}"
    )
    assert json.loads(slurm.sweep("retry", "--json").stdout)["unpaused"]
    assert {line["status"] for line in slurm.wait_for_sheet()} == {"done"}
    until(lambda: (slurm.folder / "events").read_text().split()[-1] == "ended")


def test_a_budget_holds_back_what_would_pass_it(slurm):
    config = '[resources]\ngpus = 2\ntime = "1h"'
    slurm.trains(3, "--hold-at 1", f"budget_gpu_hours = 5\n{config}")
    assert "row 2 will wait: it would pass budget_gpu_hours" in slurm.submit().stdout
    slurm.trains(3, "--hold-at 1", f"budget_gpu_hours = 7\n{config}")
    slurm.submit()
    slurm.wait_for(2, status="running")
    assert "GPU-hours:" in slurm.sweep("status").stdout
