"""Moments that are too brief to catch on the real cluster."""

import pytest

from orchestrator.backends.kubernetes.objects import Job, Pod, PodSpec
from orchestrator.backends.kubernetes.states import row_listing
from orchestrator.model.attempt import NO_OUTCOME, Attempt, Progress
from orchestrator.model.script import Request, ScriptRef
from orchestrator.model.site import Phase
from orchestrator.model.state import Job as RunsJob
from orchestrator.model.state import Run
from orchestrator.policy.settle import absorb


@pytest.mark.parametrize(("has_begun", "phase"), [(True, Phase.RUNNING), (False, Phase.PENDING)])
def test_a_pod_that_its_kubelet_has_yet_to_report_runs_if_its_runner_has_begun(has_begun, phase):
    pods = [Pod(spec=PodSpec("node1"))]
    assert row_listing("job", Job(), pods, lambda _: None, lambda: has_begun).phase is phase


@pytest.mark.parametrize(("token", "goes_on"), [("first", True), ("second", False)])
def test_an_attempt_that_was_taken_for_requeued_goes_on_if_it_writes_and_its_job_is_wanted(
    token, goes_on
):
    closed = Attempt(1, "first", "job", 0, 0, requeued=True).closed(NO_OUTCOME)
    job = RunsJob(token, 0, 0)
    run = Run(0, 1, "", {}, ScriptRef("", 0), "", Request(), job=job, attempts=(closed,))
    written = Attempt(1, "first", "job", 0, 5, progress=Progress(step=7))
    assert absorb(run, [written]).attempts == (written if goes_on else closed,)
