import itertools
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

from orchestrator.cli import main
from orchestrator.model.errors import InputError
from orchestrator.scaling import compare, fit
from orchestrator.scaling.screen import screen
from tests.scaling.synthetic import TRUTH

SIZES, LENGTHS = (2e7, 8e7, 3e8), (4e8, 2e9, 8e9)


def study(gain=0.05, sizes=SIZES[:2], lengths=LENGTHS, seeds=(0,), noise=0.0, draw=0):
    """Two optimizers, by default with too few sizes for a law."""
    cells = itertools.product(("adam", "muon"), sizes, lengths, seeds)
    table = pd.DataFrame(cells, columns=["opt", "params", "tokens", "seed"])
    loss = TRUTH.loss(table.params, table.tokens)
    loss += np.random.default_rng(draw).normal(0, noise, len(table))
    loss[len(table) // 2 :] -= gain
    return table.assign(val_loss=loss)


def losses(table):
    return [table.val_loss[table.opt == name].to_numpy() for name in ("muon", "adam")]


def pairs_of(table):
    return compare(table, by="opt", resamples=20).pairs["muon"]


def words(table, by="opt", **options):
    return " ".join(screen(compare(table, by=by, resamples=20, **options)).split())


def test_pairs_give_the_wins_and_the_interval_of_a_paired_t_test():
    table = study(sizes=SIZES, noise=0.01)
    result = fit(table.sample(frac=1, random_state=0), by="opt", baseline="adam", resamples=20)
    pairs = result.pairs["muon"]
    assert (pairs.n, pairs.won, pairs.lost, pairs.differs) == (9, 9, 0, True)
    assert pairs.interval == pytest.approx(stats.ttest_rel(*losses(table)).confidence_interval())
    assert screen(result).startswith("muon reached a lower loss than adam.")
    assert "adam reached a higher loss than muon." in words(table, baseline="muon")


def test_the_command_compares_groups_that_are_all_too_small_for_a_law(tmp_path):
    study().to_csv(path := tmp_path / "runs.csv", index=False)
    printed = CliRunner().invoke(main, ["fit", str(path), "--by", "opt", "--json"])
    said = json.loads(printed.stdout)
    assert (printed.exit_code, said["groups"], "alpha" in said) == (0, {}, False)
    assert list(said["without_law"]) == ["adam", "muon"]
    pairs = said["pairs"]["muon"]
    assert (pairs["verdict"], pairs["won"], pairs["n"]) == ("lower", 6, 6)
    assert pairs["difference"] == pytest.approx(-0.05)
    assert (pairs["matched"][0]["rows"], pairs["matched"][0]["baseline_rows"]) == ([6], [0])
    with pytest.raises(InputError, match="adam: a fit needs 3 different model sizes"):
        fit(path, by="opt")


@pytest.mark.thorough
@pytest.mark.parametrize(("small", "large"), [("adam", "muon"), ("muon", "adam")])
def test_a_group_with_no_law_has_pairs_but_no_multiplier(small, large):
    table = study(sizes=SIZES).query(f"opt == '{large}' or params == 2e7")
    found = compare(table, by="opt", resamples=20)
    assert (list(found.groups), list(found.without_law)) == ([large], [small])
    assert "muon 3 of 3 -0.050" in words(table) and "cannot be estimated" in words(table)


def test_groups_with_neither_pairs_nor_a_law_are_refused():
    with pytest.raises(InputError, match="needs 6 finished runs, and has 3"):
        pairs_of(study().query("(opt == 'adam') == (params == 2e7)"))


def test_seeds_do_not_count_as_more_pairs():
    table = study(seeds=(0, 1, 2), noise=0.01)
    means = table.groupby(["opt", "params", "tokens"], as_index=False).mean()
    pairs = pairs_of(table)
    assert (pairs.n, pairs.interval_over) == (6, "pairs")
    assert pairs.interval == pytest.approx(stats.ttest_rel(*losses(means)).confidence_interval())


def test_one_size_with_several_seeds_has_an_interval_in_which_their_luck_cancels():
    table = study(sizes=[2e7], lengths=[4e8], seeds=range(5), noise=0.01)
    table.val_loss += table.seed
    pairs = pairs_of(pd.concat([table[:5], table[5:][::-1]]))
    assert (pairs.n, pairs.interval_over, pairs.differs) == (1, "seeds", True)
    assert pairs.interval == pytest.approx(stats.ttest_rel(*losses(table)).confidence_interval())


def test_a_lucky_seed_that_only_one_side_ran_wins_nothing():
    table = study(gain=0, seeds=(0, 1)).query("opt == 'muon' or seed == 0")
    pairs = pairs_of(table.assign(val_loss=table.val_loss - table.seed))
    assert (pairs.won, pairs.difference, pairs.differs) == (0, 0, False)


def test_sides_that_share_no_seed_are_compared_by_all_of_theirs():
    table = study(seeds=(0, 1), noise=0.01).assign(seed=range(24))
    muon, adam = losses(table)
    assert pairs_of(table).difference == pytest.approx(muon.mean() - adam.mean())


@pytest.mark.parametrize(("gain", "lengths"), [(1, LENGTHS[:1]), (0.01, LENGTHS[:2])])
def test_one_pair_or_two_that_were_rounded_alike_prove_nothing(gain, lengths):
    assert "too few runs to tell for muon" in words(study(gain, [2e7], lengths))


def test_one_huge_win_does_not_hide_the_others():
    pairs = pairs_of(study(gain=np.array([3] + [0.05] * 8), sizes=SIZES))
    assert pairs.interval[1] > 0 and pairs.differs


@pytest.mark.parametrize(("factor", "n"), [(1.001, 6), (1.02, 3)])
def test_token_counts_match_through_rounding_and_no_further(factor, n):
    table = study()
    table.loc[6:8, "tokens"] *= factor
    assert pairs_of(table).n == n


@pytest.mark.parametrize(
    "tables", [60, pytest.param(1000, marks=pytest.mark.slow)], ids=["quick", "documented"]
)
@pytest.mark.parametrize(
    "shape",
    [{}, {"lengths": np.geomspace(1e8, 1e10, 10)}, {"lengths": [4e8], "seeds": range(3)}],
    ids=["6 pairs", "20 pairs", "2 pairs of 3 seeds"],
)
def test_equal_recipes_seldom_differ(shape, tables):
    alarms = [pairs_of(study(0, noise=0.03, draw=n, **shape)).differs for n in range(tables)]
    print("false alarms:", np.mean(alarms))
    assert np.mean(alarms) <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / tables)


def with_a_divergence():
    return study().assign(status=["done"] * 11 + ["diverged"])


def tuned_on_one_side():
    table = study().assign(lr=1)
    return pd.concat([table, *(table[6:].assign(lr=lr, val_loss=9) for lr in (2, 4))])


@pytest.mark.parametrize(
    ("table", "doubt"),
    [
        (with_a_divergence(), "muon diverged at 1 of the sizes and token counts at which adam"),
        (study()[4:], "The pairs hold only 2 of muon's 6 runs"),
        (tuned_on_one_side(), "best of about 3 tries for muon and 1 for adam"),
        (study().assign(parent=np.repeat([20, 21, 22, 23], 3)), "branch from one trunk"),
        (study(gain=np.array([1, 1, 1, 1, -0.1, -0.1]) / 10), "won 0 of the 2 largest pairs"),
    ],
)
def test_what_weakens_the_pairs_is_said(table, doubt):
    assert doubt in words(table)
    assert "What to doubt" not in words(study())


@pytest.mark.parametrize(
    ("column", "values", "options"),
    [
        ("dataset", ("c4", "code"), {"by": "dataset"}),
        ("vocab_size", (32000, 50304), {"by": "vocab_size"}),
        ("tokenizer", ("gpt2", "neox"), {"by": "opt", "pool": "tokenizer"}),
    ],
)
def test_losses_on_other_data_are_compared_only_with_a_word_on_their_scales(
    column, values, options
):
    table = study().assign(**{column: np.repeat(values, 6)})
    warning = f"With another `{column}`, losses are on different scales"
    assert warning in words(table, **options)
    assert warning in compare(table, **options).to_dict()["warnings"][0]
    assert "scales" not in words(study())


def test_unasked_recipes_are_compared_and_datasets_are_not():
    table = study(sizes=SIZES)
    assert fit(table, resamples=20).pairs["muon"].won == 9
    pooled = fit(table.assign(tokenizer=table.opt + "'s"), pool="tokenizer", by="opt", resamples=20)
    assert pooled.pairs["muon"].won == 9 and "different scales" in pooled.cautions[0]
    by_data = fit(table.rename(columns={"opt": "dataset"}), resamples=20)
    assert by_data.pairs == {} and by_data.groups["muon"].multiplier is None
    assert "different scales" in screen(by_data) and "lower" not in screen(by_data)
