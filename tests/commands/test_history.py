import getpass
import json
import time
from datetime import datetime

import pytest

from orchestrator import InputError, Sweep
from orchestrator.model.attempt import Reason
from orchestrator.model.state import Status
from orchestrator.store.lock import locked
from orchestrator.store.state_file import save_state
from tests.policy.records import a_run, a_state, an_attempt
from tests.project import STAND_IN

HOUR = 3600


@pytest.fixture
def older(sweep):
    """A sweep with no journal. Row 0 was preempted a day ago, and row 1 failed an hour ago."""
    made, now = sweep("n\n0\n1\n", "command = 'true'"), time.time()

    def attempt(reason, first, last, number, ended):
        times = {"started": now - (ended + 1) * HOUR, "updated": now - ended * HOUR}
        return an_attempt(reason, first, last, number, gpus=2, **times)

    attempts = attempt(Reason.PREEMPTED, 0, 100, 1, 24), attempt(None, 50, 200, 2, 20)
    runs = [
        a_run(0, status=Status.DONE, attempts=attempts),
        a_run(1, status=Status.FAILED, attempts=(attempt(Reason.ERROR, 0, 5, 1, 1),)),
    ]
    with locked(made.paths.lock) as lease:
        save_state(made.paths, lease, a_state(runs))
    return made


def names(history):
    return [each.event for each in history.events]


def test_an_older_sweep_gets_what_its_attempts_show(older):
    found = older.history()
    assert names(found) == ["started", "preempted", "started", "done", "started", "failed"]
    summary = found.summary
    assert (summary.done, summary.failed, summary.preempted) == (1, 1, 1)
    assert summary.gpu_hours_lost == pytest.approx(1)
    assert [*found.as_json()["events"][0]] == ["time", "idx", "stage", "event", "by", "detail"]


def test_rows_a_time_or_a_number_choose_the_events_and_the_summary_follows(older):
    moment = datetime.fromtimestamp(time.time() - 12 * HOUR)
    choices = [{"since": each} for each in ("12h", f"{moment:%F %R}", f"{moment:%R}", moment)]
    for choice in (*choices, {"rows": 1}, {"last": 2}):
        found = older.history(**choice)
        assert names(found) == ["started", "failed"], choice
        assert (found.summary.preempted, found.summary.gpu_hours_lost) == (0, 0)


@pytest.mark.parametrize("bad", [{"since": "12"}, {"since": "soon"}, {"rows": 7}, {"last": 0}])
def test_what_names_no_time_or_row_is_refused(older, bad):
    with pytest.raises(InputError):
        older.history(**bad)


def test_what_a_user_did_is_told_in_order_with_no_secret_and_outlasts_clean(local):
    first, second = ("hf_" + letter * 34 for letter in "ab")
    config = f"command = '{STAND_IN} --loss {{{{ level }}}} --key {{{{ key }}}}'"
    local.write(f"level,key\nx,{first}\n", config)
    local.sheet.chmod(0o600)
    local.submit("--wait", code=1)
    local.sweep("pause")
    local.sheet.write_text(local.sheet.read_text().replace(f"x,{first}", f"2,{second}"))
    for command in ("retry 0", "resume", "submit s.csv --wait", "clean --yes"):
        local.sweep(*command.split())
    found, me = Sweep(local.sheet).history(), getpass.getuser()
    assert [(each.event, each.by) for each in found.events] == [
        *[("submitted", me), ("started", None), ("failed", None), ("paused", me)],
        *[("submitted", me), ("resumed", me), ("started", None), ("done", None), ("cleaned", me)],
    ]
    screen, journal = local.sweep("history").stdout, local.folder / ".sweep/s/history.jsonl"
    assert "1 finished, 1 failed" in screen.splitlines()[0] and "level x → 2" in screen
    assert "hf_" not in screen + journal.read_text() and journal.stat().st_mode & 0o077 == 0


def test_a_row_that_was_preempted_and_is_done_shows_its_preemption(slurm, cluster):
    slurm.trains(1, "--hold-at 2")
    slurm.submit()
    cluster.preempt(slurm.wait_for(step=2)["job_id"])
    slurm.wait_for(status="done")
    found = json.loads(slurm.sweep("history", 0, "--since", "1h", "--json").stdout)
    events = [each["event"] for each in found["events"]]
    assert events == ["submitted", "started", "preempted", "started", "done"]
    assert found["events"][0]["by"] == slurm.user and found["summary"]["preempted"] == 1
