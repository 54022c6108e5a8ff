import json

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.scaling import fit
from tests.scaling.synthetic import TRUTH, isoflop_table


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    isoflop_table().to_csv("runs.csv", index=False)


def sweep(line, exit_code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_fit_and_report_take_the_configs_options_and_show_the_filter(tmp_path):
    config = '[fit]\nwhere = "idx > 1"\ndrop_worst = 1\npredict = [1e22]\nat = [[7e9, 2e12]]'
    (tmp_path / "runs.toml").write_text(config)
    result = json.loads(sweep("fit runs.csv --json"))
    assert (result["n"], result["predictions"][0]["flops"]) == (25, 1e22)
    assert result["at"][0]["loss"]["value"] == pytest.approx(TRUTH.loss(7e9, 2e12))
    assert json.loads(sweep("report runs.csv --json"))["fit"] == result
    assert "Filter: where `idx > 1`; without the highest loss." in sweep("fit runs.csv")
    assert "Filter: where <code>idx &gt; 1</code>" in (tmp_path / "runs-report.html").read_text()
    assert len(fit("runs.csv", where="", drop_worst=0, resamples=2).runs) == 28


def test_a_sweep_takes_its_configs_options(tmp_path):
    (tmp_path / "runs.toml").write_text('command = "true"\n[fit]\ndrop_worst = 3')
    assert json.loads(sweep("fit --sheet runs.csv --json"))["n"] == 25


def test_a_broken_config_is_named_and_the_table_is_still_fitted(tmp_path):
    (tmp_path / "runs.toml").write_text('[fit]\nwere = "idx > 1"')
    assert "unknown key 'were' in [fit]" in fit("runs.csv", resamples=2).cautions[0]


def test_tables_with_other_columns_and_units_give_one_law():
    table = isoflop_table((1e22, 1e23))
    other = table.assign(params_m=table.params / 1e6, flops=6 * table.params * table.tokens)
    other = other.drop(columns=["params", "tokens"]).rename(columns={"val_loss": "eval_loss"})
    other.assign(status=["failed"] + ["done"] * 13).to_csv("large.csv", index=False)
    result = json.loads(sweep("fit runs.csv large.csv --at 7B,2T --json"))
    assert (result["n"], result["alpha"]) == (41, pytest.approx(TRUTH.alpha, rel=1e-4))
    assert (result["at"][0]["tokens"], result["excluded"][0]["table"]) == (2e12, "large.csv")
    assert "In large.csv, L is `eval_loss`, N is `params_m` × 1e6" in result["warnings"][0]


def test_tables_are_compared_by_their_names():
    isoflop_table().eval("tokens = tokens / 2").to_csv("new.csv", index=False)
    result = json.loads(sweep("fit new.csv runs.csv --by sheet --baseline runs.csv --json"))
    multipliers = {name: each["multiplier"]["value"] for name, each in result["groups"].items()}
    assert multipliers == pytest.approx({"new.csv": 2, "runs.csv": 1}, rel=0.02)


@pytest.mark.parametrize("run", ["7e9", "7e9,2e12,1", "big,long", "0,0"])
def test_at_needs_two_numbers(run):
    assert "such as 7e9,2e12" in sweep(f"fit runs.csv --at {run}", exit_code=2)
