"""`sweep clean`, on sweeps that really ran."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from orchestrator.model.script import Script
from orchestrator.store.formats import decode
from tests.cli.test_branches import FROM_THE_PIN, add, tree
from tests.cli.test_steering import edit

SAVES = (
    "for s in 1 2 3 4; do d={{ run_dir }}/checkpoint-$s; mkdir -p $d; "
    "head -c 1000 /dev/zero >$d/weights; echo [1] >$d/trainer_state.json; done; "
    "cp state.json $d/trainer_state.json; echo {{ n }} >{{ run_dir }}/train.log; test {{ n }} != 9"
)


@pytest.fixture
def saving(sweep, tmp_path):
    """Runs rows that save as the Trainer does. One whose `n` is 9 fails."""

    def run(sheet="n\n1\n", config="", best=None):
        state = {"global_step": 4, "max_steps": 4, "best_model_checkpoint": best}
        (tmp_path / "state.json").write_text(json.dumps(state))
        made = sweep(sheet, f"command = '{SAVES}'\n{config}")
        settle(made)
        return made

    return run


def settle(sweep, **how):
    sweep.submit(**how)
    sweep.wait()


def offered(sweep, **how):
    return [item.path.partition("/runs/s/")[2] or item.kind for item in sweep.clean(**how).items]


def test_a_finished_row_keeps_its_last_its_best_and_what_is_not_known(saving, tmp_path):
    sweep = saving("n\n1\n9\n", best="/elsewhere/checkpoint-2")
    run = tmp_path / "runs/s/idx_0-run1"
    for name in ("ckpt-1", "ckpt-2", "checkpoint-0"):
        (run / name).mkdir()
    os.link(run / "checkpoint-1/weights", tmp_path / "mine")
    before = sorted(tmp_path.glob("runs/**/*"))
    assert [item.bytes for item in sweep.clean().items] == [4, 1004]
    assert sorted(tmp_path.glob("runs/**/*")) == before
    assert offered(sweep, yes=True) == ["idx_0-run1/checkpoint-1", "idx_0-run1/checkpoint-3"]
    assert set(before) - set(tmp_path.glob("runs/**/*")) == {
        run / f"checkpoint-{n}" / name
        for n in (1, 3)
        for name in ("", "weights", "trainer_state.json")
    }
    assert offered(sweep) == []


def test_no_link_is_followed_and_what_a_link_or_a_result_needs_stays(saving, tmp_path):
    sweep = saving("n\n1\n2\n", "logs.files = ['**/metrics.csv']")
    runs = tmp_path / "runs/s"
    (runs / "idx_1-run1").rename(tmp_path / "moved")
    (runs / "idx_1-run1").symlink_to(tmp_path / "moved")
    (runs / "idx_0-run1/out").symlink_to(tmp_path / "moved")
    (runs / "idx_0-run1/best").symlink_to("checkpoint-1")
    (runs / "idx_0-run1/checkpoint-2/metrics.csv").touch()
    (runs / "idx_0-run1/checkpoint-3/data").symlink_to(tmp_path / "moved")
    assert offered(sweep, yes=True) == ["idx_0-run1/checkpoint-3"]
    assert len(list(tmp_path.glob("moved/*/weights"))) == 4


def test_a_cleaned_run_keeps_its_log_and_no_undone_edit_brings_it_back(saving, tmp_path):
    sweep = saving()
    edit(sweep.sheet, "\n1,", "\n9,")
    assert offered(sweep) == []
    settle(sweep, stale=True)
    assert offered(sweep) == ["idx_0-run1"]
    assert "undoing an edit" in sweep.clean(yes=True).warnings[0]
    assert [path.name for path in tmp_path.glob("runs/s/idx_0-run1/*")] == ["train.log"]
    assert (tmp_path / "runs/s/idx_0-run2/checkpoint-4/weights").exists()
    config = (tmp_path / "s.toml").read_text()
    (tmp_path / "s.toml").write_text("broken")
    with pytest.raises(InputError):
        sweep.clean(yes=True)
    (tmp_path / "s.toml").write_text(config)
    edit(sweep.sheet, "\n9,", "\n1,")
    assert sweep.status().rows[0].stale
    settle(sweep, stale=True)
    assert sweep.status().rows[0].run_dir.endswith("run3")
    assert len(sweep.attempts()) == 3


def test_checkpoints_stay_for_a_stage_that_is_new_or_failed_and_a_row_that_names_them(
    saving, tmp_path
):
    sweep = saving()
    with (tmp_path / "s.toml").open("a") as config:
        config.write("after.eval.command = 'test -e go'")
    assert offered(sweep) == []
    settle(sweep)
    assert offered(sweep) == []
    (tmp_path / "go").touch()
    sweep.retry(0)
    sweep.wait()
    assert len(offered(sweep)) == 3
    with sweep.sheet.open("a") as sheet:
        sheet.write("runs/s/idx_0-run1/checkpoint-1\n")
    assert offered(sweep) == []


def test_an_old_copy_of_the_sheet_costs_no_newer_run_nor_its_stage(saving):
    sweep = saving(config="after.eval.command = 'touch {{ stage_dir }}/samples'")
    old = sweep.sheet.read_text()
    edit(sweep.sheet, "\n1,", "\n2,")
    settle(sweep, stale=True)
    sweep.sheet.write_text(old)
    assert offered(sweep) == [f"idx_0-run1/checkpoint-{n}" for n in (1, 2, 3)]
    assert "newer runs stay" in sweep.clean().warnings[0]


def test_what_another_sweep_has_yet_to_read_stays_however_it_names_it(
    saving, tmp_path, monkeypatch
):
    def kept():
        return sorted({0, 1} - {item.idx for item in sweep.clean().items})

    sweep = saving("n\n1\n2\n")
    (tmp_path / "best").symlink_to("runs/s/idx_1-run1/checkpoint-1")
    (tmp_path / "t.csv").write_text("command\ntest -e go runs/s/idx_0-run1/checkpoint-1\n")
    settle(other := Sweep("t.csv"))
    assert kept() == [0] and "sweep t has yet to read from row 0" in sweep.clean().warnings[0]
    failed = other.sheet.read_text()
    for command, rows in {
        "cat {{ run_dir }}/$file runs/t/*/a runs/u/idx_1-run1/a $DIR/$FILE": [0],
        "cat runs/s/idx_{{ idx }}-run1/checkpoint-2": [0, 1],
        "cd runs/s/idx_0-run1/.. && cat idx_1-run1/a": [0, 1],
        "train --init=$ROOT/s/idx_1-run1": [0, 1],
        "train --init best": [0, 1],
        "for each in runs/s/*/checkpoint-2; do true; done": [0, 1],
        "for n in 0 1; do cat runs/s/idx_$n-run1/a; done": [0, 1],
        f"evaluate --all {tmp_path}/runs/s/": [0, 1],
    }.items():
        other.sheet.write_text(f"{failed}{command}\n")
        assert kept() == rows, command
    other.sheet.write_text(f"{failed}train\n")
    monkeypatch.setenv("INIT", "runs/s/idx_1-run1/checkpoint-1")
    assert kept() == [0, 1]
    (tmp_path / "t.toml").write_text("broken")
    with pytest.raises(InputError, match="The sweep t in this folder cannot be read"):
        sweep.clean(yes=True)


def test_a_script_of_an_earlier_release_gets_its_record_of_paths():
    stored = b'{"text": "python eval.py --init=\'runs/s/idx_0-run1/checkpoint-1\' --lr 1"}'
    assert decode(stored, Script, Path()).paths == ("runs/s/idx_0-run1/checkpoint-1",)


def test_frozen_code_goes_only_with_the_last_run_that_had_it(saving, tmp_path):
    (tmp_path / "train.py").write_text("1")
    sweep = saving()
    [snapshot] = sweep.paths.snapshots.iterdir()
    (tmp_path / "train.py").write_text("2")
    with sweep.sheet.open("a") as sheet:
        sheet.write("9\n")
    settle(sweep)
    assert "snapshot" not in offered(sweep)
    sweep.retry(0, fresh=True)
    sweep.wait()
    assert offered(sweep, yes=True).count("snapshot") == 1
    assert (snapshot.exists(), len(list(sweep.paths.snapshots.iterdir()))) == (False, 1)
    assert (tmp_path / "state.json").exists()


def test_a_copy_whose_runs_are_a_link_to_the_originals_offers_none(
    saving, tmp_path_factory, tmp_path
):
    (tmp_path / "runs").symlink_to(tmp_path_factory.mktemp("scratch"))
    sweep, copy = saving(), tmp_path_factory.mktemp("copy") / "study"
    shutil.copytree(tmp_path, copy, symlinks=True)
    assert (
        offered(type(sweep)(copy / "s.csv")) == offered(type(sweep)(copy / "s.csv"), yes=True) == []
    )
    assert len(offered(sweep, yes=True)) == 3


def test_branches_keep_their_pins_and_their_parents_until_they_are_done(local):
    def paths():
        items = json.loads(local.sweep("clean", "--json").stdout)["items"]
        return [item["path"].partition("/runs/s/")[2] for item in items]

    tree(local, "a,15,,,\nb,8,a,5,--fail-at 6\n", FROM_THE_PIN)
    local.submit("--wait", code=1)
    assert paths() == ["idx_0-run1/ckpt-5", "idx_0-run1/ckpt-10"]
    add(local, name="c", steps=12, parent="a", at=10)
    assert paths() == []
    (local.folder / "go").touch()
    local.sweep("retry", 1)
    local.submit("--wait")
    screen = local.sweep("clean", "--yes").stdout
    assert "ckpt-5 to ckpt-10 (2)" in screen
    assert screen.count("pin of done branches") == 2
    left = sorted(path.name for path in local.folder.glob("runs/s/*/ckpt-*"))
    assert (left, list(local.folder.glob("runs/s/pins/*"))) == (
        ["ckpt-12", "ckpt-15", "ckpt-8"],
        [],
    )
    assert "nothing to clean" in local.sweep("clean").stdout
