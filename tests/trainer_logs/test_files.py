import json
import os

from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.trainer_logs.reader import error_excerpt, read_log
from orchestrator.trainer_logs.trainer_state import with_trainer_state
from tests.trainer_logs.reading import traceback


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def save_state(folder, step, max_steps=100, **more):
    history = [{"loss": 2.123456789, "step": step}, {"eval_loss": 2.2, "step": step}]
    folder.mkdir(parents=True)
    path = folder / "trainer_state.json"
    state = {"global_step": step, "max_steps": max_steps, "log_history": history}
    path.write_text(json.dumps(state | more))
    os.utime(path, (step, step))
    return path


def test_an_excerpt_is_the_failing_ranks_traceback_alone(tmp_path):
    pairs = zip(
        traceback("KeyError: 1", "[rank1]: "), traceback("OSError", "[rank2]: "), strict=True
    )
    log = write(tmp_path / "log", ["[rank1]: é\r\nchatter"] * 9 + [x for p in pairs for x in p])
    fault = read_log(log).fault
    assert error_excerpt(log, fault) == traceback("KeyError: 1")
    assert error_excerpt(log, fault, lines=2) == ["    go()", "KeyError: 1"]


def test_an_excerpt_is_found_though_the_reader_missed_the_logs_first_lines(tmp_path):
    fault = read_log(write(tmp_path / "log", traceback("KeyError: 1"))).fault
    log = write(tmp_path / "log", ["sweep: attempt 1 starts"] * 9 + traceback("KeyError: 1"))
    assert error_excerpt(log, fault) == traceback("KeyError: 1")


def test_a_fault_from_outside_the_log_is_its_own_excerpt(tmp_path):
    assert error_excerpt(write(tmp_path / "log", ["x"]), Fault(Reason.HANG, "No step")) == [
        "No step"
    ]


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
