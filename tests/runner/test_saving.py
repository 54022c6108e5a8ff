"""The trainer gets the signal to save once, and its helpers not at all.

The testbed tracks processes with linuxproc, under which Slurm signals every process of a step.
With pgid and `setsid`, its notice misses the trainer as it does under cgroup. `make test-site` runs
the same rows under cgroup itself.
"""

import pytest

from tests.runner.interruptions import outcomes, time_limit_warner
from tests.runner.saving import COMMANDS, ONCE, OWN_SCRIPTS, TORCHRUN, saves, start

ONE_NODE = "slurm.options = ['--nodelist=127.0.0.11']"
TWO_NODES = "resources.nodes = 2\nslurm.options = ['--nodelist=127.0.0.[11-12]']"


@pytest.fixture(params=["linuxproc", "pgid"])
def site(request, own_cluster):
    return own_cluster(accounting=0, grace_time=60, proctrack=request.param)


def preempt(project, cluster):
    cluster.preempt(project.row()["job_id"])


@pytest.mark.torch
def test_a_preempted_trainer_saves_however_it_was_started(site):
    project, cluster = site
    start(project, [*COMMANDS, TORCHRUN], ONE_NODE)
    preempt(project, cluster)
    assert saves(project, 6) == [[ONCE]] * 5 + [[ONCE, ONCE]]
    project.wait_for(status="done")
    assert outcomes(project) == [("preempted", 1), (None, 2)]


def test_on_several_nodes_no_rank_gets_a_second_signal_from_us(site):
    project, cluster = site
    start(project, [*COMMANDS[:2], "python train.py | tee /dev/null"], TWO_NODES, ranks=2)
    preempt(project, cluster)
    assert [[signals for signals, _ in row] for row in saves(project, 3)] == [[1, 1]] * 3


def test_a_preempted_trainer_saves_in_an_own_script(site):
    project, cluster = site
    start(project, [*OWN_SCRIPTS, "srun setsid -w python train.py"], ONE_NODE, own=True)
    preempt(project, cluster)
    assert [signals for [(signals, _)] in saves(project, 4)] == [1] * 4


@pytest.mark.main_flow
def test_before_a_time_limit_no_helper_in_a_step_is_signalled(slurm, cluster):
    warn = time_limit_warner(slurm, cluster)
    start(slurm, OWN_SCRIPTS, own=True)
    for row in slurm.rows():
        warn(row["job_id"])
    assert saves(slurm, 3) == [[ONCE]] * 3


def test_pause_now_signals_each_node_of_a_row_once(slurm):
    start(slurm, COMMANDS[:3], TWO_NODES, ranks=2)
    slurm.sweep("pause", "--now")
    assert saves(slurm, 3) == [[ONCE, ONCE]] * 3


def test_pause_now_signals_a_local_trainer_once(local):
    start(local, COMMANDS, "local.jobs = 5")
    local.sweep("pause", "--now")
    assert saves(local, 5) == [[ONCE]] * 5


def test_a_preemption_reaches_a_trainer_by_the_signal_that_it_saves_on(slurm, cluster):
    start(slurm, ["python train.py USR1"], "retry.signal = 'USR1'")
    cluster.run("scancel", "--signal=TERM", slurm.row()["job_id"])
    assert saves(slurm, 1) == [[ONCE]]


def test_a_trap_that_passes_nothing_on_does_not_keep_a_preemption_from_the_trainer(slurm, cluster):
    script = "trap : USR1; python train.py & wait; wait; exit"
    start(slurm, [script], "retry.signal = 'B:USR1'", own=True)
    cluster.run("scancel", "--signal=TERM", slurm.row()["job_id"])
    assert saves(slurm, 1) == [[ONCE]]


def test_srun_in_an_own_script_keeps_its_options_input_and_exit_code(slurm):
    (slurm.folder / "here").write_text('#!/bin/sh\necho "$SLURM_PROCID $1 $(cat)"; exit 7')
    (slurm.folder / "here").chmod(0o755)
    (slurm.folder / "train.sbatch").write_text(
        "#!/bin/bash\n#SBATCH -n 2 -J mine\n"
        "echo input | srun -lN 1 --ntasks 2 --exact --job-name x here '-a b' || echo code $?\n"
        "srun -n1 printenv SLURM_JOB_NAME\n"
    )
    slurm.write("n\n1\n", 'template = "train.sbatch"')
    slurm.submit("--wait", code=None)
    assert {"0: 0 -a b input", "1: 1 -a b input", "code 7"} <= set(slurm.log().splitlines())
    assert "\nbash\n" not in slurm.log()  # Lightning takes that name for an interactive job.


def test_a_trainer_that_was_told_to_save_and_did_not_is_shown(local):
    script = 'seq -f \'{"step": %g, "total_steps": 9}\' $1 $2; [ $2 = 9 ] || sleep 60'
    (local.folder / "train.sh").write_text(script)
    command = "[ $SWEEP_ATTEMPT = 1 ] && bash train.sh 1 7 || bash train.sh 4 9"
    local.write("time\n4s\n", f"command = '{command}'")
    local.submit("--wait")
    assert local.row()["lost_steps"] == {"stopped_at": 7, "resumed_at": 4}
    assert "row 0: lost steps, though told to save" in local.sweep("status").stdout
    assert "told to save at step 7, but went on from 4" in local.sweep("show", 0).stdout


@pytest.mark.main_flow
def test_a_step_gets_all_the_cpus_and_memory_of_a_job_of_many_tasks(slurm):
    options = ["--ntasks=16", "--gpus-per-task=1", "--cpus-per-task=2", "--mem-per-cpu=2G"]
    command = "scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID"
    slurm.write("n\n1\n", f"command = '{command}'\nslurm.options = {options}")
    slurm.submit("--wait")
    assert "cpu=32,gres/gpu=16,mem=64G" in slurm.log()
