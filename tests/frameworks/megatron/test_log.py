import pytest

from tests.trainer_logs.reading import read

DONE = "[after training is done] datetime: 2026-01-01 10:00:00 "
VALUE = "| lm loss value: 2.500000E+00 | lm loss PPL: 1.218249E+01 | "


def megatron(step, total=25, fields="lm loss: 3.000000E+00 |"):
    return f" iteration {step:8d}/{total:8d} | consumed samples: 64 | {fields}"


def test_a_last_step_between_log_lines_is_reached_when_megatron_says_so():
    progress = read(megatron(10), megatron(20), DONE).progress
    assert (progress.finished, progress.step, progress.evaluated_last) == (True, 25, False)


def test_the_last_ranks_line_may_come_after_the_end_marker():
    progress = read(megatron(10), DONE, megatron(20)).progress
    assert (progress.finished, progress.step) == (True, 25)


def test_an_end_by_token_count_keeps_the_step_that_was_logged():
    progress = read(megatron(10, 1000), megatron(20, 1000), DONE).progress
    assert (progress.finished, progress.step) == (True, 20)


def test_a_finished_run_started_again_is_finished_without_a_step_of_its_own():
    progress = read("  train_iters ........ 25", DONE).progress
    assert (progress.finished, progress.step, progress.first_step) == (True, 25, None)


def test_a_second_training_in_the_script_is_not_finished_by_the_first():
    progress = read(megatron(20), DONE, megatron(10, 500)).progress
    assert (progress.finished, progress.step, progress.total_steps) == (False, 10, 500)


@pytest.mark.parametrize(
    "line",
    [
        "[exiting program after 1190.2 minutes] datetime: 2026-01-01 10:00:00",
        "[exiting program at iteration 20] datetime: 2026-01-01 10:00:00",
        f" validation loss at iteration 20 on validation set {VALUE}",
        "Training completed",
    ],
)
def test_an_early_exit_is_not_the_end(line):
    progress = read(megatron(20), line).progress
    assert (progress.finished, progress.step) == (False, 20)


@pytest.mark.parametrize(
    ("validation", "test"),
    [
        (
            "validation loss at iteration 25 on validation set",
            "validation loss at iteration 25 on test set",
        ),
        (
            "VALID_all loss at the end of training for val data",
            "validation loss at the end of training for test data",
        ),
        ("validation results at the end of training for val data", "test results at iteration 25"),
    ],
)
def test_the_final_evaluation_counts_and_the_test_loss_does_not(validation, test):
    progress = read(
        megatron(20), f" {validation} {VALUE}", f" {test} | lm loss value: 9 |"
    ).progress
    assert (progress.val_loss, progress.val_step, progress.step) == (2.5, 25, 25)
    assert progress.finished and progress.evaluated_last


def test_neox_training_lines_are_read():
    progress = read(
        " samples/sec: 91.2 | iteration      100/  320000 | elapsed time per iteration (ms): 35.1 |"
        " learning rate: 1.9E-05 | approx flops per GPU: 112.5TFLOPS | lm_loss: 7.250000E+00 |",
        " validation results at iteration 100 | lm_loss value: 7.5E+00 | lm_loss_ppl value: 1808 |",
    ).progress
    assert (progress.step, progress.train_loss, progress.val_loss) == (100, 7.25, 7.5)
    assert progress.metrics == {"tflops_per_gpu": 112.5}


def test_bigcodes_throughput_is_read():
    line = megatron(1, fields="lm loss: 3 | TFLOPs: 120.5 | tokens-per-second-per-gpu: 2114.6 |")
    assert read(line).progress.metrics == {
        "tflops_per_gpu": 120.5,
        "tokens_per_second_per_gpu": 2114.6,
    }


def test_steps_skipped_while_fp16_finds_its_scale_are_not_divergence():
    skipped = "number of skipped iterations: 1 | number of nan iterations: 1 |"
    assert read(megatron(1, fields=f"loss scale: 4294967296.0 | {skipped}")).fault is None
    assert read(megatron(1, fields=f"loss scale: 1.0 | {skipped}")).fault.reason == "diverged"


def rank_count(rank):
    return f" > number of parameters on (tensor, pipeline) model parallel rank {rank}: 500"


@pytest.mark.parametrize(
    "lines",
    [
        [rank_count("(0, 0)") + rank_count("(1, 0)")],
        [rank_count("(0, 10)"), rank_count("(0, 0)")],
        [" > number of parameters on model parallel rank 1: 500"],
        ["  tensor_model_parallel_size ...... 2", rank_count("(0, 0)")],
        ["  pipeline_model_parallel_size .... 16", rank_count("(0, 0)")],
        ["  expert_model_parallel_size ...... 8", rank_count("(0, 0)")],
        ["  pipe_parallel_size ...... 2.......updated", rank_count("(0, 0)")],
    ],
)
def test_a_model_that_is_split_over_ranks_has_no_parameter_count(lines):
    assert read(*lines).progress.metrics == {}


def test_a_model_on_one_rank_is_counted_once():
    sizes = "  tensor_model_parallel_size ... 1", "  data_parallel_size ... 8"
    assert read(*sizes, *[rank_count("(0, 0)")] * 2).progress.metrics == {"params": 500}
