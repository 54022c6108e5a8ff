import json

from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Reason
from orchestrator.runner.watcher import Watcher
from orchestrator.trainer_logs.lines import sample_lines
from orchestrator.trainer_logs.reader import error_excerpt
from tests.trainer_logs.reading import read_log

STEPS = 40_000


def steps(first, last, loss=2.5):
    figures = ({"step": n, "total_steps": STEPS, "loss": loss} for n in range(first, last + 1))
    return "".join(f"{json.dumps(each)}\n" for each in figures)


def watched(log):
    watcher = Watcher(log, log.with_name("marks"), LogReader())
    watcher.close()
    return watcher.reader


def test_a_flood_that_is_sampled_gives_the_figures_of_one_read_in_full(tmp_path):
    log = tmp_path / "log"
    log.write_text(steps(7, 999) + '{"step": 999, "val_loss": 2.75}\n' + steps(1000, STEPS))
    pieces = list(sample_lines(log.read_bytes()))
    assert sum(lines.count(b"\n") for _, lines in pieces) < STEPS / 10
    assert sum(skipped + len(lines) for skipped, lines in pieces) == log.stat().st_size
    progress = watched(log).progress
    assert progress == read_log(log).progress
    assert (progress.first_step, progress.step, progress.val_step) == (7, STEPS, 999)


def test_an_error_in_a_flood_is_found_at_its_place(tmp_path):
    log, error = tmp_path / "log", "torch.OutOfMemoryError: CUDA out of memory at step 900"
    log.write_text(f"{steps(1, 900)}{error}\n" + "shutting down\n" * 200_000)
    fault = watched(log).fault
    assert fault.reason is Reason.OUT_OF_MEMORY
    assert error_excerpt(log, fault)[-1] == error
    assert log.read_bytes()[fault.offset :].startswith(error.encode())


def test_a_loss_that_turns_nan_in_a_flood_is_caught_at_its_first_step(tmp_path):
    log = tmp_path / "log"
    log.write_text(steps(1, 900) + steps(901, STEPS, float("nan")))
    assert watched(log).fault.message == "The loss became NaN at step 901"
