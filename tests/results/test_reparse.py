"""The runner and --reparse read an attempt alike, and only --reparse changes a finished row."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_state
from tests.frameworks.huggingface.test_trainer_state import LOGS
from tests.project import until
from tests.public_data import public
from tests.store.test_formats import stored  # noqa: F401 (a fixture)
from tests.trainer_logs.reading import steps, traceback

PATTERN = r"patterns = ['at (?P<step>\d+) of (?P<total_steps>\d+), (?P<train_loss>\S+)']"


def counted(first, last, loss=2.5):
    return [f"at {step} of 100, {loss}" for step in range(first, last + 1)]


def reported(first, last):
    return [
        json.dumps({"step": n, "total_steps": 100, "loss": 2.5}) for n in range(first, last + 1)
    ]


def run(local, logs, table="", then=""):
    """Runs a row for each log, which is a file or a list of lines."""
    for n, log in enumerate(logs):
        content = log.read_bytes() if isinstance(log, Path) else "\n".join(log).encode()
        (local.folder / f"{n}.log").write_bytes(content)
    command = f"command = 'cat {{{{ n }}}}.log; {then}'\n"
    sheet = "n\n" + "".join(f"{n}\n" for n in range(len(logs)))
    local.write(sheet, f"{command}[retry]\nmax_stalls = 1\npause_after = 0\n[logs]\n{table}")
    local.submit("--wait", code=None)
    until(lambda: not local.processes())
    assert not any(row["reason"] == "node_failure" for row in local.rows())  # No runner crashed.
    return outcomes(local)


def reparse(local, table=None):
    if table is not None:
        config = local.folder / "s.toml"
        config.write_text(f"{config.read_text().partition('[logs]')[0]}[logs]\n{table}")
    local.sweep("results", "--reparse")
    return outcomes(local)


def outcomes(local):
    runs = load_state(Paths.of_sheet(local.sheet)).runs.values()
    return [(r.status, r.fault, [(a.progress, a.fault) for a in r.attempts]) for r in runs]


def test_the_runner_and_reparse_agree_on_logs_of_our_own(local):
    logs = [
        *LOGS.values(),
        counted(0, 99),
        steps([3.0, float("nan")]),
        [*reported(1, 40), *traceback("ValueError: no")],
    ]
    assert run(local, logs, PATTERN) == reparse(local)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["logs", "../cases"])
def test_the_runner_and_reparse_agree_on_every_public_log(local, folder):
    logs = sorted(p for p in public(folder).iterdir() if p.suffix in (".log", ".out", ".err"))
    assert len(logs) > 10
    assert run(local, logs) == reparse(local)


def test_a_pattern_added_later_gives_what_it_would_have_from_the_start(local):
    before = run(local, [counted(0, 99), counted(1, 99), counted(1, 100, "nan")])
    assert [status for status, _, _ in before] == ["done"] * 3
    reparse(local, PATTERN)
    assert [(row["status"], row["reason"], row["step"]) for row in local.rows()] == [
        ("done", None, 99),
        ("failed", "unfinished", 99),
        ("failed", "diverged", 100),
    ]
    assert [status for status, _, _ in reparse(local, "")] == ["done"] * 3


def test_a_pattern_does_not_read_the_runners_own_verdict(local):
    table = r"patterns = ['step (?P<step>\d+) of (?P<seen>\d+)']"
    assert run(local, [reported(1, 40)], table) == reparse(local)


def test_a_failed_row_is_not_done_because_its_target_can_no_longer_be_read(local):
    run(local, [counted(1, 40)], PATTERN)
    assert reparse(local, "")[0][0] == "failed"


def test_may_end_early_can_be_given_and_taken_back_afterwards(local):
    run(local, [reported(1, 40), [*reported(1, 40), *traceback("ValueError: no")]])
    reparse(local, "may_end_early = true")
    assert [(r["status"], r["ended_early"]) for r in local.rows()] == [
        ("done", True),
        ("failed", False),
    ]
    assert [status for status, _, _ in reparse(local, "")] == ["failed", "failed"]


def test_a_row_stays_done_when_the_checkpoint_that_showed_it_is_deleted(local):
    state = {"global_step": 100, "max_steps": 100, "log_history": [{"step": 90, "loss": 2.5}]}
    (local.folder / "trainer_state.json").write_text(json.dumps(state))
    run(local, [reported(1, 90)], then="cp trainer_state.json $SWEEP_RUN_DIR")
    shutil.rmtree(local.folder / "runs")
    reparse(local)
    assert (local.row()["status"], local.row()["step"]) == ("done", 100)


def test_only_reparse_judges_a_row_that_an_older_sweep_finished(stored):  # noqa: F811
    before = stored.row()
    Path(before["log"]).parent.mkdir(parents=True)
    Path(before["log"]).write_text("\n".join(steps([3.0, float("nan")])))
    for command in (["results"], ["results", "--curves"], ["submit", "s.csv", "--rows", "0"]):
        stored.sweep(*command)
    assert stored.row() == before
    assert stored.cells()[0]["status"] == "done"
    stored.sweep("results", "--reparse")
    assert (stored.row()["status"], stored.row()["reason"]) == ("failed", "diverged")
