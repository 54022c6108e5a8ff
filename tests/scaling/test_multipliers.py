import numpy as np
import pandas as pd
import pytest

from orchestrator.model.errors import InputError
from orchestrator.scaling import fit
from orchestrator.scaling.screen import screen
from tests.public_data import public
from tests.scaling.synthetic import isoflop_table


def halves():
    table = pd.read_csv(public("tables/gadre_overtraining.csv")).query("dataset == 'rpj'")
    return table.assign(half=np.random.default_rng(0).permutation(len(table)) % 2)


def words(result):
    return " ".join(screen(result).split())


@pytest.mark.parametrize(("size", "data"), [(2**0.5, 2**0.5), (1, 2), (2, 1)])
def test_a_planted_factor_of_two_is_found_whether_it_saves_size_or_tokens(size, data):
    table = halves()
    table = table.assign(
        params=table.params / size**table.half, tokens=table.tokens / data**table.half
    )
    found = fit(table, by="half", baseline=0, resamples=50).groups["1"].multiplier
    assert found.value == pytest.approx(2, rel=0.25)
    assert 1 < found.low < 2 < found.high


def test_two_halves_of_one_table_show_no_difference():
    assert "no difference shows for 1" in words(
        fit(halves(), by="half", baseline="0", resamples=50)
    )


def test_of_gadres_datasets_only_c4_does_better_on_c4():
    table = public("tables/gadre_overtraining.csv")
    groups = fit(table, by="dataset", baseline="rpj", resamples=50).groups
    assert [name for name, each in groups.items() if each.multiplier.differs] == ["c4_original"]


def test_a_gain_that_grows_with_scale_is_given_by_thirds_and_only_where_both_have_runs():
    old = isoflop_table().assign(recipe="old")
    gain = (6 * old.params * old.tokens / 1e18) ** 0.2
    new = old.assign(recipe="new", tokens=old.tokens / gain)
    result = fit(pd.concat([old, new]), by="recipe", resamples=50)
    assert result.groups["new"].multiplier.flops == pytest.approx((1e18, 2.5e20), rel=0.01)
    assert "new reached a lower loss than old" in words(result)
    assert "The multiplier of new changes with scale" in words(result)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda t: t.assign(val_loss=2 + t.val_loss / 1000), "what more compute is worth"),
        (lambda t: t[t.recipe.eq("old") == (t.params * t.tokens < 1e19)], "reach the same losses"),
    ],
)
def test_a_multiplier_that_the_runs_cannot_give_is_not_quoted(change, why):
    table = pd.concat([isoflop_table().assign(recipe=name) for name in ("old", "new")])
    table = change(table.reset_index(drop=True))
    table.val_loss *= np.random.default_rng(0).normal(1, 0.002, len(table))
    result = fit(table, by="recipe", resamples=50)
    assert why in result.to_dict()["groups"]["new"]["multiplier"]["cannot_be_estimated"]
    assert "cannot be estimated" in words(result) and "×" not in words(result)


def test_small_groups_and_rows_without_a_group_are_named_and_left_out():
    table = isoflop_table().assign(recipe=["old"] * 24 + ["new"] * 3 + [None])
    result = fit(table, by="recipe", resamples=2)
    assert list(result.groups) == ["old"]
    assert "new: no law, as a fit needs 6 finished runs, and has 3" in words(result)
    assert "No `recipe` in 1 row" in words(result)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"by": "recipes"}, "Did you mean 'recipe'"),
        ({"by": "recipe", "baseline": "c4"}, "The groups are old"),
        ({"baseline": "old"}, "with --by"),
        ({"by": "params"}, "at most 20"),
    ],
)
def test_a_comparison_that_cannot_be_made_says_why(options, complaint):
    with pytest.raises(InputError, match=complaint):
        fit(isoflop_table().assign(recipe="old"), **options)
