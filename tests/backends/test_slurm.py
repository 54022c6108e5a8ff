import csv
import inspect
import subprocess
import sys

import pytest
import submitit

from orchestrator.backends.slurm.executor import ScriptExecutor
from orchestrator.backends.slurm.site import CapInquiry, gpus_in
from orchestrator.backends.slurm.states import listing, tasks_in
from orchestrator.model.site import Obstacle, Phase
from tests.project import STAND_IN
from tests.public_data import public


@pytest.mark.slow
def test_the_bigcode_sheet_runs_whole_with_the_right_gpus_and_nodes(slurm):
    original = public("tables/bigcode_sheet.csv").read_bytes()
    slurm.sheet.write_bytes(original)
    report = "echo {{ num_layer }} {{ hidden_size }} {{ compute }}"
    report += " on $SLURM_NNODES x $SLURM_GPUS_ON_NODE"
    command = f"{report}; {STAND_IN} --loss {{{{ num_layer }}}}"
    config = '[resources]\ngpus = "{{ num_gpu }}"\n[slurm]\ngpus_per_node = 8'
    (slurm.folder / "s.toml").write_text(f"command = '{command}'\n{config}")
    assert "116 rows to Slurm (testbed) in 4 arrays" in slurm.submit().stdout
    for idx, line in enumerate(slurm.wait_for_sheet(timeout=600)):
        gpus = int(line["num_gpu"])
        assert (line["idx"], line["status"], line["val_loss"]) == (
            str(idx),
            "done",
            f"{line['num_layer']}.0",
        )
        assert slurm.log(idx).count(f" on {max(1, gpus // 8)} x {min(gpus, 8)}\n") == max(
            1, gpus // 8
        )
    assert "4 256 30000000000000000000 on 1 x 8" in slurm.sweep("tail", "39").stdout
    for before, after in zip(
        original.splitlines(), slurm.sheet.read_bytes().splitlines(), strict=True
    ):
        assert after.startswith(before + b",")


def test_only_what_was_asked_for_reaches_sbatch_and_arrays_are_split(own_cluster):
    project, _ = own_cluster(accounting=0, max_array_size=4)
    project.shim("sbatch", 'echo "$@" >>calls; exec $REAL "$@"')
    project.trains(
        6, config='[slurm]\nkeeper = false\noptions = ["--no-requeue", "-J mine", "--nice=5"]'
    )
    project.submit("--wait")
    calls = [line.split()[:-1] for line in (project.folder / "calls").read_text().splitlines()]
    arrays = [word for call in calls for word in call if "array" in word]
    assert sorted(arrays) == ["--array=0-1", "--array=0-3"]
    ours = ["--array", "--output", "--signal", "--job-name", "--open-mode", "--requeue"]
    assert [word.partition("=")[0] for word in calls[0]] == ["--parsable", "--nice", *ours]
    assert [len(project.starts(idx)) for idx in range(6)] == [1] * 6


@pytest.mark.main_flow
def test_every_task_of_an_evenly_spaced_array_is_seen_and_can_be_cancelled(slurm, cluster):
    slurm.trains(80, config='[resources]\ncpus = "{{ 1 + n % 4 }}"\n[slurm]\noptions = ["--hold"]')
    slurm.submit()
    assert ":4" in cluster.run("squeue", "-h", "-o", "%K")
    assert {row["status"] for row in slurm.rows()} == {"queued"}
    slurm.sweep("cancel", "all")
    assert all(name.endswith(".keeper") for _, _, name in cluster.jobs())


def test_submitting_from_python_leaves_the_callers_logging_and_variables_alone(slurm):
    slurm.trains(1)
    program = """
import logging, os
from orchestrator import Sweep
logging.basicConfig(filename="mine.log", filemode="w", format="%(message)s")
before = dict(os.environ)
Sweep("s.csv").submit()
logging.warning(os.environ == before)
"""
    subprocess.run([sys.executable, "-c", program], cwd=slurm.folder, env=slurm.env, check=True)
    assert (slurm.folder / "mine.log").read_text() == "True\n"


@pytest.mark.main_flow
def test_a_refused_request_fails_its_rows_alone_and_submit_tries_the_mended_ones(slurm):
    slurm.write("command,account\ntrue,root\ntrue,nobody\n")
    assert "Invalid account" in slurm.submit(code=1).stderr
    assert [line["status"] for line in slurm.wait_for_sheet()] == ["done", "failed"]
    slurm.sheet.write_text(slurm.sheet.read_text().replace("nobody", "root"))
    slurm.submit("--wait")
    assert [line["attempts"] for line in csv.DictReader(slurm.sheet.open())] == ["1", "1"]


@pytest.mark.parametrize(
    "method",
    [
        "_make_submission_file_text",
        "_make_submission_command",
        "_get_job_id_from_submission_command",
    ],
)
def test_submitit_still_submits_through_the_methods_that_we_override(method):
    theirs, ours = getattr(submitit.SlurmExecutor, method), getattr(ScriptExecutor, method)
    assert list(inspect.signature(theirs).parameters) == list(inspect.signature(ours).parameters)
    assert f"self.{method}(" in inspect.getsource(submitit.SlurmExecutor._submit_command)


@pytest.mark.parametrize(
    ("folded", "tasks"),
    [("7", [7]), ("[4-5,7%2]", [4, 5, 7]), ("[0-20:10]", [0, 10, 20]), ("N/A", [])],
)
def test_folded_task_lists_unfold(folded, tasks):
    assert tasks_in(folded) == tasks


def test_an_unfamiliar_state_is_not_an_end():
    assert listing("1", "HIBERNATING", "None", 0).phase is Phase.UNFAMILIAR


@pytest.mark.parametrize(
    ("why", "obstacle"),
    [
        ("launch failed requeued held", Obstacle.LAUNCH_HOLD),
        ("QOSMaxWallDurationPerJobLimit", Obstacle.IMPOSSIBLE),
        ("QOSMaxGRESPerUser", None),
        ("JobHeldUser", None),
    ],
)
def test_only_some_reasons_for_pending_are_obstacles(why, obstacle):
    assert listing("1", "PENDING", why, 0).obstacle is obstacle


@pytest.mark.parametrize(("exited", "was_launched"), [("53", False), ("256", False), ("9", True)])
def test_a_job_that_a_signal_ended_was_launched_whatever_slurm_calls_it(exited, was_launched):
    assert (listing("1", "FAILED", "JobLaunchFailure", 0, exited).fault is None) == was_launched


def test_gpus_are_counted_in_any_gres():
    assert [gpus_in(g) for g in ("(null)", "gpu:8", "gpu:a100:4(S:0,1),gpu:v100:2,mps:400")] == [
        0,
        8,
        6,
    ]


def test_the_cap_is_that_of_the_rows_qos_or_else_the_users(own_cluster, monkeypatch):
    _, cluster = own_cluster()
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])

    def cap(qos=None):
        return CapInquiry().cap("testbed", qos)

    assert cap() is None
    cluster.run("sacctmgr", "-i", "add", "qos", "long", "set", "MaxSubmitJobsPerUser=5")
    cluster.run("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=50", "qos+=long")
    assert (cap("long"), cap()) == (5, 50)
    cluster.run("sacctmgr", "-i", "modify", "user", "root", "set", "DefaultQOS=long")
    assert cap() == 5
