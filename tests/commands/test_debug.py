"""`sweep debug` runs a row where pdb works, and leaves no trace in the sweep."""

import sys
import time

import pytest

from tests.cli.test_branches import FROM_THE_PIN, tree
from tests.frameworks.huggingface.test_output_dirs import saved, train
from tests.project import STAND_IN, Project, until
from tests.render.runtimes import container_runtime
from tests.terminal import Terminal

PYTHON = f"{sys.executable} -S"
# It adds a mark to the file `state` of the folder that it is given, and stops in pdb if asked to.
TRAINER = """
import os, pathlib, sys
out = pathlib.Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)
state = (out / "state").read_text() if (out / "state").exists() else ""
if os.path.exists("stop") and os.environ["SWEEP_NODE_RANK"] == "0":
    breakpoint()
(out / "state").write_text(state + "x")
print("resumed from", len(state), os.environ.get("WANDB_MODE"), os.environ["WANDB_RUN_ID"])
"""


def trained(project, config, sheet="name\nada\nbob\n"):
    (project.folder / "train.py").write_text(TRAINER)
    project.write(sheet, config)
    project.submit("--wait")
    until(lambda: not project.processes())


def files(project):
    """Every file outside the scratch folders, with its content."""
    found = (each for each in project.folder.rglob("*") if ".debug" not in each.parts)
    return {each: each.read_bytes() for each in found if each.is_file()}


def debugged(project, *arguments, code=0):
    before = files(project)
    done = project.sweep("debug", *arguments, "--sheet=s.csv", code=code)
    assert files(project) == before
    return done


def scratch(project, pattern):
    [path] = project.folder.glob(f"runs/s/.debug/*/{pattern}")
    return path


def use_pdb(project, *arguments, ask="len(state) + 41", answer="41", interrupts=True):
    with Terminal(project, "debug", *arguments, "--sheet=s.csv") as terminal:
        terminal.read_until("(Pdb) ")
        if interrupts:
            time.sleep(0.5)  # Python takes no Ctrl-C until it has begun to read.
            terminal.type("\x03")
            terminal.read_until("KeyboardInterrupt")
        terminal.type(f"p 'is', {ask}\r")
        terminal.read_until(f"('is', {answer})")
        terminal.type("c\r")
        terminal.read_until("exit code 0")
        assert terminal.exit_code() == 0


def test_pdb_works_and_resume_starts_from_a_copy(local):
    trained(local, f"command = '{PYTHON} train.py {{{{ run_dir }}}}'")
    (local.folder / "stop").touch()
    before = files(local)
    use_pdb(local, 1, "--resume", answer="42")
    assert files(local) == before
    assert scratch(local, "idx_1-debug/state").read_text() == "xx"
    assert "sweep debug 1" in local.sweep("show", 1, "--script").stderr


def test_a_row_that_was_never_submitted_runs_and_gives_its_exit_code(local):
    local.write("n\n7\n", "command = 'exit {{ n }}'")
    assert "exit code 7" in debugged(local, 0, code=7).stderr
    assert not list(local.folder.glob("runs/s/.debug/idx*"))
    assert "Leave --resume out" in debugged(local, 0, "--resume", code=2).stderr
    assert "no row 3" in debugged(local, 3, code=2).stderr


def test_it_logs_to_no_wandb_run_even_if_the_config_names_one(local):
    env = "env = { WANDB_MODE = 'online', WANDB_RUN_ID = '{{ name }}' }"
    trained(local, f"command = '{PYTHON} train.py $SWEEP_RUN_DIR'\n{env}", "name\nada\n")
    assert "resumed from 0 online ada" in local.log(0)
    mode, run_id = debugged(local, 0).stdout.split()[-2:]
    assert mode == "disabled" and "-debug-" in run_id


def spelt(name, script, *, slow=True):
    return pytest.param(script, id=name, marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize(
    "script",
    [
        spelt("variables", 'R="$PWD/runs"; D="$R"/s/idx_${SWEEP_IDX}-run1\nT "$D/a"', slow=False),
        spelt("a value", "T out/{{ name }}"),
        spelt("the index", "cd sub\nT ../out/$SWEEP_IDX"),
        spelt("a value in a variable", 'export N={{ name }}\nT "my out/$N"'),
        spelt("a bare word", "T {{ name }}"),
        spelt("an unknown root", 'T "$(realpath runs)"/s/idx_$SWEEP_IDX-run1'),
        spelt("a folder above", "T out/{{ idx }}/a"),
        spelt("a log", "mkdir -p out; T {{ run_dir }} | tee out/{{ name }}.txt"),
    ],
)
def test_an_output_that_the_script_names_itself_is_led_to_the_scratch_folder(tmp_path, script):
    (folder := tmp_path / "a study").mkdir()
    (folder / "sub").mkdir()
    project = Project(folder, "local")
    body = script.replace("T ", f"{PYTHON} '{folder}/train.py' ")
    (folder / "job.sh").write_text(f"#!/bin/bash\n{body}\n")
    trained(project, "template = 'job.sh'\nlabels = ['name']")
    assert "resumed from 0" in debugged(project, 1).stdout
    assert "resumed from 1" in debugged(project, 1, "--resume").stdout


@pytest.mark.slow
def test_a_folder_that_the_trainer_makes_for_the_row_in_a_shared_one_is_left_alone(local):
    (local.folder / "out").mkdir()
    (local.folder / "out/notes").write_text("old\n")
    (local.folder / "train.py").write_text(TRAINER.replace("argv[1]", "argv[1], sys.argv[2]"))
    command = f"command = 'cat out/notes; {PYTHON} train.py out {{{{ name }}}}'"
    local.write("name\nada\nbob\ncat\n", command)
    local.submit("--rows", "0-1", "--wait")
    until(lambda: not local.processes())
    assert debugged(local, 1, "--resume").stdout.startswith("old\nresumed from 1")
    assert debugged(local, 2).stdout.startswith("old\nresumed from 0")


def test_a_path_that_may_be_the_run_folder_is_refused(local):
    local.write("n\n1\n", "command = 'touch runs/s/idx_$(echo 0)-run1/x'")
    assert "SWEEP_RUN_DIR" in debugged(local, 0, code=2).stderr


@pytest.mark.parametrize("output", ["out/{{ idx }}", "out/{{ name }}"])
def test_a_row_that_has_yet_to_run_finds_nothing_of_it_and_keeps_its_inputs(local, output):
    (local.folder / "train.py").write_text(TRAINER)
    (local.folder / "data").mkdir()
    (local.folder / "data/bob.bin").write_text("tokens")
    command = f"cat data/{{{{ name }}}}.bin; echo org/{{{{ name }}}}; {PYTHON} train.py {output}"
    local.write("name\nada\nbob\n", f"command = '{command}'")
    assert debugged(local, 1).stdout.startswith("tokensorg/bob\nresumed from 0")
    assert scratch(local, "*/*/state").read_text() == "x"


@pytest.mark.parametrize(
    "output_dir", ["out/{{ idx }}", pytest.param("my out", marks=pytest.mark.slow)]
)
def test_an_output_dir_from_the_config_is_neither_resumed_from_nor_written_to(local, output_dir):
    train(local, "ab", output_dir)
    local.submit("--wait")
    until(lambda: not local.processes())
    debugged(local, 1)
    debugged(local, 1, "--resume")
    assert sorted(saved(local.folder / "runs/s/.debug").values()) == ["b", "b", "bb"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [FROM_THE_PIN, ""], ids=["named", "in its folder"])
def test_a_branch_starts_from_a_copy_of_its_parents_checkpoint(local, flags):
    tree(local, "a,10,,,\nb,8,a,5,\nc,12,a,10,\n", flags)
    local.submit("--rows", "0-1", "--wait")
    until(lambda: not local.processes())
    for idx in (1, 2):  # The second has no run and no pin.
        debugged(local, idx)
    assert scratch(local, "idx_1-debug/final").read_text() == "[0, 0, 0, 0, 0, 1, 1, 1]"
    assert scratch(local, "idx_2-debug/final").read_text() == str([0] * 10 + [2, 2])


@pytest.mark.slow
def test_a_stage_gets_a_copy_of_the_training_that_it_may_write_to(local):
    stage = f"{PYTHON} train.py {{{{ run_dir }}}}; {PYTHON} train.py {{{{ stage_dir }}}}"
    config = f"command = '{PYTHON} train.py {{{{ run_dir }}}}'\nafter.eval.command = '{stage}'"
    trained(local, config, "name\nada\n")
    said = debugged(local, 0, "--stage", "eval").stdout
    assert [line.split()[2] for line in said.splitlines()] == ["2", "0"]


@pytest.mark.slow
def test_resume_copies_no_earlier_checkpoint(local):
    script = "mkdir -p {{ run_dir }}/step-00000000{1,2}; ls {{ run_dir }} >>{{ run_dir }}/seen"
    saves = "for each in {{ run_dir }}/step-*; do touch $each/progress.json; done"
    local.write("name\nada\n", f"command = 'ls {{{{ run_dir }}}}; {script}; {saves}'")
    local.submit("--wait")
    until(lambda: not local.processes())
    assert debugged(local, 0, "--resume").stdout.split() == ["seen", "step-000000002"]


@pytest.mark.slow
def test_a_running_row_goes_on_and_keeps_its_gpu(local):
    local.env["CUDA_VISIBLE_DEVICES"] = "GPU-debug1"
    local.trains(1, "--hold-at 2", "resources.gpus = 1")
    local.submit()
    local.wait_for(step=2)
    assert "sweep pause" in local.sweep("debug", 0, code=1).stderr
    (local.folder / "go").touch()
    local.wait_for(status="done", attempts=1)


@pytest.mark.slow
def test_pdb_works_in_a_container_and_under_a_launcher(local):
    container_runtime(local)
    (local.folder / "train.py").write_text(TRAINER.replace("argv[1]", "argv[2]"))
    (local.folder / "stop").touch()
    config = "template = 'tasks'\nvalues.script = 'train.py'\nargs.out = '{{ run_dir }}'\n"
    local.write("n\n1\n", config)
    use_pdb(local, 0, interrupts=False)
    command = f"command = '{PYTHON} train.py --out {{{{ run_dir }}}}'\n"
    local.write("n\n1\n", command + "container.image = 'image.sif'")
    use_pdb(local, 0, ask="os.environ['WANDB_MODE']", answer="'disabled'")


@pytest.mark.main_flow
def test_pdb_works_in_an_allocation_with_the_rows_resources(slurm):
    (slurm.folder / "train.py").write_text(TRAINER)
    (slurm.folder / "stop").touch()
    slurm.write("gpus\n2\n", f"command = '{PYTHON} train.py {{{{ run_dir }}}}'")
    use_pdb(slurm, 0, ask="os.environ['SLURM_GPUS_ON_NODE']", answer="'2'")


@pytest.mark.slow
def test_a_hangup_gives_the_allocation_back(slurm, cluster):
    slurm.write("n\n1\n", "command = 'echo up; sleep 600'")
    with Terminal(slurm, "debug", 0, "--sheet=s.csv") as terminal:
        terminal.read_until("up\r")
        assert len(cluster.jobs()) == 1
    until(lambda: not cluster.jobs())


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True], ids=["a command", "an own script"])
def test_a_row_of_two_nodes_runs_on_both_and_submits_nothing(slurm, cluster, own):
    (slurm.folder / "train.py").write_text(TRAINER)
    command = f'{PYTHON} train.py "$SWEEP_RUN_DIR/$SLURM_NODEID"'
    header = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --export=ALL\n"
    body = f"srun bash -c '{command}'\n[[ ! -e stop ]] || sbatch --wrap 'touch late'\n"
    (slurm.folder / "job.sh").write_text(header + body)
    config = "template = 'job.sh'" if own else f"command = '{command}'\nresources.nodes = 2"
    trained(slurm, config, "name\nada\n")
    until(lambda: not cluster.jobs())
    (slurm.folder / "stop").touch()
    before = files(slurm)
    with Terminal(slurm, "debug", 0, "--resume") as terminal:
        terminal.read_until("(Pdb) ")
        terminal.type("p len(state) + 41\r")
        terminal.read_until("42")
        terminal.type("c\r")
        terminal.read_until("exit code 0")
    until(lambda: not cluster.jobs())
    assert files(slurm) == before
    assert [scratch(slurm, f"*/{node}/state").read_text() for node in (0, 1)] == ["xx", "xx"]


@pytest.mark.slow
def test_a_packed_row_gets_a_job_of_its_own(slurm, cluster):
    slurm.write("n\n0\n1\n", f"command = '{STAND_IN} --n {{{{ n }}}}'\nresources.gpus = 0.5")
    slurm.submit("--wait")
    until(lambda: not cluster.jobs())
    assert '"val_loss": 2.0' in debugged(slurm, 1).stdout
    assert slurm.row(1)["attempts"] == 1
