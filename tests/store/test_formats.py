"""Sweeps as released versions stored them. These folders never change; a new format adds one."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator.model import holds
from orchestrator.model.attempt import Cause
from orchestrator.model.formats import FORMAT
from orchestrator.store.attempts import AttemptFiles, load_ticket
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, local):
    shutil.copytree(
        Path(__file__).with_name(f"format-{request.param}"), local.folder, dirs_exist_ok=True
    )
    (local.folder / ".sweep").mkdir()
    state = (local.folder / "state").rename(local.folder / ".sweep/s") / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"uid": os.getuid()}))
    return local


def test_a_stored_sweep_opens_whole_and_none_of_its_rows_is_stale(stored):
    assert [(r["status"], r["attempts"], r["val_loss"], r["stale"]) for r in stored.rows()] == [
        ("done", 2, 0.0003, False),
        ("failed", 1, 0.001, False),
        ("new", 0, None, False),
    ]
    assert "sh train.sh 0.0003 no 8192 --seed 1" in stored.sweep("show", "0", "--script").stdout


def test_what_a_queued_job_was_handed_can_still_be_read(stored):
    paths = Paths.of_sheet(stored.sheet)
    attempts = AttemptFiles(paths, "idx_0-run1").read()
    assert [attempt.done for attempt in attempts] == [False, True]
    assert load_ticket(paths, attempts[0].token).tasks[1].key == "idx_1-run1"


def test_a_stored_sweep_goes_on(stored):
    report = json.loads(stored.submit("--json", "--wait", code=1).stdout)
    assert (report["started"], report["changed"]) == ([2], [])
    assert "retrying row 1" in stored.sweep("retry", "1").stdout
    assert stored.wait_for(1, attempts=2, status="failed")["step"] == 2


@pytest.mark.parametrize("stored", [1, 2], indirect=True)
def test_the_first_write_brings_the_state_forward_and_keeps_the_old_one(stored):
    home = stored.folder / ".sweep/s"
    before = (home / "state.json").read_bytes()
    stored.rows()
    assert (home / "state.json").read_bytes() == before
    stored.submit("--wait", code=1)
    assert json.loads((home / "state.json").read_text())["format"] == FORMAT
    assert (home / f"state.format-{json.loads(before)['format']}.json").read_bytes() == before


@pytest.mark.parametrize("stored", [2], indirect=True)
@pytest.mark.parametrize(
    ("note", "blocked", "hold"),
    [
        ("needs row 3 at step 40", False, holds.Parent("row 3 at step 40")),
        ("needs row 3, which failed", True, holds.ParentStopped("row 3, which failed")),
        ("it would pass budget_gpu_hours", True, holds.Budget()),
        ("Priority", False, holds.BackendSays("Priority")),
        ("no node fits (BadConstraints)", True, holds.CannotStart("no node fits (BadConstraints)")),
    ],
)
def test_holds_and_causes_that_were_stored_as_words_get_their_types(stored, note, blocked, hold):
    paths = Paths.of_sheet(stored.sheet)
    state = json.loads(paths.state.read_text())
    run = state["runs"]["idx_1-run1"]
    run |= {"note": note, "blocked": blocked}
    run["attempts"][0]["fault"] = {"reason": "cancelled", "message": "stopped by sweep"}
    paths.state.write_text(json.dumps(state))
    migrated = load_state(paths).runs["idx_1-run1"]
    assert (migrated.hold, migrated.note, migrated.blocked) == (hold, note, blocked)
    assert migrated.attempts[0].cause is Cause.STOPPED_BY_US


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"owner"', '"priority":3,"owner"'),
        ('"recipe"', '"parent":3,"recipe"'),
        ('"token"', '"lane":"fast","token"'),
        ('"reason": "error"', '"reason": "outvoted"'),
        ('"status": "failed"', '"status": "adopted"'),
    ],
)
def test_what_a_newer_sweep_stored_is_refused_as_such_and_kept(stored, old, new):
    path = stored.folder / ".sweep/s/state.json"
    assert old in path.read_text()
    path.write_text(text := path.read_text().replace(old, new, 1))
    for command in (["submit", "s.csv"], ["cancel", "all"], ["results", "--reparse"]):
        said = stored.sweep(*command, code=2).stderr
        assert "newer sweep" in said
        assert "damaged" not in said
    assert path.read_text() == text


@pytest.mark.parametrize("stored", ["2-tree", "3-tree"], indirect=True)
def test_a_stored_tree_opens_whole_with_its_stages_and_its_pause(stored):
    found = json.loads(stored.sweep("status", "--json").stdout)
    trunk, branch, imported, paused = found["rows"]
    assert not any(row["stale"] for row in found["rows"])
    assert (trunk["halved"], trunk["stages"]["eval"]["metrics"]) == ({"batch": 4}, {"acc": 0.5})
    assert (branch["parent"], branch["val_loss"]) == ({"idx": 0, "step": 4}, 2.6)
    assert (imported["imported"], imported["val_loss"]) == (True, 3.5)
    assert (paused["status"], found["pause"]["by"]) == ("waiting", "user")
