"""A config that breaks in mid-sweep stops neither the keeper nor `cancel`."""

import os

import pytest

from orchestrator import InputError, Sweep
from orchestrator.plan.rows import Plan
from tests.project import until

GOOD = "command = 'x'\n"
BROKEN = {
    "a folder": lambda path: path.mkdir(),
    "a pipe": os.mkfifo,
    "a link to itself": lambda path: path.symlink_to(path.name),
    "huge": lambda path: path.write_text(GOOD + "#" * 2_000_000),
    "nested lists": lambda path: path.write_text(f"{GOOD}values.v = {'[' * 2000}{']' * 2000}"),
    "nested tables": lambda path: path.write_text(f"{GOOD}values{'.v' * 2000} = 1"),
    "a long number": lambda path: path.write_text(f"{GOOD}values.v = {'1' * 5000}"),
    "a number for a table": lambda path: path.write_text(f"{GOOD}values = 1\nslurm = 2"),
    "a list for a table": lambda path: path.write_text(f"{GOOD}[[retry]]\n[[values]]"),
    "a table for a text": lambda path: path.write_text("[command]\n[backend]"),
    "an endless time": lambda path: path.write_text(f"{GOOD}retry.startup = '{'9' * 5000}'"),
    "a wild pattern": lambda path: path.write_text(f"{GOOD}logs.patterns = ['a{{{'9' * 30}}}']"),
}


@pytest.mark.parametrize("damage", BROKEN)
def test_a_config_that_cannot_be_read_is_bad_input_and_is_named(sweep, tmp_path, damage):
    made = sweep("n\n1\n", "")
    (tmp_path / "s.toml").unlink()
    BROKEN[damage](tmp_path / "s.toml")
    with pytest.raises(InputError, match=r"s\.toml"):
        made.submit(dry_run=True)


def test_the_keeper_and_cancel_outlive_a_broken_config(local):
    config = local.folder / "s.toml"
    command = "command = 'touch began{{ n }}; until [ -e go{{ n }} ]; do sleep 0.1; done'\n"
    local.write("n\n0\n1\n2\n", command + "[local]\njobs = 1\n")
    local.submit()

    config.write_text(command + '[values]\nx = "{{ n | dictsort }}"\n')
    local.sweep("results")
    (local.folder / "go0").touch()
    until((local.folder / "began1").exists)

    config.unlink()
    config.mkdir()
    (local.folder / "go1").touch()
    until((local.folder / "began2").exists)
    local.sweep("cancel", "all")
    local.wait_for(2, status="cancelled")


def test_cancel_outlives_an_error_that_nobody_foresaw(local, monkeypatch):
    local.write("n\n0\n", "command = 'sleep 600'")
    local.submit()
    monkeypatch.setattr(Plan, "__init__", lambda *_: 1 / 0)
    report = Sweep(local.sheet).cancel("all")
    assert report.rows == [0]
    assert report.warnings == ["The sheet is behind: division by zero"]
