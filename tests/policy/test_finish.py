import pytest
from msgspec.structs import replace

from orchestrator.model.attempt import Progress
from orchestrator.model.holds import RowPaused
from orchestrator.model.script import Request
from orchestrator.model.state import Status
from orchestrator.policy.finish import Finish, Remaining
from tests.policy.records import a_run, an_attempt

HOURS = Request(gpus=2, seconds=4 * 3600)


def waiting(idx, **inputs):
    return replace(a_run(idx, HOURS), inputs=inputs)


def running(idx, step, total=100, **inputs):
    """It has taken a second for each step, up to the time 200."""
    attempt = an_attempt(None, ended=False, step_seconds=1.0, started=200.0 - step)
    attempt = replace(attempt, progress=Progress(first_step=0, step=step, total_steps=total))
    return replace(waiting(idx, **inputs), status=Status.RUNNING, attempts=(attempt,))


def done(idx, took=100, ended=100.0, **inputs):
    attempt = an_attempt(None, started=ended - took, updated=ended)
    return replace(waiting(idx, **inputs), status=Status.DONE, attempts=(attempt,))


def estimate(*runs):
    remaining = Remaining(runs)
    return remaining.gpu_hours, remaining.finish and remaining.finish.seconds


def test_the_hours_left_and_the_end_both_go_by_finished_rows_and_not_by_the_time_limit():
    remaining = Remaining([done(0), running(1, 90), running(2, 50), *map(waiting, (3, 4, 5))])
    assert remaining.finish == Finish(210, at_once=2, by_pace=2, by_finished=3, by_time_limit=0)
    assert remaining.gpu_hours == pytest.approx(2 * (10 + 50 + 300) / 3600)


def test_before_any_row_has_finished_those_that_wait_go_by_the_pace_of_the_others():
    assert estimate(running(0, 70, lr="1"), running(1, 70, lr="2"), waiting(2, lr="3"))[1] == 130


def test_a_time_limit_serves_only_for_a_small_part_such_as_a_stage():
    def stage(seconds):
        return a_run(0, Request(seconds=seconds), stage="eval", awaits=("idx_0-run1",))

    assert estimate(running(0, 100, 1000), stage(30))[1] == 930
    assert estimate(running(0, 100, 1000), stage(3600))[1] is None


@pytest.mark.parametrize(
    "runs",
    [
        [waiting(0)],
        [running(0, 2, 1000)],
        [done(0, width="64"), running(1, 80, width="64"), waiting(2, width="4096")],
        [done(0, 20, width="1"), running(1, 80, 500, width="2"), waiting(2, width="3")],
    ],
    ids=["only a time limit", "the first steps", "an untried value", "lengths that disagree"],
)
def test_there_is_no_estimate_on_poor_evidence(runs):
    assert estimate(*runs) == (None, None)


def test_another_seed_takes_as_long():
    assert estimate(running(0, 80, seed="1"), waiting(1, seed="2"))[1] == 120


def test_there_is_no_end_while_the_first_jobs_are_still_starting():
    assert estimate(running(0, 10), *map(waiting, range(1, 16)))[1] is None


def test_a_place_that_has_only_just_come_free_still_counts():
    runs = [done(0, ended=195.0), running(1, 90), *map(waiting, (2, 3))]
    assert Remaining(runs).finish.at_once == 2


def test_the_end_says_how_many_rows_it_leaves_out():
    assert Remaining([running(0, 80), replace(waiting(1), hold=RowPaused())]).finish.left_out == 1
