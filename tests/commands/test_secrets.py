"""Settings reach each row from its own submit. Secrets do too, or the row waits for them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator.scaling.report import report
from orchestrator.store.environment import environment_of, is_secret
from orchestrator.store.paths import Paths
from tests.project import STAND_IN, until

SETTINGS = """MAX_TOKEN_LEN=128 PAD_TOKEN_ID=50256 EOS_TOKEN=</s> EOS_TOKEN=END SORT_KEY=loss
NUM_PASS=3 PASS_AT_K=100 KEY_DIM=64 TOKEN_BUDGET=2e10 THINK_TOKEN=<think> TEXT_KEY=content
TOKENIZERS_PARALLELISM=false USE_AUTH_TOKEN=1 HF_TOKEN_PATH=/tmp PWD=/tmp DISPLAY=:99
REPO=ssh://git@example.org/a IMAGE=docker://ubuntu@sha256:ab12 ARGS=--eos_token=x"""
SECRETS = """HF_TOKEN=hush HF_TOKEN_2=hush WANDB_API_KEY=hush OPENAI_KEY=hush DB_PASS=123456
PGPASSWORD=hush MYSQL_PWD=hush GITHUB_PAT=hush AWS_ACCESS_KEY_ID=hush NGROK_AUTHTOKEN=hush
AWS_SECRET_ACCESS_KEY=/hush SLACK_WEBHOOK_URL=hush DISCORD_WEBHOOK=hush SENTRY_DSN=hush
ALERTS=https://hooks.example.org/services/T/B/hush CHAT=https://example.org/api/webhooks/1/hush
DATABASE_URL=postgres://me:hush@db/x DATA=https://example.org/a?sv=1&sig=hush
STORE=Server=db;Password=hush CACHE_KEY=0123456789abcdef0123456789abcdef
DB_PW=hush WANDBKEY=hush GEMINI=AIza0123456789abcdefghijklmnopqrstuvwxy"""


@pytest.mark.parametrize("entry", SETTINGS.split())
def test_a_setting_is_not_taken_for_a_secret(entry):
    assert not is_secret(*entry.split("=", 1))


@pytest.mark.parametrize("entry", SECRETS.split())
def test_a_secret_is_known_by_its_name_or_its_value(entry):
    assert is_secret(*entry.split("=", 1))


def held_rows(project, shown, config=""):
    """Rows that run one at a time, and only once the file `go` exists."""
    command = f"echo has {shown}; {STAND_IN} --hold-at 1 --n {{{{ n }}}}"
    limits = "slurm.max_queued = 1\nslurm.keeper_every = 3\nlocal.jobs = 1"
    project.write("n\n0\n1\n2\n", f"command = '{command}'\n{limits}\n{config}")
    for name in [name for name, value in project.env.items() if is_secret(name, value)]:
        del project.env[name]


def submit_with(project, *arguments, command="submit s.csv --rows", code=0, **variables):
    usual = project.env
    project.env = usual | variables
    try:
        done = project.sweep(*command.split(), *arguments, code=code)
    finally:
        project.env = usual
    assert "hush" not in done.stdout + done.stderr
    return done.stderr


def seen_by_rows(project):
    (project.folder / "go").touch()
    project.wait_for_sheet()
    stored = [file for file in project.folder.glob(".sweep/**/[!.]*") if file.is_file()]
    assert not [file for file in stored if b"hush" in file.read_bytes()]
    lines = (project.log(idx).splitlines() for idx in range(3))
    return [[line[4:] for line in each if line.startswith("has ")][-1] for each in lines]


def test_a_local_keeper_gives_each_row_the_settings_and_secrets_of_its_own_submit(local):
    held_rows(local, "${MAX_TOKEN_LEN-no} ${HF_TOKEN-no} ${SLACK_WEBHOOK_URL-no} ${SWEEP_SECRETS-}")
    said = submit_with(local, 0, MAX_TOKEN_LEN="128", HF_TOKEN="hush0")
    said += submit_with(local, 1, MAX_TOKEN_LEN="512", HF_TOKEN="hush1", SLACK_WEBHOOK_URL="hush")
    said += submit_with(local, 2, SLACK_WEBHOOK_URL="hush2")
    assert said == ""
    assert seen_by_rows(local) == ["128 hush0 no", "512 hush1 hush", "no no hush2"]
    assert [len(local.starts(idx)) for idx in range(3)] == [1, 1, 1]


def test_a_local_retry_gives_its_own_secrets(local):
    held_rows(local, "$HF_TOKEN")
    submit_with(local, "0-2", HF_TOKEN="hush0")
    local.sweep("cancel", 2)
    assert submit_with(local, 2, command="retry", HF_TOKEN="hush2") == ""
    assert seen_by_rows(local) == ["hush0", "hush0", "hush2"]


def test_rows_whose_secrets_died_with_a_local_keeper_wait_until_a_shell_has_them(local):
    held_rows(local, "${DATA_KEY-no}")
    submit_with(local, "0-1", DATA_KEY="hush0")
    local.wait_for(0, status="running")
    for keeper in local.processes("keeper"):
        keeper.kill()
    assert "row 1: the submit had another DATA_KEY" in submit_with(local, 2, DATA_KEY="hush2")
    assert "sweep rotate DATA_KEY" in " ".join(local.sweep("status").stdout.split())
    assert submit_with(local, command="resume", DATA_KEY="hush0") == ""
    assert seen_by_rows(local) == ["hush0", "hush0", "hush2"]


def test_rotate_gives_a_new_value_of_only_the_secret_that_it_names(local):
    held_rows(local, "${HF_TOKEN-no} $DATA_KEY")
    submit_with(local, "0-2", HF_TOKEN="hush0", DATA_KEY="hush-c4", VSCODE_IPC_TOKEN="hush")
    local.wait_for(0, status="running")
    assert "secret HF_TOKN" in submit_with(local, "HF_TOKN", command="rotate", code=2)
    said = submit_with(local, "HF_TOKEN", command="rotate", HF_TOKEN="hush1", DATA_KEY="hush-code")
    assert said == "For row 0, this applies from the next attempt.\n"
    assert seen_by_rows(local) == ["hush0 hush-c4", "hush1 hush-c4", "hush1 hush-c4"]


def test_on_slurm_the_keeper_sends_the_rows_of_each_submit_whose_secrets_it_can_hold(slurm):
    held_rows(slurm, "$SORT_KEY ${HF_TOKEN-no} ${DB_PASS-no} $MY_KEY", "env.MY_KEY = 'fixed'")
    assert submit_with(slurm, 0, SORT_KEY="a", HF_TOKEN="hush0") == ""
    assert submit_with(slurm, 1, SORT_KEY="b") == ""
    assert submit_with(slurm, 2, SORT_KEY="c", HF_TOKEN="hush0", DB_PASS="hush2") == ""
    assert seen_by_rows(slurm) == ["a hush0 no fixed", "b no no fixed", "c hush0 hush2 fixed"]


def test_on_slurm_a_row_waits_rather_than_take_the_keepers_value(slurm):
    held_rows(slurm, "$DATA_KEY")
    submit_with(slurm, "0-1", DATA_KEY="hush0")
    previewed = submit_with(slurm, 2, "--dry-run", DATA_KEY="hush2")
    assert previewed == submit_with(slurm, 2, DATA_KEY="hush2")
    assert "cannot send row 2" in previewed and "sweep rotate DATA_KEY" in previewed
    (slurm.folder / "go").touch()
    slurm.wait_for(2, status="waiting", blocked=True)
    submit_with(slurm, "DATA_KEY", command="rotate", DATA_KEY="hush3")
    assert seen_by_rows(slurm) == ["hush0", "hush0", "hush3"]


FAILS = """import os, sys
raise ValueError(f"{os.environ[sys.argv[1]]} was refused")
"""


def test_no_secret_of_a_cell_the_config_or_the_shell_is_stored_or_reported(
    sweep, tmp_path, monkeypatch
):
    (tmp_path / "fails.py").write_text(FAILS)
    commands = [f"python fails.py {name}" for name in ("DB_PASS", "HF_TOKEN")]
    commands += [f"MY_TOKEN=hush-{n} python fails.py MY_TOKEN" for n in ("one", "two")]
    notify = "notify = 'echo https://hooks.example.org/hush-hook >told'"
    made = sweep("\n".join(["command", *commands]), f"{notify}\nenv.HF_TOKEN = 'hush-config'")
    with monkeypatch.context() as shell:
        shell.setenv("DB_PASS", "hush")
        made.submit()
    rows = made.wait().rows
    assert [(row.error, row.stale) for row in rows] == [("ValueError: *** was refused", False)] * 4
    made.update_sheet(reparse=True)
    until(lambda: (told := tmp_path / "told").exists() and "hush-hook" in told.read_text())
    stored = [*made.paths.home.glob("state.*"), *made.paths.home.glob("[at]*/**/*.json")]
    assert [file for file in stored if "hush" in file.read_text()] == []
    page = report(made).html()
    assert "hush-" not in page and "MY_TOKEN=(secret 2)" in page
    made.sheet.write_text(made.sheet.read_text().replace("hush-two", "hush-three"))
    assert [row.stale for row in made.status().rows] == [False, False, False, True]


def test_a_row_that_was_stored_with_its_secret_stays_current(sweep, tmp_path):
    made = sweep("command\nHF_TOKEN=hush true\n", "")
    shutil.copytree(Path(__file__).parents[1] / "store/format-2/state", made.paths.home)
    state = json.loads(made.paths.state.read_text())
    state |= {"uid": os.getuid(), "unstarted": {}}
    run = state["runs"]["idx_0-run1"] | {
        "inputs": {"command": "HF_TOKEN=hush true"},
        "attempts": [],
    }
    state |= {"runs": {"idx_0-run1": run}, "upgraded_at": 4e9}
    made.paths.state.write_text(json.dumps(state))
    assert [(row.status, row.stale) for row in made.status().rows] == [("done", False)]
    made.update_sheet()
    assert "hush" not in made.paths.state.read_text()
    assert made.paths.old_state(2).stat().st_mode & 0o077 == 0


def test_rows_stored_without_the_names_of_their_secrets_still_get_the_senders(
    tmp_path, monkeypatch
):
    paths = Paths(tmp_path)
    paths.scripts.mkdir()
    (paths.scripts / "old.env").write_bytes(b"DATA=then\0SLACK_WEBHOOK_URL=then\0")
    for name in ("DATA", "SLACK_WEBHOOK_URL", "HF_TOKEN", "MAX_TOKEN_LEN", "LATER"):
        monkeypatch.setenv(name, "now")
    env = environment_of(paths, "old.jsonl")
    assert env["DATA"] == env["SLACK_WEBHOOK_URL"] == "then"
    assert env["HF_TOKEN"] == env["MAX_TOKEN_LEN"] == "now"
    assert "LATER" not in env
