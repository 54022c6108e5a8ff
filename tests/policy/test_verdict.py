import pytest

from orchestrator.model.attempt import REQUEUED, Fault, Progress, Reason
from orchestrator.model.script import Target
from orchestrator.policy.verdict import Evidence, verdict

NOTHING, HALF, WHOLE = (
    Progress(),
    Progress(step=4, total_steps=10),
    Progress(step=10, total_steps=10),
)
ONE_SHORT = Progress(step=9, total_steps=10)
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
        (Evidence(0, WHOLE, stop=NOTICE), None),
        (Evidence(0, WHOLE, stop=NOTICE, stepped=False), "preempted"),
        (Evidence(0, WHOLE, stepped=False), None),
        (Evidence(0, Progress(step=10, total_steps=10, val_step=5), stop=NOTICE), "preempted"),
        (Evidence(0, Progress(step=10, total_steps=10, val_step=10), stop=NOTICE), None),
        (Evidence(0, ONE_SHORT), "unfinished"),
        (Evidence(0, ONE_SHORT, counts_from_zero=True), None),
        (Evidence(0, ONE_SHORT, counts_from_zero=True, stop=NOTICE), "preempted"),
        (Evidence(0, NOTHING, suspicion=Fault(Reason.ERROR)), "error"),
        (Evidence(0, HALF, suspicion=Fault(Reason.ERROR)), "error"),
        (Evidence(0, WHOLE, suspicion=Fault(Reason.ERROR)), None),
        (Evidence(143, WHOLE, stop=NOTICE), "preempted"),
        (Evidence(1, WHOLE), "error"),
        (Evidence(0, WHOLE, logged=Fault(Reason.DIVERGED)), "diverged"),
        (Evidence(0, HALF, logged=Fault(Reason.OUT_OF_MEMORY)), "out_of_memory"),
        (Evidence(0, NOTHING, failed_step=Fault(Reason.ERROR)), "error"),
        (Evidence(1, HALF, logged=Fault(Reason.ERROR), stop=NOTICE), "preempted"),
        (Evidence(1, HALF, logged=Fault(Reason.NODE_FAILURE), stop=REQUEUED), "node_failure"),
        (Evidence(1, HALF, logged=Fault(Reason.NODE_FAILURE), stop=NOTICE), "preempted"),
        (Evidence(1, HALF, logged=Fault(Reason.ERROR), stop=REQUEUED), "preempted"),
        (Evidence(143, HALF, logged=Fault(Reason.GPU_FAULT), stop=Fault(Reason.HANG)), "gpu_fault"),
        (Evidence(137, HALF, logged=Fault(Reason.CANCELLED)), "error"),
        (Evidence(0, EVALUATED, target=MEGATRON, tracked_step=10), None),
        (Evidence(0, EVALUATED, target=MEGATRON, tracked_step=8), "unfinished"),
        (Evidence(0, WHOLE, target=MEGATRON, tracked_step=10), "unfinished"),
    ],
)
def test_done_means_that_the_target_was_reached(evidence, reason):
    fault = verdict(evidence)
    assert (fault.reason if fault else None) == reason
