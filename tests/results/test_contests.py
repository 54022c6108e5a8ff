"""Which rows compete under `[prune]`."""

from itertools import product

import pytest

from orchestrator.plan.rows import Plan
from orchestrator.results.contests import _Groups, contest_warnings


@pytest.fixture
def plan(sweep):
    def make(header, rows, prune="", config="", reads=None):
        names = header.split(",") if reads is None else reads
        script = " ".join(f"{{{{ {name} | default(0) }}}}" for name in names)
        top = f'command = "train {script}"\n' if names else ""
        lines = "".join(",".join(map(str, row)) + "\n" for row in rows)
        made = sweep(f"{header}\n{lines}", f'{top}{config}\n[prune]\nover = "lr"\n{prune}')
        return Plan.load(made.sheet, None)

    return make


def groups(plan):
    return sorted([row.idx for row in rows] for rows in _Groups(plan).groups)


@pytest.mark.parametrize("seed", ["seed", "data_seed", "replicate"])
@pytest.mark.parametrize("by", ["[]", '["SEED"]'])
def test_seeds_share_a_group_whatever_by_says(plan, seed, by):
    made = plan(f"lr,{seed}", product([1, 2], [0, 1]), f"by = {by.replace('SEED', seed)}")
    assert groups(made) == [[0, 1, 2, 3]] and contest_warnings(made) == []


@pytest.mark.parametrize(
    ("name", "values"),
    [("wd", [0, 0.1]), ("dataset", ["c4", "pile"]), ("alpha", [1, 2]), ("act", ["relu", "gelu"])],
)
def test_rows_that_differ_in_another_setting_compete_only_if_it_is_pooled(plan, name, values):
    sheet = f"{name},lr,seed", list(product(values, [1, 2], [0, 1]))
    assert groups(plan(*sheet)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert groups(plan(*sheet, f'pool = "{name}"')) == [list(range(8))]


@pytest.mark.parametrize(
    ("name", "values"),
    [("batch_size", [8, 16]), ("params", ["1B", "1M"]), ("model", ["gpt-1", "gpt-2"])],
)
def test_a_size_or_hyperparameter_with_one_value_for_each_rate_does_not_follow_it(
    plan, name, values
):
    made = plan(f"lr,{name}", zip([1, 2], values, strict=True))
    assert groups(made) == [[0], [1]]
    [said] = contest_warnings(made)
    assert f"also differ in {name}" in said and "`pool`" in said


def test_what_follows_from_the_rate_or_the_seed_splits_nothing(plan):
    rows = [
        (lr, seed, lr / 10, f"lr{lr}-s{seed}", f"base/{seed}")
        for lr, seed in product([0.001, 0.003], [0, 1])
    ]
    header = "lr,seed,min_lr,name,init_from"
    values = '[values]\nwd = "{{ 0.001 / lr }}"\nshuffle = "{{ seed + 7 }}"'
    made = plan(header, rows, 'by = ["shuffle"]', values, [*header.split(","), "wd", "shuffle"])
    assert groups(made) == [[0, 1, 2, 3]] and contest_warnings(made) == []


def test_a_column_behind_the_rate_splits_rows_if_the_trainer_also_gets_it(plan):
    sheet, values = (
        ("width,base", list(product([1, 8], [1, 2]))),
        'values.lr = "{{ base / width }}"',
    )
    assert groups(plan(*sheet, "", values, ["lr", "width"])) == [[0, 1], [2, 3]]


def test_notes_and_tuning_split_nothing_but_the_number_of_gpus_does(plan):
    sheet = "owner,micro,cards,lr", list(product(["ann", "bo"], [4, 8], [1, 2], [1, 2]))
    config = 'tuning = ["micro"]\nresources.gpus = "{{ cards }}"'
    found = groups(plan(*sheet, "", config, ["micro", "lr"]))
    assert [len(each) for each in found] == [8, 8] and found[0][:3] == [0, 1, 4]


def test_commands_are_compared_word_by_word(plan):
    rows = [
        (lr, f"train --wd={wd} --lr {lr} --seed {seed} --out runs/{wd}-{lr}-{seed}")
        for wd, lr, seed in product([0, 0.1], [0.001, 0.002], [0, 1])
    ]
    made = plan("lr,command", rows, reads=[])
    assert groups(made) == [[0, 1, 2, 3], [4, 5, 6, 7]] and contest_warnings(made) == []
    assert groups(plan("lr,command", rows, 'pool = "command_wd"', reads=[])) == [list(range(8))]


def test_branches_compete_if_their_parents_are_alike(plan):
    trunks = [(lr, wd, seed, "") for wd, lr, seed in product([0, 0.1], [1, 2], [0, 1])]
    branches = [(lr, "", "", idx) for idx, (lr, *_) in enumerate(trunks)]
    config = 'branch = { parent = "{{ trunk }}", checkpoint = "last" }'
    made = plan("lr,wd,seed,trunk", trunks + branches, "", config, ["lr", "wd", "seed"])
    assert groups(made) == [list(range(first, first + 4)) for first in (0, 4, 8, 12)]


def test_submit_names_an_unknown_setting_that_it_takes_to_follow_the_rate(plan):
    [said] = contest_warnings(plan("lr,alpha", [(1, 5), (2, 3)]))
    assert "differ in alpha only as they do in lr" in said
    assert contest_warnings(plan("lr,alpha", [(1, 5), (2, 3)], 'pool = ["alpha"]')) == []
