"""Real logs against their model-labelled answers."""

import random

import pytest

from orchestrator.frameworks.logs import LogReader
from tests.public_data import public
from tests.trainer_logs.reading import read_log

# step, total_steps, train_loss, val_loss, finished, reason
ANSWERS = {
    "megatron_main_stopped_early.log": (4, 6, 5.171909, 5.120436, False, None),
    "megatron_main_resumed.log": (6, 6, 5.019481, 4.983271, True, None),
    "megatron_main_signalled.log": (1, 600, 5.573563, None, False, None),
    "megatron2021_val_scancel.out": (200, 1000, 7.365868, 7.487306, False, "cancelled"),
    "megatron2026_complete.log": (50, 50, 6.677030, None, False, None),
    "megds2021_pipeline.out": (49, 1000, 7.747273, None, False, None),
    "megds_srun_diverged.out": (2600, 148693, 15.6765, 20.20264, False, "diverged"),
    "neox_oom.out": (None, 11000, None, None, False, None),
    "neox_oom.err": (None, None, None, None, False, "out_of_memory"),
    "hf_tqdm_multirank.out": (16, 16, None, None, True, None),
    "hf_eval_stopped.out": (None, None, 0.504, 0.5963122844696045, False, None),
    "hf_trainer5.out": (None, None, 5.38, 5.379, True, None),
    "titan_val_unfinished.log": (210, 12750, 5.13493, 12.195, False, None),
    "titan_oom.log": (1, 10001, 3.86542, 3.7874, False, "out_of_memory"),
    "excerpt_megds_ecc.log": (43680, 311541, 2.635663, None, False, "gpu_fault"),
    "excerpt_bloom_cuda_crash.log": (None, None, None, None, False, "gpu_fault"),
    "excerpt_bloom_tee_spike.log": (31222, 115311, 2.804948, None, False, None),
    "excerpt_megds_nan.log": (5427, 250000, None, None, False, "diverged"),
    "excerpt_nanotron.log": (327282, 378950, 2.35, None, False, None),
    "excerpt_nccl_timeout.log": (None, None, None, None, False, "network"),
    "excerpt_preemption.log": (723, 1602, None, None, False, "preempted"),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_public_log_gives_its_answer(name):
    reader = read_log(public(f"logs/{name}"))
    p, reason = reader.progress, reader.fault and reader.fault.reason
    assert (p.step, p.total_steps, p.train_loss, p.val_loss, p.finished, reason) == ANSWERS[name]


@pytest.mark.parametrize("name", ANSWERS)
def test_where_chunks_are_split_makes_no_difference(name):
    path = public(f"logs/{name}")
    data, reader, rng = path.read_bytes(), LogReader(), random.Random(name)
    while data:
        size = rng.choice([1, 2, 7, 100, 3000])
        reader.feed(data[:size])
        data = data[size:]
    reader.close()
    whole = read_log(path)
    assert (reader.progress, reader.fault) == (whole.progress, whole.fault)


@pytest.mark.parametrize("order", [("out", "err"), ("err", "out")])
@pytest.mark.parametrize(
    ("job", "reason"), [("neox_oom", "out_of_memory"), ("megds_srun_diverged", "diverged")]
)
def test_both_streams_of_a_job_give_one_reason(job, reason, order):
    reader = LogReader()
    for stream in order:
        reader.feed(public(f"logs/{job}.{stream}").read_bytes())
    assert reader.fault.reason == reason


@pytest.mark.parametrize(
    ("name", "metric", "value"),
    [
        ("megatron2026_complete.log", "tflops_per_gpu", 178.5),
        ("megatron_main_resumed.log", "params", 120576),
        ("megds2021_pipeline.out", "params", 52004716544),
        ("excerpt_nanotron.log", "tokens_per_second", 22800),
        ("titan_val_unfinished.log", "tokens_per_second_per_gpu", 2281),
        ("titan_val_unfinished.log", "params", 1409320896),
        ("hf_trainer5.out", "tokens_per_second", 11910),
    ],
)
def test_throughput_and_size_get_standard_names(name, metric, value):
    assert read_log(public(f"logs/{name}")).progress.metrics[metric] == value


def test_a_validation_loss_from_long_ago_is_marked():
    assert read_log(public("logs/titan_val_unfinished.log")).progress.val_is_old
    assert not read_log(public("logs/megatron_main_resumed.log")).progress.val_is_old
