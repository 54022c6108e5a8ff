"""The design's promises, through generated histories of everything that can go wrong."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from orchestrator.model.state import Status
from orchestrator.policy.keeper import work_remains
from tests.passes.packed_world import PackedWorld
from tests.passes.world import World


def check_promises(world):
    live = Counter(job.key for job in world.jobs if job.live)
    assert max(live.values(), default=0) <= 1, "a row has two live jobs"
    for run in world.state.runs.values():
        assert run.status is not Status.DONE or run.key in world.finished, "wrongly done"
        assert run.status is not Status.FAILED or run.key in world.broken, "wrongly failed"
        assert run.status is not Status.CANCELLED or run.key in world.maybe_cancelled


@pytest.mark.parametrize(
    "hundred", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 10))]
)
@pytest.mark.parametrize("kind", [World, PackedWorld])
def test_every_row_ends_once_and_as_it_should(kind, hundred):
    for seed in range(100 * hundred, 100 * hundred + 100):
        print("seed", seed)
        world = kind(random.Random(seed))
        for tick in range(2000):
            world.calm = tick > 60
            world.tick()
            check_promises(world)
            if world.calm and not work_remains(replace(world.state, unwritten_since=None), 0):
                break
        for run in world.state.runs.values():
            if run.blocked and not run.job:
                awaited = [world.state.runs[key] for key in run.awaits]
                assert any(each.status is not Status.DONE for each in awaited), "blocked by nothing"
                assert not world.is_ready(run) or world.maybe_cancelled
                continue
            assert not run.active, "a run was lost, or waits without saying so"
            if run.key not in world.maybe_cancelled:
                assert run.status is (Status.FAILED if run.key in world.broken else Status.DONE)
