"""No screen or export prints a secret that sweep knows, except `tail`, which gives the raw log."""

import json
from contextlib import chdir

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.commands.masking import Masker
from tests.project import Project

TRAINER = """import os, sys
print("given", *sys.argv[1:], os.environ["HF_TOKEN"], os.environ["DB_PASS"])
sys.exit(1)
"""
SHEET = """api_key,mirror,data_key,lr
hush-cell-one,https://me:hush-url@example.org/a,content,0.1
hush-cell-two,https://me:hush-url@example.org/b,content,0.2
"""
CONFIG = """
command = "python train.py {{ api_key }} {{ header }} {{ mirror }} {{ data_key }} {{ lr }}"
env.HF_TOKEN = "hush-config"
values.header = "X{{ api_key }}"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two failed rows, which were submitted from a shell with a secret that later ones lack."""
    made = Project(tmp_path_factory.mktemp("masking"), "local")
    (made.folder / "train.py").write_text(TRAINER)
    made.write(SHEET, CONFIG)
    made.env["DB_PASS"] = "hush-shell"
    made.submit("--wait", code=1)
    del made.env["DB_PASS"]
    yield made
    made.close()


def run(project, command):
    with chdir(project.folder):
        done = CliRunner().invoke(main, command.split())
    assert done.exit_code == 0, done.output
    return done


@pytest.mark.parametrize(
    "command",
    ["show 0", "show 0 --json", "diff 0 1", "status --all", "results --by api_key,lr --json"],
)
def test_a_screen_has_the_rows_settings_and_none_of_its_secrets(project, command):
    said = run(project, command)
    assert "hush" not in said.stdout + said.stderr
    assert "failed" in said.stdout or "0.1" in said.stdout


def test_a_script_is_shown_without_its_secrets_and_says_so(project):
    said = run(project, "show 0 --script")
    assert "hush" not in said.stdout and "@example.org/a content 0.1" in said.stdout
    assert "secrets are shown as ***" in said.stderr


@pytest.mark.thorough
def test_an_export_numbers_the_secrets_and_leaves_the_sheet_whole(project):
    said = run(project, "results -o out.json").stderr
    rows = json.loads((project.folder / "out.json").read_text())
    assert [(row["api_key"], row["header"], row["mirror"], row["data_key"]) for row in rows] == [
        ("(secret 1)", "X(secret 1)", "https://(secret 2)@example.org/a", "content"),
        ("(secret 3)", "X(secret 3)", "https://(secret 2)@example.org/b", "content"),
    ]
    assert "masked in api_key, mirror, header" in said
    assert "hush-cell-one" in project.sheet.read_text()


def test_tail_gives_the_log_as_it_is(project):
    assert "hush-config hush-shell" in run(project, "tail 0").stdout


def test_a_secret_that_was_since_replaced_in_the_sheet_stays_masked(project):
    before = project.sheet.read_text()
    project.sheet.write_text(before.replace("hush-cell-one", "hush-cell-new"))
    try:
        said = [
            run(project, each).output for each in ("diff 0", "show 0", "show 0 --script --json")
        ]
    finally:
        project.sheet.write_text(before)
    assert "differ in values, script" in said[0] and "hush" not in "".join(said)


def test_a_short_secret_is_masked_only_as_a_whole_word():
    mask = Masker({"train", "1024", "ab"})
    assert mask("train.py --key train 1024 ab training") == "train.py --key *** 1024 ab training"


@pytest.mark.thorough
@pytest.mark.parametrize("flag", ["", "--json"])
@pytest.mark.parametrize("command", ["best t.csv --over lr --by", "fit t.csv -v --by"])
@pytest.mark.parametrize("column", ["mirror", "api_key"])
def test_groups_that_differ_in_a_secret_are_told_apart_without_it(tmp_path, command, column, flag):
    cells = {"mirror": "https://me:hush-url-{}@example.org/a", "api_key": "hush-cell-{}"}[column]
    lines = [
        f"{n},{d},0.1,{cells.format(group)},{floor + 400 / n**0.3 + 40 / d**0.2}"
        for group, floor in (("one", 1.7), ("two", 1.8))
        for n in (10**7, 3 * 10**7, 10**8, 3 * 10**8)
        for d in (5 * n, 20 * n, 80 * n)
    ]
    (tmp_path / "t.csv").write_text("\n".join([f"params,tokens,lr,{column},val_loss", *lines]))
    with chdir(tmp_path):
        said = CliRunner().invoke(main, f"{command} {column} {flag}".split()).output
    assert "hush" not in said and "(secret 1)" in said and "(secret 2)" in said


def test_a_line_that_submit_skips_is_quoted_without_its_secret(local):
    local.write("mirror,lr\nb,1\n# https://me:hush-url@example.org/a,2\n", 'command = "t {{ lr }}"')
    said = run(local, "submit s.csv --dry-run").stdout
    assert "skipped  line 3: # https://" in said and "hush" not in said
