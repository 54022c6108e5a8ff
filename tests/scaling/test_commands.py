import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from tests.public_data import public
from tests.scaling.synthetic import TRUTH, isoflop_table


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def sweep(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return sweep


def test_a_grid_is_printed_as_it_was_typed(sweep):
    printed = sweep("design", "--grid", "lr=1e-4,3e-4", "--grid", "seed=0,1").stdout
    assert printed == "lr,seed\n1e-4,0\n1e-4,1\n3e-4,0\n3e-4,1\n"
    as_json = sweep(
        "design", "--grid", "lr=1e-4", "--grid", "opt=adam", "--grid", "n=1.3B", "--json"
    ).stdout
    assert json.loads(as_json) == {"rows": [{"lr": 1e-4, "opt": "adam", "n": 1.3e9}]}


def test_a_design_replaces_a_sheet_only_when_forced(sweep, tmp_path):
    sheet = tmp_path / "scaling.csv"
    sheet.write_text("mine")
    assert "--force" in sweep("design", "--budgets", "3e18", "-o", sheet, exit_code=2).stderr
    assert sheet.read_text() == "mine"
    result = sweep("design", "--budgets", "3e18,1e19", "-o", sheet, "--force")
    assert (result.stdout, len(sheet.read_text().splitlines())) == ("", 15)
    assert "GPU-hours" in result.stderr


def test_a_fit_reads_at_80_columns(sweep):
    text = sweep("fit", public("tables/bigcode_losses.csv"), "--predict", "1e22", "-v").stdout
    assert max(map(len, text.splitlines())) <= 80
    words = " ".join(text.split())
    assert "N is `param_count` × 1e6 (it is in millions)" in words
    assert "1e22 parameters 3.68B" in words
    assert "did better: row 53" in words


def test_the_json_names_the_lines_left_out(sweep):
    table = public("tables/epoch_chinchilla.csv")
    printed = json.loads(sweep("fit", table, "--drop-worst", 5, "--json").stdout)
    assert printed.keys() >= {"E", "A", "B", "alpha", "beta", "objective", "n", "stderr"}
    assert printed["holdout_error_pct"] == pytest.approx(0.95, abs=0.01)
    assert [row["line"] for row in printed["excluded"]] == [2, 3, 4, 5, 6]


def test_a_table_of_several_datasets_gets_a_law_for_each(sweep):
    printed = json.loads(sweep("fit", public("tables/gadre_overtraining.csv"), "--json").stdout)
    assert printed["groups"].keys() == {"c4_original", "rpj", "rw_original"}
    assert "--pool dataset" in printed["warnings"][0] and "multiplier" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("design", "Give --budgets, --grid or both"),
        ("design --budgets lots", "such as 3e18,1e19"),
        ("design --grid seed", "NAME=VALUE,VALUE"),
        ("design --grid seed=0 --seq 1024", "--seq needs --budgets"),
        ("design --budgets 1e19 --mfu 40", "a share of the peak"),
        ("design --budgets 1e19 --spread nan", "a number above 0"),
        ("fit missing.csv", "there is no such file"),
        ("fit runs.csv --loss nope", "no column `nope`"),
        ("fit runs.csv --where nope>1", "there is no 'nope'"),
        ("fit runs.csv --predict -1", "-1 is not a budget"),
        ("fit runs.csv --drop-worst 99", "needs 6 finished runs, and has 0"),
        ("fit runs.csv --tokens tokens --flops tokens", "Use one of them"),
        ("report runs.csv --format pdf", "--format needs --figures"),
        ("report runs.csv --loss params --where params<0 -o runs.csv", "not from an earlier"),
    ],
)
def test_bad_input_gets_its_cure(sweep, arguments, message):
    isoflop_table().to_csv("runs.csv", index=False)
    assert message in sweep(*arguments.split(), exit_code=2).stderr


def test_help_imports_no_numerical_library():
    script = "import sys, orchestrator.cli.design, orchestrator.cli.report; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pandas", "scipy", "matplotlib"} & set(modules)


@pytest.mark.thorough
def test_a_sweep_that_was_run_is_fitted_and_reported(sweep, tmp_path):
    table = isoflop_table([1e18, 1e20], sizes=4).rename(columns={"val_loss": "reaches"})
    table.to_csv("tiny.csv", index=False)
    line = '{"step": %s, "total_steps": 2, "train_loss": 5, "val_loss": %s}\\n'
    command = f"printf '{line}' 1 5 2 {{{{ reaches }}}}"
    (tmp_path / "tiny.toml").write_text(f"backend = 'local'\ncommand = {json.dumps(command)}\n")
    sweep("submit", "tiny.csv", "--rows", "0-6", "--wait")

    made = json.loads(sweep("report", "--json").stdout)
    assert made["fit"]["alpha"] == pytest.approx(TRUTH.alpha, abs=0.01)
    assert [(row["idx"], row["detail"]) for row in made["fit"]["excluded"]] == [(7, "new")]
    page = (tmp_path / "tiny-report.html").read_text()
    assert all(part in page for part in ("7 of 8", 'id="loss-curves"', "7 done"))

    written_back = json.loads(sweep("fit", "tiny.csv", "--json").stdout)
    assert written_back["n"] == 7


@pytest.mark.thorough
def test_a_size_changed_by_keep_is_a_warning_for_the_sweep_and_its_own_sheet(sweep, tmp_path):
    sheet = tmp_path / "tiny.csv"
    table = isoflop_table([1e18, 1e20], sizes=3).rename(columns={"val_loss": "reaches"})
    table.assign(params=table.params.round().astype(int)).to_csv(sheet, index=False)
    line = '{"step": 1, "total_steps": 1, "val_loss": %s}\\n'
    command = f": {{{{ params }}}}; printf '{line}' {{{{ reaches }}}}"
    (tmp_path / "tiny.toml").write_text(f"backend = 'local'\ncommand = {json.dumps(command)}\n")
    sweep("submit", sheet, "--wait")
    size = round(table.params[0])
    sheet.write_text(sheet.read_text().replace(f"{size},", f"{size + 1},"))
    sweep("submit", sheet, "--keep", "--wait")
    (tmp_path / "tiny.tsv").write_text(sheet.read_text().replace(",", "\t"))

    def warnings(*table):
        return " ".join(json.loads(sweep("fit", *table, "--json").stdout)["warnings"])

    kept = f"Row 0 trained with `params` {size}, but `submit --keep` made it {size + 1}"
    assert kept in warnings()
    assert kept in warnings("tiny.csv")
    assert kept not in warnings("tiny.tsv")
