"""A dry run without Slurm, and a submit that is held to the preview that was confirmed."""

import json
import os
import pty
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator.model.errors import InputError
from tests.project import Project


@pytest.fixture(params=["absent", "down"])
def no_slurm(request):
    def take_away(project):
        if request.param == "absent":
            project.env["PATH"] = str(Path(sys.executable).parent)
        else:
            for name in ("scontrol", "sinfo", "squeue", "sacctmgr", "sbatch"):
                project.shim(name, "echo 'Unable to contact slurm controller' >&2; exit 1")

    return take_away


def test_a_dry_run_without_slurm_checks_the_rows_and_says_what_it_could_not(tmp_path, no_slurm):
    project = Project(tmp_path, "slurm")
    no_slurm(project)
    project.write("n,gpus,partition\n0,8,big\n1,16,big\n", "command = 'echo {{ n }}'")
    done = project.submit("--dry-run")
    assert "would submit 2 rows to Slurm" in done.stdout
    assert "24 GPUs" in done.stdout
    assert "Not checked: that the partitions exist" in done.stderr
    assert not (tmp_path / ".sweep").exists()
    assert "Slurm does not answer" in project.submit(code=1).stderr
    project.write("n\n0\n", "command = 'echo {{ m }}'")
    assert "'m' is not a column" in project.submit("--dry-run", code=2).stderr


def test_a_dry_run_without_slurm_uses_what_an_existing_sweep_knows(slurm, no_slurm):
    slurm.write("n,gpus\n0,1\n1,16\n2,40\n", "command = 'true'\nslurm.options = ['--hold']")
    slurm.submit("--rows", 0)
    no_slurm(slurm)
    report = json.loads(slurm.submit("--dry-run", "--rows", "0-1", "--json").stdout)
    assert (report["started"], report["held"]) == ([1], {})
    assert "as at the last submit" in report["warnings"][-1]
    assert "what has become of the jobs" in report["warnings"][-1]
    assert "Use gpus 32 or fewer" in slurm.submit("--dry-run", code=2).stderr


@contextmanager
def question_open(project, *arguments, answer="y", code=0):
    """Runs the block while `submit` asks on a terminal. The list then holds what it said after."""
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with project.start("submit", "s.csv", *arguments, **terminal) as process:
        os.close(theirs)
        try:
            screen, said = b"", []
            while b"Submit?" not in screen:
                screen += os.read(ours, 4096)
            yield said
            os.write(ours, f"{answer}\n".encode())
            ended = process.wait(90)
            said.append(os.read(ours, 65536).decode())
            assert ended == code, said
        finally:
            process.kill()
            os.close(ours)


def test_edits_saved_during_the_question_are_kept_and_named_but_not_submitted(slurm):
    part = slurm.folder / "part.sh"
    part.write_text("echo old-part\n")
    (slurm.folder / "own.sh").write_text("echo {{ lr }} {{ tag }}\n{% include 'part.sh' %}\n")
    slurm.write("lr\n0.1\n0.2\n", "template = 'own.sh'\nvalues.tag = 'old-tag'")
    with question_open(slurm) as said:
        slurm.write("lr\n0.1\n0.9\n0.3\n", "template = 'own.sh'\nvalues.tag = 'new-tag'")
        part.write_text("echo new-part\n")
    assert "submitted 2 rows" in said[0]
    assert "Edited while the question was open: s.csv, the config, part.sh." in said[0]
    scripts = "".join(f.read_text() for f in slurm.folder.glob(".sweep/s/scripts/*.jsonl"))
    assert [scripts.count(word) for word in ("0.2 old-tag", "old-part", "new-")] == [1, 2, 0]
    assert [line["lr"] for line in slurm.cells()] == ["0.1", "0.9", "0.3"]


def test_a_config_broken_during_the_question_does_not_stop_what_was_confirmed(slurm):
    slurm.write("n\n0\n", "command = 'echo {{ n }}'")
    with question_open(slurm) as said:
        (slurm.folder / "s.toml").write_text("command = ")
    assert "submitted 1 row" in said[0]
    assert "question was open: the config." in said[0]


def test_rows_started_by_another_submit_during_the_question_are_not_doubled(slurm):
    slurm.write("n\n0\n1\n2\n", "command = 'echo {{ n }}'\nslurm.options = ['--hold']")
    with question_open(slurm, "--rows", "0-1") as said:
        slurm.submit("--rows", 0)
    assert "submitted 1 row" in said[0]
    assert "Edited" not in said[0]
    assert [row["status"] for row in slurm.rows()] == ["queued", "queued", "new"]


def test_a_row_that_comes_to_match_the_selection_during_the_question_does_not_start(slurm):
    slurm.write("n\n0\n1\n", "command = 'echo {{ n }}'\nslurm.options = ['--hold']")
    slurm.submit("--rows", 0)
    slurm.sheet.write_text(slurm.sheet.read_text().replace("\n0,", "\n7,"))
    with question_open(slurm, "--stale", "--where", "status != 'queued'") as said:
        slurm.sweep("cancel", 0)
    assert "submitted 1 row" in said[0]
    runs = json.loads((slurm.folder / ".sweep/s/state.json").read_text())["runs"]
    assert list(runs) == ["idx_0-run1", "idx_1-run1"]


def test_nothing_starts_if_other_rows_took_the_confirmed_indexes(slurm, cluster):
    slurm.write("n\n0\n1\n", "command = 'echo {{ n }}'\nslurm.options = ['--hold']")
    with question_open(slurm, code=1) as said:
        slurm.write("n\n5\n")
        slurm.submit()
    assert "Nothing was submitted" in said[0]
    assert len(slurm.rows()) == 1


def test_no_for_an_answer_submits_nothing(slurm, cluster):
    slurm.write("n\n0\n", "command = 'echo {{ n }}'")
    with question_open(slurm, answer="n", code=1):
        pass
    assert cluster.jobs() == []


@pytest.mark.parametrize("command", ["cancel", "pause", "resume", "retry", "submit"])
def test_an_empty_where_is_refused_and_does_not_mean_every_row(sweep, no_keeper, command):
    made = sweep("n\n0\n1\n", "command = 'echo {{ n }}'")
    made.submit()
    made.cancel(1)
    before = made.paths.state.read_bytes()
    with pytest.raises(InputError, match="--where is empty"):
        getattr(made, command)(where="")
    assert made.paths.state.read_bytes() == before
