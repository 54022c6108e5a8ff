import random
from statistics import fmean

import pytest
from msgspec.structs import replace

from orchestrator.model.attempt import Attempt, Progress
from orchestrator.model.curve import BriefCurve
from orchestrator.model.script import BranchPoint, Request
from orchestrator.model.state import Contest, Status
from orchestrator.policy.pruning import curves_needed, lead, prune
from orchestrator.policy.spend import spend
from tests.policy.real_curves import as_noisy_training, groups, until
from tests.policy.records import a_run, a_state


def replay(seen_as):
    """The winners that are stopped, and the share of steps saved, if a group's rows keep pace."""
    winners, saved = 0, []
    for number, group in enumerate(groups()):
        best = min(group, key=lambda lr: group[lr].val[-1][1])
        curves = {lr: seen_as(curve, f"{number} {lr}") for lr, curve in group.items()}
        total, stopped = curves[best].total_steps, {}
        for step, _ in curves[best].val or curves[best].train:
            live = [(lr, until(curve, step)) for lr, curve in curves.items() if lr not in stopped]
            rows = [(row(n, lr, 0, int(step), total)[0], c) for n, (lr, c) in enumerate(live)]
            stopped |= {live[n][0]: step for n in beaten(*rows)}
        winners += best in stopped
        saved.append(sum(1 - step / total for step in stopped.values()) / len(group))
    return winners, fmean(saved)


def test_on_real_curves_no_winner_is_stopped_and_over_a_quarter_of_the_steps_is_saved():
    winners, saved = replay(lambda curve, _: curve)
    assert winners == 0 and saved > 0.29


@pytest.mark.parametrize(
    ("noise", "memory", "saving"),
    [(0.003, 0, 0.25), (0.01, 0, 0.17), (0.03, 0, 0), (0.003, 0.7, 0.25)],
)
def test_noisy_training_losses_stop_no_winner(noise, memory, saving):
    winners, saved = replay(lambda curve, seed: as_noisy_training(curve, noise, seed, memory))
    assert winners == 0 and saved > saving


def row(idx, lr, level, step=50, total=100, group="", diverging=False, **more):
    progress = Progress(first_step=1, step=step, total_steps=total)
    attempt = Attempt(1, "t", "1_0", 0, 1, progress=progress, step_seconds=36, diverging=diverging)
    fields = {"status": Status.RUNNING, "contest": Contest(group, lr), "attempts": (attempt,)}
    curve = BriefCurve(total, val=[(s, level + 1 / s) for s in range(5, step + 1, 5)])
    return a_run(idx, Request(gpus=8), **fields | more), curve


def after_a_pass(*rows):
    state, curves = a_state(run for run, _ in rows), {run.key: curve for run, curve in rows}
    return prune(state, {key: curves[key] for key in curves_needed(state)}).runs.values()


def beaten(*rows):
    return {run.idx: run.beaten_by for run in after_a_pass(*rows) if run.pruned}


def test_only_a_higher_value_stops_a_row_and_the_rest_of_its_hours_count_as_saved():
    rows = row(0, 1, 3.2), row(1, 2, 3.0), row(2, 4, 3.5)
    assert beaten(*rows) == {0: 1}
    assert spend(after_a_pass(*rows)).saved == 4


def test_a_late_row_is_compared_with_the_recorded_curve_and_not_with_the_latest_loss():
    finished = row(1, 2, 3.0, step=100, status=Status.DONE)
    assert beaten(row(0, 1, 2.99, step=25), finished) == {}
    assert beaten(row(0, 1, 3.01, step=25), finished) == {0: 1}


@pytest.mark.parametrize(
    "loser",
    [
        {"step": 15},
        {"step": 95},
        {"total": 200},
        {"group": "other"},
        {"beaten_by": 1},
        {"contest": None},
        {"contest": Contest("", 1, trunk=True)},
    ],
    ids=str,
)
def test_a_row_that_is_early_late_unlike_retried_or_a_trunk_is_left_alone(loser):
    assert beaten(row(0, 1, 3.2, **loser), row(1, 2, 3.0)) == {}


def test_a_row_that_a_branch_waits_for_is_left_alone():
    branch = row(2, 1, 3, contest=None, awaits=("idx_0-run1",), branch=BranchPoint(0, 80, "", ""))
    assert beaten(row(0, 1, 3.2), row(1, 2, 3.0), branch) == {}


@pytest.mark.parametrize("rival", [{"status": Status.FAILED}, {"diverging": True}], ids=str)
def test_a_rival_that_failed_or_diverges_stops_nothing(rival):
    assert beaten(row(0, 1, 3.2), row(1, 2, 3.0, **rival)) == {}


def test_a_rival_whose_loss_blew_up_later_stops_nothing():
    run, curve = row(1, 2, 3.0, status=Status.DONE)
    assert beaten(row(0, 1, 3.2), (run, replace(curve, val=[*curve.val, (100, 7.0)]))) == {}


def test_every_seed_of_the_higher_value_must_lead():
    assert beaten(row(0, 1, 3.2), row(1, 2, 3.0), row(2, 2, 3.3)) == {}
    assert beaten(row(0, 1, 3.2), row(1, 2, 3.0), row(2, 2, 3.0, attempts=())) == {}
    assert beaten(row(0, 1, 3.2), row(1, 2, 3.0), row(2, 2, 3.1)) == {0: 1}


def test_the_seeds_of_a_value_are_stopped_together_and_a_lucky_one_saves_them_all():
    winners = row(2, 2, 3.0), row(3, 2, 3.1)
    assert beaten(row(0, 1, 3.2), row(1, 1, 3.3), *winners) == {0: 2, 1: 2}
    assert beaten(row(0, 1, 3.2), row(1, 1, 3.05), *winners) == {}
    first, *_ = after_a_pass(row(0, 1, 3.2), *winners)
    assert first.fault.message == (
        "beaten by rows 2-3, whose validation loss at step 50 was at most 3.12 against 3.22"
    )


@pytest.mark.parametrize(
    "seed",
    [
        {"attempts": (), "status": Status.WAITING},
        {"step": 15},
        {"step": 95},
        {"step": 100, "status": Status.DONE},
        {"beaten_by": 2},
        {"contest": Contest("", 1, trunk=True)},
    ],
    ids=str,
)
def test_a_seed_that_cannot_be_stopped_keeps_the_others_going(seed):
    assert beaten(row(0, 1, 3.2), row(1, 1, 3.3, **seed), row(2, 2, 3.0)) == {}


def test_a_seed_that_failed_counts_by_its_curve_and_stays_failed():
    assert beaten(row(0, 1, 3.2), row(1, 1, 3.3, status=Status.FAILED), row(2, 2, 3)) == {0: 2}
    assert beaten(row(0, 1, 3.2), row(1, 1, 2.9, status=Status.FAILED), row(2, 2, 3)) == {}


def test_a_rival_with_one_seed_that_blew_up_later_stops_nothing():
    run, curve = row(1, 2, 3.0, status=Status.DONE)
    blown = run, replace(curve, val=[*curve.val, (100, 7.0)])
    assert beaten(row(0, 1, 3.2), blown, row(2, 2, 3.0)) == {}


def test_in_a_large_group_the_rows_are_stopped_that_comparing_every_pair_would_stop():
    chance = random.Random(0)
    rows = [row(n, n, 3 + (n - 60) ** 2 / 1e4, chance.randrange(5, 89)) for n in range(1, 121)]
    expected = {
        run.idx
        for run, curve in rows
        if any(other.idx > run.idx and lead(curve, theirs) for other, theirs in rows)
    }
    assert len(expected) > 30 and beaten(*rows).keys() == expected
