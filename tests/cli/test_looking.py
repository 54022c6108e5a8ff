import json
import os
import pty
import subprocess

import pytest

from orchestrator.cli import SECTIONS
from tests.project import until


def on_a_terminal(project, *arguments, typed=b""):
    ours, theirs = pty.openpty()
    with project.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        os.write(ours, typed)
        screen = subprocess.run(["cat"], stdin=ours, capture_output=True, check=False).stdout
    os.close(ours)
    return screen.decode()


def test_status_fits_one_screen_for_a_thousand_rows(local):
    lines = "".join(
        f"same,{2 ** (n % 10)},{n // 10}e18,a rather long note on row {n}\n" for n in range(1000)
    )
    config = "command = 'sleep 600; true {{ hidden_size }} {{ compute }}'"
    local.write("kind,hidden_size,compute,notes\n" + lines, config)
    local.submit()
    local.wait_for(status="running")
    screen = local.sweep("status").stdout.splitlines()
    assert len(screen) < 24
    assert max(map(len, screen)) <= 80
    assert next(line for line in screen if line.startswith("idx")).split()[:4] == [
        "idx",
        "hidden_size",
        "compute",
        "status",
    ]
    assert len(local.sweep("status", "--all").stdout.splitlines()) > 1000


def test_status_as_json_has_every_field_and_null_for_the_unknown(local):
    local.trains(2)
    local.submit("--rows", "0", "--wait")
    report = json.loads(local.sweep("status", "--json").stdout)
    done, new = report["rows"]
    assert (report["sweep"], done["step"], done["total_steps"], done["val_step"]) == ("s", 3, 3, 3)
    unknown = "reason job_id step total_steps train_loss val_loss val_step gpu_hours log run_dir"
    assert [new[name] for name in unknown.split()] == [None] * 10
    assert (new["status"], new["attempts"], new["stale"], new["removed"]) == (
        "new",
        0,
        False,
        False,
    )


def test_looking_writes_nothing(local):
    local.trains(1, "--hold-at 1")
    local.submit()
    local.wait_for(step=1)
    local.close()
    until(lambda: not local.processes())  # The agent outlives its runner, to end the script.

    def files():
        return {path: path.lstat().st_mtime_ns for path in (local.folder / ".sweep").rglob("*")}

    before = files()
    for command in (["status"], ["show", "0"], ["tail", "0"]):
        local.sweep(*command)
    assert files() == before


def test_colour_and_bars_appear_only_on_a_terminal(local):
    local.trains(1)
    local.submit("--wait")
    plain, rich = local.sweep("status").stdout, on_a_terminal(local, "status")
    assert ("\x1b[" in plain, "━" in plain, "\x1b[" in rich, "━" in rich) == (
        False,
        False,
        True,
        True,
    )
    local.env["NO_COLOR"] = "1"
    assert "\x1b[" not in on_a_terminal(local, "status")


def test_on_a_terminal_slurm_is_asked_for_with_the_cost(slurm, cluster):
    slurm.trains(3, config='[resources]\ngpus = 8\ntime = "20:00:00"')
    assert "Up to 480 GPU-hours" in on_a_terminal(slurm, "submit", "s.csv", typed=b"n\n")
    assert cluster.jobs() == []


def test_tail_reads_the_end_of_a_huge_log_with_bars_and_bad_bytes(local):
    local.write("command\ntrue\n")
    local.submit("--wait")
    until(lambda: not local.processes())
    with open(local.sweep("tail", "0", "--path").stdout.strip(), "r+b") as log:  # noqa: PTH123
        log.seek(1 << 30)
        log.write(b"\n10%\r50%\r99%\nbad \xff byte\n")
    assert local.sweep("tail", "0", "-n", "2").stdout == "99%\nbad \ufffd byte\n"


def test_tail_says_plainly_when_there_is_no_log(local):
    local.trains(3, "--hold-at 1", "[local]\njobs = 1")
    local.submit("--rows", "0-1")
    assert "no log yet, since it has not started" in local.sweep("tail", "1").stderr
    assert "no log yet, since it has not been submitted" in local.sweep("tail", "2").stderr
    assert "There is no row 7" in local.sweep("tail", "7", code=2).stderr


def test_a_command_finds_the_sweep_from_a_folder_below_and_says_when_there_is_none(local):
    assert "No sweep was submitted" in local.sweep("status", code=2).stderr
    local.trains(1)
    local.submit("--wait")
    assert local.sweep("status", cwd=local.folder / "runs").stdout.startswith("s: 1 row")


@pytest.mark.parametrize("command", [name for names in SECTIONS.values() for name in names])
def test_every_help_has_an_example(local, command):
    assert f"sweep {command}" in local.sweep(command, "--help").stdout.partition("Examples:")[2]


@pytest.mark.parametrize(
    ("words", "offered"), [("sweep sta", ["status"]), ("sweep tail ", ["0", "1"])]
)
def test_the_shell_completes_commands_and_indexes(local, words, offered):
    local.trains(2)
    local.submit()
    local.env |= {
        "_SWEEP_COMPLETE": "bash_complete",
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
    }
    assert local.sweep().stdout.split() == [f"plain,{word}" for word in offered]
