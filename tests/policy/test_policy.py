import pytest
from msgspec.structs import replace

from orchestrator.backends.slurm.states import listing
from orchestrator.model.attempt import Fault, Progress, Reason
from orchestrator.model.script import Request
from orchestrator.model.settings import RetryPolicy
from orchestrator.model.site import Listing, Phase, Snapshot
from orchestrator.model.state import Job, Status
from orchestrator.policy.admit import Submit
from orchestrator.policy.attempts import after, restarted
from orchestrator.policy.decision import Exclude, Notify, assess, respond
from orchestrator.policy.keeper import next_delay, work_remains
from orchestrator.policy.nodes import EXCLUDED_FOR, bad_nodes, excluded_for
from orchestrator.policy.pauses import pause_for
from orchestrator.policy.spend import spend
from tests.policy.records import SITE, a_run, a_state, an_attempt

POLICY = RetryPolicy(max_stalls=3)
BUSY_QUEUE = Snapshot(other_jobs=1)


def decide(state, snapshot, outcomes, now):
    return respond(assess(state, snapshot, outcomes, now), snapshot, now)


def status_after(*attempts):
    return after(attempts, POLICY)[0]


def through(state, snapshot, outcomes, times):
    """The statuses of row 0 after a pass at each time, and every action."""
    statuses, actions = [], []
    for now in times:
        decision = decide(state, snapshot, outcomes(now), now)
        state, actions = decision.state, actions + decision.actions
        statuses.append(str(state.runs["idx_0-run1"].status))
    return statuses, actions


def with_a_job():
    return a_state([a_run(0, status=Status.RUNNING, job=Job("token", 0, 0, id="1_0"))])


def test_twenty_preemptions_that_each_resume_later_cost_nothing():
    attempts = [an_attempt(Reason.PREEMPTED, first=10 * n) for n in range(20)]
    assert status_after(*attempts) is Status.WAITING


def test_attempts_that_resume_no_later_fail_the_row_with_the_reason():
    attempts = [an_attempt(Reason.PREEMPTED, first=10, last=10 * n) for n in range(2, 6)]
    assert status_after(*attempts[:3]) is Status.WAITING
    status, fault = after(attempts, POLICY)
    assert (status, fault.reason) == (Status.FAILED, Reason.PREEMPTED)


def test_progress_that_lasts_gives_the_retries_back():
    firsts = [1, 1, 1, 50, 50, 50]
    assert status_after(*(an_attempt(Reason.HANG, first) for first in firsts)) is Status.WAITING


def test_preemption_before_the_first_step_is_not_the_rows_fault():
    assert status_after(*[an_attempt(Reason.PREEMPTED)] * 50) is Status.WAITING


@pytest.mark.parametrize("reason", [Reason.OUT_OF_MEMORY, Reason.DIVERGED, Reason.ERROR])
def test_some_failures_are_left_to_a_person(reason):
    assert status_after(an_attempt(reason, first=5)) is Status.FAILED


def test_only_a_return_to_the_beginning_is_a_restart():
    first = an_attempt(Reason.TIMEOUT, first=1, last=500)
    assert restarted([first, an_attempt(None, first=1)])
    assert not restarted([first, an_attempt(None, first=401)])


def test_an_outcome_that_is_a_minute_late_fails_and_resubmits_nothing():
    snapshot = Snapshot({("token", 0): Listing("1", Phase.ENDED)})
    going, done = an_attempt(None, ended=False), an_attempt(None)
    statuses, actions = through(
        with_a_job(),
        snapshot,
        lambda now: {"idx_0-run1": [done if now > 290 else going]},
        [200, 260, 300],
    )
    assert (statuses, actions) == (["unknown", "unknown", "done"], [])


def test_a_job_that_vanishes_before_it_starts_counts_as_cancelled():
    assert through(with_a_job(), BUSY_QUEUE, lambda _: {}, [200, 900]) == (["cancelled"] * 2, [])


def test_a_job_that_started_and_left_no_outcome_continues_once_it_has_long_been_absent():
    outcomes = {"idx_0-run1": [an_attempt(None, first=1, ended=False)]}
    statuses, actions = through(with_a_job(), BUSY_QUEUE, lambda _: outcomes, [400, 460, 530])
    assert statuses == ["unknown", "unknown", "waiting"]
    assert [type(action) for action in actions] == [Submit]


def test_a_row_whose_job_is_still_listed_is_not_resubmitted_whatever_its_outcome():
    snapshot = Snapshot({("token", 0): Listing("1", Phase.ENDING)})
    outcomes = {"idx_0-run1": [an_attempt(Reason.PREEMPTED)]}
    assert through(with_a_job(), snapshot, lambda _: outcomes, [200, 9000])[1] == []


def failed_on(idx, *nodes):
    attempt = an_attempt(Reason.GPU_FAULT, nodes=nodes)
    return a_run(idx, status=Status.DONE, attempts=(attempt,))


def test_a_node_is_excluded_for_several_rows_and_for_a_time():
    state = a_state([failed_on(0, "a", "b"), failed_on(1, "a")])
    assert bad_nodes(state, 300) == ["a"]
    assert bad_nodes(state, 300 + EXCLUDED_FOR) == []


def rows_that_fail(message, *histories):
    """A row for each history, such as "ab c": an attempt on the nodes a and b, then one on c."""
    failed = replace(an_attempt(Reason.GPU_FAULT), fault=Fault(Reason.GPU_FAULT, message))
    return a_state(
        [
            a_run(idx, attempts=tuple(replace(failed, nodes=tuple(on)) for on in history.split()))
            for idx, history in enumerate(histories)
        ]
    )


@pytest.mark.parametrize(
    "message",
    [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "CUDA error: misaligned address",
        "CUDA error: an illegal instruction was encountered",
        "CUDA error: unspecified launch failure",
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasGemmEx",
    ],
)
def test_a_kernel_error_counts_against_a_node_only_until_it_follows_the_row(message):
    assert bad_nodes(rows_that_fail(message, "a b", "b a", "a c"), 300) == []
    assert bad_nodes(rows_that_fail(message, "a", "a a", "a b"), 300) == ["a"]
    assert bad_nodes(rows_that_fail(message, "ab ac", "ac ab"), 300) == ["a"]


def test_a_hardware_error_counts_against_every_node_that_had_it():
    state = rows_that_fail("CUDA error: uncorrectable ECC error encountered", "a b", "b a")
    assert bad_nodes(state, 300) == ["a", "b"]


def test_only_real_nodes_are_excluded_and_never_so_many_that_a_row_cannot_run():
    bad = ["a", "(null)", "b", "c"]
    excluded = [excluded_for(Request(nodes=nodes), bad, SITE) for nodes in (1, 3, 4)]
    assert excluded == [("a", "b"), ("a",), ()]


def test_pending_jobs_are_kept_off_a_bad_node_and_let_back_on():
    pending = a_run(2, Request(native=("--exclude=d",)), job=Job("token", 2, 0, id="7_2"))
    snapshot = Snapshot({("token", 2): Listing("7_2", Phase.PENDING)})
    first = decide(a_state([failed_on(0, "a"), failed_on(1, "a"), pending]), snapshot, {}, 300)
    assert first.actions == [Exclude(("7_2",), pending.resources, ("a",))]
    assert decide(first.state, snapshot, {}, 400).actions == []
    let_back = decide(first.state, snapshot, {}, 2 * EXCLUDED_FOR)
    assert let_back.actions == [Exclude(("7_2",), pending.resources, ())]


def failures(*messages):
    attempts = [an_attempt(Reason.ERROR, message=message) for message in messages]
    return [
        a_run(i, status=Status.FAILED, fault=a.fault, attempts=(a,)) for i, a in enumerate(attempts)
    ]


def test_failures_pause_a_sweep_only_if_they_are_alike_and_nothing_works():
    alike = failures(*(f"no file /data/shard{n}.bin" for n in range(5)))
    working = a_run(9, status=Status.RUNNING, attempts=(an_attempt(None, first=3, ended=False),))
    assert pause_for(a_state(alike)).rows == (0, 1, 2, 3, 4)
    assert pause_for(a_state(alike[:4])) is None
    assert pause_for(a_state([*alike, working])) is None
    assert pause_for(a_state(failures(*["no file"] * 4, "bad flag"))) is None


def test_attempts_whose_steps_go_backwards_stall_like_any_others():
    attempts = [an_attempt(Reason.NETWORK, first=100, last=10)] * 4
    assert after(attempts, POLICY)[0] is Status.FAILED


def test_each_piece_of_news_is_told_once():
    state = a_state([*failures("boom"), a_run(1)], notify="true")
    first = decide(state, Snapshot(error="down"), {}, 0)
    assert first.actions == [Notify("attention", "row 0 failed (error): boom")]
    assert decide(first.state, Snapshot(error="down"), {}, 1).actions == []


def test_a_job_that_can_never_start_is_news_once_whichever_word_slurm_has_for_it():
    queued = a_run(0, status=Status.QUEUED, job=Job("token", 0, 0, "1"))
    state, told = a_state([queued], notify="true"), []
    for word in ("PartitionTimeLimit", "PartitionConfig", "PartitionTimeLimit"):
        snapshot = Snapshot({("token", 0): listing("1", "PENDING", word, 0)})
        decision = decide(state, snapshot, {}, 0)
        state, told = decision.state, told + decision.actions
    assert [notice.event for notice in told] == ["attention"]


def test_hours_are_spent_and_lost():
    lost_half = an_attempt(Reason.PREEMPTED, first=0, last=100, started=0, updated=3600, gpus=2)
    going = an_attempt(None, started=3600, updated=7200, gpus=2, ended=False, step_seconds=36.0)
    going = replace(going, progress=Progress(first_step=50, step=150, total_steps=450))
    running = a_run(0, Request(gpus=2), status=Status.RUNNING, attempts=(lost_half, going))
    found = spend([running, a_run(1, Request(gpus=8, seconds=3600))])
    assert (found.spent, found.lost) == (4, 1)


def test_an_idle_keeper_backs_off_and_one_without_work_ends():
    assert [next_delay(with_a_job(), idle) for idle in (0, 1, 2, 99)] == [300, 600, 1200, 1200]
    assert not work_remains(a_state(failures("boom")), 0)


def test_an_attempt_that_went_much_further_gets_to_show_that_it_lasts():
    brief, long = an_attempt(Reason.PREEMPTED, 1, 20), an_attempt(Reason.TIMEOUT, 1, 90_000)
    assert status_after(brief, brief, brief, long) is Status.WAITING
    assert status_after(brief, brief, brief, long, long) is Status.FAILED


def ended_job(run, **listing):
    return Snapshot({(run.job.token, run.job.task): Listing("1", Phase.ENDED, **listing)})


def test_a_job_that_cannot_start_is_tried_again_ever_later_and_then_given_up():
    state, now, waits = a_state([a_run(0)], max_stalls=1), 1000, []
    for number in range(4):
        sent = state.runs["idx_0-run1"].becomes(Status.QUEUED)
        run = replace(sent, job=Job(f"t{number}", 0, now, "1"))
        state, snapshot, began = state.with_runs([run]), ended_job(run, exit_code=75), now
        while (state := assess(state, snapshot, {}, now)).jobs:
            assert "may be full" in state.runs["idx_0-run1"].note
            now += 1
        waits.append(now - began)
    assert waits == [5, 10, 20, 0]
    assert state.runs["idx_0-run1"].status is Status.FAILED


def test_a_job_that_cannot_start_after_an_unrecorded_requeue_is_tried_again():
    cut_off = an_attempt(None, 1, 9, ended=False)
    run = a_run(0, status=Status.RUNNING, job=Job("token", 0, 0, "1"), attempts=(cut_off,))
    run = assess(a_state([run]), ended_job(run, exit_code=75), {}, 1000).runs["idx_0-run1"]
    assert (run.status, run.attempts[-1].fault.reason) == (Status.WAITING, Reason.PREEMPTED)


@pytest.mark.parametrize(
    "last",
    [None, an_attempt(None, 1, 9, ended=False), an_attempt(Reason.CANCELLED, 1, 9)],
    ids=["its first start", "after an unrecorded requeue", "after a requeue taken for a cancel"],
)
def test_a_job_that_slurm_could_not_launch_is_tried_again_and_blames_no_node(last):
    run = a_run(0, job=Job("token", 0, 0, "1"), attempts=(last,) if last else ())
    failed = listing("1", "FAILED", "RaisedSignal:53(Real-time signal 19)", 1000, "0:53")
    run = assess(a_state([run]), Snapshot({("token", 0): failed}), {}, 1000).runs["idx_0-run1"]
    faults = filter(None, [run.fault, *(attempt.fault for attempt in run.attempts)])
    assert run.status is Status.WAITING
    assert {fault.reason for fault in faults} - {Reason.PREEMPTED} == {Reason.UNFINISHED}


def test_an_outcome_that_was_never_written_names_the_disk_and_blames_no_node():
    running = an_attempt(None, 1, 9, ended=False, nodes=("a",))
    run = a_run(0, job=Job("token", 0, 0, "1"), attempts=(running,))
    run = assess(a_state([run]), ended_job(run, exit_code=74), {}, 1000).runs["idx_0-run1"]
    assert (run.status, run.attempts[-1].fault.reason) == (Status.WAITING, Reason.UNFINISHED)
    assert "disk" in run.attempts[-1].fault.message


@pytest.mark.parametrize("known", [0, 1], ids=["no claim was seen", "its end was inferred"])
@pytest.mark.parametrize(("reason", "status"), [(None, "done"), (Reason.PREEMPTED, "waiting")])
def test_an_outcome_that_appears_after_the_row_was_given_up_is_taken(known, reason, status):
    inferred = an_attempt(Reason.NODE_FAILURE, 1, 4, inferred=True)
    run = a_run(0, status=Status.FAILED, job_id="1_0", attempts=(inferred,) * known)
    assert run.lacks_outcome
    state = assess(a_state([run]), Snapshot(), {run.key: [an_attempt(reason, 1, 9)]}, 5000)
    assert state.runs[run.key].status == status
    assert not state.runs[run.key].lacks_outcome


def test_where_the_site_hides_the_jobs_the_files_speak():
    runs = [a_run(idx, status=Status.QUEUED, job=Job("token", idx, 0, "1")) for idx in range(3)]
    found = {runs[0].key: [an_attempt(None, 1, 9)], runs[1].key: [an_attempt(None, 1, ended=False)]}
    state = assess(a_state(runs), Snapshot(hidden=True), found, 210)
    assert [run.status for run in state.runs.values()] == ["done", "running", "queued"]
