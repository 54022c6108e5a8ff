"""A run has to begin at step 0, at its parent's checkpoint, or at `first_step`."""

import pytest

from orchestrator.model.attempt import Progress
from orchestrator.policy.starts import Start, wrong_start

# It resumes from the folder that it is given, as sweep asks of a trainer.
TRAINER = """
import json, pathlib, sys, time
folder, last, every = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
folder.mkdir(exist_ok=True)
step = int((folder / "step").read_text()) if (folder / "step").exists() else 0
while step < last:
    step += 1
    (folder / "step").write_text(str(step))
    if step % every == 0 and step < last:
        print(json.dumps({"step": step, "total_steps": last, "train_loss": 3}), flush=True)
        time.sleep(0.5 if last == 1000 else 0)
print(json.dumps({"step": step, "total_steps": last, "val_loss": 2}))
"""


def run(project, sheet, folder, config=""):
    (project.folder / "train.py").write_text(TRAINER)
    command = f"python train.py {folder} {{{{ last }}}} {{{{ every }}}} # {{{{ n }}}}"
    project.write(sheet, f"command = '{command}'\nlocal.jobs = 1\n{config}")
    project.submit("--wait", code=None)
    return [row["reason"] or row["status"] for row in project.rows()]


def test_a_row_that_resumes_another_rows_checkpoint_is_stopped_at_once(local):
    assert run(local, "n,last,every\n0,50,10\n1,1000,10\n", "out") == ["done", "wrong_start"]
    row = local.row(1)
    assert row["step"] < 200
    assert "began at step 60, not at step 0" in row["error"]


def test_a_row_that_finds_the_training_finished_is_judged_by_the_other_rows(local):
    assert run(local, "n,last,every\n0,50,10\n1,50,10\n", "out") == ["done", "wrong_start"]
    local.sweep("retry", 1)
    assert local.wait_for(1, status="failed")["run_dir"].endswith("idx_1-run2")


def test_trainers_that_log_rarely_or_only_their_result_are_done(local):
    sheet = "n,last,every\n0,2000,500\n1,600,500\n2,400,500\n"
    assert run(local, sheet, "{{ run_dir }}") == ["done"] * 3


def test_first_step_names_the_start_of_a_run_that_continues_another_model(local):
    (local.folder / "out0").mkdir()
    (local.folder / "out0/step").write_text("100")
    sheet = "n,last,every\n0,150,10\n1,150,10\n"
    ends = run(local, sheet, "out{{ n }}", "logs.first_step = 100")
    assert ends == ["done", "wrong_start"]


@pytest.mark.parametrize(
    ("first", "gaps", "ended", "is_wrong"),
    [
        (11, (10, 10, 10, 10), False, False),  # It logs the steps 1, 11, 21 of its own count.
        (20, (10, 10, 10, 10), False, True),
        (20, (10, 10), False, False),  # It is too early to say.
        (20, (10, 10), True, True),
        (20, (10, 3), True, True),
        (54, (6,), True, False),
        (37, (14, 20, 17, 15), False, False),  # A progress bar is drawn by the clock.
        (900, (14, 20, 17, 15), False, True),
    ],
)
def test_a_late_first_step_is_judged_by_the_trainers_own_interval(first, gaps, ended, is_wrong):
    progress = Progress(first_step=first, step=first + sum(gaps), train_loss=2, first_gaps=gaps)
    assert bool(wrong_start(progress, Start(0), ended=ended)) == is_wrong
    assert not wrong_start(progress, Start(0, may_resume=True), ended=ended)


def test_a_row_that_is_told_to_log_rarely_is_not_judged_by_the_interval_of_the_others(local):
    logs = """printf '{"step": %d, "train_loss": 2}\\n' $(seq {{ every }} {{ every }} 100)"""
    local.write("every\n10\n50\n100\n", f"command = '''{logs}'''")
    local.submit("--wait")
    assert [row["status"] for row in local.rows()] == ["done"] * 3
