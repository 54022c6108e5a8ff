"""Real Apptainer, in its unprivileged mode, on an image made of this machine's own programs."""

import json
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.project import until
from tests.runner.interruptions import outcomes, time_limit_warner
from tests.testbed import Testbed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH"),
]

PROGRAMS = ("bash", "sh", "cat", "env", "grep", "sleep", "touch")
RUN = "runs/s/idx_0-run1"

# Its save takes a while, and needs a part of the image that nothing has read yet.
TRAINER = """
report() { echo '{"step": '$1', "total_steps": 2}'; }
[[ $SWEEP_ATTEMPT == 1 ]] || { report 2; exit; }
trap 'sleep 1; cat /weights >"$SWEEP_RUN_DIR/saved$SWEEP_NODE_RANK"; exit' TERM
echo $IMAGE $SWEEP_NODE_RANK $SLURM_NODEID $MASTER_ADDR >"$SWEEP_RUN_DIR/up$SWEEP_NODE_RANK"
report 1
while true; do sleep 0.1; done
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def skip_unless_it_runs(image):
    command = ["apptainer", "exec", "--userns", image, "bash", "-c", "true"]
    tried = subprocess.run(command, capture_output=True, text=True, check=False)
    if tried.returncode:
        pytest.skip(f"apptainer cannot run {image.name} here: {tried.stderr.strip()}")
    return image


@pytest.fixture
def cluster(_use_testbed, slurm_release):
    """Its jobs are root's: a SIF is read through /dev/fuse, which may be closed to other users."""
    with Testbed(slurm_release, "root") as bed:
        yield _use_testbed(bed)


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    root = tmp_path_factory.mktemp("sandbox")
    for folder in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    programs = [shutil.copy(shutil.which(name), root / "bin") for name in PROGRAMS]
    for library in set(re.findall(r"/(\S+) \(0x", output("ldd", *programs))):
        (root / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{library}", root / library)
    for name in ("passwd", "group"):
        (root / "etc" / name).touch()
    (root / "weights").write_text("weights")
    variables = "export IMAGE=yes COLOUR=grey TMPDIR=/nowhere\n"
    (root / ".singularity.d/env/90-environment.sh").write_text(variables)
    return skip_unless_it_runs(root)


@pytest.fixture(scope="module")
def sif(sandbox, tmp_path_factory):
    image = tmp_path_factory.mktemp("sif") / "image.sif"
    output("apptainer", "build", image, sandbox)
    return skip_unless_it_runs(image)


def container(image, *options):
    return f'\n[container]\nimage = "{image}"\noptions = {json.dumps(["--userns", *options])}\n'


def train(project, config, command="bash train.sh", nodes=1):
    """The job's id, once the trainer is running on every node."""
    (project.folder / "train.sh").write_text(TRAINER)
    project.write(f"nodes\n{nodes}\n", f"command = '{command}'\n{config}")
    project.submit()
    until(lambda: len(written(project, "up")) == nodes)
    return project.wait_for(step=1)["job_id"]


def written(project, name):
    return [path.read_text().strip() for path in sorted(project.folder.glob(f"{RUN}/{name}*"))]


def processes(project):
    """Of the row's job, with the runtime and its drivers, whose environment is their own."""
    run_dir = str(project.folder / RUN)
    found = psutil.process_iter(["environ", "cmdline"])
    ours = [each for each in found if (each.info["environ"] or {}).get("SWEEP_RUN_DIR") == run_dir]
    agents = [each for each in ours if "orchestrator.runner.agent" in each.info["cmdline"]]
    return {*ours, *(child for agent in agents for child in agent.children(recursive=True))}


@pytest.mark.parametrize("options", [[], ["--cleanenv"], ["--containall"]], ids=str)
def test_variables_and_mounts_get_in(local, sif, tmp_path_factory, options):
    data = tmp_path_factory.mktemp("some data")
    (data / "corpus").write_text("words\n")
    local.env["DATA"] = str(data)
    (local.folder / "look.sh").write_text(
        'printf "%s\\n" $IMAGE $COLOUR "$NOTE" ${FROM_SETUP-no} $SWEEP_IDX "$PWD"\n'
        'cat /data/corpus; touch "$TMPDIR/file" && ! touch /data/file'
    )
    local.write(
        "note\n$(touch pwned); it's `x`\n",
        """command = 'bash look.sh >{{ run_dir }}/seen'
        setup = ["export FROM_SETUP=yes", "unset WANDB_RESUME"]
        env = {COLOUR = "red", NOTE = "{{ note }}"}"""
        + container(sif, *options)
        + 'mounts = ["$DATA:/data:ro"]',
    )
    local.submit("--wait")
    assert written(local, "seen")[0].splitlines() == [
        *("yes", "red", "$(touch pwned); it's `x`", "no" if options else "yes"),
        *("0", str(local.folder), "words"),
    ]
    assert not (local.folder / "pwned").exists()


def test_a_failure_behind_a_pipe_fails_the_row(local, sif):
    local.write("n\n0\n", 'command = "(exit 3) | cat; true"' + container(sif))
    local.submit("--wait", code=1)
    assert local.row()["error"] == "exit code 3"


@pytest.mark.parametrize("relative", [False, True])
def test_a_snapshot_runs_and_writes_to_runs_behind_links(local, sif, tmp_path_factory, relative):
    disk = tmp_path_factory.mktemp("disk")
    (disk / "volume/me").mkdir(parents=True)
    (disk / "scratch").symlink_to(disk / "volume")
    mine = disk / "scratch/me"
    (local.folder / "runs").symlink_to(os.path.relpath(mine, local.folder) if relative else mine)
    (local.folder / "corpus.bin").write_text("words")
    (local.folder / "look.sh").write_text("pwd; cat corpus.bin")
    config = "snapshot = true\ncommand = 'bash look.sh >{{ run_dir }}/seen'"
    local.write("n\n0\n", config + container(sif, "--containall"))
    local.submit("--wait")
    folder, data = written(local, "seen")[0].splitlines()
    assert Path(folder).is_relative_to(local.folder / ".sweep/s/copies")
    assert data == "words"


@pytest.mark.parametrize("options", [[], ["--containall"]], ids=str)
def test_each_node_has_its_rank_and_saves_on_a_preemption(slurm, cluster, sif, options):
    programs = re.search(r"^LIBEXECDIR=(.*)", output("apptainer", "buildcfg"), re.MULTILINE)[1]
    if list(Path(programs).glob("apptainer/bin/squashfuse*")):
        pytest.skip("this apptainer has a squashfuse of its own, which the notice ends")
    cluster.preempt(train(slurm, container(sif, *options), nodes=2))
    slurm.wait_for(status="done")
    first = slurm.history()[0]["nodes"][0]
    assert written(slurm, "up") == [f"yes {rank} {rank} {first}" for rank in (0, 1)]
    assert written(slurm, "saved") == ["weights", "weights"]
    assert outcomes(slurm) == [("preempted", 1), (None, 2)]


def test_a_worker_saves_after_its_launcher_has_died(slurm, cluster, sandbox):
    launcher = 'bash -c "bash train.sh; true"'
    cluster.preempt(train(slurm, container(sandbox, "--containall"), launcher))
    slurm.wait_for(status="done")
    assert written(slurm, "saved") == ["weights"]


@pytest.mark.parametrize("command", ["bash train.sh", "bash train.sh & wait"])
def test_the_trainer_saves_before_the_time_limit_behind_a_wrapper(slurm, cluster, sif, command):
    warn = time_limit_warner(slurm, cluster)
    slurm.shim("site-wrapper", f'apptainer exec --bind "{slurm.folder},$TMPDIR" "$@"')
    config = container(sif) + 'wrapper = "site-wrapper"'
    warn(train(slurm, config, command + "; touch after.$SWEEP_ATTEMPT"))
    slurm.wait_for(status="done")
    assert written(slurm, "saved") == ["weights"]
    assert outcomes(slurm) == [("timeout", 1), (None, 2)]
    assert [path.name for path in slurm.folder.glob("after.*")] == ["after.2"]


def test_a_local_cancel_spares_a_squashfuse_that_would_die_of_it(local, sif):
    local.shim("site-wrapper", f'PATH="{os.environ["PATH"]}" apptainer exec "$@"')
    train(local, container(sif, f"--bind={local.folder},$TMPDIR") + 'wrapper = "site-wrapper"')
    local.sweep("cancel", 0)
    until(lambda: written(local, "saved") == ["weights"], timeout=20)


def enter_and_cancel(project, image, nodes):
    config = "env.COLOUR = 'red'" + container(image, "--containall")
    train(project, config, nodes=nodes)
    asked = 'echo $IMAGE $COLOUR $SWEEP_NODE_RANK "$PWD"; exit 7'
    said = project.sweep("shell", 0, "--node", nodes - 1, "--", "bash", "-c", asked, code=7)
    assert said.stdout.split() == ["yes", "red", str(nodes - 1), str(project.folder)]

    terminal, its_end = pty.openpty()
    with project.start("shell", 0, stdin=its_end, stdout=its_end, stderr=its_end) as shell:
        os.write(terminal, b"test -t 0 && test -e /weights && exit 42; exit\n")
        assert shell.wait(90) == 42
    os.close(terminal)
    os.close(its_end)

    running = processes(project)
    assert any(each.name().startswith("squashfuse") for each in running)
    project.sweep("cancel", 0)
    until(lambda: not any(each.is_running() for each in running), timeout=30)


def test_a_local_row_is_entered_and_cancelled_with_no_process_left(local, sif):
    enter_and_cancel(local, sif, nodes=1)


def test_a_row_on_two_nodes_is_entered_and_cancelled_with_no_process_left(slurm, sif):
    enter_and_cancel(slurm, sif, nodes=2)
