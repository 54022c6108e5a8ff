"""What a runner makes of checkpoints that it finds, after an earlier runner was killed early."""

import time

import pytest

from orchestrator.model.attempt import NO_OUTCOME, Attempt
from orchestrator.model.script import Request, Saves, Script, ScriptRef
from orchestrator.model.settings import Settings
from orchestrator.model.state import Task, Ticket
from orchestrator.runner.claim import Claim
from orchestrator.runner.pinning import take_checkpoint
from orchestrator.store.attempts import AttemptFiles
from tests.store.test_checkpoints import Parent, contents


def second_attempt(parent, *, was_launched, branch=None, saves=None):
    """The first attempt's runner left only its claim and, if it got that far, the script."""
    task = Task(1, 1, "branch", ScriptRef("scripts", 0), 0, branch=branch)
    files = AttemptFiles(parent.paths, task.key)
    first = Attempt(1, "token", "1_1", time.time() - 60, time.time() - 60, script_started=False)
    files.claim(first)
    if was_launched:
        files.file(1, "sh").touch()
    return Claim(
        parent.paths,
        Ticket("token", "abcdef", "logs", Request(), Settings(), {1: task}),
        task,
        Script("train", saves=saves),
        files,
        [first.closed(NO_OUTCOME)],
        Attempt(2, "token", "1_1", time.time(), time.time()),
        parent.base / "branch",
        parent.base / "log",
    )


@pytest.fixture
def parent(tmp_path):
    parent = Parent(tmp_path)
    parent.write({"ckpt-10": "the parent's"}, age=3600)
    parent.look()
    return parent


def test_a_branch_keeps_what_it_saved_before_its_runner_could_record_its_start(parent):
    parent.hand_over()
    (parent.base / "branch/ckpt-10").write_text("its own")
    take_checkpoint(second_attempt(parent, was_launched=True, branch=parent.point))
    assert contents(parent.base / "branch") == {"ckpt-10": "its own"}


def test_a_run_keeps_the_output_folder_that_it_saved_in_before_its_start_was_recorded(parent):
    (parent.base / "out/checkpoint-5").mkdir(parents=True)
    claim = second_attempt(parent, was_launched=True, saves=Saves("out"))
    take_checkpoint(claim)
    assert (parent.base / ".out.sweep-run").read_text() == f"{claim.run_id}\n"


def test_a_runner_that_was_killed_before_the_launch_vouches_for_no_checkpoint(parent):
    (parent.base / "branch").mkdir()
    (parent.base / "branch/ckpt-10").write_text("another's")
    with pytest.raises(OSError, match="is not its parent's checkpoint"):
        take_checkpoint(second_attempt(parent, was_launched=False, branch=parent.point))
