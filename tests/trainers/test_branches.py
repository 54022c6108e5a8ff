"""Real trainers branch on the testbed, and end where a run from step 0 does."""

import json

import psutil
import pytest

from tests.project import until
from tests.render.examples import copy_example

pytestmark = pytest.mark.slow

BRANCH = """
[branch]
parent = "{{ parent }}"
step = "{{ at }}"
cooldown = "{{ cooldown }}"
"""
MEGATRON = """
template = "torchrun"
[values]
module = "orchestrator.trainers.megatron_gpt"
[args]
tokens = "{{ steps * 512 if steps is number else none }}"
log-every = 1
save-every = 40
out = "{{ run_dir }}"
[env]
OMP_NUM_THREADS = "1"
[resources]
mem = "4G"
[after.look]
where = "name == 'short'"
command = "cp {{ run_dir }}/step-000000160/progress.json {{ stage_dir }}"
results = "progress.json"
"""


def preempt_in_training(project, cluster, idx, after):
    """The worker is paused so that the run cannot end first. Slurm's notice wakes it."""
    folder = str(project.folder / f"runs/s/idx_{idx}-run1")
    until((project.folder / folder / after).exists, timeout=400, every=0.02)
    ours = (p for p in psutil.process_iter(["cmdline"]) if folder in (p.info["cmdline"] or ()))
    next(process for process in ours if "LOCAL_RANK" in process.environ()).suspend()
    cluster.preempt(project.row(idx)["job_id"])


def test_megatron_cores_cooldowns_are_preempted_and_end_like_runs_from_step_0(slurm, cluster):
    pytest.importorskip("megatron")
    rows = "trunk,200,,,\nshort,,trunk,80,80\nlong,240,trunk,200,\n,160,,,80\n,240,,,40\n"
    slurm.write("name,steps,parent,at,cooldown\n" + rows, MEGATRON + BRANCH)
    slurm.submit()
    preempt_in_training(slurm, cluster, 0, "step-000000040")
    preempt_in_training(slurm, cluster, 1, "step-000000120")
    slurm.submit("--wait")

    for idx, start, end in [(0, 0, 200), (1, 80, 160)]:
        first, second = slurm.history(idx)
        assert (first["reason"], first["first_step"]) == ("preempted", start)
        assert start < first["step"] == second["first_step"] < end
    trunk, short, long, *undisturbed = (row["val_loss"] for row in slurm.rows())
    assert [short, long] == undisturbed
    assert long < trunk < 3
    assert slurm.row(1)["stages"]["look"]["metrics"]["step"] == 160


def test_a_trainers_branch_starts_from_a_checkpoint_that_its_trunk_has_deleted(slurm, cluster):
    pytest.importorskip("transformers")
    edits = [
        ('"accelerate"', '"torchrun"'),
        ("processes_per_node = 2", "processes_per_node = 1"),
        ('"{{ learning_rate }}"', "0.003\nwarmup_steps = 5"),
        ("save_total_limit = 2", "save_total_limit = 1"),
        ("save_steps = 20", "save_steps = 50"),
    ]
    copy_example(slurm, "huggingface", *edits, more=BRANCH + "[slurm]\nmax_queued = 1\n")
    slurm.write("max_steps,parent,at,cooldown\n250,,,\n300,0,100,\n300,,,200\n")
    slurm.submit()
    preempt_in_training(slurm, cluster, 0, "checkpoint-50/trainer_state.json")
    runs = slurm.folder / "runs/s"
    until((runs / "idx_1-run1/checkpoint-100").exists, timeout=400, every=0.05)
    assert not (runs / "idx_0-run1/checkpoint-100").exists()
    preempt_in_training(slurm, cluster, 1, "checkpoint-150/trainer_state.json")
    slurm.submit("--wait")

    assert [slurm.history(idx)[0]["reason"] for idx in (0, 1)] == ["preempted"] * 2
    assert slurm.history(1)[0]["first_step"] >= 100
    trunk, branch, undisturbed = slurm.rows()
    assert (branch["status"], branch["step"]) == ("done", 300)
    assert branch["val_loss"] == pytest.approx(undisturbed["val_loss"], abs=1e-6)
    assert branch["val_loss"] != trunk["val_loss"]
    state = json.loads((runs / "idx_1-run1/trainer_state.json").read_text())
    rates = {entry["step"]: entry.get("learning_rate") for entry in state["log_history"]}
    assert rates[100] == 0.003 > rates[110] > 10 * rates[290]


# Its loss on the validation set rises from the start, so the trunk's first model is its best.
DRIFTING = """
import os, signal, time, torch
from transformers import HfArgumentParser, Trainer, TrainingArguments

class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": ((super().forward(x[:, None]) - labels[:, None]) ** 2).mean()}

[args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
torch.manual_seed(0)
data = {name: [{"x": 1.0, "labels": y}] * 64 for name, y in (("train", 9.0), ("eval", -9.0))}
trainer = Trainer(Line(1, 1), args, train_dataset=data["train"], eval_dataset=data["eval"])
if (os.environ["SWEEP_IDX"], os.environ["SWEEP_ATTEMPT"]) == ("1", "1"):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(4)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_state()
"""
KEEPS_ITS_BEST = """
template = "tasks"
values = { script = "train.py", args_style = "huggingface" }
branch = { parent = "{{ parent }}", step = "{{ at }}" }
local.jobs = 1
[args]
max_steps = "{{ steps }}"
learning_rate = 0.01
eval_strategy = "steps"
eval_steps = 5
save_steps = 5
load_best_model_at_end = true
enable_jit_checkpoint = true
"""


def test_a_trainers_branch_saves_on_a_signal_in_its_own_files_and_has_its_own_best_model(local):
    pytest.importorskip("transformers")
    (local.folder / "train.py").write_text(DRIFTING)
    local.write("steps,parent,at\n10,,\n20,0,10\n20,0,10\n", KEEPS_ITS_BEST)
    local.submit("--rows", 0, "--wait")
    runs = local.folder / "runs/s"

    def written(run):
        return {file.name: file.stat().st_mtime_ns for file in runs.glob(f"{run}/checkpoint-10/*")}

    before = written("idx_0-run1")
    local.submit("--wait", code=None)
    assert written("idx_1-run1")["optimizer.pt"] > before["optimizer.pt"]
    assert written("idx_0-run1") == written("idx_2-run1") == before
    for run, best in (("idx_0-run1", "checkpoint-5"), ("idx_2-run1", "checkpoint-15")):
        state = json.loads((runs / run / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(runs / run / best)
