"""Sweeps as released versions stored them. These folders never change; a new format adds one."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator.store.attempts import AttemptFiles, load_ticket
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import NEWEST
from tests.project import until


@pytest.fixture(params=range(1, NEWEST + 1))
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


def state_of(project):
    return json.loads((project.folder / ".sweep/s/state.json").read_text())


def keys(stored, within=""):
    """Every field of a stored state, as a path. Tables that the user names are left out."""
    if isinstance(stored, list):
        return {key for item in stored for key in keys(item, within)}
    if not isinstance(stored, dict) or within.endswith(("inputs", "metrics", "columns")):
        return set()
    if within.endswith(("runs", "partitions", "unstarted")):
        return keys(list(stored.values()), f"{within}.*") if "unstarted" not in within else set()
    fields = {f"{within}.{name}": value for name, value in stored.items()}
    return fields.keys() | {key for path, value in fields.items() for key in keys(value, path)}


def test_a_sweep_that_uses_nothing_new_is_written_in_format_1_with_its_fields(local):
    sample = Path(__file__).with_name("format-1")
    for name in ("s.toml", "train.sh"):
        shutil.copy(sample / name, local.folder)
    local.write("lr,batch,fails\n3.00E-04,8,no\n0.001,8,yes\n")
    local.submit("--wait", code=1)
    until(lambda: not local.processes())
    assert state_of(local)["format"] == 1
    assert keys(state_of(local)) <= keys(json.loads((sample / "state/state.json").read_text()))


def test_the_format_rises_with_a_new_key_and_falls_again_without_it(local):
    local.trains(1, config='[logs]\ndivergence = "nan"')
    local.submit("--wait")
    assert state_of(local)["format"] == 2
    local.trains(1)
    local.submit()
    assert state_of(local)["format"] == 1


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


@pytest.mark.parametrize("stored", ["2-tree"], indirect=True)
def test_a_stored_tree_opens_whole_with_its_stages_and_its_pause(stored):
    found = json.loads(stored.sweep("status", "--json").stdout)
    trunk, branch, imported, paused = found["rows"]
    assert not any(row["stale"] for row in found["rows"])
    assert (trunk["halved"], trunk["stages"]["eval"]["metrics"]) == ({"batch": 4}, {"acc": 0.5})
    assert (branch["parent"], branch["val_loss"]) == ({"idx": 0, "step": 4}, 2.6)
    assert (imported["imported"], imported["val_loss"]) == (True, 3.5)
    assert (paused["status"], found["pause"]["by"]) == ("waiting", "user")
