"""The user's own sbatch script as the template."""

import pytest

from tests.project import STAND_IN
from tests.runner.interruptions import outcomes, time_limit_warner

REAL = r"""#!/bin/bash
#SBATCH --job-name=theirs
#SBATCH -N 2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4   # a comment
#SBATCH --time=00:30:00
#SBATCH --output=theirs-%j.out
#SBATCH --no-requeue
#SBATCH --comment="two words"

module load cuda
list=(a b c)
echo "items ${#list[@]}"
export ARGS="--lr {{ lr }} --name 'row {{ idx }}'"
srun bash -c "echo \"rank \$SWEEP_NODE_RANK: $ARGS\"; test -d \$TMPDIR"
scontrol show job "$SLURM_JOB_ID"
"""


def own(project, body, sheet="n\n0\n", config=""):
    script = body if body.startswith("#!") else f"#!/bin/bash\n{body}\n"
    (project.folder / "train.sbatch").write_text(script, newline="")
    project.write(sheet, f'template = "train.sbatch"\n{config}')


def statuses(project, steps):
    """Runs each piece of script as a row, and gives it back beside the row's status."""
    cases = "".join(
        f"{{% if n == {n} %}}{step}\n{{% endif %}}" for n, (step, _) in enumerate(steps)
    )
    sheet = "n\n" + "".join(f"{n}\n" for n in range(len(steps)))
    own(project, f"{cases}echo finished", sheet, "retry.pause_after = 0")
    project.submit("--wait", code=1)
    return [(step, row["status"]) for (step, _), row in zip(steps, project.rows(), strict=True)]


def test_a_real_script_with_dos_line_ends_runs_as_sbatch_would_run_it(slurm):
    slurm.shim("module", 'echo "module $*"')
    own(slurm, REAL.replace("\n", "\r\n"), "lr,time\n3e-4,2h\n")
    slurm.submit("--wait")
    log = slurm.log()
    assert log.count("module load cuda") == log.count("items 3") == 1
    for rank in (0, 1):
        assert f"rank {rank}: --lr 0.0003 --name 'row 0'" in log
    for theirs in ("NumNodes=2", "gpu:4", "Comment=two words"):
        assert theirs in log
    for ours in ("JobName=s.", "Requeue=1", "TimeLimit=02:00:00"):
        assert ours in log
    assert not list(slurm.folder.glob("theirs*"))


def test_a_failed_training_step_fails_the_row_and_a_tolerated_failure_does_not(slurm):
    steps = [
        ("srun bash -c 'exit 3'", "failed"),
        ("python -c 'exit(3)' >/dev/null; python missing.py 2>&1 | tee out", "failed"),
        ("$LAUNCHER missing.py", "failed"),
        ("cd . && python missing.py 'a;b' \\\n  --lr 1 |&\n  tee out", "failed"),
        ("train() { python missing.py; echo trained; }; train", "failed"),
        ("srun false & wait", "failed"),
        ("mkdir .; module purge; grep -q x /dev/null; srun true", "done"),
        ("python missing.py || true", "done"),
        ("srun false || echo oh well", "failed"),
        (f"srun false; srun {STAND_IN}", "done"),
    ]
    cases = "".join(f"{n})\n{step}\n;;\n" for n, (step, _) in enumerate(steps))
    sheet = "n\n" + "".join(f"{n}\n" for n in range(len(steps)))
    body = f"LAUNCHER=python\ncase {{{{ n }}}} in\n{cases}esac\necho finished"
    own(slurm, body, sheet, "retry.pause_after = 0")
    slurm.submit("--wait", code=1)
    assert [
        (step, row["status"]) for (step, _), row in zip(steps, slurm.rows(), strict=True)
    ] == steps


@pytest.mark.parametrize("line", ["echo {{ name }}", 'CMD="a {{ name }}"', "#SBATCH -p {{ name }}"])
def test_a_cell_with_special_characters_is_refused(local, line):
    own(local, line, "name\n$(touch pwned)\n")
    assert "special to the shell" in local.submit(code=2).stderr


def test_a_script_that_goes_to_its_submit_folder_stays_in_the_snapshot(slurm):
    own(slurm, 'cd "$SLURM_SUBMIT_DIR"\nsrun pwd', config="snapshot = true")
    slurm.submit("--wait")
    assert slurm.log().splitlines()[-2].startswith(f"{slurm.folder}/.sweep/s/copies/")


@pytest.mark.parametrize("reason", ["preempted", "timeout"])
def test_a_stopped_script_resumes(slurm, cluster, reason):
    warn = time_limit_warner(slurm, cluster)
    own(slurm, f"srun {STAND_IN} --hold-at 2\necho $SWEEP_ATTEMPT >>finished")
    slurm.submit()
    job_id = slurm.wait_for(step=2)["job_id"]
    if reason == "preempted":
        cluster.preempt(job_id)
    else:
        warn(job_id)
    slurm.wait_for(status="done")
    assert outcomes(slurm) == [(reason, 1), (None, 3)]
    assert (slurm.folder / "finished").read_text() == "2\n"


def test_a_trainer_that_fails_in_the_background_fails_the_row(local):
    (local.folder / "own.sh").write_text("#!/bin/bash\npython -c \\\n  'assert {{ n }}' &\nwait\n")
    local.write("n\n0\n1\n", 'template = "own.sh"')
    local.submit("--wait", code=1)
    assert [row["status"] for row in local.rows()] == ["failed", "done"]


def test_a_crash_before_any_step_is_seen_however_the_trainer_is_called(local):
    local.shim("some-trainer", "exec python crash.py")
    local.shim("quiet-trainer", "exit 2")
    (local.folder / "crash.py").write_text("raise ValueError('no data')")
    steps = [
        ("some-trainer", "failed"),
        ("quiet-trainer train --lr 1", "failed"),
        ("timeout -k 5 2h python crash.py", "failed"),
        ("stdbuf -oL python missing.py", "failed"),
        ("python crash.py && touch ok", "failed"),
        ("cd nowhere && python crash.py", "failed"),
        ("nvidia-smi --query; some-banner; false; python -V", "done"),
        (f"some-trainer --warm-up; {STAND_IN}; quiet-trainer --upload", "done"),
    ]
    assert statuses(local, steps) == steps


def test_a_crash_is_seen_past_the_scripts_own_trap(local):
    own(local, "trap 'echo oops' ERR\npython -c 'assert {{ n }}'\necho finished", "n\n0\n1\n")
    local.submit("--wait", code=1)
    assert [row["status"] for row in local.rows()] == ["failed", "done"]


def test_a_trainer_of_any_name_that_fails_fails_the_row(local):
    for name in ("perl", "julia", "conda", "wandb", "train"):
        local.shim(name, "exit 255")
    loss = """echo '{"val_loss": 2.5}'"""
    steps = [
        ("perl train.pl", "failed"),
        ("julia train.jl; date; cp s.csv copy", "failed"),
        ("perl train.pl 2>&1 | grep -v noise | tail -n 5", "failed"),
        ("train", "failed"),
        ("not-installed", "failed"),
        ("not-installed train.R; date", "failed"),
        ("conda run -n lab train", "failed"),
        ("wandb agent abc", "failed"),
        ("fit() { perl train.pl; echo fitted; }; fit", "failed"),
        ("conda activate lab; wandb login; ls nowhere | wc -l; x=$(cat nowhere); date", "done"),
        ("perl warm-up.pl || true", "done"),
        (f"perl warm-up.pl; {loss}", "done"),
        ("echo 'train; true' >profile; . ./profile", "done"),
    ]
    assert statuses(local, steps) == steps
    assert "`perl train.pl` in line" in local.row(0)["error"]
    assert "|| true" in local.row(0)["error"]


def test_a_bare_wait_hides_no_crash(local):
    local.shim("crash", "exit 3")
    (local.folder / "inner.sh").write_text("crash >log &\nwait\n")
    steps = [
        ("python -c 'assert 0' >log 2>&1 & wait", "failed"),
        ("crash & sleep 0.5; wait", "failed"),
        ("(sleep 0.3; crash) & sleep 0.6 & wait", "failed"),
        ("python -c 'assert 0' 2>&1 | cat &\nwait", "failed"),
        (f"({STAND_IN}; crash) & wait", "failed"),
        ("bash inner.sh", "failed"),
        ("sleep 600 & kill $!; wait", "done"),
        (f"crash & wait; {STAND_IN} & wait; wait", "done"),
    ]
    assert statuses(local, steps) == steps


def test_a_bare_wait_hides_no_crash_in_a_command(local):
    local.write("n\n0\n1\n", """command = "python -c 'assert {{ n }}' >log 2>&1 & wait\"""")
    local.submit("--wait", code=1)
    assert [row["status"] for row in local.rows()] == ["failed", "done"]


OLD_LOG = """\
sweep: told to stop
sweep: line 12 failed with 1: python train.py
0 sweep: line 12 failed with 1: python train.py
srun: error: node7: task 0: Exited with exit code 1
stopped
exited
"""


def test_a_script_that_prints_an_old_log_is_not_obeyed(slurm):
    (slurm.folder / "old.out").write_text(OLD_LOG)
    own(slurm, "srun cat old.out")
    slurm.submit("--wait")
    assert slurm.row()["attempts"] == 1


def test_a_command_that_prints_an_old_log_on_two_nodes_is_not_killed(slurm):
    (slurm.folder / "old.out").write_text(OLD_LOG)
    slurm.write("nodes\n2\n", 'command = "cat old.out; sleep 7"')
    slurm.submit("--wait")
    assert slurm.row()["attempts"] == 1


def test_a_script_that_completes_under_bash_is_left_as_it_is(local):
    """Its options, `$_`, matches and traps are its own, and `set -x` shows nothing of ours."""
    script = """#!/bin/bash
set -eux
tag=$(grep absent s.csv | cut -c1)
mkdir -p deep/er && cd "$_"
[[ run7 =~ ([0-9]) ]]; false | true
trap 'echo "left with $?"' EXIT
yes | head -n 1
sleep 0.1 | cat & wait
echo "${BASH_REMATCH[1]} ${PIPESTATUS[*]} ${PWD##*/} {{ n }}"
"""
    own(local, script)
    local.submit("--wait")
    assert {"7 0 er 0", "left with 0"} <= set(local.log().splitlines())
    assert "_sweep" not in local.log()


def test_a_helper_step_that_is_left_running_does_not_fail_the_row(slurm):
    own(slurm, "srun --overlap sleep 500 &\nsleep 1\nsrun --overlap echo {{ n }}\necho finished")
    slurm.submit("--wait")
    assert slurm.row()["attempts"] == 1
