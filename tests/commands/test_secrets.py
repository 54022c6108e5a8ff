"""Settings reach each row from its own submit. Secrets do too, or are named, and are not stored."""

import pytest

from orchestrator.store.environment import environment_of, is_secret
from orchestrator.store.paths import Paths
from tests.project import STAND_IN

SETTINGS = """MAX_TOKEN_LEN=128 PAD_TOKEN_ID=50256 EOS_TOKEN=</s> EOS_TOKEN=END SORT_KEY=loss
NUM_PASS=3 PASS_AT_K=100 KEY_DIM=64 TOKEN_BUDGET=2e10 THINK_TOKEN=<think> TEXT_KEY=content
TOKENIZERS_PARALLELISM=false USE_AUTH_TOKEN=1 HF_TOKEN_PATH=/tmp PWD=/tmp DISPLAY=:99
REPO=ssh://git@example.org/a IMAGE=docker://ubuntu@sha256:ab12 ARGS=--eos_token=x"""
SECRETS = """HF_TOKEN=hush HF_TOKEN_2=hush WANDB_API_KEY=hush OPENAI_KEY=hush DB_PASS=123456
PGPASSWORD=hush MYSQL_PWD=hush GITHUB_PAT=hush AWS_ACCESS_KEY_ID=hush NGROK_AUTHTOKEN=hush
AWS_SECRET_ACCESS_KEY=/hush SLACK_WEBHOOK_URL=hush DISCORD_WEBHOOK=hush SENTRY_DSN=hush
ALERTS=https://hooks.example.org/services/T/B/hush CHAT=https://example.org/api/webhooks/1/hush
DATABASE_URL=postgres://me:hush@db/x DATA=https://example.org/a?sv=1&sig=hush
STORE=Server=db;Password=hush CACHE_KEY=0123456789abcdef0123456789abcdef"""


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


def submit_with(project, *arguments, command="submit s.csv --rows", **variables):
    usual = project.env
    project.env = usual | variables
    try:
        done = project.sweep(*command.split(), *arguments)
    finally:
        project.env = usual
    assert "hush" not in done.stdout + done.stderr
    return done.stderr


def seen_by_rows(project):
    (project.folder / "go").touch()
    project.wait_for_sheet()
    stored = [file for file in project.folder.glob(".sweep/**/*") if file.is_file()]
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


def test_secrets_that_died_with_a_local_keeper_are_named(local):
    held_rows(local, "${HF_TOKEN-no}")
    submit_with(local, "0-1", HF_TOKEN="hush0")
    local.wait_for(0, status="running")
    for keeper in local.processes("keeper"):
        keeper.kill()
    assert "This shell does not set HF_TOKEN" in submit_with(local, 2)


def test_on_slurm_settings_arrive_and_a_secret_that_the_keeper_may_lack_is_named(slurm):
    shown = "$MAX_TOKEN_LEN $SORT_KEY ${HF_TOKEN-no} $MY_KEY"
    held_rows(slurm, shown, "env.MY_KEY = 'fixed'")
    assert submit_with(slurm, 0, MAX_TOKEN_LEN="128", SORT_KEY="a", HF_TOKEN="hush0") == ""
    assert submit_with(slurm, 1, MAX_TOKEN_LEN="512", SORT_KEY="b", MY_KEY="hush") == ""
    last = {"MAX_TOKEN_LEN": "64", "SORT_KEY": "c", "HF_TOKEN": "hush2"}
    previewed, said = submit_with(slurm, 2, "--dry-run", **last), submit_with(slurm, 2, **last)
    assert previewed == said
    assert all(words in said for words in ("not stored: HF_TOKEN.", "row 2", "[env] in s.toml"))
    slurm.sweep("cancel", 2)
    assert "not stored: HF_TOKEN." in submit_with(slurm, 2, command="retry", **last)
    first, second, third = seen_by_rows(slurm)
    assert [first, second] == ["128 a hush0 fixed", "512 b no fixed"]
    assert third in ("64 c hush0 fixed", "64 c no fixed")  # The keeper sent it, or row 1's job.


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
