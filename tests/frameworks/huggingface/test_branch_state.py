"""What a branch of the Trainer inherits is no evidence of its own training."""

import pytest

from orchestrator.frameworks.huggingface.trainer_state import with_trainer_state
from orchestrator.frameworks.logs import LogReader
from orchestrator.model.script import BranchPoint
from orchestrator.policy.starts import Start, wrong_start
from tests.frameworks.huggingface.test_bar import LOSS, SUMMARY, bar
from tests.frameworks.huggingface.test_trainer_state import BEGAN, LOGS, save
from tests.trainer_logs.reading import read

POINT = BranchPoint(0, 40, "parent", "pin", into="own", pinned=40)


@pytest.mark.parametrize("log", LOGS)
def test_the_parents_last_state_does_not_finish_a_branch(tmp_path, log):
    save(tmp_path / "checkpoint-40", 40, {40: 2.5}, max_steps=40, written=BEGAN + 9)
    progress = read(*LOGS[log]).progress
    assert with_trainer_state(progress, tmp_path, None, BEGAN, BEGAN + 10, inherited=40) == progress


def test_a_branch_that_never_evaluated_does_not_get_its_parents_loss(tmp_path):
    (tmp_path / "trainer_state.json").write_text(
        '{"global_step": 100, "max_steps": 100, "log_history": '
        '[{"eval_loss": 3.5, "step": 40}, {"loss": 2.5, "step": 100}]}'
    )
    progress = with_trainer_state(read(LOSS, SUMMARY).progress, tmp_path, inherited=40)
    assert (progress.step, progress.val_loss) == (100, None)


def started_over(progress, point):
    return wrong_start(progress, Start(point.pinned, point.idx), ended=False)


def test_a_bar_that_jumps_to_the_branch_point_has_not_started_over():
    assert not started_over(read(bar(0), bar(41), LOSS, bar(50)).progress, POINT)
    assert started_over(read(bar(0), bar(1), LOSS, bar(10)).progress, POINT)


def test_a_slow_bar_before_training_is_not_taken_for_starting_over():
    reader = LogReader({})
    reader.feed(b"  3%|#  | 3/100 [01:30<48:30, 30.00s/it]\n")
    assert (reader.progress.first_step, reader.progress.step) == (None, 3)
    assert not started_over(reader.progress, POINT)
