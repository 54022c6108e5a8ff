import pytest
from msgspec.structs import replace

from orchestrator.model.attempt import Attempt, Fault, Progress, Reason
from orchestrator.model.script import Script
from orchestrator.policy.starts import start_of, wrong_start

CLAIMED = Attempt(1, "token", "7", 0, 0, script_started=False)
RESUMED = Progress(first_step=4, step=8, train_loss=2, first_gaps=(1, 1, 1, 1))


@pytest.mark.parametrize(
    ("earlier", "is_wrong"),
    [
        (CLAIMED, False),
        (CLAIMED.closed(Fault(Reason.NODE_FAILURE)), False),
        (replace(CLAIMED, ended=True, fault=Fault(Reason.PREEMPTED)), True),
    ],
)
def test_a_run_may_resume_what_an_attempt_saved_that_was_killed_before_it_recorded_anything(
    earlier, is_wrong
):
    start = start_of(Script("", first_step=0), None, [earlier])
    assert bool(wrong_start(RESUMED, start, ended=True)) is is_wrong
