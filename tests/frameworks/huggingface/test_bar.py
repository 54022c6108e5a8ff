import json

import pytest

from orchestrator.frameworks.huggingface.trainer_state import with_trainer_state
from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Progress
from tests.trainer_logs.reading import read, traceback

LOSS = "{'loss': 2.5, 'grad_norm': 1.0, 'learning_rate': 1e-05, 'epoch': 0.5}"
EVAL = "{'eval_loss': 2.75, 'eval_runtime': 1.0, 'eval_accuracy': 0.5, 'epoch': 0.5}"
SUMMARY = "{'train_runtime': 9.0, 'train_samples_per_second': 1.0, 'train_loss': 3.5, 'epoch': 1}"


def bar(*steps, total=100, label="", rate="2.00s/it", end=""):
    return "".join(
        f"\r{label}{100 * n // total:3d}%|##  | {n}/{total} [12:00<01:00, {rate}]{end}"
        for n in steps
    )


def position(*lines, **options):
    progress = read(*lines, **options).progress
    return progress.step, progress.total_steps, progress.finished


def test_a_resumed_bar_starts_where_it_jumps_to():
    progress = read(bar(0, 41, 50), LOSS, bar(50, 51)).progress
    assert (progress.first_step, progress.step, progress.train_loss) == (41, 51, 2.5)


def test_the_summary_ends_a_run_and_its_mean_loss_is_ignored():
    progress = read(bar(0, 50), LOSS, bar(50, 100), SUMMARY, bar(100)).progress
    assert (progress.step, progress.finished, progress.train_loss) == (100, True, 2.5)


def test_the_summary_after_an_early_stop_is_not_the_end_even_if_an_evaluation_follows():
    lines = bar(0, 50), LOSS, bar(50, 60), SUMMARY, bar(60, 60), bar(0, 70, 100)
    assert position(*lines) == (60, 100, False)


def test_a_trainer_state_outranks_a_step_that_was_inferred_from_the_summary(tmp_path):
    control = {"TrainerControl": {"args": {"should_training_stop": True}}}
    state = {"global_step": 7, "max_steps": 20, "stateful_callbacks": control}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    logged = read("Total optimization steps = 20", LOSS, SUMMARY).progress
    progress = with_trainer_state(logged, tmp_path)
    assert (progress.step, progress.finished) == (7, False)


def test_of_several_evaluation_sets_the_validation_set_gives_the_loss():
    sets = (EVAL.replace("eval_", f"eval_{name}_") for name in ("validation", "test"))
    progress = read(bar(0, 50), LOSS, bar(50), next(sets), next(sets).replace("2.75", "9")).progress
    assert (progress.val_loss, progress.metrics["eval_test_loss"]) == (2.75, 9)


def test_the_summary_after_a_signal_is_not_the_end():
    signalled = "SIGTERM received, will request JIT checkpoint after 3s"
    assert position(LOSS, signalled, SUMMARY) == (None, None, False)


@pytest.mark.parametrize("total", [20, 100])
@pytest.mark.parametrize("end", ["\x1b[A", ""])
def test_an_evaluations_bar_is_not_trainings(total, end):
    lines = bar(0, 10), LOSS, bar(10), bar(0, 15, total, total, total=total, end=end)
    assert position(*lines) == (10, 100, False)
    progress = read(*lines, EVAL, bar(10, 11)).progress
    assert (progress.step, progress.val_loss, progress.val_step) == (11, 2.75, 10)
    assert progress.metrics == {"eval_accuracy": 0.5}


@pytest.mark.parametrize(
    "other",
    [
        bar(0, 4, total=8, label="Loading checkpoint shards: "),
        bar(0, 4, total=8, label="Map: ", rate="9.1 examples/s"),
        bar(0, 4, total=8, label="Epoch 3: "),
        bar(0, 4, total=8, rate="3.2ba/s"),
        bar(0, 8, total=8),
        "\r 50%|## | 1.2G/2.4G [02:10<02:10, 9.1MB/s]",
        "\r 50%|## | 4/8 [00:02<00:02, 2.00it/s]",
    ],
)
def test_other_bars_name_no_step_and_no_target(other):
    assert position(other, *traceback("KeyError: 'text'")) == (None, None, False)


def test_a_closed_bar_is_not_vouched_for_by_a_later_loss():
    assert position(bar(0, 8, 8, total=8), LOSS, LOSS) == (None, None, False)


def test_an_announced_total_picks_out_the_bar():
    lines = "  Total optimization steps = 1,000", bar(0, 7, total=1000), bar(0, 8, total=8)
    assert position(*lines) == (7, 1000, False)


def test_a_long_bar_shows_where_a_run_stands_but_cannot_keep_it_from_being_done():
    reader = LogReader()
    reader.feed(bar(0, 30, 31).encode())
    assert reader.progress.step == 30
    reader.close()
    assert reader.progress == Progress()


def test_a_bar_that_reaches_the_earlier_attempts_target_counts():
    assert position(bar(0, 60, 100), earlier=Progress(total_steps=100)) == (100, 100, False)


def test_a_loss_under_a_fast_bar_belongs_to_the_step_of_its_redrawing():
    fast = {"rate": "90.00it/s"}
    assert read(bar(0, 3, **fast), EVAL, bar(8, **fast), SUMMARY).progress.val_loss == 2.75
    lines = bar(0, 3, **fast), LOSS, bar(5, **fast), EVAL, bar(8, 20, **fast)
    assert read(*lines).progress.val_step == 8


def test_printed_steps_outrank_a_bar():
    assert position('{"step": 5, "total_steps": 9}', bar(0, 50), LOSS, bar(50)) == (5, 9, False)


def test_a_line_written_onto_the_end_of_a_bar_is_read():
    assert read(bar(0, 10) + LOSS).progress.train_loss == 2.5
    assert (
        read(bar(0, 10) + "\n".join(traceback("Boom: no", "[rank1]: "))).fault.message == "Boom: no"
    )


def test_a_filtered_nan_is_divergence():
    reader = read(LOSS, "{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.6'}")
    assert (reader.fault.reason, reader.progress.train_loss) == ("diverged", None)


def test_the_example_scripts_final_evaluation_is_read():
    assert (
        read("***** eval metrics *****", "  eval_loss     =     2.125").progress.val_loss == 2.125
    )


@pytest.mark.parametrize(
    ("step", "total", "epoch", "finished"),
    [
        (209, 210, 7, True),
        (207, 210, 7, True),  # It resumed in three of its epochs.
        (209, 210, 6.97, False),
        (180, 210, 6, False),
        (300, 310, 10, False),  # Its max_steps lies in the eleventh epoch.
        (1, 2, 1, False),
    ],
)
def test_a_trainer_whose_epochs_ran_out_has_ended_if_it_exits_cleanly(step, total, epoch, finished):
    summary = SUMMARY.replace("'epoch': 1", f"'epoch': {epoch}")
    reader = read(bar(0, 1, total=total), LOSS, bar(1, step, total=total), summary)
    assert not reader.progress.finished
    reader.exited_cleanly()
    assert (reader.progress.step, reader.progress.finished) == (step, finished)
