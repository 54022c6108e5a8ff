"""Write-back skips the rows that have not changed, and writes just what it would have anyway."""

import csv
import os
import random
import time

import pytest

from orchestrator import Sweep
from orchestrator.model.attempt import Attempt, Progress
from orchestrator.plan.rows import Plan
from orchestrator.results import settled
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.state_file import load_state

ROWS = 12
FLAT_ROWS = "".join(f"r{n},{100 + n},\n" for n in range(2, ROWS))
CONFIG = """
backend = "local"
snapshot = false
template = "train.sh.j2"
values.batch = "{{ n * 8 }}"
env.MIX = "aaa"
branch = { parent = "{{ trunk }}", checkpoint = "last" }
after.score.command = "score {{ run_dir }} piqa"
"""
FILES = {
    "s.csv": "name,n,trunk\nt,100,\nb,101,t\n" + FLAT_ROWS,
    "s.toml": CONFIG,
    "sweep.toml": 'env.SITE = "east"\n',
    "train.sh.j2": '#!/bin/bash\ntrain {{ batch }} {% include "flags.j2" %}\n',
    "flags.j2": "--lr 1",
}


class Study:
    """Its rows are queued, and end when the test says so."""

    def __init__(self, folder, planned):
        self.folder, self._planned = folder, planned
        for name, text in FILES.items():
            (folder / name).write_text(text)
        self.sweep = Sweep(folder / "s.csv")
        self.sweep.submit()
        self.file = self.sweep.paths.settled_rows

    def end(self, idx, **metrics):
        run, now = load_state(self.sweep.paths).runs[f"idx_{idx}-run1"], time.time()
        if run.job:
            progress = Progress(1, 10, 10, 2 + idx / 7, metrics=metrics)
            attempt = Attempt(1, run.job.token, "1", now, now, progress=progress, ended=True)
            AttemptFiles(self.sweep.paths, run.key).update(attempt)

    def write_back(self):
        """Returns the number of rows in the largest plan that it made."""
        self._planned.clear()
        self.sweep.update_sheet()
        return max(self._planned)

    def settle(self):
        assert min(self.write_back() for _ in range(3)) == 1

    def edit(self, name, old, new):
        """It keeps the file's date, and its size if the texts are equally long."""
        file = self.folder / name
        before = file.stat()
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new, 1))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def lines(self):
        with self.sweep.sheet.open() as file:
            return list(csv.DictReader(file))

    def save(self, lines):
        with self.sweep.sheet.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(lines[0]))
            writer.writeheader()
            writer.writerows(lines)

    def column(self, name):
        return [line[name] for line in self.lines()]


@pytest.fixture
def study(tmp_path, monkeypatch, no_keeper):
    planned, make_plan = [], Plan.__init__

    def counting(plan, sheet, *rest):
        planned.append(len(sheet.lines))
        make_plan(plan, sheet, *rest)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Plan, "__init__", counting)
    monkeypatch.setattr(settled, "FEWEST_ROWS", ROWS - 2)
    study = Study(tmp_path, planned)
    study.end(5)
    study.settle()
    return study


def test_only_the_row_that_ended_is_planned_and_its_results_are_written(study):
    study.end(7)
    assert study.write_back() == 1
    assert (study.column("status")[7], study.column("train_loss")[7]) == ("done", "3.0")


def test_a_branch_is_planned_with_its_parent_and_stays_current(study):
    study.edit("s.csv", ",1,waiting", ",1,")
    assert study.write_back() == 2
    assert study.column("status")[1] == "waiting"


@pytest.mark.parametrize(
    ("name", "old", "new", "column", "idx"),
    [
        ("s.csv", "r5,105", "r5,905", "status", 5),
        ("s.csv", "t,100", "t,900", "status", 1),
        ("s.toml", "n * 8", "n * 9", "status", 5),
        ("s.toml", "aaa", "bbb", "status", 5),
        ("s.toml", "piqa", "mmlu", "score_status", 5),
        ("sweep.toml", "east", "west", "status", 5),
        ("train.sh.j2", "train", "learn", "status", 5),
        ("flags.j2", "--lr 1", "--lr 2", "status", 5),
    ],
)
def test_an_edit_that_keeps_size_and_date_still_shows_as_stale(study, name, old, new, column, idx):
    before = study.column(column)
    study.edit(name, old, new)
    study.write_back()
    assert study.column(column)[idx] == "stale"
    study.settle()
    study.edit(name, new, old)
    study.write_back()
    assert study.column(column) == before


def test_another_version_of_sweep_plans_every_row(study, monkeypatch):
    monkeypatch.setattr(settled, "_package_digest", lambda: "another")
    assert study.write_back() == ROWS


def test_a_new_metric_gets_its_column(study):
    study.end(7, accuracy=0.5)
    study.write_back()
    assert study.column("accuracy")[7] == "0.5"


def test_results_that_could_not_be_written_are_written_later(study):
    (lock := study.folder / ".~lock.s.csv#").touch()
    study.end(7)
    study.write_back()
    assert study.column("status")[7] == "queued"
    lock.unlink()
    study.write_back()
    assert study.column("status")[7] == "done"


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:100]),
        lambda file: file.write_bytes(b'{"context": "\xff"}'),
        lambda file: file.write_text(file.read_text().replace('{"1":0}', '{"1":4}')),
        lambda file: (file.unlink(), file.mkdir()),
    ],
    ids=["missing", "cut short", "not text", "altered", "unwritable"],
)
def test_a_file_that_is_of_no_use_only_costs_time(study, damage):
    damage(study.file)
    study.end(7)
    assert study.write_back() == ROWS
    assert study.column("status")[7] == "done"
    assert study.sweep.update_sheet() == []


def test_the_file_is_no_more_readable_than_the_sheet(study):
    study.sweep.sheet.chmod(0o600)
    study.sweep.status()
    assert not study.file.stat().st_mode & 0o077
    study.write_back()
    assert not study.file.stat().st_mode & 0o077


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_a_plan_of_every_row_finds_nothing_to_mend(study, seed):
    chance, copies = random.Random(seed), [study.lines()]

    def change_a_cell():
        lines = study.lines()
        column = chance.choice(["n", "status", "train_loss", "attempts", "score_status"])
        chance.choice(lines)[column] = chance.choice(["", "3"]) or "7" * (column == "n")
        study.save(lines)

    events = [
        *[lambda: study.end(chance.randrange(ROWS))] * 4,
        lambda: study.end(chance.randrange(ROWS), **{chance.choice(["a/b", "a_b"]): 0.5}),
        lambda: study.sweep.cancel(chance.randrange(ROWS)),
        lambda: study.save(chance.sample(study.lines(), ROWS)),
        lambda: study.save(chance.choice(copies)),
        change_a_cell,
        change_a_cell,
    ]
    spared = 0
    for _ in range(25):
        chance.choice(events)()
        spared += study.write_back() < ROWS
        copies.append(study.lines())
        study.file.unlink(missing_ok=True)
        study.write_back()
        assert study.lines() == copies[-1]
    assert spared > 2
