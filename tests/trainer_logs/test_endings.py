"""What follows training's last log line: an evaluation, a second training, or nothing."""

import json

import pytest

from orchestrator.model.attempt import Progress
from tests.frameworks.huggingface.test_bar import LOSS, SUMMARY, bar
from tests.trainer_logs.reading import read, traceback


def line(**fields):
    return json.dumps(fields)


def trained(*steps, **more):
    return [line(step=step, train_loss=2.0, **more) for step in steps]


def position(reader):
    return reader.progress.step, reader.progress.total_steps


TRAININGS = {
    "json": trained(1, 50, 100, total_steps=100),
    "no loss": [line(step=step, total_steps=100, reward=1) for step in (1, 100)],
    "no target": trained(1, 100),
    "trainer": [bar(0, 50), LOSS, bar(50, 100), SUMMARY, bar(100)],
    "megatron": [" iteration 100/ 100 | lm loss: 2.0 |", "[after training is done]"],
}
EVALUATIONS = {
    "one line": [line(step=0, hellaswag=0.41)],
    "a loop": [line(step=step, hellaswag=0.41) for step in range(300)],
    "a loop with a target": [line(step=n, total_steps=8, hellaswag=0.41) for n in range(8)],
    "a loop, then a score": [
        *(line(step=step, total_steps=8, seen=step) for step in range(1, 9)),
        line(step=0, hellaswag=0.41),
    ],
    "a dict": ["{'hellaswag': 0.41}"],
}


@pytest.mark.parametrize("evaluation", EVALUATIONS)
@pytest.mark.parametrize("training", TRAININGS)
def test_an_evaluation_adds_its_scores_and_leaves_the_last_step(training, evaluation):
    before = read(*TRAININGS[training])
    after = read(*TRAININGS[training], *EVALUATIONS[evaluation], line(arc_easy=0.5))
    assert position(after) == position(before)
    assert after.progress.finished == before.progress.finished
    assert after.progress.metrics.items() >= {"hellaswag": 0.41, "arc_easy": 0.5}.items()


def test_a_loss_from_an_evaluation_belongs_to_the_last_step():
    progress = read(*TRAININGS["json"], line(step=0, val_loss=2.5)).progress
    assert (progress.step, progress.val_loss, progress.val_step) == (100, 2.5, 100)


def test_a_resumed_attempt_may_only_evaluate():
    earlier = Progress(first_step=1, step=100, total_steps=100)
    reader = read(line(step=0, hellaswag=0.41), line(arc_easy=0.5), earlier=earlier)
    assert reader.progress == Progress(metrics={"hellaswag": 0.41, "arc_easy": 0.5})


@pytest.mark.parametrize("training", ["json", "no loss", "trainer", "megatron"])
@pytest.mark.parametrize("figure", ["train_loss", "reward"])
def test_a_second_training_is_held_to_its_own_target(training, figure):
    second = [line(step=step, total_steps=500, **{figure: 1}) for step in (1, 200)]
    reader = read(*TRAININGS[training], line(step=0, hellaswag=0.41), *second)
    assert (*position(reader), reader.progress.finished) == (200, 500, False)


def test_an_evaluation_in_mid_training_neither_moves_nor_ends_it():
    reader = read(*trained(1, 40, total_steps=100), line(step=0, hellaswag=0.3), line(lr=0.1))
    assert (position(reader), reader.progress.metrics) == ((40, 100), {"hellaswag": 0.3})


def test_a_second_trainings_config_gives_no_columns():
    assert read(*TRAININGS["json"], line(lr=0.1), *trained(1, 2)).progress.metrics == {}


def nanotron(*steps, total=100):
    return [f"[INFO|DP=0]: iteration: {step} / {total} | lm_loss: 2.5" for step in steps]


INTERVAL = "    logging=LoggingArgs(log_level='info', iteration_step_info_interval={}),"
RESUMED = "mbs: 2 | train_steps: 100 | start_iteration_step: {} | consumed_tokens_total: 9"


@pytest.mark.parametrize(
    ("lines", "ended"),
    [
        (nanotron(1, 81, 91), True),
        ([*nanotron(81, 91), "Saving checkpoint at out/96"], True),
        ([INTERVAL.format(500), *nanotron(1)], True),
        ([INTERVAL.format(10), RESUMED.format(95)], True),
        ([INTERVAL.format(10), RESUMED.format(90)], False),
        (nanotron(1), False),
        (nanotron(1, 71, 81), False),
        (nanotron(81, 91, total=101), False),
        (nanotron(98, 99), False),
        ([*nanotron(81, 91), "Detected kill switch at stop. Exiting"], False),
        ([*nanotron(81, 91), *traceback("KeyError: 1")], False),
        (trained(81, 91, total_steps=100), False),
    ],
)
def test_nanotron_has_ended_if_it_exits_cleanly_with_no_line_due(lines, ended):
    reader = read(*lines)
    assert not reader.progress.finished
    reader.exited_cleanly()
    assert (reader.progress.finished, reader.progress.step == 100) == (ended, ended)
