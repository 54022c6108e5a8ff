"""No run is given a checkpoint that another run left in a Hugging Face `output_dir`."""

import shutil

import pytest

from tests.cli.test_steering import edit
from tests.project import Project
from tests.render.rendering import arguments

# It adds its `--mark` to what it resumes from. Like run_clm.py, it refuses a folder with no
# checkpoint that is not empty.
TRAINER = """
import argparse, json, pathlib, sys
parser = argparse.ArgumentParser()
for name in ("mark", "output_dir", "resume_from_checkpoint"):
    parser.add_argument(f"--{name}")
args, _ = parser.parse_known_args()
out, start = pathlib.Path(args.output_dir), args.resume_from_checkpoint
assert start or not any(out.glob("*"))
assert args.mark != "typo"
marks = (pathlib.Path(start, "marks").read_text() if start else "") + args.mark
saved = out / f"checkpoint-{len(marks)}"
saved.mkdir(parents=True)
(saved / "marks").write_text(marks)
(saved / "trainer_state.json").write_text(json.dumps({"global_step": len(marks)}, indent=2))
sys.exit(marks == "f")
"""
STYLE = 'template = "tasks"\n[values]\nscript = "train.py"\nargs_style = "huggingface"\n'


def train(project, marks, output_dir, config=""):
    (project.folder / "train.py").write_text(TRAINER)
    args = f'[args]\nmark = "{{{{ mark }}}}"\noutput_dir = "{output_dir}"\n'
    project.write("mark\n" + "".join(f"{mark}\n" for mark in marks), config + STYLE + args)


def saved(folder):
    files = folder.rglob("marks")
    return {str(file.parent.relative_to(folder)): file.read_text() for file in files}


def test_rows_that_name_one_folder_each_get_their_own_in_it_and_resume_there(local):
    train(local, "af", "my out")
    local.submit("--wait", code=1)
    local.sweep("retry", 1)
    local.sweep("retry", 0, "--fresh")
    local.submit("--wait")
    assert saved(local.folder / "my out/s") == {
        "idx_0-run1/checkpoint-1": "a",
        "idx_0-run2/checkpoint-1": "a",
        "idx_1-run1/checkpoint-1": "f",
        "idx_1-run1/checkpoint-2": "ff",
    }


def test_a_rows_own_folder_passes_to_its_new_run_only_while_it_has_no_checkpoint(local):
    train(local, ["typo"], "out/{{ idx }}")
    local.submit("--wait", code=1)
    edit(local.sheet, "typo,", "a,")
    local.submit("--stale", "--wait")
    edit(local.sheet, "\na,", "\nb,")
    assert "Move that folder away" in " ".join(local.submit("--stale", code=2).stderr.split())
    (local.folder / "out/0").rename(local.folder / "out/old")
    local.submit("--stale", "--wait")
    assert saved(local.folder / "out") == {"old/checkpoint-1": "a", "0/checkpoint-1": "b"}


@pytest.mark.parametrize("setup", ["", "cd sub"], ids=["seen by the runner", "only by the script"])
def test_another_sweeps_folder_is_refused_also_on_a_retry(local, setup):
    (local.folder / "other").mkdir()
    other = Project(local.folder / "other", "local")
    for project, mark in ((local, "a"), (other, "b")):
        (project.folder / "sub").mkdir()
        (project.folder / "sub/train.py").write_text(TRAINER)
        train(project, mark, "out", f"setup = ['{setup}']\n")
    place = "sub/out" if setup else "out"
    local.submit("--wait")
    (other.folder / place).symlink_to(local.folder / place)
    other.submit("--wait", code=1)
    other.sweep("retry", 0)
    other.submit("--wait", code=1)
    assert "leave output_dir out" in other.row()["error"]
    assert saved(local.folder / place) == {"checkpoint-1": "a"}


def test_checkpoints_with_no_owner_are_a_runs_own_only_if_it_ran_before_they_were_saved(local):
    train(local, "f", "out")
    local.submit("--wait", code=1)
    (local.folder / ".out.sweep-run").unlink()  # As for a run that the last release began.
    local.sweep("retry", 0)
    local.submit("--wait")
    assert saved(local.folder / "out")["checkpoint-2"] == "ff"
    (local.folder / ".out.sweep-run").unlink()
    shutil.rmtree(local.folder / ".sweep")
    train(local, "b", "out")
    local.submit("--wait", code=1)
    assert "has another run's checkpoints" in local.row()["error"]


def test_a_branch_finds_its_parents_checkpoint_in_a_folder_that_both_name(local):
    train(local, "", "out")
    config = (local.folder / "s.toml").read_text() + 'lr_scheduler_type = "constant"\n'
    local.write("mark,from\na,\nb,0\n", config + "[branch]\nparent = '{{ from }}'\n")
    local.submit("--wait")
    assert saved(local.folder / "out/s")["idx_1-run1/checkpoint-2"] == "ab"


@pytest.mark.parametrize(
    ("cell", "folder"),
    [
        ("--output_dir out --lr 1", "out/s/idx_0-run1"),
        ("--lr 1 --output-dir=./out/", "./out/s/idx_0-run1"),
        ("--output_dir mine --lr 1", "mine"),
    ],
)
def test_a_shared_folder_is_known_in_a_cell_however_it_is_spelt(script_of, cell, folder):
    script = script_of(STYLE, f"args\n{cell}\n--output_dir out\n")
    assert arguments(script.text) == ["--output_dir", folder, "--lr", "1", "${resume[@]}"]
