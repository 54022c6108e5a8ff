import json
import math
import random
import tracemalloc

import msgspec
import pytest

from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Progress
from orchestrator.model.errors import InputError
from orchestrator.trainer_logs.progress import MOST_METRICS
from orchestrator.trainer_logs.user_patterns import check_pattern
from tests.trainer_logs.reading import read, steps


def test_json_lines_give_the_latest_figures():
    progress = read(
        '{"total_steps": 100}',
        '{"step": 40, "loss": 2.5, "eval_loss": 2.6, "accuracy": 0.5, "best": true}',
        '{"step": 50, "train_loss": 2.4, "note": "CUDA error: none"}',
    ).progress
    assert progress == Progress(
        first_step=40,
        step=50,
        total_steps=100,
        train_loss=2.4,
        best_loss=2.5,
        val_loss=2.6,
        val_step=40,
        metrics={"accuracy": 0.5},
        first_gaps=(10,),
    )


@pytest.mark.parametrize(
    "prefix", ["[default7]:", "[rank0]: ", " 12: ", "3: [rank0]:", "INFO:root:", "\x1b[32m"]
)
def test_prefixes_and_colour_hide_nothing(prefix):
    assert read(prefix + '{"step": 3}\x1b[0m\r').progress.step == 3


@pytest.mark.parametrize(
    "line",
    [
        '{"lr": 0.1, "batch_size": 8, "max_steps": 50}',
        '{"scheduler": {"step": 30}}',
        '{"step": true}',
        '{"step": -1}',
        '{"step": 1e400}',
        '{"step": 3',
        "{'lr': 0.1, 'seed': 1}",
    ],
)
def test_other_json_is_not_progress(line):
    assert read(line).progress == Progress()


def test_a_loss_on_another_split_is_not_the_training_loss():
    progress = read(
        '{"step": 9, "split": "val", "loss": 3}', '{"step": 9, "split": "test", "loss": 4}'
    ).progress
    assert (progress.train_loss, progress.val_loss) == (None, 3)
    assert progress.metrics == {"test_loss": 4}


def test_metrics_are_bounded_in_number():
    lines = [json.dumps({"step": i, f"m{i}": i}) for i in range(500)]
    assert len(read(*lines).progress.metrics) == MOST_METRICS


def test_the_earlier_attempts_figures_are_not_repeated():
    assert (
        read("hello", earlier=Progress(step=5, total_steps=9, best_loss=2)).progress == Progress()
    )


def test_output_with_no_newline_is_not_kept():
    reader, chunk = LogReader(), b"\xff." * 30_000
    tracemalloc.start()
    for _ in range(200):
        reader.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    reader.feed(b'\n{"step": 7}\n')
    assert peak < 2_000_000
    assert reader.progress.step == 7


def test_mangled_lines_never_raise_or_give_a_figure_that_cannot_be_saved():
    rng = random.Random(0)
    samples = [
        '{"step": 4, "total_steps": 9, "loss": 2.5, "val_loss": 1, "x": 3}',
        " iteration 4/ 9 | lm loss: 2.5E+00 | approx flops per GPU: 1.5TFLOPS | grad norm: 1 |",
        " validation loss at iteration 4 | lm loss value: 2.5 |",
        " 44%|##  | 4/9 [01:02<00:01, 2.50it/s]",
        "{'loss': '2.5', 'epoch': 1, 'eval_loss': 2}",
        " > number of parameters on (tensor, pipeline) model parallel rank (0, 1): 55",
        "step: 4 loss: 2.5 memory: 1GiB tps: 1,000 tflops: 2.5",
    ]
    scraps = ["", "nan", "NaN", "9" * 400, "1e999", ",", ".", "-", "²", "K", "\r", "}", "|"]
    reader = LogReader([r"loss: (?P<val_loss>\S+)"])
    for _ in range(5000):
        line = rng.choice(samples)
        cut = rng.randrange(len(line))
        reader.feed(f"{line[:cut]}{rng.choice(scraps)}{line[cut + rng.randrange(3) :]}\n".encode())
        progress = reader.progress
        assert all(map(math.isfinite, progress.metrics.values()))
        assert msgspec.json.decode(msgspec.json.encode(progress), type=Progress) == progress


def test_a_pattern_reads_a_format_of_the_users_own():
    progress = read(
        "[rank0]: it 1,200 of 2000 L=\x1b[1m2.5\x1b[0m acc=0.75",
        "DEV 2.75",
        patterns=[
            r"^it (?P<step>\S+) of (?P<total_steps>\d+) L=(?P<train_loss>\S+) acc=(?P<acc>\S+)",
            r"(?i)dev (?P<val_loss>\S+)",
        ],
    ).progress
    assert (progress.step, progress.total_steps, progress.train_loss) == (1200, 2000, 2.5)
    assert (progress.val_loss, progress.val_step, progress.metrics) == (2.75, 1200, {"acc": 0.75})


def test_a_pattern_outranks_the_built_in_formats_for_what_it_names():
    progress = read("smooth 1.5", *steps([9.0]), patterns=[r"smooth (?P<train_loss>\S+)"]).progress
    assert (progress.step, progress.train_loss) == (1, 1.5)


@pytest.mark.parametrize(
    ("pattern", "complaint"), [("(?P<step>", "is not a regex"), (r"loss (\S+)", "names no group")]
)
def test_a_useless_pattern_is_refused_with_an_example(pattern, complaint):
    with pytest.raises(InputError, match=rf"{complaint}.*\(\?P<step>"):
        check_pattern(pattern)


@pytest.mark.parametrize("chunk", [1000, 70_000, 1_000_000])
def test_the_rest_of_a_long_line_is_no_line_of_its_own(chunk):
    log = b" " * 140_000 + b'{"step": 9}\n{"step": 7}\nKeyError: 1\n'
    reader = LogReader()
    for start in range(0, len(log), chunk):
        reader.feed(log[start : start + chunk])
    assert (reader.progress.first_step, reader.fault.offset) == (7, log.index(b"KeyError"))
