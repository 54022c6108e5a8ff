"""Which checkpoint is pinned, and what a branch is handed, on real files."""

import json
import os
import shutil
import time

import pytest
from msgspec.structs import replace

from orchestrator.frameworks.checkpoints import LAYOUTS
from orchestrator.model.script import BranchPoint
from orchestrator.store import checkpoints, file_trees
from orchestrator.store.checkpoints import QUIET, Checkpoints, hand_over
from orchestrator.store.paths import Paths
from orchestrator.store.pins import Pin


class Parent:
    """A parent's folder, with a branch that waits for its step 10."""

    def __init__(self, base, name="ckpt-10", step=10):
        self.base, self.paths = base, Paths(base / ".sweep/s")
        self.folder, self.pin = base / "parent", base / "pins/p"
        self.point = BranchPoint(0, step, "parent", "pins/p", name, into="branch")
        self.folder.mkdir()

    def write(self, files, age=0):
        """In place, as torch.save does."""
        for name, text in files.items():
            file = self.folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            for path in (file, file.parent) if age else ():
                os.utime(path, (time.time() - age,) * 2)

    def look(self, logged=11, done=False, **how):
        saved = Checkpoints(self.paths, self.point, logged, done, LAYOUTS, **how)
        return replace(saved.look(pin=True), flaw=saved.flaw)

    def protect(self):
        Pin(self.paths, self.point).protect(LAYOUTS)

    def hand_over(self, into="branch", **how):
        hand_over(self.paths, replace(self.point, into=into), LAYOUTS, **how)
        return contents(self.base / into)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def state(step, **more):
    return json.dumps({"global_step": step} | more, indent=2) + "\n"


TRAINERS = {"checkpoint-10/optimizer.pt": "moments", "checkpoint-10/trainer_state.json": state(10)}
MEGATRONS = {"iter_0000010/__0_0.distcp": "shard", "iter_0000010/.metadata": "m"}
MEGATRONS |= {"latest_checkpointed_iteration.txt": "10"}
REFERENCES = {"step-000000010/model": "weights", "step-000000010/progress.json": "{}"}


@pytest.fixture
def parent(tmp_path):
    return Parent(tmp_path)


def test_a_save_with_no_marker_is_whole_once_its_job_has_lived_on_and_left_it_alone(parent):
    parent.write({"ckpt-10/a": "1"})
    assert parent.look(logged=500).pinned is None
    parent.write({"ckpt-10/b": "2"})
    assert parent.look(logged=10, alive_at=time.time() + QUIET).pinned is None
    assert parent.look(logged=11, alive_at=time.time() + QUIET).pinned == 10
    assert parent.hand_over() == {"ckpt-10/a": "1", "ckpt-10/b": "2"}


def test_a_save_that_its_jobs_death_cut_short_does_not_become_whole_by_lying_there(parent):
    parent.write({"ckpt-10/a": "1"}, age=3600)
    died = {"alive_at": time.time() - 3595, "stopped": True}
    assert parent.look(logged=14, **died).pinned is None
    parent.write({"ckpt-20/a": "1"}, age=3597)
    assert parent.look(logged=21, **died).pinned == 10


@pytest.mark.parametrize(
    "files",
    [
        {"ckpt-10/model/__0_0.distcp": "1", "ckpt-10/.metadata": "of another part"},
        {"ckpt-10/a": "1", "ckpt-10/checkpoint-is-incomplete.txt": ""},
        {f"ckpt-{n}/{name}": "" for n in (5, 15) for name in ("a", "DONE")} | {"ckpt-10/a": ""},
    ],
    ids=["shards", "the Trainer's marker", "a marker of its own"],
)
def test_a_save_that_lacks_its_marker_is_never_whole(parent, files):
    parent.write(files, age=3600)
    assert parent.look(logged=16) == parent.point
    ended = parent.look(logged=16, done=True)
    assert (ended.pinned, ended.flaw) == (None, "unfinished")


def test_another_number_of_ranks_or_one_stray_file_is_no_missing_marker(parent):
    parent.write({"ckpt-5/rank0": "", "ckpt-5/rank1": "", "ckpt-5/notes": "", "ckpt-10/rank0": ""})
    assert parent.look(done=True).pinned == 10


def test_a_checkpoint_that_is_deleted_for_the_next_is_pinned_as_it_last_was(parent):
    parent.write({"ckpt-10/a": "1", "ckpt-10/b.tmp": "2"})
    parent.look()
    (parent.folder / "ckpt-10/b.tmp").rename(parent.folder / "ckpt-10/b")
    parent.look()
    parent.write({"ckpt-20/a": "", "ckpt-20/b": ""})
    (parent.folder / "ckpt-10/a").unlink()
    assert parent.look(logged=21).pinned is None
    shutil.rmtree(parent.folder / "ckpt-10")
    assert parent.look(logged=21).pinned == 10
    assert parent.hand_over() == {"ckpt-10/a": "1", "ckpt-10/b": "2"}


def test_a_checkpoint_that_was_only_ever_seen_in_part_is_gone(parent):
    parent.write({"ckpt-10/a": "1"})
    parent.look()
    shutil.rmtree(parent.folder / "ckpt-10")
    parent.write({"ckpt-20/a": "", "ckpt-20/b": ""})
    assert parent.look(logged=21).instead == (20,)


@pytest.mark.parametrize("is_protected", [True, False])
def test_a_file_that_is_renamed_and_overwritten_is_the_steps_own_or_gone(parent, is_protected):
    parent.write({"ckpt-10": "step 10"})
    parent.look()
    if is_protected:
        parent.protect()
    (parent.folder / "ckpt-10").rename(parent.folder / "ckpt-20")
    parent.write({"ckpt-20": "step 20"})
    found = parent.look(logged=21)
    if is_protected:
        assert parent.hand_over() == {"ckpt-10": "step 10"}
    else:
        assert (found.pinned, found.instead) == (None, (20,))


@pytest.mark.parametrize("later", ["step 20", "a longer step 20"])
def test_a_pin_that_the_parent_overwrites_is_refused_unless_it_was_copied_in_time(parent, later):
    parent.write({"ckpt-10/a": "step 10"}, age=3600)
    parent.look()
    parent.write({"ckpt-10/a": later})
    with pytest.raises(OSError, match=r"has changed, in .*ckpt-10/a\. Delete .*pins/p, and retry"):
        parent.hand_over()
    shutil.rmtree(parent.pin)
    parent.write({"ckpt-10/a": "step 10"}, age=3600)
    parent.look()
    parent.protect()
    parent.write({"ckpt-10/a": later})
    assert parent.hand_over() == {"ckpt-10/a": "step 10"}


def test_a_save_that_went_on_after_a_long_pause_is_completed_when_it_is_handed_over(
    parent, monkeypatch
):
    parent.write({"ckpt-10/a": "first half"}, age=3600)
    parent.look()
    parent.protect()
    whole = {"ckpt-10/a": "first half, second half", "ckpt-10/DONE": ""}
    parent.write(whole)
    monkeypatch.setattr(checkpoints, "LONGEST_WAIT", 0)
    with pytest.raises(OSError, match="still growing"):
        parent.hand_over()
    monkeypatch.undo()
    monkeypatch.setattr(checkpoints, "QUIET", 0.2)
    assert parent.hand_over() == whole


def test_a_damaged_copy_in_the_pin_is_mended_from_the_parent(parent):
    parent.write({"ckpt-10/a": "1", "ckpt-10/b": "2"}, age=3600)
    parent.look()
    parent.protect()
    (parent.pin / "ckpt-10/a").write_text("x")
    (parent.pin / "ckpt-10/b").unlink()
    assert parent.hand_over() == {"ckpt-10/a": "1", "ckpt-10/b": "2"}


def test_a_step_that_the_trainer_saves_once_more_is_taken_only_when_that_has_ended(tmp_path):
    parent = Parent(tmp_path, name="")
    parent.write(TRAINERS, age=5)
    assert parent.look(logged=10).pinned == 10
    marker = "checkpoint-10/checkpoint-is-incomplete.txt"
    parent.write({marker: "", "checkpoint-10/optimizer.pt": "mom"})
    with pytest.raises(OSError, match="has changed"):
        parent.hand_over()
    parent.write(TRAINERS)
    (parent.folder / marker).unlink()
    parent.look(logged=10)
    shutil.rmtree(parent.folder)
    assert parent.hand_over() == TRAINERS


def test_a_trainers_checkpoint_with_the_state_of_another_step_is_not_whole(tmp_path):
    parent = Parent(tmp_path, name="")
    parent.write(TRAINERS | {"checkpoint-10/trainer_state.json": state(20)})
    assert parent.look(logged=20, done=True).pinned is None


@pytest.mark.parametrize("files", [TRAINERS, MEGATRONS, REFERENCES])
def test_a_branch_that_overwrites_all_it_was_given_changes_nothing_else(tmp_path, files):
    parent = Parent(tmp_path, name="")
    parent.write(files)
    parent.look()
    for name in parent.hand_over():
        (tmp_path / "branch" / name).write_text("the branch's")
    assert contents(parent.folder) == parent.hand_over("sibling") == files
    assert set(parent.hand_over().values()) == {"the branch's"}


def test_a_branch_does_not_inherit_which_of_its_parents_models_was_best(tmp_path):
    parent = Parent(tmp_path, name="")
    best = {"best_metric": 0.5, "best_global_step": 5, "best_model_checkpoint": "/p/checkpoint-5"}
    files = {"checkpoint-10/trainer_state.json": state(10, epoch=float("inf"), **best)}
    parent.write(files)
    parent.look()
    for _ in range(2):
        [given] = parent.hand_over(has_run=False).values()
        assert given == state(10, epoch=float("inf"), **dict.fromkeys(best))
    assert contents(parent.folder) == files


def test_another_runs_checkpoint_where_the_copy_would_go_is_neither_taken_nor_replaced(parent):
    parent.write({"ckpt-10": "the parent's"}, age=3600)
    parent.look()
    (parent.base / "branch").mkdir()
    (parent.base / "branch/ckpt-10").write_text("another's")
    with pytest.raises(OSError, match="is not its parent's checkpoint"):
        parent.hand_over(has_run=False)
    assert contents(parent.base / "branch") == {"ckpt-10": "another's"}


def test_a_copy_that_was_cut_short_is_hidden_and_then_carried_on(parent, monkeypatch):
    parent.write({"ckpt-10/a": "1", "ckpt-10/b": "2"}, age=3600)
    parent.look()
    copy, copied = file_trees._copy, []

    def fill_the_disk_once(source, *rest):
        copied.append(source.name)
        if source.name == "b" and copied.count("b") == 1:
            raise OSError("No space left on device")
        copy(source, *rest)

    monkeypatch.setattr(file_trees, "_FILES_AT_ONCE", 1)
    monkeypatch.setattr(file_trees, "_copy", fill_the_disk_once)
    monkeypatch.setattr(file_trees.Tree, "lacking_in", in_order(file_trees.Tree.lacking_in))
    with pytest.raises(OSError, match="No space"):
        parent.hand_over()
    assert not (parent.base / "branch/ckpt-10").exists()
    assert parent.hand_over() == {"ckpt-10/a": "1", "ckpt-10/b": "2"}
    assert copied == ["a", "b", "b"]


def in_order(function):
    return lambda *arguments: sorted(function(*arguments))


def test_links_empty_folders_and_odd_names_are_copied_where_the_kernel_will_not(
    parent, monkeypatch
):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    odd = os.fsdecode(b"ckpt-10/\xff")
    parent.write({"shared": "x" * 3_000_000, odd: "odd"})
    (parent.folder / "ckpt-10/tokenizer").symlink_to("../shared")
    (parent.folder / "ckpt-10/empty").mkdir()
    parent.look(done=True)
    assert parent.hand_over() == {odd: "odd", "ckpt-10/tokenizer": "x" * 3_000_000}
    assert (parent.base / "branch/ckpt-10/empty").is_dir()
    assert not (parent.base / "branch/ckpt-10/tokenizer").samefile(parent.folder / "shared")


@pytest.mark.parametrize(
    ("name", "step", "files", "found"),
    [
        ("last.pt", 10, ["last.pt"], "unnumbered"),
        ("last.pt", 30, ["last.pt"], "last.pt"),
        ("*.pt", None, ["best.pt", "last.pt"], "ambiguous"),
        ("ckpt-10*", 10, ["ckpt-10.pt", "ckpt-10.json"], "ambiguous"),
        ("ckpt-*", None, ["ckpt-20", "ckpt-30", "ckpt-5"], "ckpt-30"),
    ],
)
def test_a_name_must_single_out_the_checkpoint_of_the_step(tmp_path, name, step, files, found):
    parent = Parent(tmp_path, name, step)
    parent.write(dict.fromkeys(files, ""))
    flaw = parent.look(logged=30, done=True).flaw
    assert ([flaw] if flaw else list(parent.hand_over())) == [found]


def pin_with_no_listing(parent, files):
    """As 040b384 made them."""
    parent.write(files, age=60)
    shutil.copytree(parent.folder / "ckpt-10", parent.pin / "ckpt-10", copy_function=os.link)
    (parent.pin / "pin.json").write_text('{"step":10,"name":"ckpt-10"}')
    os.utime(parent.pin / "pin.json", (time.time() - 50,) * 2)


def test_a_pin_of_the_last_release_is_handed_over_unless_it_changed_since(parent):
    pin_with_no_listing(parent, {"ckpt-10/a": "1"})
    assert parent.look().pinned == 10
    assert parent.hand_over() == {"ckpt-10/a": "1"}
    parent.write({"ckpt-10/a": "2"})
    with pytest.raises(OSError, match="has changed"):
        parent.hand_over("sibling")


def test_a_pin_that_the_last_release_made_too_early_is_completed_or_refused(parent):
    pin_with_no_listing(parent, {"ckpt-10/__0_0.distcp": "1"})
    with pytest.raises(OSError, match="never ended"):
        parent.hand_over()
    parent.write({"ckpt-10/.metadata": "m"}, age=40)
    assert parent.hand_over() == {"ckpt-10/__0_0.distcp": "1", "ckpt-10/.metadata": "m"}
