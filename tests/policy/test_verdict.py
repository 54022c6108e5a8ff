import pytest

from orchestrator.model.attempt import REQUEUED, Fault, Progress, Reason
from orchestrator.model.script import Target
from orchestrator.policy.targets import Goal
from orchestrator.policy.verdict import Evidence, verdict

NOTHING, HALF, WHOLE = (
    Progress(),
    Progress(step=4, total_steps=10),
    Progress(step=10, total_steps=10),
)
ONE_SHORT = Progress(step=9, total_steps=10)
FROM_ZERO = Goal(counts_from_zero=True)
NOTICE = Fault(Reason.PREEMPTED)
MEGATRON = Target(10, "tracker", evaluated=True)
EVALUATED = Progress(step=8, total_steps=10, evaluated_last=True)


@pytest.mark.parametrize(
    ("evidence", "reason"),
    [
        (Evidence(0, NOTHING), None),
        (Evidence(0, NOTHING, stop=NOTICE), "preempted"),
        (Evidence(0, HALF), "unfinished"),
        (Evidence(0, Progress(total_steps=10)), "unfinished"),
        (Evidence(0, Progress(step=8, total_steps=10, finished=True)), None),
        (Evidence(0, WHOLE, stop=NOTICE), "preempted"),  # Its only evaluation may be to come.
        (Evidence(0, WHOLE, stop=NOTICE, stepped=False), "preempted"),
        (Evidence(0, WHOLE, stepped=False), None),
        (Evidence(0, Progress(step=10, total_steps=10, val_step=5), stop=NOTICE), "preempted"),
        (Evidence(0, Progress(step=10, total_steps=10, val_step=10), stop=NOTICE), None),
        (Evidence(0, ONE_SHORT), "unfinished"),
        (Evidence(0, ONE_SHORT, FROM_ZERO), None),
        (Evidence(0, ONE_SHORT, FROM_ZERO, stop=NOTICE), "preempted"),
        (Evidence(0, NOTHING, failed_program=Fault(Reason.ERROR)), "error"),
        (Evidence(0, HALF, failed_program=Fault(Reason.ERROR)), "error"),
        (Evidence(0, WHOLE, failed_program=Fault(Reason.ERROR)), None),
        (Evidence(0, NOTHING, standing_error=Fault(Reason.ERROR)), "error"),
        (Evidence(0, WHOLE, standing_error=Fault(Reason.ERROR)), None),
        (Evidence(0, NOTHING, logged=Fault(Reason.NETWORK)), None),  # It is noise at shutdown.
        (Evidence(0, NOTHING, work_left=Fault(Reason.ERROR)), "error"),
        (Evidence(0, WHOLE, wrong_start=Fault(Reason.WRONG_START), stop=NOTICE), "wrong_start"),
        (Evidence(0, Progress(step=4, interrupted_by="max_time")), "unfinished"),
        (Evidence(143, WHOLE, stop=NOTICE), "preempted"),
        (Evidence(1, WHOLE), "error"),
        (Evidence(0, WHOLE, logged=Fault(Reason.DIVERGED)), "diverged"),
        (Evidence(0, HALF, logged=Fault(Reason.OUT_OF_MEMORY)), "out_of_memory"),
        (Evidence(0, WHOLE, failed_training=Fault(Reason.ERROR)), "error"),
        (Evidence(1, HALF, logged=Fault(Reason.ERROR), stop=NOTICE), "preempted"),
        (Evidence(1, HALF, logged=Fault(Reason.NODE_FAILURE), stop=REQUEUED), "node_failure"),
        (Evidence(1, HALF, logged=Fault(Reason.NODE_FAILURE), stop=NOTICE), "preempted"),
        (Evidence(1, HALF, logged=Fault(Reason.ERROR), stop=REQUEUED), "preempted"),
        (Evidence(143, HALF, logged=Fault(Reason.GPU_FAULT), stop=Fault(Reason.HANG)), "gpu_fault"),
        (Evidence(137, HALF, logged=Fault(Reason.CANCELLED)), "error"),
        (Evidence(0, EVALUATED, Goal(MEGATRON, 10)), None),
        (Evidence(0, EVALUATED, Goal(MEGATRON, 8)), "unfinished"),
        (Evidence(0, WHOLE, Goal(MEGATRON, 10)), "unfinished"),
    ],
)
def test_done_means_that_the_target_was_reached(evidence, reason):
    fault = verdict(evidence)
    assert (fault.reason if fault else None) == reason
