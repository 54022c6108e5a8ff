"""Each launcher really trains, on CPUs, with its ranks in one group."""

import json
import shutil

import psutil
import pytest

from tests.project import until
from tests.render.examples import copy_example

STEPS = 150
TWO_NODES = "[resources]\ngpus = 16\nmem = '8G'\n[slurm]\nkeeper = false\n"


def on_fake_gpus(processes):
    return "processes_per_node = ", f"use_cpu = true\nprocesses_per_node = {processes}  # "


def trained(project, idx=0):
    project.submit("--rows", idx, "--wait")
    return project.cells()[idx]


def reports(project, idx):
    lines = project.log(idx).splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"step"')]


def pause_a_rank(project):
    """So that the run cannot end first. The signal to save comes with a SIGCONT."""
    folder = str(project.folder / "runs/s/idx_0-run1")
    ours = (p for p in psutil.process_iter(["cmdline"]) if folder in (p.info["cmdline"] or ()))
    next(process for process in ours if "LOCAL_RANK" in process.environ()).suspend()


@pytest.mark.parametrize(
    ("example", "needs"),
    [("accelerate", "accelerate"), pytest.param("torchrun", "megatron", marks=pytest.mark.slow)],
)
def test_a_preempted_run_on_two_nodes_ends_at_the_loss_of_an_undisturbed_one(
    own_cluster, example, needs
):
    pytest.importorskip(needs)
    slurm, cluster = own_cluster(accounting=0, grace_time=60)  # A first save starts Python anew.
    length = ("tokens = 32768", f"tokens = {STEPS * 16 * 32}\nlog-every = 5")
    copy_example(slurm, example, on_fake_gpus(1), length, more=TWO_NODES)
    header, line, _ = slurm.sheet.read_text().splitlines()
    slurm.write(f"{header}\n{line}\n{line}\n")

    slurm.submit("--rows", 0)
    until(lambda: len(reports(slurm, 0)) > 1, timeout=180, every=0.05)
    pause_a_rank(slurm)
    cluster.preempt(slurm.row(0)["job_id"])
    slurm.wait_for(0, timeout=240, status="done")
    trained(slurm, 1)

    first, second = slurm.history(0)
    assert first["reason"] == "preempted"
    assert 0 < first["step"] == second["first_step"] < STEPS
    assert len(first["nodes"]) == len(second["nodes"]) == 2
    resumed, undisturbed = reports(slurm, 0)[-1], reports(slurm, 1)[-1]
    assert resumed["world_size"] == undisturbed["world_size"] == 2  # Counted by an all-reduce.
    assert resumed["val_loss"] == undisturbed["val_loss"] < 3


@pytest.mark.slow
def test_megatron_core_saves_on_a_real_notice_through_the_manager_of_an_earlier_save(own_cluster):
    pytest.importorskip("megatron")
    project, cluster = own_cluster(accounting=0, grace_time=120)
    length = ("tokens = 32768", f"tokens = {STEPS * 16 * 32}\nlog-every = 1\nsave-every = 50")
    more = "[resources]\ngpus = 8\nmem = '8G'\n[slurm]\nkeeper = false\n"
    copy_example(project, "torchrun", on_fake_gpus(2), length, more=more)
    header, line, _ = project.sheet.read_text().splitlines()
    project.write(f"{header}\n{line}\n{line}\n")

    project.submit("--rows", 0)
    until(lambda: len(reports(project, 0)) > 52, timeout=300, every=0.05)
    pause_a_rank(project)
    cluster.preempt(project.row(0)["job_id"])
    project.wait_for(0, timeout=300, status="done")
    trained(project, 1)

    first, second = project.history(0)
    assert (first["reason"], first["exit_code"]) == ("preempted", 0)
    assert 50 < first["step"] == second["first_step"] < 100
    assert reports(project, 0)[-1]["val_loss"] == reports(project, 1)[-1]["val_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_accelerate_starts_as_many_ranks_as_asked_whatever_its_config_says(local, processes):
    pytest.importorskip("accelerate")
    (local.folder / "laptop.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\n"
    )
    edit = ("node = 2", f'node = {processes}\nconfig_file = "laptop.yaml"')
    copy_example(local, "accelerate", edit)
    assert trained(local)["world_size"] == str(processes)


@pytest.mark.slow
def test_accelerate_fails_where_its_gpus_are_missing_and_does_not_train_apart(slurm):
    pytest.importorskip("accelerate")
    copy_example(slurm, "accelerate", more=TWO_NODES)
    slurm.submit("--rows", 0)
    assert slurm.wait_for(0, status="failed")["step"] is None
    assert "set use_cpu = true" in slurm.log(0)


@pytest.mark.slow
def test_accelerate_hands_a_zero_3_config_to_the_ranks_of_both_nodes(slurm):
    pytest.importorskip("deepspeed")
    (slurm.folder / "zero3.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_processes: 8\n"
        "deepspeed_config: {zero_stage: 3, deepspeed_multinode_launcher: pdsh}\n"
    )
    (slurm.folder / "tell.py").write_text(
        "import os\n"
        "names = 'RANK', 'WORLD_SIZE', 'ACCELERATE_DEEPSPEED_ZERO_STAGE'\n"
        "print(' '.join(['saw', *map(os.getenv, names)]))\n"
    )
    values = (
        'script = "tell.py"\nconfig_file = "zero3.yaml"\nuse_cpu = true\nprocesses_per_node = 1'
    )
    slurm.write("n\n1\n", f'template = "accelerate"\n[values]\n{values}\n{TWO_NODES}')
    trained(slurm)
    assert "saw 0 2 3" in slurm.log()
    assert "saw 1 2 3" in slurm.log()


@pytest.mark.slow
def test_deepspeed_trains_across_two_nodes(slurm):
    pytest.importorskip("deepspeed")
    copy_example(slurm, "deepspeed", on_fake_gpus(1), more=TWO_NODES)
    row = trained(slurm)
    assert (row["status"], row["step"], row["world_size"]) == ("done", "60", "2")
    assert float(row["train_loss"]) < 0.1


@pytest.mark.slow
def test_a_hydra_app_trains_with_the_rows_overrides(local):
    pytest.importorskip("hydra")
    copy_example(local, "hydra")
    local.submit("--wait")
    slow, fast = local.cells()
    assert slow["world_size"] == fast["world_size"] == "2"
    assert float(fast["train_loss"]) < 1e-4 < float(slow["train_loss"])
    assert "slow, but sure" in (local.folder / "runs/s/idx_0-run1/.hydra/config.yaml").read_text()


@pytest.mark.slow
def test_a_trainer_script_resumes_from_its_last_whole_checkpoint(local):
    pytest.importorskip("transformers")
    copy_example(local, "huggingface", more='[logs]\nfirst_step = "{{ 40 * idx }}"')
    local.write("learning_rate,max_steps\n0.003,60\n0.003,60\n")
    undisturbed = trained(local, 0)

    # Row 1 gets what a run leaves that was killed while it saved step 60.
    runs = local.folder / "runs/s"
    shutil.copytree(runs / "idx_0-run1", runs / "idx_1-run1")
    (runs / "idx_1-run1/trainer_state.json").unlink()
    (runs / "idx_1-run1/checkpoint-60/trainer_state.json").write_text('{\n  "global_step": 60,\n')
    resumed = trained(local, 1)

    assert (resumed["status"], resumed["step"]) == ("done", "60")
    assert local.log(1).count("{'loss'") == 2  # Steps 50 and 60.
    assert float(resumed["val_loss"]) == pytest.approx(float(undisturbed["val_loss"]), abs=1e-4)
    assert float(resumed["val_loss"]) < 3.5
