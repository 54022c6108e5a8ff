"""What `sweep` says about a log that no format reads."""

import tomllib

import pytest

from orchestrator.commands.status import had_time_to_train
from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Attempt, Fault, Reason
from orchestrator.trainer_logs.suggestions import suggest_patterns
from tests.trainer_logs.reading import read_log

NOISE = """loading 12 shards, loss_scale=1024, loss weight: 1
Mon Jan 7 10:00:{second:02} gpu 0: 71.5 GB used
saved checkpoint {n} to /scratch/run3/ckpt_{n}.pt"""

# The lines of one report. The last report is at step 1200, with losses of 2.5 and 3.1.
STYLES = [
    "step {n} loss {t}",
    "step {n}/1200: loss {t}\nstep {n}: val loss {v}",
    "[10:04:{second:02}] update {n:5} | nll {t} | lr 3.0e-04",
    "2030-01-01 10:00:{second:02},123 INFO it={n} lr=0.1 train_loss={t} val_loss={v}",
    "Epoch [1/3], Step [{n}/1200], Loss: {t}\nValidation Loss: {v}, Acc: 71.2%",
    "Iteration {n:,}, loss = {t}.",
    "{n:>5} | loss {t} | ppl 12.1\n  valid | loss {v} | ppl 20.0\n  test | loss 7.7 | ppl 9.0",
    "step={n} aux_loss=0.01 z_loss=0.2 loss={t} best_loss=0.5",
    "step {n}: loss tensor({t}, device='cuda:0')",
    "\x1b[32mglobal_step\x1b[0m: {n}\ttrain/loss: {t:.3e}\teval/loss: {v}",
    "Epoch 1: 50%|██  | {n}/1200 [00:01<00:01, 3.00it/s, loss={t}]",
    "[rank0]: loss: {t}  [{n:>5}/60000] step {n}",
    "step   lr     train_loss   val_loss\n{n}   0.001   {t}   {v}",
    "| iter | loss |\n| {n} | {t} |",
    "epoch 2 batch {second} step {n} trainLoss {t} valLoss {v}",
    "step {n} | loss (train): {t} | loss (val): {v}",
    "it {n}: loss train {t} val {v}",
    "step {n:5d} | loss: {t} | lr 6.0e-04 | norm: 1.2\nvalidation loss: {v}",
    "Step {n} of 1200, cross-entropy {t}\nEval at step {n}: loss {v}",
    "Train step {n} it's loss -> {t}\nEval batch 3 loss -> {v}",
    "(step={n:07d}) Train Loss: {t}, Train Steps/Sec: 3.10",
]


def write_log(path, style):
    template = f"{NOISE}\n{style}\n"
    reports = (
        template.format(n=100 * i, second=i % 5, t=5.5 - i / 4, v=round(5.5 - i / 5, 2))
        for i in range(1, 13)
    )
    path.write_text("".join(reports))
    return path


@pytest.mark.parametrize("style", STYLES)
def test_the_suggested_patterns_read_the_step_and_the_losses(style, tmp_path):
    log = write_log(tmp_path / "log", style)
    patterns = suggest_patterns(log, LogReader).patterns
    assert patterns
    assert "'" not in "".join(patterns)
    progress = read_log(log, patterns).progress
    expected = (1200, 2.5, 3.1 if "{v}" in style else None)
    assert (progress.step, progress.train_loss, progress.val_loss) == expected, patterns


@pytest.mark.parametrize(
    ("style", "metrics"),
    [
        ("step {n} | loss {t} | acc train 0.71 val 0.65", {"acc_train": 0.71, "acc_val": 0.65}),
        ("step {n} loss {t} acc/val 0.65 top1 0.5", {"acc_val": 0.65, "top1": 0.5}),
        ("epoch {n} train_loss {t} accuracy (val): 0.6", {"accuracy_val": 0.6}),
        ("step loss acc_train acc_val\n{n} {t} 0.7 0.6", {"acc_train": 0.7, "acc_val": 0.6}),
        ("[{n}] loss {t} train 71.2% val 65.0%", {}),
        ("step {n} loss {t} 120 ms gnorm 0.3 tok/s 12,000", {"gnorm": 0.3, "tok_s": 12000}),
        ("step {n} loss {t} grad norm 1.25 dt 120ms", {"grad_norm": 1.25, "dt": 120}),
        ("step {n}: loss tensor({t}, device='cuda:0')", {}),
    ],
)
def test_a_lines_other_figures_are_kept_and_no_accuracy_is_a_loss(style, metrics, tmp_path):
    log = write_log(tmp_path / "log", style)
    progress = read_log(log, suggest_patterns(log, LogReader).patterns).progress
    assert (progress.step, progress.train_loss, progress.val_loss) == (1200, 2.5, None)
    assert progress.metrics == metrics


def test_one_label_in_training_and_in_validation_gives_two_metrics(tmp_path):
    log = write_log(tmp_path / "log", "it {n} loss {t} acc 0.7\nvalid loss {v} acc 0.6")
    assert suggest_patterns(log, LogReader).progress.metrics == {"acc": 0.7, "val_acc": 0.6}


def test_a_target_that_the_last_line_falls_short_of_is_left_out(tmp_path):
    log = write_log(tmp_path / "log", "step {n}/1250 loss {t}")
    assert suggest_patterns(log, LogReader).progress.total_steps is None


def test_a_log_without_a_loss_gets_no_pattern(tmp_path):
    assert suggest_patterns(write_log(tmp_path / "log", "tick {n}"), LogReader).patterns == []


def test_pasting_what_show_suggests_fills_the_sheet(local):
    write_log(local.folder / "old.log", STYLES[3])
    config = "command = 'cat old.log # {{ n }}'\n"
    local.write("n\n1\n2\n", config)
    local.submit("--wait")
    for command in ("status", "results"):
        said = local.sweep(command)
        assert (said.stdout + said.stderr).count("No step or loss was read") == 1
    shown = local.sweep("show", 0).stdout
    assert "it=1200 lr=0.1" in shown
    pasted = shown[shown.index("[logs]") : shown.index("Then `sweep results --reparse`")]
    assert tomllib.loads(pasted)["logs"]["patterns"]
    (local.folder / "s.toml").write_text(config + pasted)
    said = local.sweep("results", "--reparse")
    assert "No step or loss" not in said.stdout + said.stderr
    assert local.sheet.read_text().count("2.5,3.1") == 2


@pytest.mark.parametrize(("exit_code", "is_blamed"), [(0, True), (143, False), (None, False)])
def test_the_log_of_an_attempt_that_was_killed_early_is_not_called_unreadable(exit_code, is_blamed):
    fault = Fault(Reason.UNFINISHED)
    attempt = Attempt(1, "token", "1_1", 0, 3, fault=fault, ended=True, exit_code=exit_code)
    assert had_time_to_train(attempt) == is_blamed
