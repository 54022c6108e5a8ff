"""`[logs] files`, with files that the real libraries wrote."""

import json
import os
import shutil
import subprocess
import time
import tracemalloc

import pytest

from orchestrator.frameworks.logs import LogReader
from orchestrator.model.attempt import Progress
from orchestrator.model.errors import InputError
from orchestrator.model.settings import Settings
from orchestrator.runner.watcher import Watcher
from orchestrator.trainer_logs.metric_files import MetricFiles, check_glob
from tests.results.test_reparse import outcomes, reparse
from tests.runner.test_early_ends import REAL
from tests.trainer_logs.reading import steps

GLOBS = ("**/events.out.tfevents.*", "**/metrics.csv", "metrics.jsonl")
FILES = f"files = {json.dumps(GLOBS)}\n"


def following(folder, since=None, globs=GLOBS):
    return MetricFiles(folder, Settings(metric_files=globs), None, since or time.time())


def figures(files, until=None):
    files.close(until or time.time())
    progress = files.progress
    return progress.first_step, progress.step, progress.train_loss, progress.val_loss


def look(files):
    files._read_at = files._search_at = 0
    files.poll()
    return files.progress


def write_events(folder, scalars, **options):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        writer.add_text("config", "lr: 3")
        for scalar in scalars:
            writer.add_scalar(*scalar, **options)


@pytest.mark.torch
@pytest.mark.parametrize(
    "style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}]
)
def test_events_are_read_as_they_arrive_however_they_are_cut(tmp_path, style):
    files = following(tmp_path / "run")
    scalars = [("Loss/train", 3.1, 1), ("Loss/val", 2.9, 200), ("Loss/train", 2.1, 300)]
    write_events(tmp_path / "real", [*scalars, ("lr", 3e-4, 300)], **style)
    [real] = (tmp_path / "real").iterdir()
    (tmp_path / "run").mkdir()
    for length in range(real.stat().st_size + 1):
        (tmp_path / "run" / real.name).write_bytes(real.read_bytes()[:length])
        look(files)
    assert figures(files) == (1, 300, 2.1, 2.9)
    assert (files.progress.val_step, files.progress.metrics) == (200, {"lr": 3e-4})


@pytest.mark.torch
def test_megatrons_twins_and_its_test_loss_are_left_out(tmp_path):
    files = following(tmp_path)
    trained = [("lm loss", 3.0, 10), ("lm loss vs samples", 3.0, 5120)]
    write_events(tmp_path, [*trained, *(("lm loss validation", loss, 10) for loss in (3.5, 9))])
    assert figures(files) == (10, 10, 3.0, 3.5)


@pytest.mark.torch
def test_events_from_before_the_attempt_are_no_evidence_though_their_file_is_new(tmp_path):
    write_events(tmp_path / "base", [("train/loss", 1.0, 900), ("eval/loss", 1.5, 900)])
    files = following(tmp_path / "run")
    shutil.copytree(tmp_path / "base", tmp_path / "run/base", copy_function=shutil.copy)
    write_events(tmp_path / "run", [("train/loss", 3.0, 5)])
    assert figures(files) == (5, 5, 3.0, None)


@pytest.mark.torch
def test_a_step_from_tensorboard_is_given_the_time_of_a_flush_before_it_is_a_hang(tmp_path):
    (log := tmp_path / "log").touch()
    watcher = Watcher(log, tmp_path / "marks", LogReader(), following(tmp_path))
    write_events(tmp_path, [("loss", float("nan"), 5)])
    watcher.read_metric_files()
    assert watcher.active_at == watcher.stepped_at + 120
    assert watcher.fault.message == "The loss became NaN at step 5"
    watcher.close()


@pytest.mark.parametrize("written", [-50, 1])
def test_text_that_was_copied_in_before_training_is_no_evidence(tmp_path, written):
    began = time.time()
    files = following(tmp_path, began)
    (path := tmp_path / "metrics.csv").write_text("step,loss\n900,1.0\n")
    os.utime(path, (began + written,) * 2)
    assert look(files) == look(files) == Progress()
    assert figures(files, began + 100) == (None,) * 4


def test_a_csv_that_is_rewritten_with_a_new_column_is_read_by_its_new_header(tmp_path):
    files, path = following(tmp_path), tmp_path / "metrics.csv"
    path.write_text("step,train_loss\n1,4.0\n2,3.")
    look(files)
    path.write_text("acc,step,train_loss\n,1,4.0\n,2,3.5\n0.5,2,\n,3,1")
    assert (look(files).train_loss, files.progress.metrics) == (3.5, {"acc": 0.5})


@pytest.mark.parametrize("name", ["metrics.csv", "metrics.jsonl", "events.out.tfevents.1"])
def test_a_file_of_noise_gives_nothing(tmp_path, name):
    files = following(tmp_path)
    (tmp_path / name).write_bytes(b"\x09" + b"\0" * 11 + bytes(range(256)) * 50)
    assert figures(files) == (None,) * 4


def filed(folder, texts):
    """What a run's files give, from their texts by path."""
    files = following(folder, globs=("**/*.csv", "**/*.jsonl"))
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    files.close(time.time())
    return files


def test_each_attempt_reads_a_csv_by_the_last_header_before_its_lines(tmp_path):
    path, found = tmp_path / "metrics.csv", []
    for text in (
        "step,loss\n10,4.0\n",
        "step,lr,loss,val_loss\n20,0.1,3.0,3.5\n",
        "30,0.1,2.0,2.5\nresumed,from,a,checkpoint\n40,0.1,1.0,\n",
    ):
        files = following(tmp_path)
        files.skip_existing()
        with path.open("a") as file:
            file.write(text)
        found.append(figures(files))
    assert found == [(10, 10, 4.0, None), (20, 20, 3.0, 3.5), (30, 40, 1.0, 2.5)]


@pytest.mark.parametrize(
    "text",
    [
        {"m.csv": "step,loss,text\n10,3.0,LONG\n20,2.5,LONG\n"},
        {"m.jsonl": "".join(f'{{"step": {n}, "loss": 2.5, "text": "LONG"}}\n' for n in (10, 20))},
    ],
)
def test_a_long_line_gives_the_figures_at_its_start_and_is_not_kept(tmp_path, text):
    [(name, lines)] = text.items()
    files = following(tmp_path, globs=(name,))
    (tmp_path / name).write_text(lines.replace("LONG", "x" * 5_000_000))
    tracemalloc.start()
    found = figures(files, files.since + 1.9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == (10, 20, 2.5, None)
    assert peak < 2_000_000


@pytest.mark.parametrize("place", ["{}/m.csv", "{}.csv", "Loss_{}/m.csv", "{}_metrics.csv"])
def test_a_loss_belongs_to_the_split_that_its_file_is_named_after(tmp_path, place):
    losses = {"train": 2.0, "val": 3.0, "test": 4.0}
    texts = {place.format(split): f"step,loss\n10,{loss}\n" for split, loss in losses.items()}
    progress = filed(tmp_path, texts).progress
    assert (progress.train_loss, progress.val_loss, progress.metrics) == (2, 3, {"test_loss": 4})


def test_an_experiment_may_be_called_test(tmp_path):
    progress = filed(tmp_path, {"test/m.csv": "step,loss,val_loss\n10,2,3\n"}).progress
    assert (progress.train_loss, progress.val_loss) == (2, 3)


def test_a_file_of_other_numbers_leaves_the_validation_loss(tmp_path):
    texts = {"a.csv": "step,loss,val_loss\n10,2,3\n", "b.csv": "step,watts\n1,300\n"}
    assert filed(tmp_path, texts).progress.val_loss == 3


def test_the_first_step_and_its_gaps_come_from_the_same_source(tmp_path):
    files = filed(tmp_path, {"m.csv": "step,loss\n49,3\n99,2\n149,1\n"})
    starts = (files.filling(log) for log in (Progress(), Progress(step=3), Progress(first_step=1)))
    assert [(p.first_step, p.first_gaps) for p in starts] == [(49, (50, 50))] * 2 + [(1, ())]


@pytest.mark.parametrize(
    ("lines", "logged", "expected"),
    [
        ("100,2.5", Progress(step=100, val_loss=3.0, val_step=90), (2.5, 100)),
        ("90,2.5", Progress(step=100, val_loss=3.0, val_step=100), (3.0, 100)),
        ("100,nan", Progress(step=100, val_loss=3.0, val_step=90), (None, 100)),
        ("90,2.5", Progress(step=100, val_step=100, cleared=("val_loss",)), (None, 100)),
        ("99,2.5", Progress(step=100), (2.5, 100)),
    ],
)
def test_of_a_log_and_a_file_the_further_validation_counts(tmp_path, lines, logged, expected):
    progress = filed(tmp_path, {"m.csv": f"step,val_loss\n{lines}\n"}).filling(logged)
    assert (progress.val_loss, progress.val_step) == expected


def test_a_search_that_was_just_made_is_not_made_again(tmp_path):
    files = following(tmp_path)
    assert [files.poll(), files.poll()] == [True, False]


@pytest.mark.parametrize("pattern", ["", "/tmp/m.csv", "../m.csv", "**.csv", "logs/**"])
def test_a_pattern_outside_the_run_folder_or_of_no_file_is_refused(pattern):
    with pytest.raises(InputError, match=r"\[logs\] files"):
        check_glob(pattern)


def appends(local, *attempts, table=FILES):
    """A row whose attempts each append their lines to one file. All but the last are cut short."""
    for number, lines in enumerate(attempts, 1):
        (local.folder / f"{number}.jsonl").write_text("\n".join(lines) + "\n")
    command = "cat $SWEEP_ATTEMPT.jsonl >>$SWEEP_RUN_DIR/metrics.jsonl"
    target = json.dumps({"total_steps": 8})
    local.write("n\n1\n", f"command = '''echo '{target}'; {command}'''\n[logs]\n{table}")
    local.submit("--wait", code=None)
    return local.row()


def test_attempts_that_advance_in_a_shared_file_are_no_stalls_and_make_one_curve(local):
    row = appends(local, *(steps([5.0 - n / 2] * 2, first=2 * n + 1) for n in range(4)))
    assert (row["status"], row["attempts"], row["step"], row["train_loss"]) == ("done", 4, 8, 3.5)
    assert outcomes(local) == reparse(local)
    curve = json.loads(local.sweep("results", "--curves", "--json").stdout)["rows"]
    assert [(p["step"], p["attempt"]) for p in curve] == [(n + 1, n // 2 + 1) for n in range(8)]


def test_a_loss_that_is_nan_in_a_file_fails_the_row(local):
    row = appends(local, steps([3.0] * 7 + [float("nan")]))
    assert (row["status"], row["reason"]) == ("failed", "diverged")
    assert "NaN at step 8" in local.sweep("show", 0).stdout


@pytest.mark.slow
def test_a_running_row_shows_the_step_in_its_file_and_is_stopped_when_it_hangs(local):
    line = """echo '{"step": '$n', "loss": 2.5}' >>$SWEEP_RUN_DIR/metrics.jsonl"""
    command = f"[ $SWEEP_ATTEMPT = 2 ] || (for n in 1 2 3; do {line}; sleep 1; done; sleep 99)"
    retry = '[retry]\nhang_after = "3s"\n'
    local.write("n\n1\n", f"command = '''{command} '''\n{retry}[logs]\n{FILES}")
    local.submit("--wait")
    assert "no new step for" in local.log()
    assert (local.row()["attempts"], local.row()["step"]) == (2, 3)


@pytest.mark.slow
@pytest.mark.torch
def test_lightnings_csv_and_events_give_the_same_figures_alone_and_together(tmp_path):
    readers = [following(tmp_path, globs=globs) for globs in (GLOBS[:1], GLOBS[1:], GLOBS)]
    with subprocess.Popen([*REAL.split(), "lightning", tmp_path]) as training:
        while training.poll() is None:
            time.sleep(0.02)
            for files in readers:
                look(files)
    for files in readers:
        assert figures(files) == (0, 19, pytest.approx(2.1), 2.25)
        assert files.progress.metrics["accuracy_epoch"] == 0.5


@pytest.mark.slow
@pytest.mark.torch
def test_the_key_can_be_added_after_a_lightning_run(local):
    local.write("n\n1\n", f"command = '{REAL} lightning {{{{ run_dir }}}}'\n")
    local.submit("--wait")
    reparse(local, FILES)
    assert (local.row()["train_loss"], local.row()["val_loss"]) == (pytest.approx(2.1), 2.25)
    assert len(json.loads(local.sweep("results", "--curves", "--json").stdout)["rows"]) == 20
