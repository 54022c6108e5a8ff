"""Sweeps as released versions stored them. These folders never change; a new format adds one."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator.records.state import FORMAT
from orchestrator.store.attempts import AttemptFiles
from orchestrator.store.frozen import load_ticket
from orchestrator.store.paths import Paths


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
