from msgspec.structs import replace

from orchestrator.model.script import BranchPoint, Request, ScriptRef
from orchestrator.model.state import Job, Run, Status
from orchestrator.policy.cleaning import Needs, finished, idle_pins, superseded, with_followers

OLD = Run(0, 1, "old", {}, ScriptRef("", 0), "", Request(), Status.DONE)
NEW = replace(OLD, number=2)
BRANCH = replace(OLD, idx=1, awaits=(OLD.key,), branch=BranchPoint(0, 5, "old", "pin"))


def given(*runs, current=(NEW,), pins=()):
    keys = [run.key for run in current]
    return {run.key: run for run in runs}, Needs(keys, (), (), {run.key: () for run in runs}, pins)


def test_a_superseded_run_stays_while_its_job_is_leaving_or_a_live_run_follows_it():
    leaving = replace(OLD, status=Status.CANCELLED, job=Job("t", 0, 0, dismissed=True))
    assert superseded(*given(leaving, NEW)) == []
    assert superseded(*given(OLD, NEW, replace(BRANCH, status=Status.RUNNING))) == []
    assert superseded(*given(OLD, NEW, BRANCH)) == [OLD, BRANCH]
    assert with_followers([OLD.key], [OLD, BRANCH]) == {OLD.key, BRANCH.key}


def test_a_waiting_branch_needs_its_parents_checkpoints_until_its_pin_is_on_the_disk():
    seen = replace(BRANCH, status=Status.WAITING, branch=replace(BRANCH.branch, pinned=5))
    assert finished(*given(OLD, seen, current=[OLD, seen])) == []
    pinned = given(OLD, seen, current=[OLD, seen], pins=["pin"])
    assert (finished(*pinned), idle_pins(*pinned)) == ([OLD], {})
