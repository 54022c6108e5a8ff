"""What a row asks of Slurm, as read from sbatch options."""

import pytest

from orchestrator import InputError
from orchestrator.backends.slurm.requests import SlurmRequests
from orchestrator.backends.tables import SlurmTable
from orchestrator.model.script import Script
from orchestrator.model.site import Site


def resolve(line, **asked):
    script = Script(f"#!/bin/bash\n#SBATCH {line}\n", own=True)
    requests = SlurmRequests(Site("slurm", "site", {}), SlurmTable(gpus_per_node=8))
    return requests.resolve(asked, script)


@pytest.mark.parametrize(
    ("line", "nodes", "gpus"),
    [
        ("--gres=gpu", 1, 1),
        ("--gres=gpu:4", 1, 4),
        ("--gres=gpu:a100", 1, 1),
        ("--gres=gpu:2080ti", 1, 1),
        ("--gres=gpu:1g.10gb", 1, 1),
        ("--gres=gpu:1g.10gb:2", 1, 2),
        ("--gres=gres/gpu:a100:2", 1, 2),
        ("--gres=gres:gpu:2", 1, 2),
        ("--gres=tmp:100,gpu:a100:2,gpu:v100 -N 2", 2, 6),
        ("--gres=gpumem:20", 1, 0),
        ("--gpus=a100", 1, 1),
        ("--gpus=a100:16", 2, 16),
        ("--gpus-per-node=h100:2 -N 2", 2, 4),
        ("--gpus-per-node=h100:2,a100:1", 1, 3),
        ("--gpus-per-task=a100 -n 4", 1, 4),
        ("--tres-per-task=cpu=4,gres/gpu:a100=2 -n 2", 1, 4),
    ],
)
def test_gpus_are_counted_as_slurm_counts_them(line, nodes, gpus):
    resources = resolve(line)
    assert (resources.nodes, resources.gpus) == (nodes, gpus)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--gres=gpu:a100", ("--gres=gpu:a100:2",)),
        ("--gres=gres/gpu:1g.10gb:1", ("--gres=gpu:1g.10gb:2",)),
        ("--gpus-per-node=h100:8", ("--gres=gpu:h100:2",)),
        ("--gres=gpu:8,gpumem:20G", ("--gres=gpumem:20G,gpu:2",)),
        ("--tres-per-task=cpu=4,gres/gpu=1", ("--tres-per-task=cpu=4", "--gres=gpu:2")),
    ],
)
def test_a_rows_gpus_replace_the_count_and_keep_the_type_and_other_resources(line, options):
    assert resolve(line, gpus="2").native == options


@pytest.mark.parametrize(
    "option",
    ["--container-image=ubuntu", "--container-name mine", "--no-container-mount-home"],
)
def test_a_container_around_the_whole_job_is_refused(script_of, tmp_path, option):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH {option}\npython train.py\n")
    [fault] = script_of('template = "job.sh"').faults
    assert "Name the image under [container]" in fault
    with pytest.raises(InputError, match=r"Name the image under \[container\]"):
        script_of(f'command = "true"\n[slurm]\noptions = ["{option}"]')
