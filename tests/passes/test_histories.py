"""The design's promises, through generated histories of everything that can go wrong."""

import random
from collections import Counter

import pytest

from orchestrator.model.state import Status
from tests.passes.world import World


def check_promises(world):
    live = Counter(job.idx for job in world.jobs if job.live)
    assert max(live.values(), default=0) <= 1, "a row has two live jobs"
    for run in world.state.runs.values():
        assert run.status is not Status.DONE or run.idx in world.finished, "wrongly done"
        assert run.status is not Status.FAILED or run.idx in world.broken, "wrongly failed"
        assert run.status is not Status.CANCELLED or run.idx in world.maybe_cancelled


@pytest.mark.parametrize("hundred", range(15))
def test_every_row_ends_once_and_as_it_should(hundred):
    for seed in range(100 * hundred, 100 * hundred + 100):
        print("seed", seed)
        world = World(random.Random(seed))
        for tick in range(2000):
            world.calm = tick > 60
            world.tick()
            check_promises(world)
            if not any(run.active for run in world.state.runs.values()):
                break
        for run in world.state.runs.values():
            assert not run.active, "a row was lost"
            if run.idx not in world.maybe_cancelled:
                assert run.status is (Status.FAILED if run.idx in world.broken else Status.DONE)
