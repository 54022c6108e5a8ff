"""`sweep shell` and `sweep gpus`."""

import json
import os
import pty
import subprocess

from tests.project import until
from tests.render.runtimes import container_runtime, last_call, nvidia_smi

SETUP = "setup = ['export FROM_SETUP=yes', 'echo >>setups']\nenv.COLOUR = 'red'\n"
ASK = ("--", "bash", "-c", 'echo $SWEEP_IDX $SWEEP_NODE_RANK $COLOUR "$(pwd)" $FROM_SETUP $IMAGE')


def holding(project, rows=1, config=""):
    project.trains(rows, "--hold-at 1", config)
    project.submit()
    for idx in range(rows):
        project.wait_for(idx, step=1)


def reading(index, use, memory=40960):
    return f"{index}, GPU-{index}abc, {use}, {memory}, 81559, NVIDIA H100 80GB HBM3"


def gpus(project, *arguments):
    return json.loads(project.sweep("gpus", *arguments, "--json").stdout)["gpus"]


def test_a_command_runs_with_the_rows_variables_and_gives_its_exit_code(local):
    holding(local, 2, SETUP + "local.jobs = 2")
    assert local.sweep("shell", 1, *ASK).stdout.split() == [
        "1",
        "0",
        "red",
        str(local.folder),
        "yes",
    ]
    local.sweep("shell", 0, "--", "sh", "-c", "exit 7", code=7)
    assert "nope: No such file" in local.sweep("shell", 0, "--", "nope", code=1).stderr
    assert "--node 0" in local.sweep("shell", 0, "--node", 1, code=2).stderr
    assert (local.folder / "setups").read_text() == "\n\n"


def test_a_command_runs_inside_the_container(local):
    container_runtime(local)
    holding(local, 1, SETUP + "container.image = 'image.sif'")
    assert local.sweep("shell", 0, *ASK).stdout.split() == [
        "0",
        "0",
        "red",
        str(local.folder),
        "yes",
    ]
    assert last_call(local, "apptainer")[-3:] == list(ASK[1:])


def test_a_row_that_is_not_running_cannot_be_entered(local):
    local.trains(2)
    local.submit("--rows", 0, "--wait")
    assert "Row 0 is done" in local.sweep("shell", 0, code=2).stderr
    assert "Row 1 is new" in local.sweep("gpus", 1, code=2).stderr
    assert "no running row" in local.sweep("gpus").stdout


def test_each_row_and_node_of_an_array_is_entered_and_asked_for_its_gpus(slurm):
    nvidia_smi(slurm, *(reading(index, 0 if index == 3 else 90) for index in range(8)))
    command = "command = 'echo up; sleep 600'\n"
    options = "slurm.options = ['--nodelist=127.0.0.11,127.0.0.12']"
    slurm.write("gpus,nodes\n4,2\n4,2\n", command + SETUP + options)
    slurm.submit()
    for idx in (0, 1):
        slurm.wait_for(idx, status="running", attempts=1)
        until(lambda idx=idx: slurm.log(idx).split().count("up") == 2)
    for idx in (0, 1):  # An array's last task has the array's own number.
        said = slurm.sweep("shell", idx, "--node", 1, *ASK).stdout.split()
        assert said == [str(idx), "1", "red", str(slurm.folder), "yes"]

    terminal, its_end = pty.openpty()
    with slurm.start("shell", 0, stdin=its_end, stdout=its_end, stderr=subprocess.DEVNULL) as shell:
        os.write(terminal, b"test -t 0 && exit $((40 + SWEEP_NODES))\n")
        assert shell.wait(90) == 42
    os.close(terminal)
    os.close(its_end)

    found = gpus(slurm)
    assert sorted((gpu["node"], gpu["gpu"]) for gpu in found) == [
        (node, index) for node in ("127.0.0.11", "127.0.0.12") for index in range(4)
    ]
    assert [gpu["gpu"] for gpu in found if gpu["idle"]] == [3, 3]
    assert [row["status"] for row in slurm.rows()] == ["running", "running"]


def test_a_local_row_shows_its_own_gpus_and_what_is_unknown_as_unknown(local):
    local.env["CUDA_VISIBLE_DEVICES"] = "GPU-1abc,GPU-2abc,GPU-3abc"
    nvidia_smi(local, reading(0, 50), reading(1, 97), reading(2, 0), reading(3, "[N/A]", "[N/A]"))
    holding(local, 1, "resources.gpus = 3")
    assert [(g["gpu"], g["use"], g["memory_mb"], g["idle"]) for g in gpus(local, 0)] == [
        (1, 97, 40960, False),
        (2, 0, 40960, True),
        (3, None, None, False),
    ]
    assert last_call(local, "nvidia-smi") == [
        "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total,name",
        "--format=csv,noheader,nounits",
    ]
    screen = local.sweep("gpus").stdout.splitlines()
    assert screen[0] == "s: 3 GPUs, 1 idle (row 0)"
    assert screen[3].endswith("0%  40.0 / 79.6  idle")

    local.shim("nvidia-smi", "echo 'Failed to initialize NVML: Unknown Error'; exit 255")
    assert "Failed to initialize NVML" in local.sweep("gpus", code=1).stderr
