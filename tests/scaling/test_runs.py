import pandas as pd
import pytest

from orchestrator.config.file import FitTable
from orchestrator.model.errors import InputError
from orchestrator.scaling.columns import find_columns
from orchestrator.scaling.runs import select_runs
from orchestrator.scaling.sources import load
from tests.public_data import public


@pytest.fixture
def select(tmp_path):
    def select(text, **options):
        (tmp_path / "runs.csv").write_text(text)
        table = load(tmp_path / "runs.csv")
        runs, excluded = select_runs(table, find_columns(table), FitTable(**options))
        return runs, {e.row.idx: str(e.reason) for e in excluded}

    return select


def columns_of(**cells):
    return find_columns(load(pd.DataFrame(cells)))


def test_each_row_left_out_has_its_reason(select):
    runs, excluded = select(
        "idx,params,tokens,status,reason,val_loss,val_is_old\n"
        "10,1M,1e9,done,,3.0,\n"
        "11,2M,1e9,running,,2.9,\n"
        "12,3M,1e9,failed,diverged,9.0,\n"
        "13,4M,1e9,stale,,,\n"
        "14,5M,1e9,done,,nan,\n"
        "15,6M,1e9,done,,#REF!,\n"
        "16,7M,1e9,done,,12.2,true\n"
        "17,1M,1e9,done,,3.1,\n"
        "18,8M,1e9,done,,5.0,\n"
        "19,9M,1e9,done,,2.0,\n"
        "20,,1e9,done,,2.0,\n",
        where="idx != 19",
        drop_worst=1,
    )
    assert [row.idx for [row] in runs.rows] == [10]
    assert excluded == {
        11: "unfinished",
        12: "diverged",
        13: "stale",
        14: "diverged",
        15: "incomplete",
        16: "incomplete",
        17: "beaten",
        18: "worst",
        19: "filtered",
        20: "incomplete",
    }


def test_our_columns_win_over_the_users_of_the_same_name(select):
    runs, excluded = select(
        "params,tokens,status,val_loss,sweep_status,sweep_val_loss\n"
        "1e6,1e9,waiting,9,done,3\n"
        "2e6,1e9,done,9,failed,4\n"
    )
    assert (list(runs.loss), excluded) == ([3], {1: "unfinished"})


@pytest.mark.parametrize("setting", ["lr", "init_scale"])
def test_the_best_setting_is_chosen_after_its_seeds_are_averaged(select, setting):
    runs, excluded = select(
        f"name,params,tokens,{setting},seed,attempts,val_loss\n"
        "a,1e6,1e9,0.1,0,1,2.0\n"  # The luckiest run, of the worse setting.
        "b,1e6,1e9,0.1,1,2,4.0\n"
        "c,1e6,1e9,0.2,0,2,2.4\n"
        "d,1e6,1e9,0.2,1,1,2.6\n"
    )
    assert (list(runs.loss), excluded) == ([2.5], {0: "beaten", 1: "beaten"})


def test_a_random_search_is_not_mistaken_for_seeds(select):
    runs, _ = select("params,tokens,lr,seed,loss\n1e6,1e9,0.1,7,2.0\n1e6,1e9,0.2,8,4.0\n")
    assert list(runs.loss) == [2.0]


def test_tokens_follow_from_flops(select):
    runs, _ = select("Model Size,Training FLOP,loss\n1e8,6e18,3\n")
    assert list(runs.tokens) == [1e10]


@pytest.mark.parametrize(
    ("cells", "params", "tokens"),
    [
        ({"params": [125.0], "tokens": [3e9]}, 125e6, 3e9),
        ({"params": [125], "compute": [6 * 125e6 * 3e9]}, 125e6, 3e9),
        ({"params": [1764], "tokens": [589824]}, 1764, 589824),
        ({"Params (M)": [0.5], "Tokens (M)": [8000]}, 5e5, 8e9),
        ({"params": [125e6], "tokens": [2500], "flops": [6 * 125e6 * 2.5e9]}, 125e6, 2.5e9),
        ({"params": [125e6], "d": [768], "flops": [6 * 125e6 * 3e9]}, 125e6, 3e9),
        ({"params": ["1.3B"], "tokens": ["26B"]}, 1.3e9, 26e9),
    ],
)
def test_units_are_noticed(cells, params, tokens):
    table = load(pd.DataFrame({**cells, "loss": [3.0]}))
    runs, _ = select_runs(table, find_columns(table), FitTable())
    assert (runs.params[0], runs.tokens[0]) == pytest.approx((params, tokens))


@pytest.mark.parametrize(
    ("cells", "asked"),
    [
        ({"params": [70, 160, 410], "tokens": [75, 150, 300]}, "--params-unit and --tokens-unit"),
        ({"params": [1000, 7000], "tokens": [20000, 140000]}, "--params-unit and --tokens-unit"),
        ({"params": [1.3], "tokens": [26e9]}, "Give --params-unit as"),
        ({"params": [125e6], "tokens": [2500]}, "Give --tokens-unit as"),
        ({"n_params": [1e6, 2e6], "total_params": [3e6, 4e6], "tokens": [1e9] * 2}, "--params."),
    ],
)
def test_a_unit_or_a_column_that_cannot_be_told_is_asked_for(cells, asked):
    table = load(pd.DataFrame(cells).assign(loss=3.0))
    with pytest.raises(InputError, match=asked):
        find_columns(table)
    named = {"params": next(iter(cells)), "params_unit": "M", "tokens_unit": "B"}
    assert find_columns(table, **named).tokens_unit == 1e9


def test_a_column_of_section_headings_loses_to_one_filled_in_every_row():
    table = load(public("tables/misfitting_spreadsheet.csv"))
    columns = find_columns(table, loss="C4 Eval Loss")
    assert (columns.params, columns.tokens) == ("n", "d")


@pytest.mark.parametrize("column", ["status", "State"])
def test_other_peoples_words_for_an_unfinished_run_are_understood(select, column):
    words = [
        "finished",
        "TrialState.COMPLETE",
        "OOM",
        "timeout",
        "in progress",
        "Failed (OOM)",
        "crashed",
    ]
    words += ["PRUNED", "stopped", "early_stopped", "not done", "TERMINATED", "baseline", "", "1"]
    lines = (f"{n + 1}e6,1e9,3,{word}\n" for n, word in enumerate(words))
    runs, _ = select(f"params,tokens,loss,{column}\n" + "".join(lines))
    assert [row.idx for [row] in runs.rows] == [0, 1]


def test_a_measured_time_does_not_keep_seeds_from_being_averaged(select):
    runs, _ = select("params,tokens,seed,batch_time,loss\n1e6,1e9,0,0.3,2\n1e6,1e9,1,0.4,4\n")
    assert list(runs.loss) == [3]


@pytest.mark.parametrize("other", ["test_loss", "loss"])
def test_a_validation_loss_under_any_name_comes_first(other):
    cells = {"params": [1e6], "tokens": [1e9], other: [2.0], "c4_val_loss": [3.0]}
    assert columns_of(**cells).loss == "c4_val_loss"


@pytest.mark.parametrize(
    ("cells", "message"),
    [({"params": [1e8], "compute": [1.2]}, "PF-day"), ({"n": [1e297], "d": [1e9]}, "no usable")],
)
def test_amounts_that_cannot_be_meant_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        columns_of(**cells, loss=[3.0])


def test_a_training_loss_is_used_only_where_there_is_no_other():
    cells = {"params": [1e6], "tokens": [1e9], "train_loss": [2.0]}
    assert columns_of(**cells).loss == "train_loss"
    assert columns_of(**cells, loss_c4=[3.0]).loss == "loss_c4"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"c4_loss": [2], "wiki_loss": [3]}, "several losses: c4_loss, wiki_loss. Choose one"),
        ({"size": [1e6], "tokens": [1e9], "loss": [2]}, "--params. .* are: size, tokens, loss"),
        ({"params": [1e6], "loss": [2]}, "--tokens or --flops"),
        ({"params": [1e6], "tokens": [1e9], "loss": [None]}, "no row has a loss yet"),
        ({"params": [0], "tokens": [1e9], "loss": [2]}, "`params` holds no usable number above 0"),
    ],
)
def test_a_column_that_cannot_be_found_gets_its_cure(cells, message):
    with pytest.raises(InputError, match=message):
        columns_of(**cells)


def test_a_filled_sheet_marks_an_old_validation_loss_by_its_step(select):
    _, excluded = select("params,tokens,step,val_step,val_loss\n1M,1e9,900,1,9\n2M,1e9,900,,3\n")
    assert list(excluded.values()) == ["incomplete"]
