"""Real training on the real cluster, on CPUs."""

import json
import sys

import psutil
import pytest

from tests.project import until
from tests.render.examples import EXAMPLES, copy_example

pytestmark = [pytest.mark.slow, pytest.mark.torch]

STEPS = 150


def reports(project, idx):
    return [json.loads(x) for x in project.log(idx).splitlines() if x.startswith('{"step"')]


@pytest.mark.parametrize("template", ["torchrun", "accelerate"])
def test_a_run_on_two_pods_that_is_preempted_ends_at_the_loss_of_an_undisturbed_one(
    kubernetes, template
):
    edits = [
        ('template = "accelerate"', f'template = "{template}"'),
        ("processes_per_node = 2", "use_cpu = true\nprocesses_per_node = 1"),
        ("tokens = 32768", f"tokens = {STEPS * 16 * 32}\nlog-every = 5"),
    ]
    kubernetes.configure(gpus_per_node=8)
    copy_example(kubernetes, "accelerate", *edits, more="[resources]\ngpus = 16\n")
    header, line, _ = kubernetes.sheet.read_text().splitlines()
    kubernetes.write(f"{header}\n{line}\n{line}\n")

    kubernetes.submit("--rows", 0)
    until(lambda: len(reports(kubernetes, 0)) > 1, timeout=400, every=0.05)
    # One rank is held, so that the run cannot end first. The signal to save comes with a SIGCONT.
    folder = str(kubernetes.folder / "runs/s/idx_0-run1")
    ours = (p for p in psutil.process_iter(["cmdline"]) if folder in (p.info["cmdline"] or ()))
    next(process for process in ours if "LOCAL_RANK" in process.environ()).suspend()
    kubernetes.cluster.preempt(kubernetes.cluster.pods()[1])
    kubernetes.wait_for(0, timeout=500, status="done")
    kubernetes.sweep("submit", "s.csv", "--wait", timeout=500)

    first, second = kubernetes.history(0)
    assert first["reason"] == "preempted"
    assert 0 < first["step"] == second["first_step"] < STEPS
    assert sorted(first["nodes"]) == sorted(second["nodes"]) == ["node1", "node2"]
    resumed, undisturbed = reports(kubernetes, 0)[-1], reports(kubernetes, 1)[-1]
    assert resumed["world_size"] == undisturbed["world_size"] == 2  # Counted by an all-reduce.
    assert resumed["val_loss"] == undisturbed["val_loss"] < 3


def test_the_demos_study_runs_with_only_its_backend_changed_and_predicts_its_held_out_row(
    kubernetes,
):
    kubernetes.configure(max_queued=5)
    copy_example(kubernetes, "cooldowns", ('backend = "local"', 'backend = "kubernetes"'))
    kubernetes.sweep("submit", "s.csv", "--wait", timeout=1700)
    lines = kubernetes.cells()
    assert {line["status"] for line in lines} == {"done"}
    assert all(line["eval_acc"] for line in lines if line["cooldown_steps"] != "0")
    kubernetes.run(sys.executable, EXAMPLES / "scripts/check_prediction.py", "s.csv")
