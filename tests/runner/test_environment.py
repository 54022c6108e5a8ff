"""What every job is given, and what no job can be."""

import random
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from orchestrator.runner.launch import PORTS
from tests.project import STAND_IN, until
from tests.testbed import NODES

MEETS = """
import json, os, socket, time
from pathlib import Path
env = os.environ
server = socket.create_server((env["MASTER_ADDR"], int(env["MASTER_PORT"])))
print("has", env["MASTER_ADDR"], env["MASTER_PORT"], env["CUDA_VISIBLE_DEVICES"])
Path(f"up{env['SWEEP_IDX']}").touch()
while len(list(Path().glob("up?"))) < 4:
    time.sleep(0.1)
"""


def said(log, word):
    return [line.split()[1:] for line in log.splitlines() if line.startswith(f"{word} ")]


def test_four_rows_share_a_node_though_the_first_port_of_each_is_taken(slurm, cluster):
    (slurm.folder / "meet.py").write_text(MEETS)
    options = f'slurm.options = ["--nodelist={NODES[0]}", "--hold"]'
    slurm.write("gpus\n2\n2\n2\n2\n", f'command = "python meet.py"\n{options}')
    slurm.submit()
    job_ids = [row["job_id"] for row in slurm.rows()]
    taken = {random.Random(job_id).choice(PORTS) for job_id in job_ids}
    with ExitStack() as stack:
        for port in taken:
            with suppress(OSError):
                stack.enter_context(socket.create_server((NODES[0], port)))
        cluster.run("scontrol", "release", ",".join(job_ids))
        slurm.submit("--wait")
    nodes, ports, gpus = zip(*(said(slurm.log(idx), "has")[0] for idx in range(4)), strict=True)
    assert set(nodes) == {NODES[0]}
    assert len(set(map(int, ports)) - taken) == 4
    assert sorted(",".join(gpus).split(",")) == list("01234567")


@pytest.mark.main_flow
def test_each_of_four_nodes_has_its_rank_and_a_tmpdir_that_is_removed(slurm):
    names = "SWEEP_NODE_RANK SLURMD_NODENAME SWEEP_NODES SWEEP_GPUS_PER_NODE MASTER_ADDR TMPDIR"
    command = 'touch "$TMPDIR/a"; echo node $' + names.replace(" ", " $")
    slurm.write("gpus\n32\n", f"command = '{command}'")
    slurm.submit("--wait")
    lines = sorted(said(slurm.log(), "node"))
    assert [line[:5] for line in lines] == [
        [str(rank), node, "4", "8", NODES[0]] for rank, node in enumerate(NODES)
    ]
    scratches = {line[5] for line in lines}
    assert len(scratches) == 4
    until(lambda: not any(Path(each).exists() for each in scratches))


def test_a_tmpdir_of_the_users_is_made_on_every_node(slurm):
    config = "command = 'test -d $TMPDIR && echo in $TMPDIR'\nenv.TMPDIR = '{{ run_dir }}/a/b'"
    slurm.write("nodes\n2\n", config)
    slurm.submit("--wait")
    assert said(slurm.log(), "in") == [[f"{slurm.folder}/runs/s/idx_0-run1/a/b"]] * 2


def test_the_wandb_id_belongs_to_the_run(local):
    command = f"echo id $WANDB_RUN_ID $WANDB_RESUME; {STAND_IN} --steps 2 --quit-after 1"
    local.write("name\na\nb\n", f"command = '{command}'")
    local.submit("--wait")
    local.sweep("retry", 0, "--fresh")
    local.submit("--wait")
    first, again, fresh, _ = said(local.log(0), "id")
    assert first == again
    assert first[1] == "allow"
    assert len({first[0], fresh[0], said(local.log(1), "id")[0][0]}) == 3


def test_wandb_gets_a_name_and_a_group_unless_the_user_set_them(local):
    command = "command = 'echo named $WANDB_NAME $WANDB_RUN_GROUP # {{ n }}'\n"
    local.write("n\n0\n", command + "after.eval.command = 'echo named $WANDB_NAME'")
    local.submit("--wait")
    assert said(local.log(0), "named") == [["s-0-eval"], ["s-0", "s"]]
    local.write("n\n0\n", command + "env.WANDB_RUN_GROUP = 'theirs'")
    local.submit("--wait", "--stale")
    assert said(local.log(0), "named")[-1] == ["s-0-run2", "theirs"]
    local.env["WANDB_NAME"] = "mine"
    local.sweep("retry", 0, "--fresh")
    local.submit("--wait")
    assert said(local.log(0), "named")[-1] == ["mine", "theirs"]


def test_requests_that_can_never_be_granted_are_refused_with_ones_that_can(slurm, cluster):
    cures = {
        "40,,,,,": "Use gpus 32 or fewer.",
        "11,,,,,": "Use 12.",
        ",5,,,,": "Use nodes 4 or fewer.",
        ",,17,,,": "Use cpus 16.",
        ",,,100G,,": "Use mem 65536M.",
        ",,,,8-00:00:00,": "Use time 168:00:00",
        ",,,,,mian": "Did you mean 'main'?",
    }
    slurm.write("\n".join(["gpus,nodes,cpus,mem,time,partition", *cures]), "command = 'true'")
    faults = slurm.submit(code=2).stderr.split("\n  row ")[1:]
    assert all(cure in fault for cure, fault in zip(cures.values(), faults, strict=True)), faults
    assert cluster.jobs() == []


def test_a_scripts_directives_are_refused_only_if_slurm_could_not_spread_them(slurm):
    refused = ["-N 5", "-N 1 --gpus=9", "--ntasks-per-node=8 -c 4", "-n 5 --ntasks-per-node=1"]
    granted = ["--gpus=16", "--nodes=2-9", "-n 32 --gpus-per-task=1"]
    script = "#!/bin/bash\n#SBATCH {{ directive | raw }}\necho nodes $SWEEP_NODES\n"
    (slurm.folder / "own.sh").write_text(script)
    lines = (f"{n},{directive}" for n, directive in enumerate(refused + granted))
    slurm.write("\n".join(["n,directive", *lines]), "template = 'own.sh'")
    assert "4 rows cannot run (0-3)" in slurm.submit(code=2).stderr
    slurm.submit("--rows", "4-6", "--wait")
    assert said(slurm.log(6), "nodes") == [["4"]]


@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_a_row_runs_with_the_variables_of_its_own_submit_and_no_secret_is_stored(request, backend):
    project = request.getfixturevalue(backend)
    command = f"echo has $DATA ${{LATER-unset}} $(module) $HF_TOKEN; {STAND_IN} --hold-at 1"
    project.write("name\na\nb\nc\n", f"command = '{command}'\nslurm.max_queued = 1\nlocal.jobs = 1")
    project.env |= {
        "DATA": "first",
        "BASH_FUNC_module%%": "() { echo loaded\n}",
        "HF_TOKEN": "hush",
    }
    project.submit("--rows", "0-1")
    project.env |= {"DATA": "second", "LATER": "set"}
    project.submit("--rows", "2")
    (project.folder / "go").touch()
    project.env |= {"DATA": "third"}
    project.sweep("watch")
    assert [said(project.log(idx), "has") for idx in range(3)] == [
        [["first", "unset", "loaded", "hush"]],
        [["first", "unset", "loaded", "hush"]],
        [["second", "set", "loaded", "hush"]],
    ]
    stored = list(project.folder.glob(".sweep/s/scripts/*.env"))
    assert [(b"hush" in f.read_bytes(), f.stat().st_mode & 0o077) for f in stored] == [
        (False, 0)
    ] * 2
