"""A trainer_state.json counts only if this run wrote it."""

import json
import os

import pytest

from orchestrator.frameworks.huggingface.trainer_state import with_trainer_state
from orchestrator.model.attempt import Progress
from tests.frameworks.huggingface.test_bar import LOSS, SUMMARY, bar
from tests.trainer_logs.reading import read

BEGAN = 1000
LOGS = {
    "bar": [bar(0, 40), LOSS, bar(40), SUMMARY],
    "json": ['{"step": 40, "total_steps": 100, "loss": 2.5}'],
    "json with no target": ['{"step": 40, "loss": 2.5}'],
    "json with no loss": ['{"step": 40, "total_steps": 100}'],
    "dicts": [LOSS, SUMMARY],
    "nothing": [],
}


def save(folder, step, losses, max_steps=100, written=BEGAN + 1):
    history = [{"loss": loss, "step": at} for at, loss in losses.items()]
    history.append({"eval_loss": history[-1]["loss"] + 1, "step": step})
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "trainer_state.json"
    state = {"global_step": step, "max_steps": max_steps, "log_history": history}
    path.write_text(json.dumps(state))
    os.utime(path, (written, written))


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("place", ["", "base", "base/checkpoint-100"])
@pytest.mark.parametrize("written", [BEGAN - 5, BEGAN + 5])
@pytest.mark.parametrize("step", [20, 40, 100])
def test_a_base_models_state_is_no_evidence(tmp_path, log, place, written, step):
    save(tmp_path / place, step, {step: 1.25}, max_steps=step, written=written)
    progress = read(*LOGS[log]).progress
    assert with_trainer_state(progress, tmp_path, since=BEGAN) == progress


@pytest.mark.parametrize("losses", [{40: 2.5, 100: 1.25}, {100: 2.5}])
def test_a_loss_in_common_does_not_make_a_state_the_runs_own(tmp_path, losses):
    save(tmp_path, 100, losses)
    progress = read(*LOGS["json"]).progress
    assert with_trainer_state(progress, tmp_path, since=BEGAN) == progress


@pytest.mark.parametrize("log", ["bar", "json", "json with no target"])
def test_the_runs_own_state_is_found_behind_a_newer_copy(tmp_path, log):
    save(tmp_path / "checkpoint-45", 45, {40: 2.50004})
    save(tmp_path / "base", 100, {100: 1.25}, written=BEGAN + 9)
    progress = with_trainer_state(read(*LOGS[log]).progress, tmp_path, since=BEGAN)
    assert (progress.step, progress.total_steps, progress.train_loss) == (45, 100, 2.50004)


def test_a_resumed_attempt_that_prints_nothing_new_has_the_state_of_the_one_before(tmp_path):
    earlier = Progress(first_step=1, step=90, total_steps=100, train_loss=2.5)
    save(tmp_path, 100, {100: 1.25})
    assert with_trainer_state(Progress(), tmp_path, earlier, BEGAN) == Progress()
    save(tmp_path, 100, {90: 2.5, 100: 2.25})
    progress = with_trainer_state(Progress(), tmp_path, earlier, BEGAN)
    assert (progress.step, progress.train_loss, progress.val_loss) == (100, 2.25, 3.25)


def test_a_silent_run_is_held_to_its_states_target_until_it_gets_there(tmp_path):
    save(tmp_path / "checkpoint-40", 40, {40: 2.5}, written=BEGAN - 5)
    assert with_trainer_state(Progress(), tmp_path, since=BEGAN) == Progress()
    save(tmp_path / "checkpoint-40", 40, {40: 2.5})
    first = with_trainer_state(Progress(), tmp_path, since=BEGAN)
    assert first == Progress(step=40, total_steps=100)
    save(tmp_path / "checkpoint-100", 100, {100: 2.0}, written=BEGAN + 9)
    assert with_trainer_state(Progress(), tmp_path, first, BEGAN).step == 100


@pytest.mark.parametrize(("printed", "val_loss"), [("3.5", 3.50004), ("1.25", 1.25), ("nan", None)])
def test_a_state_adds_digits_to_the_last_validation_and_never_replaces_it(
    tmp_path, printed, val_loss
):
    save(tmp_path, 100, {100: 2.50004})
    lines = bar(0, 100), LOSS, bar(100), SUMMARY, bar(100), f"  eval_loss = {printed}"
    progress = with_trainer_state(read(*lines).progress, tmp_path)
    assert (progress.val_loss, progress.val_step) == (pytest.approx(val_loss), 100)


def test_a_state_that_is_a_step_short_leaves_a_trainer_whose_epochs_ran_out_finished(tmp_path):
    save(tmp_path, 99, {90: 2.5})
    reader = read(bar(0, 90), LOSS, bar(90, 99), SUMMARY, bar(99))
    reader.exited_cleanly()
    progress = with_trainer_state(reader.progress, tmp_path)
    assert (progress.step, progress.finished, progress.val_loss) == (99, True, 3.5)


def save_state(folder, step, max_steps=100, **more):
    history = [{"loss": 2.123456789, "step": step}, {"eval_loss": 2.2, "step": step}]
    folder.mkdir(parents=True)
    path = folder / "trainer_state.json"
    state = {"global_step": step, "max_steps": max_steps, "log_history": history}
    path.write_text(json.dumps(state | more))
    os.utime(path, (step, step))
    return path


def test_the_newest_whole_trainer_state_gives_exact_figures(tmp_path):
    save_state(tmp_path / "out/checkpoint-20", 20)
    save_state(tmp_path / "out/checkpoint-40", 40)
    save_state(tmp_path / "out/checkpoint-60", 60).write_text('{"global_st')
    save_state(tmp_path / "out/checkpoint-80", 80).with_name("checkpoint-is-incomplete.txt").touch()
    assert with_trainer_state(Progress(train_loss=2.123), tmp_path) == Progress(
        step=40, total_steps=100, train_loss=2.123456789, val_loss=2.2, val_step=40
    )


def test_a_missing_or_older_trainer_state_changes_nothing(tmp_path):
    progress = Progress(step=50, train_loss=2.0)
    assert with_trainer_state(progress, tmp_path / "absent") == progress
    save_state(tmp_path / "checkpoint-40", 40)
    assert with_trainer_state(progress, tmp_path) == progress


def test_a_trainer_state_tells_a_stop_from_the_end_when_there_is_no_bar(tmp_path):
    stopping = {"TrainerControl": {"args": {"should_training_stop": True}}}
    save_state(tmp_path / "stopped/checkpoint-40", 40, stateful_callbacks=stopping)
    save_state(tmp_path / "ended/checkpoint-40", 40)
    assert not with_trainer_state(Progress(finished=True), tmp_path / "stopped").finished
    assert with_trainer_state(Progress(finished=True), tmp_path / "ended").finished
