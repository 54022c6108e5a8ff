"""A framework that says why it stopped is believed."""

import pytest

from orchestrator.model.attempt import Progress, carried_on
from tests.frameworks.huggingface.test_bar import LOSS, SUMMARY, bar
from tests.frameworks.sample_logs import LOGS
from tests.trainer_logs.reading import read, traceback


def epoch(number, batches=10):
    return f"Epoch {number}: 100%|##| {batches}/10 [00:01<00:00, 9.00it/s, train_loss=2.5]"


def megatron(step):
    return f" iteration {step}/ 100 | lm loss: 2.5 |"


def ending(*lines, **options):
    reader = read(*lines, **options)
    reader.exited_cleanly()
    return reader.progress.interrupted_by, reader.progress.ended_early, reader.progress.finished


LIGHTNING = ["GPU available: True (cuda), used: True", epoch(0, 1), epoch(0)]
TIME_LIMIT = "Time limit reached. Elapsed time is 3:00:01. Signaling Trainer to stop."
NO_BETTER = (
    "Monitored metric val_loss did not improve in the last 3 records. Best score: 2.000. "
    "Signaling Trainer to stop."
)
REACHED = "`Trainer.fit` stopped: `max_epochs=2` reached."
SUMMARY_OF_MODEL = "1.2 M     Trainable params"
JIT = "SIGTERM received, will request JIT checkpoint after 3s"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*LIGHTNING, TIME_LIMIT, epoch(1, 1)], "Lightning's max_time"),
        ([LIGHTNING[0], TIME_LIMIT, SUMMARY_OF_MODEL], "Lightning's max_time"),
        ([LIGHTNING[0], REACHED, *LIGHTNING[1:], TIME_LIMIT], "Lightning's max_time"),
        ([*LIGHTNING, "[rank: 0] Received SIGTERM: 15", epoch(1, 1)], "a signal to Lightning"),
        ([*LIGHTNING, "Preemption detected, saving checkpoint and exiting"], "a signal to NeMo"),
        ([megatron(4), "[exiting program after receiving SIGTERM.]"], "a signal to Megatron"),
        (
            [megatron(4), "[exiting program after 9.1 minutes]"],
            "Megatron's --exit-duration-in-mins",
        ),
        ([megatron(4), "[exiting program at iteration 4]"], "Megatron's --exit-interval"),
        ([bar(0, 10), LOSS, JIT, bar(10, 11), SUMMARY], "a signal to the Trainer"),
        ([LOGS["olmo/canceled"][1]], "OLMo's time_limit"),
        (
            [LOGS["maxtext/2024"][1], "Training stopped: Job is preempted."],
            "a preemption notice to MaxText",
        ),
    ],
)
def test_a_stop_for_time_or_a_signal_is_an_interruption(lines, cause):
    assert ending(*lines) == (cause, None, False)


@pytest.mark.parametrize(
    "lines",
    [
        [*LIGHTNING, TIME_LIMIT, epoch(1), REACHED],
        [*LIGHTNING, NO_BETTER, epoch(1), REACHED],
        [megatron(4), "[exiting program at iteration 4]", megatron(5)],
        [megatron(100), "[exiting program at iteration 100]"],
        [bar(0, 10), LOSS, JIT, bar(10, 100), SUMMARY],
        ['{"step": 4, "loss": 2.5}', "Received SIGTERM: 15"],
    ],
)
def test_a_stop_is_void_if_training_went_on_or_was_at_its_end(lines):
    assert ending(*lines)[:2] == (None, None)


def test_an_interruption_belongs_to_its_own_attempt():
    first = read(*LIGHTNING, TIME_LIMIT).progress
    assert carried_on(first, read(*LIGHTNING).progress).interrupted_by is None


FAIRSEQ = LOGS["fairseq/text"][1].splitlines()
FAIRSEQ_STOPS = [FAIRSEQ[0], "early stop since valid performance hasn't improved", *FAIRSEQ[1:]]


@pytest.mark.parametrize(
    "lines",
    [
        [*LIGHTNING, NO_BETTER, epoch(1, 1)],
        LIGHTNING,
        [LIGHTNING[0], SUMMARY_OF_MODEL],
        [LIGHTNING[0], REACHED, SUMMARY_OF_MODEL, *LIGHTNING[1:]],  # After a search for the lr.
        FAIRSEQ_STOPS,
        [
            LOGS["maxtext/2025"][1],
            "Training stopped: Target loss config.target_eval_loss=3.2 is met",
        ],
    ],
)
def test_an_early_stop_is_flagged(lines):
    assert ending(*lines)[:2] == (None, "early_stopping")


def test_an_attempt_that_trains_no_more_keeps_the_flag_of_an_early_stop():
    stopped = read(*FAIRSEQ_STOPS).progress
    assert carried_on(stopped, Progress()).ended_early == "early_stopping"
    assert carried_on(stopped, Progress(step=64)).ended_early is None


@pytest.mark.parametrize(
    "lines",
    [
        [*LIGHTNING, REACHED],
        LIGHTNING[:1],  # It only evaluated.
        LIGHTNING[1:],  # Its messages are turned off.
        [LOGS["lightning/1.x"][1]],
        [*LIGHTNING, *traceback("KeyError: 1")],
        ['{"total_steps": 100}', *LIGHTNING],
    ],
)
def test_no_early_stop_is_made_of_lightnings_other_ends(lines):
    assert ending(*lines)[1] is None


def test_a_bar_that_arrives_after_lightnings_end_marker_still_counts():
    progress = read(*LIGHTNING, REACHED, epoch(1)).progress
    assert (progress.step, progress.finished) == (20, True)
