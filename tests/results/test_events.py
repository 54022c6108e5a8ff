import pytest
from msgspec.structs import replace

from orchestrator.model import holds
from orchestrator.model.attempt import Fault, Reason
from orchestrator.model.script import Code, Request, ScriptRef
from orchestrator.model.state import Halving, Job, Pause, Status
from orchestrator.policy.edits import BY_THE_USER, given_another_try
from orchestrator.results.events import events_between
from tests.policy.records import a_run, a_state, an_attempt

RUN = replace(a_run(0), inputs={"lr": "1"}, settings={})
CRASH = an_attempt(Reason.ERROR, message="boom")
FAILED = replace(RUN, status=Status.FAILED, fault=CRASH.fault, attempts=(CRASH,))
STALLED = replace(FAILED, attempts=(an_attempt(Reason.HANG),), fault=Fault(Reason.HANG, "no luck"))
HALVING = replace(RUN, halving=Halving("batch", {8: RUN.script, 4: ScriptRef("file", 9)}))
SEEMS_CANCELLED = replace(
    RUN, status=Status.CANCELLED, fault=Fault(Reason.CANCELLED), job=Job("t", 0, 0)
)


def said(before, after):
    return [(each.event, each.by, each.detail) for each in events_between(before, after, 0)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (RUN, replace(RUN, inputs={"lr": "2"}), ("edited", "me", "lr 1 → 2")),
        (RUN, RUN.kept_as({"lr": "2"}, {}), ("kept", "me", "lr 1 → 2")),
        (RUN, replace(RUN, resources=Request(native=("--mem=9",))), ("edited", "me", "--mem=9")),
        (RUN, replace(RUN, code=Code("abc", "abc", ".")), ("new_code", "me", "code abc")),
        (RUN, RUN.dismiss(Status.CANCELLED, BY_THE_USER), ("cancelled", "me", "")),
        (RUN, RUN.dismiss(Status.CANCELLED, Fault(Reason.PRUNED, "x")), ("pruned", "sweep", "x")),
        (RUN, replace(RUN, pause=Pause(None, (), "me")), ("paused", "me", "")),
        (RUN, replace(RUN, hold=holds.Budget()), ("blocked", None, str(holds.Budget()))),
        (RUN, STALLED, ("failed", None, "no luck")),
        (FAILED, given_another_try(FAILED), ("retried", "me", "")),
        (FAILED, replace(FAILED, cleaned=True), ("cleaned", "me", "run 1")),
        (HALVING, replace(HALVING, script=ScriptRef("file", 9)), ("halved", "sweep", "batch to 4")),
        (RUN, FAILED, None),  # Its attempt tells of that.
        (RUN, SEEMS_CANCELLED, None),
        (SEEMS_CANCELLED, RUN, None),
        (replace(RUN, settings=None), replace(RUN, settings={"gpus": "1"}), None),
    ],
)
def test_a_change_of_a_run_is_one_event_or_none(old, new, expected):
    assert said(a_state([old]), a_state([new])) == ([expected] if expected else [])


def test_a_change_of_owner_is_a_take_over():
    state = a_state([RUN])
    assert said(state, replace(state, owner="you", uid=7)) == [("taken_over", "you", "from me")]


def test_a_pause_for_failures_is_by_sweep_and_says_why():
    state = a_state([RUN])
    paused = replace(state, pause=Pause(CRASH.fault, (1, 2)))
    assert said(state, paused) == [("paused", "sweep", "rows 1-2 failed alike: boom")]
    assert said(paused, replace(state, unpaused_at=5)) == [("resumed", "me", "")]
