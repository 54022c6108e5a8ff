"""The rules that real sites have, each on a real Slurm, and what `doctor` says of them."""

import json
import tomllib

import pytest

from orchestrator.backends.slurm.executor import meaning_of
from orchestrator.backends.slurm.states import listing
from orchestrator.model.errors import BackendError, Full, Refused, Unanswered
from orchestrator.model.site import Obstacle, Phase
from tests.project import STAND_IN, until

NO_KEEPER = "[slurm]\nkeeper = false\n"
NEEDS_TIME = 'if job.time_limit == slurm.NO_VAL then return refuse("You must give --time") end'
NEEDS_GPU = 'if not job.tres_per_node then return refuse("Jobs without a GPU are disabled") end'


def with_plugin(own_cluster, rule):
    """A cluster whose job_submit.lua applies this rule."""
    project, cluster = own_cluster(accounting=0)
    (cluster.folder / "job_submit.lua").write_text(
        "function refuse(words) slurm.log_user(words) return slurm.ERROR end\n"
        f"function slurm_job_submit(job) {rule} return slurm.SUCCESS end\n"
        "function slurm_job_modify() return slurm.SUCCESS end\n"
    )
    cluster._options["TESTBED_EXTRA_CONF"] = "JobSubmitPlugins=lua"
    cluster.up()
    return project


def status(project):
    return " ".join(project.sweep("status").stdout.split())


def doctor(project, code):
    report = json.loads(project.sweep("doctor", "--json", "--sheet", "s.csv", code=code).stdout)
    return {finding["check"]: finding for finding in report["findings"]}


def config_in(finding):
    """The first config that a cure offers."""
    lines = finding["cure"].partition("\nOr ")[0].splitlines()
    return "".join(f"{line.strip()}\n" for line in lines if line.startswith(" "))


def test_a_plugins_refusal_is_shown_at_once_and_the_doctors_lines_mend_it(own_cluster):
    project = with_plugin(own_cluster, NEEDS_TIME)
    project.trains(2)
    assert "You must give --time" in project.submit(code=1).stderr
    assert "You must give --time" in status(project).partition("Needs you")[2]
    rows = doctor(project, code=1)["rows"]
    assert "You must give --time" in rows["detail"]
    project.trains(2, config=config_in(rows))
    project.submit("--wait")
    assert [len(project.starts(idx)) for idx in range(2)] == [1, 1]


@pytest.mark.parametrize("rule", ["plugin", "qos"])
def test_where_every_job_needs_a_gpu_the_doctor_gives_the_keeper_one(own_cluster, rule):
    if rule == "plugin":
        project = with_plugin(own_cluster, NEEDS_GPU)
    else:
        project, cluster = own_cluster()
        cluster.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MinTRESPerJob=gres/gpu=1")
    project.trains(1)
    findings = doctor(project, code=1)
    keeper = findings["keeper"]
    assert keeper["verdict"] == "failed"
    assert "could not run" in keeper["detail"]
    assert "keeper = false" in keeper["cure"]
    assert "--gres=gpu:1" in tomllib.loads(config_in(keeper))["slurm"]["keeper_options"]
    project.trains(1, config=config_in(keeper) + config_in(findings["gpu"]))
    assert doctor(project, code=0)["keeper"]["verdict"] == "ok"


def test_a_partition_that_does_not_allow_the_qos_needs_you_until_it_is_mended(own_cluster):
    project, cluster = own_cluster()
    cluster.run("sacctmgr", "-i", "add", "qos", "long")
    cluster.run("sacctmgr", "-i", "modify", "user", cluster.user, "set", "qos+=long")
    cluster.run("scontrol", "update", "PartitionName=main", "AllowQos=long")
    project.trains(1, config=NO_KEEPER)
    project.submit()
    until(lambda: "cannot start: its account or QOS is not allowed there" in status(project))
    project.trains(1, config=NO_KEEPER + config_in(doctor(project, code=1)["job"]))
    assert "renewed  row 0" in project.submit().stdout
    project.wait_for(status="done", attempts=1)


def test_a_denied_account_too_much_memory_and_an_administrators_hold_need_you(own_cluster):
    project, cluster = own_cluster(extra_conf="PartitionName=small MaxMemPerNode=1000")
    accounts = cluster.run("sacctmgr", "-nP", "show", "account", "format=Account").split()
    cluster.run("scontrol", "update", "PartitionName=cancel", f"DenyAccounts={','.join(accounts)}")
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    project.write("command,partition,mem\ntrue,cancel,1G\ntrue,small,2G\ntrue,main,1G\n", NO_KEEPER)
    project.submit()
    cluster.run("scontrol", "hold", project.row(2)["job_id"])
    causes = [
        "or its account is not let in (PartitionConfig)",
        "row 1 cannot start: it asks for more than its partition allows",
        "row 2 cannot start: an administrator has held it",
    ]
    until(lambda: all(map(status(project).__contains__, causes)))


def test_rows_wait_while_this_host_may_not_submit(own_cluster):
    project, cluster = own_cluster(accounting=0)
    cluster.run("scontrol", "update", "PartitionName=main", "AllocNodes=127.0.0.14")
    project.trains(2, config=NO_KEEPER)
    assert "sweep watch" in project.submit(code=1).stderr
    assert [row["status"] for row in project.rows()] == ["waiting"] * 2
    cluster.run("scontrol", "update", "PartitionName=main", "AllocNodes=ALL")
    project.submit("--wait")
    assert [len(project.starts(idx)) for idx in range(2)] == [1, 1]


def test_rows_that_a_node_may_not_send_wait_and_status_says_what_to_do(own_cluster):
    project, cluster = own_cluster(accounting=0)
    project.trains(2, "--hold-at 1", NO_KEEPER + "max_queued = 1")
    project.submit()
    project.wait_for(step=1)
    # The testbed's nodes share the login host's name, so the rule comes after the submit.
    cluster.run("scontrol", "update", "PartitionName=main", "AllocNodes=127.0.0.14")
    (project.folder / "go").touch()
    until(lambda: "AllocNodes" in status(project).partition("Needs you")[2])
    assert [row["status"] for row in project.rows()] == ["done", "waiting"]


def test_a_site_that_hides_jobs_and_nodes_runs_rows_and_shows_a_colleague_the_files(
    own_cluster, colleague
):
    project, _ = own_cluster(accounting=0, extra_conf="PrivateData=jobs,nodes")
    project.trains(1, "--steps 6 --hold-at 3", '[resources]\ngpus = 2\npartition = "main"')
    assert "gpus_per_node" in doctor(project, code=0)["partition"]["cure"]
    project.submit()
    project.wait_for(step=3)
    seen = json.loads(project.sweep("status", "--json", user=colleague).stdout)
    assert [(row["status"], row["step"]) for row in seen["rows"]] == [("running", 3)]
    assert "keeper is gone" not in project.sweep("status", user=colleague).stdout
    assert seen["warnings"] != json.loads(project.sweep("status", "--json").stdout)["warnings"]


def test_a_site_that_hides_its_partitions_runs_rows(own_cluster):
    project, _ = own_cluster(accounting=0, extra_conf="PrivateData=partitions")
    project.trains(1, config='[resources]\ngpus = 2\npartition = "main"')
    project.submit("--wait")
    assert project.row()["status"] == "done"


@pytest.mark.parametrize(("theirs", "ours"), [("long", "normal"), ("normal", "long")])
def test_jobs_in_another_qos_do_not_count_against_the_cap(own_cluster, theirs, ours):
    project, cluster = own_cluster(max_submit_jobs=4)
    cluster.run("sacctmgr", "-i", "add", "qos", "long", "set", "MaxSubmitJobsPerUser=4")
    cluster.run("sacctmgr", "-i", "modify", "user", cluster.user, "set", "qos+=long")

    def hold(qos, tasks):
        cluster.run("sbatch", "--hold", f"--qos={qos}", f"--array=1-{tasks}", "--wrap=true")

    hold(theirs, 4)
    config = f'[resources]\nqos = "{ours}"\n{NO_KEEPER}options = ["--hold"]'
    project.trains(2, config=config)
    project.submit()
    assert [row["status"] for row in project.rows()] == ["queued"] * 2
    hold(ours, 1)
    project.trains(9, config=config)
    project.submit()
    assert [row["status"] for row in project.rows()] == ["queued"] * 3 + ["waiting"] * 6


@pytest.mark.main_flow
@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        (["--ntasks=4", "--gpus-per-task=1"], [4]),
        (["--ntasks=4", "--ntasks-per-gpu=1"], [4]),
        (["--gpus=4", "--ntasks-per-gpu=2"], [4]),
        (["--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=2"], [4, 4]),
        (["--ntasks=12", "--gpus-per-task=1"], [6, 6]),
    ],
)
def test_a_command_sees_all_the_gpus_that_its_tasks_were_given(slurm, options, gpus):
    command = "echo sees $CUDA_VISIBLE_DEVICES $SWEEP_GPUS_PER_NODE"
    slurm.write("n\n0\n", f"command = '{command}'\n{NO_KEEPER}options = {json.dumps(options)}")
    slurm.submit("--wait")
    seen = [line.split()[1:] for line in slurm.log().splitlines() if line.startswith("sees")]
    assert [(len(devices.split(",")), int(told)) for devices, told in seen] == [
        (each, each) for each in gpus
    ]


def test_rows_keep_the_submits_variables_whatever_the_profile_exports(slurm):
    slurm.env |= {"SBATCH_EXPORT": "NONE", "SLURM_EXPORT_ENV": "NONE", "FLAVOUR": "mint"}
    slurm.write("n\n0\n", "command = 'echo tastes of $FLAVOUR'")
    assert doctor(slurm, code=0)["srun"]["verdict"] == "ok"
    slurm.submit("--wait")
    assert "tastes of mint" in slurm.log()


@pytest.mark.parametrize("event", ["crash", "down", "requeue"])
def test_the_loss_of_a_jobs_second_node_is_a_node_failure(slurm, cluster, event):
    command = f"[ $SWEEP_NODE_RANK = 0 ] || exec sleep 600; {STAND_IN} --steps 6 --hold-at 3"
    slurm.write("nodes\n2\n", f"command = '{command}'\n{NO_KEEPER}")
    slurm.submit()
    job_id = slurm.wait_for(step=3)["job_id"]
    second = slurm.history()[0]["nodes"][1]
    if event == "crash":
        cluster.fail(second)
    elif event == "down":
        cluster.run("scontrol", "update", f"NodeName={second}", "State=DOWN", "Reason=test")
    else:
        cluster.run("scontrol", "requeue", job_id)
    slurm.wait_for(attempts=2)
    assert slurm.history()[0]["reason"] == ("preempted" if event == "requeue" else "node_failure")


FAILED = "sbatch: error: Batch job submission failed: "


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        (f"sbatch: error: Your project has timed out\n{FAILED}Unspecified error", Refused),
        (f"sbatch: error: Ask the help desk\n{FAILED}Access/permission denied", Refused),
        (f"{FAILED}Unknown error 7000", Refused),
        (f"{FAILED}Time limit specification required, but not provided", Refused),
        ("sbatch: error: cli_filter plugin terminated with error", Refused),
        (f"sbatch: error: AssocMaxSubmitJobLimit\n{FAILED}Job violates accounting/QOS", Full),
        (f"{FAILED}Access/permission denied", BackendError),
        (f"{FAILED}Required partition not available (inactive or drain)", BackendError),
        (f"{FAILED}Unable to contact slurm controller (connect failure)", BackendError),
        (f"{FAILED}Rate limit exceeded, please retry later", BackendError),
        (f"Invalid banner\n{FAILED}Socket timed out on send/recv operation", Unanswered),
        (f"{FAILED}Unexpected missing socket error", Unanswered),
        (f"{FAILED}Connection reset by peer", Unanswered),
        ("the wrapper could not write its audit log", Unanswered),
    ],
)
def test_sbatchs_last_line_says_whether_the_job_was_refused(said, kind):
    assert type(meaning_of(said)) is kind


@pytest.mark.parametrize(
    ("obstacle", "reasons"),
    [
        (
            None,
            "None; Priority; Dependency; Reservation; QOSGrpGRES; AssocGrpCPURunMinutesLimit; "
            "AssocMaxJobsLimit; QOSMaxJobsPerUserLimit; MaxGRESRunMinsPerUser; PartitionDown; "
            "ReqNodeNotAvail, Reserved for maintenance; Nodes required for job are DOWN, DRAINED",
        ),
        (
            Obstacle.LAUNCH_HOLD,
            "JobHoldMaxRequeue; launch failure limit exceeded requeued held",
        ),
        (
            Obstacle.IMPOSSIBLE,
            "user env retrieval failed requeued held; MaxMemPerLimit; DependencyNeverSatisfied; "
            "AssocGrpGRESMinutes; QOSGrpWallLimit; Reservation big was deleted; "
            "ReservationInvalid; job requeued in held state; QOSMinGRES; AReasonOfNextYear",
        ),
    ],
)
def test_only_reasons_that_are_known_to_pass_are_no_obstacle(obstacle, reasons):
    found = {why: listing("1", "PENDING", why, 0).obstacle for why in reasons.split("; ")}
    assert found == dict.fromkeys(found, obstacle)


def test_an_expedited_job_is_pending():
    job = listing("1", "EXPEDITING", "JobHeldAdmin", 0)
    assert (job.phase, job.obstacle) == (Phase.PENDING, None)


@pytest.mark.parametrize(("told", "code"), [("18944", 74), ("75:0", 75), ("0:9", 137), ("", None)])
def test_an_exit_code_is_read_as_any_version_of_slurm_spells_it(told, code):
    assert listing("1", "FAILED", "NonZeroExitCode", 0, told).exit_code == code
