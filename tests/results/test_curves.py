import json
import os
import random
import subprocess
import sys

import openpyxl
import pytest

from orchestrator import Sweep
from orchestrator.frameworks.curves import read_curve
from orchestrator.frameworks.logs import LogReader
from orchestrator.model.errors import InputError
from orchestrator.sheet import read_sheet, write_table
from orchestrator.trainer_logs.reports import STANDARD
from orchestrator.trainer_logs.series import Spool
from tests.frameworks.huggingface.test_bar import EVAL, LOSS, SUMMARY, bar
from tests.results.test_reparse import run
from tests.runner.test_early_ends import REAL
from tests.trainer_logs.reading import read_log, steps

MEGATRON = (
    " iteration {step:8}/    9000 | consumed samples: {samples:9} | lm loss: {loss:.6E} | "
    "grad norm: 0.412 | number of nan iterations:   0 |"
)
TRAINING_LINES = [
    '{{"step": {step}, "total_steps": 9000, "train_loss": {loss}, "lr": 3e-05}}',
    '[rank1]: {{"loss": {loss}, "iter": {step}, "eval_loss": 7.{step}}}\r',
    '{{"step": {step}, "batches": {step}, "train_loss": {loss}}}',
    '{{"step": {step}, "loss": {loss}, "layer{gap}_norm": -{loss}, "skips": {gap}, "nans": 1}}',
    MEGATRON,
    "iter {step}: loss {loss:.4f}, time {samples}.5ms, mfu {gap}.25%",
    "\x1b[31mstep: {step:2}  \x1b[32mloss: {loss:7.4f}  memory: 1.2GiB(3%)  tps: {samples:,}",
]
OTHER_LINES = [
    "saving a checkpoint",
    '{{"step": {step}, "val_loss": {loss}}}',
    '{{"step": {step}, "train_loss": NaN}}',
    '{{"step": 3, "accuracy": 0.5}}',
    " validation loss at the end of training for val data | lm loss value: {loss:.6E} |",
    "[after training is done]",
]


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def test_steps_repeated_after_a_resume_count_once(tmp_path):
    first = write(tmp_path / "1", steps([5.0, 4.0, 3.5]))
    third = write(tmp_path / "3", ['{"step": 2, "val_loss": 4.5}', *steps([3.0, 2.0], first=3)])
    assert list(read_curve([first, tmp_path / "never started", third])) == [
        (1, 1, 5.0, None),
        (2, 1, 4.0, 4.5),
        (3, 3, 3.0, None),
        (4, 3, 2.0, None),
    ]


def test_an_attempt_that_logs_other_steps_falls_in_between(tmp_path):
    first = write(tmp_path / "1", steps([5.0, 4.0, 3.0], first=10, every=10))
    second = write(tmp_path / "2", steps([4.5, 3.5], first=15, every=10))
    points = [point[:2] for point in read_curve([first, second])]
    assert points == [(10, 1), (15, 2), (20, 1), (25, 2), (30, 1)]


@pytest.mark.parametrize("training_line", TRAINING_LINES)
@pytest.mark.parametrize("seed", range(8))
def test_a_curve_has_the_figures_that_reading_each_line_gives(tmp_path, training_line, seed):
    chance, step, gap, lines = random.Random(seed), 0, 1, []
    for _ in range(600):
        if chance.random() < 0.01:
            step, gap = chance.choice([0, step // 2, step]), chance.choice([1, 5])
        step += gap
        loss = chance.choice([0.0, -1.0]) if chance.random() < 0.01 else chance.uniform(1, 6)
        line = chance.choice(OTHER_LINES) if chance.random() < 0.02 else training_line
        lines.append(line.format(step=step, samples=step * 256, loss=loss, gap=gap))
    log, losses, figures = write(tmp_path / "log", lines), {}, {}
    reader = LogReader(
        on_loss=lambda at, name, loss: losses.setdefault(at, {}).update({name: loss}),
        on_figures=lambda at, more: figures.setdefault(at, {}).update(more),
    )
    reader.feed(log.read_bytes())
    assert len(losses) > 3
    assert list(read_curve([log])) == [
        (at, 1, losses[at].get("train_loss"), losses[at].get("val_loss")) for at in sorted(losses)
    ]
    whole = read_curve([log], (), Spool())
    assert list(whole) == list(read_curve([log]))
    metrics = {at: {k: v for k, v in f.items() if k not in STANDARD} for at, f in figures.items()}
    assert list(whole.series) == [(at, metrics[at]) for at in sorted(metrics) if metrics[at]]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [MEGATRON.format(step=7, samples=56, loss=2)],
            {"consumed samples": 56, "grad norm": 0.412, "number of nan iterations": 0},
        ),
        (
            ["step:  7  loss:  2.0  grad_norm:  1.5  memory: 2.0GiB(3%)  tps: 1,024  mfu: 41.5%"],
            {"grad_norm": 1.5, "memory": 2, "tokens_per_second_per_gpu": 1024, "mfu": 0.415},
        ),
        (
            ["step 00007/00009 (50.00%) | loss: 2.0 | grad norm: 1.5 | lrm: 0.50 | eta: 1:30"],
            {"grad norm": 1.5, "lrm": 0.5},
        ),
        (
            ["[step=7/9]", "    optim/total_grad_norm=1.5", "    train/CrossEntropyLoss=2.0"],
            {"optim/total_grad_norm": 1.5},
        ),
        (
            ["[batch=7/9]:", "\t Train loss/train/total: 2.0", "\t Train lr-AdamW/group0: 0.001"],
            {"lr-AdamW/group0": 0.001},
        ),
        (
            ["10:00:00 | epoch 001:  7 / 9 loss=2.0, num_updates=7, lr=0.001, gnorm=1.5"],
            {"epoch": 1, "lr": 0.001, "gnorm": 1.5},
        ),
        (
            ["Epoch 0:  70%|███   | 7/10 [00:01<00:00, 9it/s, v_num=0, train_loss=2.0, lr=0.001]"],
            {"lr": 0.001},
        ),
        (
            ['{"step": 7, "loss": 2, "params": 9}', '{"step": 0, "acc": 0.5}', '{"config": 1}'],
            {"acc": 0.5},
        ),
    ],
)
def test_each_trainers_other_numbers_are_read_only_for_curves(tmp_path, lines, expected):
    log = write(tmp_path / "log", lines)
    assert list(read_curve([log], (), Spool()).series) == [(7, expected)]
    in_results = read_log(log).progress.metrics.keys() & expected.keys()
    assert in_results <= {"tokens_per_second_per_gpu", "acc"}


def test_metrics_come_from_logs_and_files_under_the_names_that_results_has(local):
    log = [{"step": n, "loss": 3 - n, "lr": n / 10, "Grad Norm": 2 * n} for n in (1, 2)]
    (local.folder / "log").write_text("".join(json.dumps(line) + "\n" for line in log))
    (local.folder / "m.csv").write_text("step,loss,lr,eval/acc\n1,2,9,\n2,1,9,0.5\n")
    command = "cat log; cp m.csv {{ run_dir }}/m.csv # {{ lr }}"
    local.write("lr\n0.2\n", f"command = '{command}'\nlogs.files = ['m.csv']")
    local.submit("--wait")
    local.sweep("results", "--curves", "-o", "c.csv")
    frame = Sweep(local.sheet).curves()
    assert (local.folder / "c.csv").read_text().partition("\n")[0] == ",".join(frame)
    assert list(frame)[:5] == ["idx", "attempt", "step", "train_loss", "val_loss"]
    assert frame.iloc[:, 5:].fillna(-1).to_dict("list") == {
        "sweep_lr": [0.1, 0.2],
        "grad_norm": [2, 4],
        "eval_acc": [-1, 0.5],
    }
    assert set(list(frame)[5:]) <= Sweep(local.sheet).records()[0].keys()
    shown = local.sweep("results", "--curves", "--columns", "step,eval_acc").stdout
    assert shown.split() == ["step", "eval_acc", "2", "0.5"]
    assert "grad_norm" in local.sweep("results", "--curves", "--columns", "gradnorm", code=2).stderr


def test_a_log_of_many_blocks_loses_no_step(tmp_path):
    losses = [2 + 1 / step for step in range(1, 20_001)]
    curve = read_curve([write(tmp_path / "log", steps(losses))])
    assert list(curve) == [(step, 1, loss, None) for step, loss in enumerate(losses, 1)]


CLEAR = "\r" + " " * 45 + "\r"
LOSSES = {20: 4.0, 40: 3.5, 60: 3.0, 80: 2.75, 100: 2.5}


def trainer_log(ahead):
    """The Trainer's two streams, with each of its lines `ahead` of its drawing by so many."""
    lines = [LOSS.replace("2.5", str(loss)) for loss in LOSSES.values()] + [EVAL, SUMMARY]
    drawings = [CLEAR + bar(step, min(step + 3, 100)) for step in [*LOSSES, 100, 100]]
    drawings[0] = bar(0, 1, 2) + drawings[0]
    lines, drawings = lines + [""] * ahead, [""] * ahead + drawings
    pairs = zip(lines, drawings, strict=True)
    return "".join(f"{line}\n{bars}" if line else bars for line, bars in pairs)


@pytest.mark.parametrize("ahead", range(5))
def test_the_trainers_losses_get_their_steps_however_far_its_bar_is_behind(tmp_path, ahead):
    curve = read_curve([write(tmp_path / "log", [trainer_log(ahead)])])
    expected = [(step, 1, loss, 2.75 if step == 100 else None) for step, loss in LOSSES.items()]
    assert list(curve) == expected
    series = read_curve([tmp_path / "log"], (), Spool()).series
    assert [step for step, figures in series if "learning_rate" in figures] == list(LOSSES)


@pytest.mark.parametrize("block", range(100, 1100, 37))
def test_a_bar_that_srun_passes_on_in_blocks_gives_the_same_curve_and_end(tmp_path, block):
    """srun passes on a whole line at once, and a bar whenever a block of it is full."""
    lines = [(step, LOSS.replace("2.5", str(loss))) for step, loss in LOSSES.items()]
    log, held = b"", bar(0, 1).encode()
    for step, line in [*lines, (100, EVAL), (100, SUMMARY)]:
        held += (bar(step) + CLEAR).encode()
        passed = len(held) - len(held) % block
        log, held = log + held[:passed] + f"{line}\n".encode(), held[passed:] + bar(step).encode()
    (path := tmp_path / "log").write_bytes(log + held + bar(100).encode() + b"\n")
    expected = [(step, 1, loss, 2.75 if step == 100 else None) for step, loss in LOSSES.items()]
    assert list(read_curve([path])) == expected
    progress = read_log(path).progress
    assert (progress.finished, progress.val_step) == (True, 100)
    assert (progress.first_step, progress.step) in ((1, 100), (None, None))


def test_the_trainers_own_state_gives_the_steps_that_its_log_does_not(local):
    history = [
        {"step": step, "loss": loss, "grad_norm": step / 8, "learning_rate": 1e-4, "epoch": 1}
        for step, loss in LOSSES.items()
    ]
    history += [{"step": 100, "eval_loss": x, "eval_accuracy": 0.5} for x in (2.75, 1.5)]
    state = {"global_step": 100, "max_steps": 100, "log_history": history}
    (local.folder / "trainer_state.json").write_text(json.dumps(state))
    own = trainer_log(2).replace(CLEAR, "")
    another = own.replace("2.5", "2.25")
    run(local, [[own], [another]], then="cp trainer_state.json {{ run_dir }}")
    points = json.loads(local.sweep("results", "--curves", "--json").stdout)["rows"]
    assert {p["step"]: p["train_loss"] for p in points if p["idx"] == 0} == LOSSES
    assert [p["val_loss"] for p in points if p["idx"] == 0 and p["val_loss"]] == [2.75]
    assert [p["grad_norm"] for p in points if p["idx"] == 0] == [step / 8 for step in LOSSES]
    assert not any(p["train_loss"] == 2.5 for p in points if p["idx"] == 1)


@pytest.mark.slow
@pytest.mark.torch
def test_the_real_trainer_under_srun_has_every_loss_at_its_step(slurm):
    command = f"srun {REAL} countdown {{{{ run_dir }}}} {{{{ saves }}}}"
    slurm.write("saves\nsteps\nnever\n", f"command = '{command}'")
    slurm.submit("--wait")
    assert [(row["attempts"], row["val_step"]) for row in slurm.rows()] == [(1, 40)] * 2
    points = json.loads(slurm.sweep("results", "--curves", "--json").stdout)["rows"]
    for idx in (0, 1):
        for name, every in (("train_loss", 1), ("val_loss", 20)):
            losses = {p["step"]: p[name] for p in points if p["idx"] == idx and p[name]}
            assert losses == pytest.approx({n: 5 - n / 10 for n in range(every, 41, every)})


def test_every_kind_of_export_has_the_same_curves(local):
    local.trains(2)
    local.submit("--wait")
    printed = json.loads(local.sweep("results", "--curves", "--json").stdout)["rows"]
    for name in ("c.csv", "c.xlsx", "c.json"):
        said = local.sweep("results", "--curves", "-o", name).stderr
        assert f"wrote {len(printed)} lines" in said
    assert {line["idx"] for line in printed} == {0, 1}
    assert json.loads((local.folder / "c.json").read_text()) == printed
    for name in ("c.csv", "c.xlsx"):
        lines = read_sheet(local.folder / name).lines  # A workbook keeps 16 digits.
        assert [{k: cell.value for k, cell in line.cells.items()} for line in lines] == [
            pytest.approx({k: v for k, v in line.items() if v is not None}, rel=1e-15)
            for line in printed
        ]


def test_more_lines_than_a_workbook_holds_are_refused_and_the_old_file_stays(tmp_path):
    path = tmp_path / "out.xlsx"
    write_table(path, ["step"], [[1]])
    with pytest.raises(InputError, match=r"holds 1,048,575 lines.*\.csv"):
        write_table(path, ["step"], iter(tuple, None))  # Rows without end.
    assert list(openpyxl.load_workbook(path).active.values) == [("step",), (1,)]


def test_an_accent_far_down_an_export_still_gets_excel_its_byte_order_mark(tmp_path):
    assert write_table(tmp_path / "out.csv", ["note"], [["tea"]] * 9000 + [["café"]]) == 9001
    assert (tmp_path / "out.csv").read_text().startswith("\ufeffnote\n")


@pytest.mark.parametrize("flags", [[], ["--curves"]])
def test_results_are_exported_from_a_read_only_file_system(local, tmp_path_factory, flags):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("this machine allows no private mounts")
    local.trains(1)
    local.submit("--wait")
    export = tmp_path_factory.mktemp("elsewhere") / "out.csv"
    read_only = 'mount --bind -o ro "$PWD" "$PWD" && cd "$PWD" && exec "$@"'
    sweep = [sys.executable, "-m", "orchestrator", "results", *flags, "-o", export]
    unshare = ["unshare", "-rm" if os.getuid() else "-m", "sh", "-c", read_only, "sh"]
    done = subprocess.run(
        [*unshare, *sweep], cwd=local.folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "The sheet was not updated" in done.stderr
    assert "train_loss" in read_sheet(export).lines[0].cells
