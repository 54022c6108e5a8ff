"""Unlike rows are never pooled unasked, in a table as wide and as untidy as people keep them."""

import itertools
import json
import random

import pandas as pd
import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from orchestrator.scaling import best, fit
from tests.scaling.synthetic import TRUTH

SIZES, LENGTHS = (2e7, 8e7, 3e8, 1e9), (4e8, 2e9, 8e9)


def untidy(frame):
    """With sixty columns that make no run unlike another."""
    chance, rows = random.Random(0), range(len(frame))
    size = frame.params.rank(method="dense").astype(int)
    more = {
        "name": [f"run-{n}" for n in rows],
        "model": "gpt-" + size.astype(str),
        "layers": 4 * size,
        "gpus": 8 * (1 + size // 3),
        "recompute": size > 2,
        "owner": [chance.choice(["ana", "bo"]) for _ in rows],
        "cluster": [chance.choice(["east", "west"]) for _ in rows],
        "remarks": [chance.choice(["", "", "slow node", "rerun"]) for _ in rows],
        "misc": [chance.choice([None] * 20 + ["see thread"]) for _ in rows],
        "runtime": [chance.randrange(3) for _ in rows],
        "state": "Finished",
    }
    more |= {f"task{n}": [round(chance.random(), 2) for _ in rows] for n in range(49)}
    return pd.concat([frame, pd.DataFrame(more)], axis="columns")


def runs(**columns):
    frame = pd.DataFrame(itertools.product(SIZES, LENGTHS), columns=["params", "tokens"])
    return frame.assign(val_loss=TRUTH.loss(frame.params, frame.tokens), **columns)


def test_what_makes_no_difference_needs_no_key():
    found = fit(untidy(runs(lr=lambda f: 1 / f.params)), resamples=4)
    assert len(found.runs) == 12 and found.law.alpha == pytest.approx(TRUTH.alpha, abs=1e-3)


@pytest.mark.parametrize(
    ("column", "usual", "other"),
    [
        ("dataset", "c4", "code"),
        ("data_path", "/d/c4", "/d/code"),
        ("tokenizer", "gpt2", None),
        ("vocab_size", 32000, 50304),
        ("activation", "gelu", "swiglu"),
        ("tied", True, False),
        ("command", "train --data c4 --n 1", "train --data code --n 2"),
    ],
)
def test_a_largest_size_of_another_kind_is_refused_until_it_is_pooled(column, usual, other):
    frame = untidy(runs(**{column: [usual] * 9 + [other] * 3}))
    with pytest.raises(InputError, match=f"differ in `{column}`.*--pool {column}"):
        fit(frame, resamples=4)
    assert len(fit(frame, pool=column, resamples=4).runs) == 12


def test_kinds_with_enough_runs_each_get_their_law_and_other_data_is_never_explained_away():
    c4, code = runs(dataset="c4", opt="adam"), runs(dataset="code", opt="muon")
    frame = pd.concat([c4, code.assign(val_loss=code.val_loss - 1)], ignore_index=True)
    found = fit(untidy(frame), resamples=4)
    assert [float(each.law.E) for each in found.groups.values()] == pytest.approx(
        [TRUTH.E, TRUTH.E - 1], abs=0.01
    )
    with pytest.raises(InputError, match="differ in `dataset`"):
        fit(frame, by="opt", resamples=4)


def test_a_training_loss_is_not_joined_to_a_validation_loss():
    with pytest.raises(InputError, match="training loss and a validation loss"):
        fit([runs(), runs().rename(columns={"val_loss": "train_loss"})], resamples=4)


def grid(**more):
    axes = {"params": SIZES[:2], "lr": (0.1, 0.2, 0.4), "seed": (0, 1), **more}
    frame = pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))
    return frame.assign(val_loss=3 + (frame.lr - 0.2) ** 2, min_lr=frame.lr / 10)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"dataset": ("c4", "code")},
        {"wd": (0, 0.1)},
        {"unheard_of": (1, 2)},
        {"code_share": (0.1, 0.3)},
    ],
)
def test_best_groups_by_every_other_setting_and_by_nothing_else(more):
    found = best(untidy(grid(**more)), over="lr")
    assert found.by == ["params", *more]
    assert {(g.best["lr"], len(g.trials[0].scores)) for g in found.groups} == {(0.2, 2)}
    assert best(untidy(grid(**more)), over="lr", pool=list(more)).by == ["params"]


@pytest.mark.processes
def test_a_sweep_its_sheet_and_its_export_give_one_answer(local):
    frame = runs(notes=["a", "b"] * 6, data="c4").rename(columns={"val_loss": "reaches"})
    frame = pd.concat([frame, frame[:1].assign(reaches=frame.reaches[0] + 0.2)])
    report = '{"step": 1, "val_loss": {{ reaches }}, "saw": "{{ data }} {{ params * tokens }}"}'
    local.write(
        frame.to_csv(index=False), f"command = '''echo '{report}' '''\ntuning = ['reaches']"
    )
    local.submit("--wait")
    local.write(local.sheet.read_text().replace("8000000000.0", "9000000000.0", 1))
    local.sweep("results", "-o", "out.xlsx")
    sources = Sweep(local.sheet), local.sheet, local.folder / "out.xlsx"
    answers = [fit(source, resamples=4).to_dict() for source in sources]
    assert [each["n"] for each in answers] == [11] * 3
    assert len({json.dumps([e["reason"] for e in each["excluded"]]) for each in answers[:2]}) == 1
    assert answers[0]["alpha"] == answers[1]["alpha"]


def two_recipes(column, sizes=SIZES):
    """The second value lowers the loss by 4%, and was run only at `sizes`."""
    better = runs(**{column: 0.3}).eval("val_loss = 0.96 * val_loss")
    return pd.concat([runs(**{column: 0.1}), better[better.params.isin(sizes)]], ignore_index=True)


@pytest.mark.parametrize(("column", "growth"), [("depth_ratio", 1.04), ("code_share", 1)])
def test_each_value_of_an_unknown_number_that_was_run_side_by_side_gets_its_law(column, growth):
    frame = two_recipes(column)
    frame.loc[12:, "params"] *= growth
    found = fit(untidy(frame), resamples=4)
    assert found.options.by == column
    floors = {name: float(each.law.E) for name, each in found.groups.items()}
    assert floors == pytest.approx({"0.1": TRUTH.E, "0.3": 0.96 * TRUTH.E}, abs=0.01)


@pytest.mark.parametrize("column", ["depth_ratio", "weight_decay"])
def test_a_better_value_that_only_the_small_sizes_tried_is_refused_until_it_is_pooled(column):
    frame = untidy(two_recipes(column, SIZES[:2]))
    with pytest.raises(InputError, match=f"differ in `{column}`.*--pool {column}"):
        fit(frame, resamples=4)
    assert len(fit(frame, pool=column, resamples=4).runs) == 12


@pytest.mark.parametrize(("column", "sizes"), [("weight_decay", SIZES), ("lr", SIZES[:2])])
def test_a_tuned_setting_and_the_numbers_that_follow_it_give_one_law(column, sizes):
    frame = two_recipes(column, sizes).eval(f"scaled = 2 * {column}")
    found = fit(untidy(frame.eval("ratio = tokens / params")), resamples=4)
    assert (found.groups, len(found.runs)) == ({}, 12)


def checkpoints(**columns):
    """Four of each run. The earlier ones lie above the law, since their rate has not decayed."""
    frame = runs(total_steps=lambda f: f.tokens / 1e6, **columns)
    frame = frame.merge(pd.DataFrame({"share": [0.3, 0.45, 0.7, 1]}), how="cross")
    frame = frame.assign(tokens=frame.tokens * frame.share, step=frame.total_steps * frame.share)
    loss = TRUTH.loss(frame.params, frame.tokens) + 0.3 * (1 - frame.share)
    return frame.assign(val_loss=loss).drop(columns="share")


@pytest.mark.parametrize(
    ("column", "absent"),
    [("run_id", ["step", "total_steps"]), ("name", ["total_steps"]), ("total_steps", ["name"])],
)
def test_only_the_last_checkpoint_of_each_run_is_fitted(column, absent):
    named = "run_id" if column == "run_id" else "name"
    frame = checkpoints(**{named: [f"r{n}" for n in range(12)]}).drop(columns=absent)
    found = fit(frame, resamples=4)
    assert len(found.runs) == 12 and found.law.beta == pytest.approx(TRUTH.beta, abs=1e-3)
    assert [each.reason for each in found.excluded] == ["checkpoint"] * 36
    assert len(fit(frame, pool=column, resamples=4).runs) == 48


def test_pooling_the_checkpoints_of_runs_does_not_pool_their_datasets():
    frame = checkpoints(run=range(12), dataset=["c4"] * 9 + ["code"] * 3)
    with pytest.raises(InputError, match="differ in `dataset`"):
        fit(frame, pool="run", resamples=4)


def test_a_name_of_a_size_or_a_number_of_a_repeat_makes_no_checkpoints():
    frame = runs(run=1, model=lambda f: "gpt-" + f.params.astype(str))
    assert fit(frame, resamples=4).excluded == []


def test_a_seed_that_diverged_before_it_reported_its_size_counts_against_its_rate():
    frame = grid().assign(width=lambda f: f.params**0.5, status="done")
    frame.loc[3, ["params", "val_loss", "status"]] = None, None, "diverged"  # Its rate is 0.2.
    assert [group.best["lr"] for group in best(frame, over="lr").groups] == [0.1, 0.2]
    # Without the width its size cannot be told, so it is listed alone.
    groups = best(frame.drop(columns="width"), over="lr").groups
    assert [[row.idx for row in group.beaten] for group in groups] == [[], [3], []]
