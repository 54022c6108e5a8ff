"""The trainers that are read with no setup."""

import json

import pytest

from orchestrator.frameworks.curves import read_curve
from orchestrator.frameworks.logs import FORMATS, LogReader
from orchestrator.model.attempt import Progress, Reason
from orchestrator.trainer_logs.lines import clean, regex
from tests.frameworks.sample_logs import LOGS, NEMO
from tests.public_data import case, public
from tests.trainer_logs.reading import read, read_log


def figures(reader):
    reader.exited_cleanly()
    p = reader.progress
    return p.step, p.total_steps, p.train_loss, p.val_loss, p.finished


def claimants(log):
    """The frameworks that have a format which, by itself, would take one of the lines."""
    lines = [clean(line).text for line in log.splitlines()]
    return {
        framework
        for framework, formats in FORMATS.items()
        for each in formats
        if not (each.ambiguous or each.preamble)
        and any(each.trigger in line and regex(each.pattern).search(line) for line in lines)
    }


@pytest.mark.parametrize("prefix", ["", " 3: ", "[default0]:"])
@pytest.mark.parametrize("name", LOGS)
def test_a_trainers_log_gives_its_figures(name, prefix):
    expected, log = LOGS[name]
    reader = read(*(prefix + line for line in log.split("\n")))
    assert (figures(reader), reader.fault) == (expected, None)


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_the_same_when_it_comes_byte_by_byte(name):
    expected, log = LOGS[name]
    reader = LogReader()
    for byte in log.encode():
        reader.feed(bytes([byte]))
    reader.close()
    assert figures(reader) == expected


@pytest.mark.parametrize("loss", ["nan", "-nan", "inf"])
@pytest.mark.parametrize("name", LOGS)
def test_a_loss_that_is_not_finite_is_a_divergence(name, loss):
    assert read(LOGS[name][1].replace("2.5", loss)).fault.reason is Reason.DIVERGED


@pytest.mark.parametrize(
    "lines",
    [
        ["step:5/6 val_loss:nan train_time:540ms step_avg:90.00ms"],
        ["[step=3/9,epoch=0]", "ValueError: nan loss encountered"],
        ["INFO | Training exiting due to NaN value"],
        [LOGS["fairseq/json"][1], "FloatingPointError: Minimum loss scale reached (0.0001)."],
    ],
)
def test_a_nan_that_is_not_printed_as_a_training_loss_is_a_divergence(lines):
    assert read(*lines).fault.reason is Reason.DIVERGED


@pytest.mark.parametrize("name", LOGS)
def test_no_format_claims_another_frameworks_lines(name):
    assert claimants(LOGS[name][1]) == {name.partition("/")[0]}


def test_no_format_claims_the_public_logs_of_other_frameworks():
    theirs = {"megatron", "deepspeed", "nanotron", "torchtitan", "transformers"}
    for path in public("logs").iterdir():
        assert claimants(path.read_text(errors="replace")) <= theirs, path


def test_a_setting_that_any_script_might_print_sets_no_target():
    assert read("max_iters = 400", "steps: 100", "val loss 3.0").progress == Progress()


def test_a_repeated_validation_loss_keeps_the_step_of_its_evaluation(tmp_path):
    log = tmp_path / "log"
    lines = (f"{NEMO.format(0, n, n, 2.5)} | val_loss: {4.5 - n // 40}\n" for n in range(100))
    log.write_text("".join(lines))
    assert read_log(log).progress.val_step == 80
    points = list(read_curve([log]))
    assert len(points) == 100
    assert [(step, val) for step, _, _, val in points if val] == [(0, 4.5), (40, 3.5), (80, 2.5)]


def test_the_shared_cases_give_their_figures():
    for name, expected in json.loads(case("expected.json").read_text()).items():
        if name.endswith(".log"):
            reader = read_log(case(name))
            progress = reader.progress
            assert (reader.fault and reader.fault.reason) == expected.get("reason"), name
            for figure in expected.keys() & {"step", "total_steps", "train_loss", "val_loss"}:
                assert getattr(progress, figure) == expected[figure], (name, figure)
            assert expected.get("metrics", {}).items() <= progress.metrics.items()
            assert "megatron" not in claimants(case(name).read_text())
