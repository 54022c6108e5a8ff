from msgspec.structs import replace

from orchestrator.model.attempt import Progress
from orchestrator.model.script import Request
from orchestrator.model.state import Status
from orchestrator.policy.finish import Finish, finish
from tests.policy.records import a_run, an_attempt


def running(idx, seconds_left):
    attempt = an_attempt(None, ended=False, step_seconds=1.0)
    attempt = replace(attempt, progress=Progress(step=0, total_steps=seconds_left))
    return a_run(idx, status=Status.RUNNING, attempts=(attempt,))


def test_rows_that_wait_take_as_long_as_finished_ones_in_the_places_that_come_free():
    done = a_run(0, status=Status.DONE, attempts=(an_attempt(None),))  # It took 100 s.
    runs = [done, running(1, 10), running(2, 50), *map(a_run, (3, 4, 5))]
    assert finish(runs) == Finish(210, at_once=2, by_pace=2, by_finished=3, by_time_limit=0)


def test_a_stage_begins_when_its_row_ends_and_takes_its_time_limit():
    stage = a_run(1, Request(seconds=30), stage="eval", awaits=("idx_1-run1",))
    assert finish([running(0, 10), running(1, 50), stage]).seconds == 80


def test_there_is_no_estimate_with_nothing_running_or_a_row_of_unknown_length():
    assert finish([a_run(0, Request(seconds=30))]) is None
    assert finish([running(0, 10), a_run(1)]) is None
