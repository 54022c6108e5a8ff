import pytest

from orchestrator.model.attempt import STOPPED_BY_US, TIME_IS_UP, Attempt, Fault, Progress, Reason
from orchestrator.model.settings import RetryPolicy, Settings
from orchestrator.policy import stopping
from orchestrator.policy.attempts import RULES, objection_to_start, runner_requeues
from orchestrator.policy.stopping import SIGNALLED, SUPERSEDED, Activity, Method, Stop

POLICY = RetryPolicy(hang_after=10, startup=100, warn_before=60, stop_diverged=True)
PREEMPTED, DIVERGED = Fault(Reason.PREEMPTED), Fault(Reason.DIVERGED)
TRAINING, TRAINED = Progress(step=5, total_steps=10), Progress(step=10, total_steps=10)


def ended(reason):
    return Attempt(1, "token", "1_0", 0, 1, ended=True, fault=reason and Fault(reason, "why"))


def test_every_reason_has_a_rule():
    assert set(RULES) == set(Reason)


@pytest.mark.parametrize(
    ("attempts", "token", "permitted", "objection"),
    [
        ([], "token", True, None),
        ([], "token", False, "it was cancelled or given to a later job"),
        ([ended(None)], "later", True, "it is done"),
        ([ended(Reason.TIMEOUT)], "token", True, None),
        ([ended(Reason.ERROR)], "token", True, "it has failed: why"),
        ([ended(Reason.ERROR)], "later", True, None),
    ],
)
def test_a_job_starts_only_a_run_that_is_to_go_on(attempts, token, permitted, objection):
    assert objection_to_start(attempts, token, POLICY, permitted=permitted) == objection


@pytest.mark.parametrize(
    ("attempts", "settings", "may_requeue", "requeues"),
    [
        ([ended(Reason.TIMEOUT)], Settings(), True, True),
        ([ended(Reason.TIMEOUT)], Settings(), False, False),
        ([ended(Reason.TIMEOUT)] * 3, Settings(), True, False),
        ([ended(Reason.TIMEOUT)], Settings(budget_gpu_hours=9), True, False),
        ([ended(Reason.GPU_FAULT)], Settings(), True, False),
        ([ended(Reason.ERROR)], Settings(), True, False),
        ([ended(None)], Settings(), True, False),
    ],
)
def test_a_runner_requeues_only_what_needs_no_pass(attempts, settings, may_requeue, requeues):
    assert runner_requeues(attempts, settings, may_requeue=may_requeue) is requeues


@pytest.mark.parametrize(
    ("activity", "method"),
    [
        (Activity(Progress(), 101, 101), None),
        (Activity(Progress(), 101, 0, expects_steps=True), Method.END),
        (Activity(Progress(step=0), 11, 0), None),
        (Activity(TRAINING, 9, 9), None),
        (Activity(TRAINING, 11, 0), Method.END),
        (Activity(TRAINED, 999, 99), None),
        (Activity(TRAINED, 999, 101), Method.END),
        (Activity(TRAINING, 0, 0, divergence=DIVERGED), Method.KILL),
        (Activity(TRAINING, 0, 0, script_failed=True), None),
        (Activity(TRAINING, 0, 0, script_failed=True, nodes=2), Method.KILL),
    ],
)
def test_a_hang_is_ended_and_a_divergence_or_a_failed_node_is_killed(activity, method):
    stop = stopping.stop_for_log(activity, POLICY)
    assert (stop and stop.method) is method


@pytest.mark.parametrize(
    ("limit", "left", "cause", "silent", "stop"),
    [
        (3600, 100, None, False, Stop(Method.WARN, TIME_IS_UP, delay=40)),
        (3600, 60, None, False, Stop(Method.WARN, TIME_IS_UP)),
        (100, 60, None, False, Stop(Method.WARN, TIME_IS_UP, delay=40)),
        (3600, 999, PREEMPTED, False, Stop(Method.WARN, PREEMPTED)),
        (None, 999, None, True, Stop(Method.WARN, TIME_IS_UP)),
        (None, 999, None, False, None),
    ],
)
def test_the_trainer_is_warned_just_before_the_time_limit(limit, left, cause, silent, stop):
    assert stop == stopping.stop_for_time_limit(
        POLICY, time_limit=limit, time_left=left, backend_cause=cause, backend_silent=silent
    )


@pytest.mark.parametrize(
    ("runner", "backend", "permitted", "signalled", "why"),
    [
        (SUPERSEDED, PREEMPTED, False, True, SUPERSEDED),
        (TIME_IS_UP, PREEMPTED, False, True, STOPPED_BY_US),
        (TIME_IS_UP, PREEMPTED, True, True, PREEMPTED),
        (TIME_IS_UP, None, True, True, TIME_IS_UP),
        (None, None, True, True, SIGNALLED),
        (None, None, True, False, None),
    ],
)
def test_the_strongest_cause_of_a_stop_is_recorded(runner, backend, permitted, signalled, why):
    assert why == stopping.why_stopped(
        runner_cause=runner, backend_cause=backend, permitted=permitted, signalled=signalled
    )
