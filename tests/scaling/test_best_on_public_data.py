"""The figures that docs/reference/best.md gives, on 940 real runs over learning rate and batch."""

import numpy as np
import pandas as pd
import pytest

from orchestrator.scaling import best
from orchestrator.scaling.bracketing import next_settings
from tests.public_data import public

OVER = ["lr", "batch_size"]


@pytest.fixture(scope="module")
def runs():
    return pd.read_csv(public("tables/lr_grid.csv"))


def nearest_loss(group, settings):
    distance = sum(np.log(group[name] / settings[name]) ** 2 for name in OVER)
    return group.val_loss[distance.idxmin()]


def regrets_when_left_out(runs, whole_size):
    regrets, inside = [], []
    for (params, tokens), group in runs.groupby(["params", "tokens"]):
        others = runs[runs.params != params] if whole_size else runs.drop(group.index)
        found = best(others, over=OVER).at(params, tokens)
        loss = nearest_loss(group, {name: each.value for name, each in found.items()})
        regrets.append(100 * (loss / group.val_loss.min() - 1))
        winner = group.loc[group.val_loss.idxmin()]
        inside += [each.low <= winner[name] <= each.high for name, each in found.items()]
    return np.array(regrets), sum(inside)


def extended_from(group, starts):
    """The regret in percent, and the runs made. A new row gets its nearest real run's loss."""
    rows, new = [], [dict(zip(OVER, start, strict=True)) for start in starts]
    while new:
        rows += [settings | {"val_loss": nearest_loss(group, settings)} for settings in new]
        [found] = best(pd.DataFrame(rows), over=OVER).groups
        new = next_settings(found)
    return 100 * (found.loss / group.val_loss.min() - 1), len(rows)


@pytest.mark.parametrize("whole_size", [True, False])
def test_the_settings_for_a_size_that_was_left_out_give_up_little(runs, whole_size):
    regrets, inside = regrets_when_left_out(runs, whole_size)
    assert regrets.mean() <= 0.15 and regrets.max() <= 0.3
    assert inside >= 13  # Of 16.


# Which of a group's rates, from its lowest, and which batches.
STARTS = [((0, 1), (128, 256)), ((0, 2), (64, 128)), ((0, 1), (256, 512)), ((0, 1, 2, 3), (256,))]


def extensions(runs, places, batches):
    return [
        extended_from(group, [(sorted(set(group.lr))[p], b) for p in places for b in batches])
        for _, group in runs.groupby(["params", "tokens"])
    ]


@pytest.mark.parametrize(("places", "batches"), STARTS)
def test_extending_from_four_runs_with_too_low_a_rate_finds_the_best(runs, places, batches):
    regrets, made = zip(*extensions(runs, places, batches), strict=True)
    assert max(regrets) <= 0.2 and max(made) <= 30
