"""What counts when a runner's file is read after a pass has settled its attempt."""

import pytest
from msgspec.structs import replace

from orchestrator.model.attempt import NO_OUTCOME, Attempt, Fault, Reason
from orchestrator.model.script import Request, ScriptRef
from orchestrator.model.settings import RetryPolicy
from orchestrator.model.state import Run, Status
from orchestrator.policy.settle import take_late_outcome

RUN = Run(0, 1, "", {}, ScriptRef("", 0), "", Request(), job_id="7")
WRITTEN = Attempt(1, "token", "7", 0, 9, fault=Fault(Reason.CANCELLED), ended=True)


@pytest.mark.parametrize(
    ("settled_as", "status"),
    [
        (Fault(Reason.UNFINISHED, "the job that it shared with other rows ended"), Status.WAITING),
        (Fault(Reason.NODE_FAILURE, "Slurm says NODE_FAIL"), Status.WAITING),
        (NO_OUTCOME, Status.CANCELLED),
    ],
)
def test_a_runners_guess_of_a_cancel_outranks_only_a_pass_that_knew_no_cause(settled_as, status):
    run = replace(RUN, attempts=(replace(WRITTEN, fault=settled_as),), false_starts=1)
    assert take_late_outcome(run, [WRITTEN], RetryPolicy()).status is status
