"""Rows that grow from rows, through the real command."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from tests.project import on_every_backend, until

TRAINER = f"{sys.executable} -S {Path(__file__).parents[1] / 'trunk.py'} --steps {{{{ steps }}}}"
FROM_THE_PIN = "{% if parent %}--init {{ parent.checkpoint }}{% endif %}"
BRANCH = """
[branch]
parent = "{{ parent }}"
step = "{{ at }}"
checkpoint = "ckpt-{{ parent.step }}"
"""


def tree(project, rows, flags=FROM_THE_PIN, config=""):
    command = f"{TRAINER} {flags} {{{{ more | default('') | raw }}}}"
    project.write("name,steps,parent,at,more\n" + rows, f'command = "{command}"\n{config}{BRANCH}')


def add(project, **cells):
    names = project.sheet.read_text().splitlines()[0].split(",")
    with project.sheet.open("a") as sheet:
        sheet.write(",".join(str(cells.get(name, "")) for name in names) + "\n")


def weights(project, idx, run=1):
    """The row that trained each step."""
    text = (project.folder / f"runs/s/idx_{idx}-run{run}/final").read_text()
    return "".join(map(str, json.loads(text)))


def needs_you(project):
    return " ".join(project.sweep("status").stdout.partition("Needs you")[2].split())


@on_every_backend
def test_a_branch_waits_outside_the_queue_and_starts_while_its_parent_trains(backend, request):
    project = request.getfixturevalue(backend)
    rows = "a,20,,,--hold-at 17 --keep 1 --pace 0.3\nb,8,a,5,\nc,22,0,20,\n"
    tree(project, rows, config="local.jobs = 3\nslurm.keeper = false\n")
    project.submit()
    assert project.wait_for(1, status="done")["parent"] == {"idx": 0, "step": 5}
    trunk, _, late = project.rows()
    assert (trunk["status"], trunk["parent"]) == ("running", None)
    assert (late["status"], late["job_id"]) == ("waiting", None)
    assert late["note"] == "needs row 0 at step 20"
    assert "└ 2" in project.sweep("status").stdout
    (project.folder / "go").touch()
    assert {line["status"] for line in project.wait_for_sheet()} == {"done"}
    assert (weights(project, 1), weights(project, 2)) == ("00000111", "0" * 20 + "22")


def test_the_runner_pins_a_checkpoint_that_the_trainer_then_deletes_with_no_pass(local):
    tree(local, "a,20,,,--keep 1 --pace 0.2 --hold-at 2\n")
    local.submit()
    local.wait_for(step=2)
    add(local, name="b", steps=12, parent="a", at=10)
    local.submit()
    [keeper] = local.processes("keeper")
    keeper.kill()
    time.sleep(6)  # A runner looks for new branches every 4 seconds.
    (local.folder / "go").touch()
    until((local.folder / "runs/s/idx_0-run1/final").exists)
    assert not (local.folder / "runs/s/idx_0-run1/ckpt-10").exists()
    local.submit("--wait")
    assert weights(local, 1) == "0" * 10 + "11"


@pytest.mark.parametrize("flags", [FROM_THE_PIN, ""], ids=["named", "in its own folder"])
def test_branches_grow_to_any_depth_from_steps_and_from_ends(local, flags):
    tree(local, "d,14,c,,\nc,12,b,10,\nb,11,a,5,\na,7,,,\n", flags)
    local.submit("--wait")
    assert weights(local, 0) == "33333222221100"
    assert local.row(0)["parent"] == {"idx": 1, "step": 12}
    said = " ".join(local.sweep("show", 0).stdout.split())
    assert "row 1 at step 12, from row 2 at step 10, from row 3 at step 5" in said
    curve = Sweep(local.sheet).curves(0)
    assert list(curve.step) == list(range(1, 15))
    assert "".join(str(int(loss - 2.01)) for loss in curve.train_loss) == "33333222221100"


def test_a_branch_that_saves_over_its_start_harms_no_other_row_and_is_not_cleaned_of_it(local):
    tree(local, "a,10,,,\nb,7,a,5,--scribble\nc,8,a,5,\n", config="local.jobs = 1\n")
    local.submit("--wait")
    assert (weights(local, 1), weights(local, 2)) == ("0000011", "00000222")
    runs = local.folder / "runs/s"
    assert json.loads((runs / "idx_0-run1/ckpt-5/weights").read_text()) == [0] * 5
    local.sweep("clean", "--yes")
    [kept] = (file for file in runs.glob("pins/**/*") if file.is_file())
    assert json.loads(kept.read_text()) == [0] * 5 + [1] * 2
    shutil.copytree(runs / "idx_0-run1/ckpt-10", runs / "idx_0-run1/ckpt-5")
    (runs / "idx_0-run1/ckpt-5/weights").write_text(json.dumps([0] * 5))  # From a backup.
    add(local, name="d", steps=6, parent="a", at=5)
    local.submit("--wait")
    assert (weights(local, 3), kept.exists()) == ("000003", True)


def test_the_runner_copies_a_checkpoint_that_its_trainer_could_overwrite(local):
    tree(local, "a,10,,,--hold-at 7\nb,7,a,5,\n")
    local.submit()
    saved = local.folder / "runs/s/idx_0-run1/ckpt-5/weights"
    [pinned] = until(lambda: list(local.folder.glob("runs/s/pins/.*/ckpt-5/weights")))
    until(lambda: not pinned.samefile(saved))
    assert (pinned.read_text(), local.row(1)["status"]) == (saved.read_text(), "waiting")


@pytest.mark.slow
def test_a_branch_starts_once_a_checkpoint_has_been_left_alone_by_a_parent_that_lives_on(local):
    tree(local, "a,10,,,--hold-at 7\nb,7,a,5,\n", config="local.jobs = 2\n")
    local.submit()
    local.wait_for(1, status="done")
    assert (weights(local, 1), local.row(0)["status"]) == ("0000011", "running")


def test_a_save_that_the_parents_end_cut_short_needs_you(local):
    tree(local, "a,15,,,\n")
    local.submit("--wait")
    (local.folder / "runs/s/idx_0-run1/ckpt-15/weights").unlink()
    add(local, name="b", steps=17, parent="a")
    local.submit("--wait", code=1)
    said = "row 0 did not finish saving the one from its end. Give this row another step: 5, 10"
    assert said in needs_you(local)


@pytest.mark.parametrize(
    ("name", "is_the_steps"),
    [
        ("last.pt", False),
        ("{{ parent.name }}.pt", False),
        ("{{ parent.idx }}/model-{{ width }}.pt", False),
        ("ckpt-0200", True),
        ("checkpoint_{{ parent.step // 100 - 1 }}", True),
        ("epoch-{{ epoch }}", True),
    ],
)
def test_a_checkpoints_name_must_be_made_from_its_step(sweep, name, is_the_steps):
    step = "{{ epoch * 100 }}"
    config = f"""command = "train {{{{ name }}}}"
    branch = {{ parent = "{{{{ from }}}}", step = "{step}", checkpoint = "{name}" }}"""
    tried = sweep("name,from,epoch,width\na,,,8\nb,a,2,8\n", config)
    if is_the_steps:
        assert len(tried.submit(dry_run=True).branches) == 1
    else:
        with pytest.raises(InputError, match="is not named for step 200"):
            tried.submit(dry_run=True)


def test_a_branch_is_added_to_a_finished_flat_sweep_which_stays_as_it_is(local):
    local.write("name,steps,parent,at,more\na,10,,,\n", f'command = "{TRAINER}"')
    local.submit("--wait")
    local.write(local.sheet.read_text(), f'command = "{TRAINER} {FROM_THE_PIN}"{BRANCH}')
    add(local, name="b", steps=7, parent=0, at=5)
    assert "changed" not in local.submit("--wait").stdout
    assert (weights(local, 1), local.row(0)["attempts"]) == ("0000011", 1)


def test_a_checkpoint_that_is_gone_needs_you_with_the_steps_that_exist(local):
    tree(local, "a,20,,,--keep 2\n")
    local.submit("--wait")
    add(local, name="b", steps=7, parent="a", at=5)
    add(local, name="c", steps=9, parent="b")
    local.submit("--wait", code=1)
    said = needs_you(local)
    assert "row 0 has none of step 5, only of 15, 20" in said
    assert "row 2 cannot start: needs row 1, which cannot start" in said
    assert [row["attempts"] for row in local.rows()] == [1, 0, 0]


def test_a_branch_whose_pin_was_deleted_fails_and_does_not_start_from_nothing(slurm, cluster):
    tree(slurm, "a,10,,,\n")
    slurm.submit("--wait")
    slurm.write(
        slurm.sheet.read_text(),
        f'command = "{TRAINER} {{{{ more | default(\'\') }}}}"\nslurm.options = ["--hold"]{BRANCH}',
    )
    add(slurm, name="b", steps=7, parent="a", at=5)
    slurm.submit("--keep")
    shutil.rmtree(slurm.folder / "runs/s/pins")
    cluster.run("scontrol", "release", slurm.row(1)["job_id"])
    assert "checkpoint is gone" in slurm.wait_for(1, status="failed")["error"]


def test_a_branch_that_passes_over_its_checkpoint_fails(local):
    tree(local, "a,10,,,\nb,12,a,10,--forget\n", flags="")
    local.submit("--wait", code=1)
    assert "began at step 1, not at step 10 of row 0" in local.row(1)["error"]


def test_a_failed_parent_leaves_its_branch_waiting_until_it_is_retried(local):
    tree(local, "a,10,,,--fail-at 3\nb,7,a,5,\n")
    local.submit("--wait", code=1)
    assert "row 1 cannot start: needs row 0, which failed (sweep retry 0)" in needs_you(local)
    (local.folder / "go").touch()
    local.sweep("retry", 0)
    local.wait_for(1, status="done")


def test_a_parent_that_starts_afresh_makes_its_branches_stale(local):
    tree(local, "a,10,,,\nb,12,a,5,\nc,14,b,10,\n")
    local.submit("--wait")
    local.sweep("retry", 0, "--fresh")
    assert [row["stale"] for row in local.rows()] == [False, True, True]
    assert "started afresh" in local.submit("--keep").stdout
    assert local.row(1)["stale"]
    local.submit("--stale", "--wait")
    assert weights(local, 2, run=2) == "00000111112222"


def test_an_edited_parent_is_kept_or_started_again_with_its_branches(local):
    tree(local, "a,10,,,\nb,12,a,5,\n")
    local.submit("--wait")
    local.sheet.write_text(local.sheet.read_text().replace("a,10,,,", "a,10,,,--x"))
    assert "which is stale" in local.submit("--stale", "--rows", 1, code=2).stderr
    local.submit("--keep")
    assert [(row["stale"], row["attempts"]) for row in local.rows()] == [(False, 1)] * 2


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ("a,9,b,,8\nb,9,a,,8\n", "lead round in a circle"),
        ("a,9,a,,8\n", "lead round in a circle"),
        ("a,9,,,8\nb,9,z,5,8\n", "row 1: its parent 'z' is no row's idx or name"),
        ("a,9,,,8\na,9,,,8\nb,9,a,5,8\n", "could be rows 0-1|could be rows 0, 1"),
        ("1,9,,,8\nx,9,,,8\nb,9,1,5,8\n", "could be rows"),
        ("a,9,,,8\nb,9,a,2.5,8\n", "Use a whole number of steps"),
        ("a,9,,,8\nb,9,a,5,16\n", "row 1: width is 16, but its parent, row 0, has 8"),
    ],
)
def test_a_tree_that_cannot_grow_is_refused_before_anything_is_submitted(sweep, rows, said):
    config = f"command = 'train {{{{ steps }}}} {{{{ width }}}}'{BRANCH}"
    with pytest.raises(InputError, match=said):
        sweep("name,steps,parent,at,width\n" + rows, config).submit()
    assert not Path(".sweep/s/state.json").exists()


def test_values_are_made_from_the_parents_and_a_script_is_shown_before_its_parent_runs(sweep):
    config = """
    command = "train {{ lr }} {{ parent.idx | default('-') }} {{ parent.step | default(0) }}"
    values.lr = "{{ parent.lr if parent else lr }}"
    branch = { parent = "{{ from }}", step = "{{ parent.steps // 2 }}" }
    """
    tried = sweep("lr,steps,from\n,30,2\n0.1,10,\n,20,1\n", config)
    scripts = [tried.script(idx).text.splitlines()[-1] for idx in range(3)]
    assert scripts == ["train 0.1 2 10", "train 0.1 - 0", "train 0.1 1 5"]
    with pytest.raises(InputError, match="row 2, which has not been submitted"):
        tried.submit(0, dry_run=True)


def test_a_chain_of_a_thousand_branches_is_checked(sweep):
    rows = "".join(f"{n},{n - 1 if n else ''}\n" for n in range(1200))
    tried = sweep("n,from\n" + rows, "command = 'train {{ n }}'\nbranch.parent = '{{ from }}'")
    assert len(tried.submit(dry_run=True).branches) == 1199


def test_an_old_sheets_columns_mean_what_they_did(local):
    command = "echo {{ parent }} {{ from }} {{ stages }} {{ stage_dir }}"
    local.write("parent,from,stages,stage_dir\n0,b,3,d\n", f"command = '{command}'")
    local.submit("--wait")
    assert "0 b 3 d" in local.log()
    assert len(Sweep(local.sheet).status(where="stages == 3 and parent == 0").rows) == 1
