"""A sheet on a laptop, through a real sshd with the Slurm testbed behind it."""

import json
import os
import pty
import select
import sys
from pathlib import Path

import openpyxl
import psutil
import pytest

from orchestrator import InputError, Sweep
from tests.commands.test_debug import use_pdb
from tests.conftest import _do_without
from tests.mirror import sshd
from tests.project import STAND_IN, Project, until
from tests.scaling.synthetic import isoflop_table

FOLDER = "my study; $(touch pwned) 'x'"


class Laptop(Project):
    """It has no Slurm. `there` is the sweep's folder on the cluster."""

    def __init__(self, folder, slurm, server):
        super().__init__(folder, "slurm", {"SLURM_CONF": os.devnull})
        self.server, self.there = server, slurm.folder / FOLDER
        self.configure()

    def configure(self, **keys):
        keys = {"host": "cluster", "folder": str(self.there)} | keys
        keys["options"] = ["-F", str(self.server.config)]
        lines = (f"remote.{key} = {json.dumps(value)}\n" for key, value in keys.items())
        (self.folder / "sweep.toml").write_text('slurm.keeper_every = "3s"\n' + "".join(lines))


@pytest.fixture
def laptop(slurm, tmp_path_factory):
    if not sshd.PROGRAM:
        _do_without("there is no sshd, which `make test` installs")
    server = sshd.Sshd(slurm, tmp_path_factory.mktemp("ssh"))
    slurm.run("true")  # This gives its folder to the testbed's user.
    server.start()
    yield Laptop(tmp_path_factory.mktemp("laptop"), slurm, server)
    server.stop()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


@pytest.mark.slow
def test_history_diff_plot_and_show_work_from_the_laptop(laptop):
    laptop.write("level\n3\n4\n", f"command = '{STAND_IN} --loss {{{{ level }}}}'")
    laptop.submit("--wait")
    assert json.loads(laptop.sweep("history", "--json").stdout)["summary"]["done"] == 2
    assert "train_loss by step" in laptop.sweep("plot", "0,1").stdout
    assert len(json.loads(laptop.sweep("show", 0, 1, "--json").stdout)) == 2
    edit(laptop.sheet, "4,", "5,")
    assert json.loads(laptop.sweep("diff", 1, "--json").stdout)["values"] == {"level": [4, 5]}


def test_every_command_works_from_the_laptop_with_one_login(laptop):
    (laptop.folder / "jobs").mkdir()
    (laptop.folder / "jobs/part.j2").write_text("echo says {{ word | quote }}\n")
    (laptop.folder / "jobs/run.sh.j2").write_text(
        f'{{% include "jobs/part.j2" %}}{STAND_IN} --hold-at 2 --loss {{{{ loss_at }}}}\n'
    )
    laptop.write("word,loss_at\n$(touch pwned),3\n`id`,4\n", 'template = "jobs/run.sh.j2"')
    assert "Sweeps will work here" in laptop.sweep("doctor").stdout
    done = laptop.submit("--where", "word != '\"; touch pwned; \"'")
    assert done.stdout.startswith("s: submitted 2 rows") and done.stderr == ""
    assert [line["idx"] for line in laptop.cells()] == ["0", "1"]
    laptop.wait_for(step=2)
    inside = laptop.sweep("shell", 0, "--", "bash", "-c", "pwd; exit 7", code=7)
    assert inside.stdout == f"{laptop.there}\n"
    assert "cancelled row 1" in laptop.sweep("cancel", 1).stdout
    assert laptop.cells()[1]["status"] == "cancelled"
    with laptop.start("tail", 0, "-f", "-n", 9999) as tail:
        assert "says $(touch pwned)\n" in iter(tail.stdout.readline, "")
        (laptop.there / "go").touch()
        assert tail.wait(90) == 0
    laptop.sweep("watch", code=1)
    assert laptop.cells()[0]["val_loss"] == "3.0"
    assert "wrote 2 lines to r.csv" in laptop.sweep("results", "-o", "r.csv").stderr
    assert "$(touch pwned)" in (laptop.folder / "r.csv").read_text()
    assert "the sheet itself" in laptop.sweep("results", "-o", "s.csv", code=2).stderr
    assert laptop.server.logins == 1
    assert not [*laptop.there.parent.rglob("pwned"), *laptop.there.glob("r.csv")]


def test_fits_and_reports_land_on_the_laptop_and_replace_no_other_file(laptop):
    isoflop_table().to_csv(laptop.sheet, index=False)
    (laptop.folder / "s.toml").write_text("command = 'false {{ params }} {{ tokens }}'")
    laptop.submit("--adopt")
    assert json.loads(laptop.sweep("fit", "--json").stdout)["n"] == 28
    made = json.loads(laptop.sweep("report", "--figures", "for paper", "--json").stdout)
    assert made["page"] == "s-report.html" and made["figures"][0].startswith("for paper/")
    assert all((laptop.folder / name).stat().st_size for name in [made["page"], *made["figures"]])
    (laptop.folder / "mine.html").write_text("mine")
    assert "--force" in laptop.sweep("report", "-o", "mine.html", code=2).stderr
    assert (laptop.folder / "mine.html").read_text() == "mine"


def test_a_workbook_keeps_what_was_edited_meanwhile_and_waits_while_it_is_open(laptop):
    book = openpyxl.Workbook()
    for row in (["n", "note"], [0, "first"], [1, "second"]):
        book.active.append(row)
    book.create_sheet("plans")["A1"] = "=1+1"
    laptop.sheet = laptop.folder / "s.xlsx"
    book.save(laptop.sheet)
    (laptop.folder / "s.toml").write_text(f"command = '{STAND_IN} --loss 2.{{{{ n }}}}'")
    laptop.submit()
    book = openpyxl.load_workbook(laptop.sheet)
    book.active["B2"], book["plans"]["A2"] = "edited", "more plans"
    book.save(laptop.sheet)
    (lock := laptop.folder / "~$s.xlsx").touch()
    saved = laptop.sheet.read_bytes()
    assert "is open in Excel" in laptop.sweep("watch").stderr
    assert laptop.sheet.read_bytes() == saved
    lock.unlink()
    laptop.sweep("status")
    book = openpyxl.load_workbook(laptop.sheet)
    header, *lines = book.active.values
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    assert [(r["note"], r["val_loss"]) for r in rows] == [("edited", 2.0), ("second", 2.1)]
    assert list(book["plans"].values) == [("=1+1",), ("more plans",)]


def test_edits_in_both_places_are_named_and_neither_copy_is_overwritten(laptop):
    laptop.write("n,note\n0,a\n1,b\n", "command = 'true {{ n }}'")
    laptop.submit("--wait")
    mirror = laptop.there / "s.csv"
    edit(mirror, "0,a", "0,there")
    edit(laptop.sheet, "1,b", "7,b")
    both = mirror.read_bytes(), laptop.sheet.read_bytes()
    said = laptop.submit("--stale", code=2).stderr
    assert "row 0: note a → there" in said and "row 1: n 1 → 7" in said
    assert "differs in its two copies" in laptop.sweep("status").stderr
    assert "differs in its two copies" in laptop.sweep("clean", "--yes", code=2).stderr
    assert (mirror.read_bytes(), laptop.sheet.read_bytes()) == both
    edit(laptop.sheet, "0,a", "0,there")
    assert [row["stale"] for row in laptop.rows()] == [False, True]
    edit(laptop.there / "s.toml", "true", "false")
    assert "s.toml was changed on the cluster" in laptop.submit(code=2).stderr
    (laptop.folder / "s.toml").write_text("broken = [")
    assert "cancelled nothing" in laptop.sweep("cancel", "all").stdout


def test_what_is_private_on_the_laptop_is_private_on_the_cluster_and_in_exports(laptop):
    def open_files():
        files = (path for top in (laptop.there, laptop.folder) for path in top.rglob("*"))
        readable = (path for path in files if path.is_file() and path.stat().st_mode & 0o044)
        return {path.name for path in readable if b"hush" in path.read_bytes()}

    laptop.write("word,val_loss\nhush,2\n", "command = 'echo {{ word }} hush'")
    (laptop.folder / "s.toml").chmod(0o600)
    laptop.submit("--adopt")
    laptop.sweep("results", "-o", "r.csv")
    assert open_files() <= {"s.csv", "backup.csv"} and "s.csv" in open_files()
    laptop.sheet.chmod(0o600)
    laptop.sweep("status")
    assert open_files() == set()
    assert (laptop.folder / ".sweep/s/remote.json").stat().st_mode & 0o077 == 0
    assert all((top / ".sweep/.gitignore").exists() for top in (laptop.there, laptop.folder))


def test_a_connection_that_drops_in_mid_submit_doubles_nothing(laptop, slurm, cluster):
    slurm.shim("sbatch", f'"$REAL" "$@"; touch {slurm.folder}/sent; sleep 2')
    laptop.server.write_profile()
    laptop.trains(3)
    with laptop.start("submit", "s.csv") as submit:
        until((slurm.folder / "sent").exists, every=0.05)
        laptop.server.cut_connections()
        assert "safe to repeat" in submit.communicate(timeout=60)[1]
    assert submit.returncode == 1
    with laptop.sheet.open("a") as sheet:
        sheet.write("3\n")
    laptop.submit("--wait")
    assert [(line["idx"], line["status"]) for line in laptop.cells()] == [
        (str(n), "done") for n in range(4)
    ]
    starts = laptop.there.glob("runs/s/*/starts")
    assert [len(each.read_text().splitlines()) for each in starts] == [1] * 4


def test_without_a_connection_status_shows_what_it_last_knew_and_watch_leaves_the_login_node(
    laptop,
):
    def watchers():
        found = psutil.process_iter(["cmdline", "cwd"])
        here = (each.info for each in found if each.info["cwd"] == str(laptop.there))
        return [each for each in here if "serve" in each["cmdline"][:-1]]

    laptop.trains(1, "--hold-at 2")
    laptop.submit()
    laptop.wait_for(step=2)
    laptop.sweep("status")
    with laptop.start("watch") as watch:
        until(watchers)
        laptop.server.stop()
        assert watch.wait(60) == 1
    screen = laptop.sweep("status").stdout
    assert "no connection to cluster" in screen and "s ago" in screen and "1 running" in screen
    found = json.loads(laptop.sweep("status", "--json").stdout)
    assert found["rows"][0]["step"] == 2 and found["offline"]["age"] > 0
    assert "no connection" in laptop.sweep("cancel", "all", code=1).stderr
    until(lambda: not watchers())


def test_on_a_terminal_submit_asks_and_ctrl_c_stops_only_the_view(laptop):
    def read_until(text, said=""):
        while text not in said:
            assert select.select([ours], [], [], 25)[0], said
            said += os.read(ours, 9999).decode(errors="replace")
        return said

    laptop.trains(1, "--hold-at 2")
    ours, theirs = pty.openpty()
    with laptop.start(
        "submit", "s.csv", "--wait", stdin=theirs, stdout=theirs, stderr=theirs
    ) as run:
        try:
            login = read_until("Submit?")
            # ssh shows a banner at the same log level as a second factor's instructions.
            assert "Authorised use only" in login and "Welcome" not in login
            os.write(ours, b"y\r")
            read_until("1 running")
            os.write(ours, b"\x03")
            read_until("The jobs go on")
            assert run.wait(60) == 130
        finally:
            run.kill()
    assert laptop.row()["status"] == "running"


@pytest.mark.slow
def test_pdb_works_from_the_laptop(laptop):
    command = f"{sys.executable} -c 'import os; state = []; breakpoint(); print()'"
    laptop.write("n\n1\n", f'command = "{command}"')
    use_pdb(laptop, 0, ask="'SLURM_JOB_ID' in os.environ", answer="True")
    assert laptop.row()["status"] == "new"


@pytest.mark.parametrize(
    ("setting", "is_limited"), [("", True), ("ConnectTimeout 90", False), ("ProxyJump jump", False)]
)
def test_only_a_direct_connection_with_no_timeout_of_its_own_gets_ours(laptop, setting, is_limited):
    config = laptop.server.config
    direct = config.read_text()
    jump = direct.replace("Host cluster", "Host jump").replace("RemoteCommand tmux\n", "")
    config.write_text(f"{direct}{setting}\n{jump}")
    laptop.shim("ssh", f'echo "$@" >>{laptop.folder}/calls; exec $REAL "$@"')
    laptop.trains(1)
    laptop.submit("--dry-run")
    assert ("ConnectTimeout" in (laptop.folder / "calls").read_text()) is is_limited
    assert laptop.server.logins == (2 if "jump" in setting else 1)


def test_a_sweep_that_is_missing_or_of_another_version_there_is_named(laptop):
    laptop.trains(1)
    laptop.configure(sweep="~/my env/sweep")
    assert "There is no ~/my env/sweep to run on cluster" in laptop.submit(code=2).stderr
    program = laptop.server.home / "my env/sweep"
    program.parent.mkdir()
    for script, said in [
        ("echo \"Error: No such command 'serve'.\" >&2; exit 2", "No such command"),
        ("echo sweep speaks protocol 99 7.0", "it is 7.0"),
    ]:
        program.write_text(f"#!/bin/sh\n{script}")
        program.chmod(0o755)
        complaint = laptop.submit(code=2).stderr
        assert "another version" in complaint and said in complaint
    assert not laptop.there.exists()
    program.write_text(f'#!/bin/sh\nexec {Path(sys.executable).with_name("sweep")} "$@"')
    assert "would submit 1 row" in laptop.submit("--dry-run").stdout


def test_python_does_not_run_a_remote_sweep_on_the_laptop(sweep):
    sweep("n\n1\n", "command = 'true'\nremote = {host = 'cluster', folder = 'study'}")
    for method in (Sweep.submit, Sweep.status):
        with pytest.raises(InputError, match="runs on cluster"):
            method(Sweep("s.csv"))


def test_a_renamed_sheet_is_still_one_sweep_and_takes_every_other_command(laptop):
    laptop.write("lr,val_loss\n1,3\n2,2.9\n4,2.8\n", "command = 'true {{ lr }}'")
    laptop.submit("--dry-run")
    laptop.submit("--adopt")
    for suffix in ("csv", "toml"):
        (laptop.folder / f"s.{suffix}").rename(laptop.folder / f"t.{suffix}")
    assert "nothing to start" in laptop.sweep("submit", "t.csv", "--continues", "s.csv").stdout
    assert "cancelled nothing" in laptop.sweep("cancel", "all").stdout
    for words in ("show 0", "pause", "resume", "retry all", "clean", "best --over lr --extend"):
        assert json.loads(laptop.sweep(*words.split(), "--sheet", "t.csv", "--json").stdout)
    assert "\n8," in (laptop.folder / "t.csv").read_text()
