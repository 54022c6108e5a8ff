import os
import time

import psutil
import pytest

from orchestrator.backends.slurm.commands import SlurmCall
from orchestrator.backends.slurm.executor import ScriptExecutor
from orchestrator.model.errors import BackendError, Unanswered


def children():
    return set(psutil.Process().children())


def test_a_question_is_under_way_before_its_answer_is_asked_for(tmp_path):
    question = SlurmCall("sh", "-c", f"touch {tmp_path}/asked; echo yes")
    deadline = time.monotonic() + 30
    while not (tmp_path / "asked").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert question.answer() == "yes\n"


def test_a_question_that_is_dropped_leaves_no_process():
    before = children()
    question = SlurmCall("sleep", "600")
    assert children() - before
    del question
    assert children() <= before


def test_a_question_that_times_out_leaves_no_process():
    before = children()
    question = SlurmCall("sleep", "600")
    with pytest.raises(Unanswered, match="sleep gave no answer"):
        question.answer(timeout=0.05)
    assert children() <= before


def test_a_missing_command_matters_only_if_its_answer_is_needed():
    question = SlurmCall("no-such-sacctmgr")
    with pytest.raises(BackendError, match="cannot be run here"):
        question.answer()


def test_a_jobs_variables_reach_sbatch_and_no_command_line(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "$TOKEN" >seen; echo 7\n')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    executor = ScriptExecutor(tmp_path, [], tmp_path, {"TOKEN": "hush"})
    assert "hush" not in " ".join(executor._make_submission_command(tmp_path / "job"))
    assert executor.submit_script("true") == "7"
    assert (tmp_path / "seen").read_text() == "hush\n"
