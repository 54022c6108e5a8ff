"""A study of trunks and cooldowns, from `design` through `init` to `fit`."""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from orchestrator.scaling import Shape, design, fit
from orchestrator.scaling.columns import find_columns
from orchestrator.scaling.report import report
from orchestrator.scaling.runs import select_runs
from orchestrator.scaling.screen import screen
from orchestrator.scaling.sources import load
from tests.render.rendering import fill_in
from tests.scaling.synthetic import TRUTH, isoflop_table

SHAPES = [Shape(6, 512, 8), Shape(12, 768, 12), Shape(24, 1024, 16)]
OWN = {"name", "parent", "branch_step", "cooldown_steps", "compute", "tokens", "train_iters"}


@pytest.mark.parametrize("share", [0.01, 0.2, 0.9])
@pytest.mark.parametrize(
    "options",
    [
        {"budgets": [3e18, 1e19, 3e19]},
        {"budgets": [1e17, 1e18, 1e19, 1e20, 1e21, 1e22]},
        {"budgets": [1e19, 1e20], "shapes": SHAPES, "axes": {"lr": [1e-4, 3e-4], "seed": [0, 0]}},
        {"budgets": [1e19, 1.001e19], "sizes": 1, "spread": 1},
    ],
)
def test_a_branch_leaves_its_trunk_at_a_save_step_and_spends_its_budget(options, share):
    sheet = design(**options, cooldowns=share)
    branches, by_name = sheet[sheet.parent.notna()], sheet.set_index("name")
    trunks = by_name.loc[branches.parent].set_axis(branches.index)
    shared = list(set(sheet) - OWN - {"est_hours"})
    assert by_name.index.is_unique
    assert len(branches) == len(design(**options))
    assert branches[shared].equals(trunks[shared])
    assert (trunks.cooldown_steps == 0).all()
    assert (branches.branch_step % trunks.save_interval == 0).all()
    assert (branches.groupby("parent").branch_step.transform("max") == trunks.train_iters).all()
    assert (branches.branch_step + branches.cooldown_steps == branches.train_iters).all()
    wanted = share * branches.train_iters
    assert ((branches.cooldown_steps - wanted).abs() <= 0.05 * wanted + 1).all()
    assert list(6.0 * branches.params * branches.tokens) == pytest.approx(
        list(branches.compute), rel=0.01
    )


@pytest.mark.parametrize("share", [0, 1, 20, -0.2, float("nan")])
def test_a_cooldown_is_a_share_of_the_run(share):
    with pytest.raises(InputError, match="give a share of each run"):
        design(1e19, cooldowns=share)


def test_the_command_says_what_is_saved_and_refuses_a_plain_grid(local):
    options = ("--cooldowns", 0.2, "--shapes", "12x768x12", "--json", "--budgets")
    result = local.sweep("design", *options, "1e19,2e19,3e19")
    assert "save 40% of the compute" in result.stderr  # 2.4 + 0.2 × 6, against 6.
    trunk, first, *_ = json.loads(result.stdout)["rows"]
    assert (trunk["parent"], trunk["branch_step"], first["parent"]) == (None, None, trunk["name"])
    assert "save no compute" in local.sweep("design", *options, "1e19").stderr
    refused = local.sweep("design", "--grid", "lr=1,2", "--cooldowns", 0.2, code=2)
    assert "--cooldowns needs --budgets" in refused.stderr


@pytest.mark.parametrize("template", [("--template", "megatron"), ()])
def test_a_designed_sheet_passes_the_dry_run_after_init_even_if_sorted(local, template):
    local.sweep("design", "--budgets", "3e18,1e19,3e19", "--cooldowns", 0.2, "-o", "s.csv")
    header, *lines = local.sheet.read_text().splitlines()
    local.sheet.write_text("\n".join([header, *sorted(lines)]) + "\n")
    local.sweep("init", "s.csv", *template)
    fill_in(local.folder / "s.toml")
    config = tomllib.loads((local.folder / "s.toml").read_text())
    assert config["branch"].keys() == {"parent", "step", "cooldown"}
    assert config["args"].keys().isdisjoint({"parent", "branch_step"})
    (local.folder / "sweep.toml").write_text("[slurm]\ngpus_per_node = 8\n")
    local.submit("--dry-run")
    rows = Sweep(local.sheet).status().entries
    assert [entry.idx for entry in rows if entry.branches] == list(range(21, 30))


@pytest.mark.parametrize("column", ["parent", "from"])
def test_init_only_suggests_branches_for_a_column_called(local, column):
    local.write(f"lr,{column}\n1,gpt2\n")
    local.sweep("init", "s.csv")
    text = (local.folder / "s.toml").read_text()
    assert "# [branch]" in text
    assert "branch" not in tomllib.loads(text)
    assert column in tomllib.loads(text)["args"]


def left_out(source, **options):
    table = load(source)
    _, excluded = select_runs(table, find_columns(table, **options), table.options)
    return {each.row.idx: each.reason for each in excluded}


def test_a_copy_of_a_designed_sheet_is_fitted_without_its_trunks():
    sheet = design([3e18, 1e19, 3e19], cooldowns=0.2)
    losses = TRUTH.loss(sheet.params, sheet.tokens) + 0.1 * sheet.parent.isna()
    result = fit(sheet.assign(val_loss=losses))
    assert result.law.alpha == pytest.approx(TRUTH.alpha, rel=0.01)
    assert "trunk, has branches and was not cooled down: rows 0, 2, 5" in screen(
        result, verbose=True
    )


@pytest.mark.parametrize("flag", [True, "yes"])
def test_a_row_that_ended_early_is_left_out(flag):
    table = isoflop_table().assign(ended_early=pd.Series({3: flag}))
    assert left_out(table) == {3: "ended_early"}


def test_an_accuracy_is_fitted_as_an_error_rate():
    table = isoflop_table()
    table = table.assign(acc=1 - table.val_loss / 10)
    assert "use --loss 1-acc" in " ".join(fit(table, loss="acc").cautions)
    result = fit(table, loss="1-acc")
    assert result.law.alpha == pytest.approx(TRUTH.alpha, rel=0.01)
    assert "L is 1 - `acc`" in screen(result)


TREE = """
command = "TRAINER --steps {{ steps }}"
[branch]
parent = "{{ after }}"
checkpoint = "ckpt-{{ parent.step }}"
cooldown = "{{ cool }}"
[after.eval]
command = '''echo '{"hellaswag": {"acc": 0.3}}'; test {{ steps }} != 15'''
""".replace("TRAINER", f"{sys.executable} -S {Path(__file__).parents[1] / 'trunk.py'}")


def test_a_sweep_and_its_sheet_leave_out_trunks_and_scores_that_do_not_stand(local):
    rows = "5,,,1e6,5e6\n10,0,5,1e6,10e6\n15,1,5,1e6,15e6\n"
    local.write(f"steps,after,cool,params,tokens\n{rows}", TREE)
    local.submit("--wait", code=1)
    sources, score = (Sweep(local.sheet), local.sheet), {"loss": "eval_hellaswag_acc"}
    for source in sources:
        assert left_out(source) == {0: "trunk"}
        assert left_out(source, **score).keys() == {0, 2}
        assert "eval_hellaswag_acc" in report(source).html()
    (local.folder / "s.toml").write_text(TREE.replace("0.3", "0.4"))
    for source in sources:
        with pytest.raises(InputError, match="eval_hellaswag_acc"):
            fit(source, **score)


@pytest.mark.slow
@pytest.mark.torch
def test_the_demo_runs_and_predicts_its_held_out_row(local):
    examples = Path(__file__).parents[2] / "sweeps"
    shutil.copytree(examples / "scripts", local.folder / "sweeps/scripts")
    shutil.copy(examples / "cooldowns.csv", local.sheet)
    shutil.copy(examples / "cooldowns.toml", local.folder / "s.toml")
    local.sweep("submit", "s.csv", "--wait", timeout=1500)
    results = Sweep(local.sheet).results()
    assert set(results.status) == {"done"}
    said = local.run(sys.executable, "sweeps/scripts/check_prediction.py", "s.csv").stdout
    assert abs(float(re.search(r"trained .*\((\S+)%", said)[1])) < 5
    results = results[:-1]
    assert list(results.eval_acc > 0.2) == list(results.parent.notna())
    trunks = dict.fromkeys(results.idx[results.parent.isna()], "trunk")
    assert left_out(local.sheet) == trunks | {len(results): "filtered"}  # The held-out row.
    for _, rows in results.groupby("width"):
        assert rows.val_loss.iloc[-1] < rows.val_loss.iloc[0]
