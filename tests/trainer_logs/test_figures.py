"""Which of the numbers that a run reports are its first steps, its losses and its scores."""

import math

import pytest

from orchestrator.model.attempt import carried_on
from orchestrator.trainer_logs.names import TRAIN_LOSS_NAMES, VAL_LOSS_NAMES, figure_of
from tests.frameworks.huggingface.test_bar import LOSS, bar
from tests.frameworks.sample_logs import LOGS
from tests.frameworks.test_stops import LIGHTNING
from tests.trainer_logs.reading import read
from tests.trainer_logs.test_endings import line, trained


@pytest.mark.parametrize(
    ("lines", "first_step", "gaps"),
    [
        (trained(500), 500, ()),
        (trained(1, 10, 10, 20, 10, 30, 40, 50, 60), 1, (9, 10, 10, 10)),
        ([line(step=step, reward=1) for step in (5, 10, 15)], 5, (5, 5)),
        ([line(step=0, val_loss=9), *trained(10, 20)], 0, (10, 10)),
        ([line(step=0, val_loss=9), *trained(510)], 510, ()),
        ([line(step=0, val_loss=9), *trained(510, 520)], 510, (10,)),
        ([*(line(step=n, acc=1) for n in range(30)), *trained(10, 20)], 10, (10,)),
        ([line(step=8, total_steps=8), *trained(10, 20, total_steps=90)], 10, (10,)),
        ([bar(0, 8, total=8), bar(0, 41, 42, 44, 45, 46, 50), LOSS, bar(50)], 41, (1, 2, 1, 1)),
        ([bar(0, 30, 31)], None, ()),
        (LIGHTNING, 1, (9,)),
    ],
)
def test_the_first_steps_are_those_of_training(lines, first_step, gaps):
    progress = read(*lines).progress
    assert (progress.first_step, progress.first_gaps) == (first_step, gaps)


def test_steps_from_a_pattern_replace_the_first_steps_of_a_format():
    progress = read(*trained(1, 2), "at 50", "at 100", patterns=[r"at (?P<step>\d+)"]).progress
    assert (progress.first_step, progress.first_gaps) == (50, (50,))


@pytest.mark.parametrize(
    "position",
    [
        {"current_steps": 40, "total_steps": 100},
        {"num_updates": 40, "max_steps": 100, "warmup_steps": 10},
        {"steps": 40, "total_steps": 100},
        {"step": "40/100"},
        {"global_step/max_steps": "40/100"},
    ],
)
def test_a_step_is_read_under_its_other_names(position):
    progress = read(line(loss=2.5, **position)).progress
    assert (progress.step, progress.total_steps) == (40, 100)


@pytest.mark.parametrize("fields", [{"steps": 9, "loss": 2}, {"steps": 9, "max_steps": 9}])
def test_a_setting_is_not_taken_for_the_step(fields):
    assert read(line(**fields)).progress.step is None


@pytest.mark.parametrize("name", ["val_loss", "Loss/val", "dev_loss", "eval_validation_loss"])
def test_a_validation_loss_has_the_same_names_in_json_and_in_a_bar(name):
    logs = line(step=10, **{name: 3.5}), LIGHTNING[-1].replace("]", f", {name}=3.5]")
    assert [read(log).progress.val_loss for log in logs] == [3.5, 3.5]


def test_no_name_is_that_of_both_losses():
    assert set(map(figure_of, TRAIN_LOSS_NAMES)) == {"train_loss"}
    assert set(map(figure_of, VAL_LOSS_NAMES)) == {"val_loss"}


def test_the_mean_in_a_summary_is_not_the_training_loss():
    summary = line(step=100, train_runtime=9, train_samples_per_second=8, train_loss=3.5)
    progress = read(*trained(90), summary).progress
    assert (progress.step, progress.train_loss, progress.metrics) == (100, 2.0, {})


@pytest.mark.parametrize(
    ("log", "then"),
    [
        ("llm.c/cuda", line(split="test", val_loss=9)),
        ("llm.c/cuda", line(phase="testing", eval_loss=9)),
        ("llm.c/cuda", line(stage="eval_test", loss=9)),
        ("llm.c/cuda", line(eval_test_loss=9)),
        ("llm.c/cuda", "***** test metrics *****\n  eval_loss = 9.0"),
        ("olmo/canceled", "    eval/c4_en-test/CrossEntropyLoss=9.0"),
        ("composer/batches", "\t Eval metrics/eval/test/LanguageCrossEntropy: 9.0"),
    ],
)
def test_a_test_sets_loss_is_neither_of_the_two_losses(log, then):
    progress = read(LOGS[log][1], then).progress
    assert (progress.train_loss, progress.val_loss) == (2.5, 3.1)


def test_a_validation_after_a_test_set_counts_again():
    tables = [
        f"***** {name} metrics *****\n  eval_loss = {n}" for n, name in enumerate(["test", "eval"])
    ]
    assert read(*tables).progress.val_loss == 1


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ([line(step=100, val_loss=2.5)], (2.5, 100)),
        ([line(step=50, val_loss=2.5)], (3.0, 100)),  # Of an earlier checkpoint.
        ([*trained(210), line(step=200, val_loss=2.5)], (2.5, 200)),  # It ran in the background.
        ([*trained(60), line(step=60, val_loss=2.5)], (2.5, 60)),  # Training went back.
        (trained(1, 100), (None, None)),  # A second training.
    ],
)
def test_the_validation_loss_is_the_last_at_the_furthest_step(then, expected):
    progress = read(*trained(1, 100), line(step=100, val_loss=3), *then).progress
    assert (progress.val_loss, progress.val_step) == expected


def test_an_unchanged_loss_in_lightnings_bar_is_new_after_a_validation():
    first = LIGHTNING[-1].replace("]", ", val_loss=3.5]")
    second = first.replace("Epoch 0", "Epoch 1")
    validation = "Validation DataLoader 0: 100%|##| 4/4 [00:00<00:00, 54.20it/s]"
    assert read(first, second).progress.val_step == 10
    assert read(first, second, validation, second).progress.val_step == 20


def test_a_last_nan_clears_a_figure_of_this_attempt_and_of_earlier_ones():
    finite = line(step=10, loss=2, val_loss=3, acc=0.5, f1=0.5)
    nan = line(step=20, loss=math.nan, val_loss=math.nan, acc=math.nan)
    for p in (read(finite, nan).progress, carried_on(read(finite).progress, read(nan).progress)):
        assert (p.train_loss, p.val_loss, p.metrics) == (None, None, {"f1": 0.5})
