"""Rows of `trainer.py`, and what they leave behind."""

import json
import sys
from pathlib import Path

from tests.project import until

TRAINER = f"{sys.executable} -S {Path(__file__).with_name('trainer.py')}"


def write_row(project, nodes=2, gpus=16, config=""):
    resources = f"[resources]\nnodes = {nodes}\ngpus = {gpus}\n"
    project.write("n\n1\n", f"command = '{TRAINER} {{{{ n }}}}'\n{resources}{config}")


def left(project, name):
    return project.folder / "runs/s/idx_0-run1" / name


def seen(project, attempt, rank):
    return json.loads(left(project, f"seen-{attempt}-{rank}").read_text())


def await_training(project, attempt, nodes=2):
    for rank in range(nodes):
        until(left(project, f"alive-{attempt}-{rank}").exists, 240)


def saves(project, attempt, nodes=2):
    """How many signals each rank had got when it saved."""
    return [int(left(project, f"saved-{attempt}-{rank}").read_text()) for rank in range(nodes)]


def finish(project):
    """The row's line, once the keeper has written its end."""
    (project.folder / "go").touch()
    return project.wait_for_sheet(240)[0]


def needs_you(project, *words):
    """The screen of `status` on one line, once its "Needs you" has all these words."""
    screens = []

    def has_them():
        screens.append(" ".join(project.sweep("status").stdout.split()))
        return all(word in screens[-1].partition("Needs you")[2] for word in words)

    try:
        until(has_them, 240, every=1)
    except AssertionError:
        raise AssertionError(f"{words} are not in: {screens[-1]}") from None
    return screens[-1]
