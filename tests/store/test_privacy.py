"""A sweep's files stay out of git, and are no more readable than what they were made from."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from orchestrator.scaling.report import report
from orchestrator.store.files import replace_file
from orchestrator.store.readers import OWNER, Readers, readers_of
from tests.project import STAND_IN
from tests.testbed import users


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def staged(folder):
    for words in (["init", "-q"], ["add", "-A"], ["ls-files"]):
        listed = subprocess.check_output(["git", *words], cwd=folder, text=True)
    return listed.split()


def open_files_with(text, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [f.name for f in files if f.stat().st_mode & 0o044 and text.encode() in f.read_bytes()]


def test_git_stages_nothing_of_a_sweep_wherever_it_was_submitted_from(local):
    (local.folder / "work").mkdir()
    local.trains(1, config="run_root = 'out'")
    local.sweep("submit", "../s.csv", "--wait", cwd=local.folder / "work")
    assert staged(local.folder) == ["s.csv", "s.toml", "sweep.toml"]


def test_a_sweep_of_an_earlier_release_is_ignored_and_closed_once_it_is_looked_at(local):
    shutil.copytree(Path(__file__).with_name("format-2"), local.folder, dirs_exist_ok=True)
    (local.folder / ".sweep").mkdir()
    state = (local.folder / "state").rename(local.folder / ".sweep/s") / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"uid": os.getuid()}))
    for name in ("logs/s/a.out", "logs/.s.sweep-id", "runs/s/a/b", "runs/.s.sweep-id", "runs/mine"):
        (local.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (local.folder / name).touch()
    (local.folder / "s.toml").chmod(0o600)
    local.rows()
    ours = [name for name in staged(local.folder) if "/" in name]
    assert ours == ["runs/.s.sweep-id", "runs/mine"]
    assert open_files_with("8192", local.folder / ".sweep") == []


@pytest.mark.parametrize("private", ["s.csv", "s.toml", "sweep.toml", "own.sh"])
def test_no_copy_of_a_private_file_can_be_read_by_others(local, private):
    def word(name):
        return "hush" if name == private else "open"

    local.write(f"a\n{word('s.csv')}\n", f"template = 'own.sh'\nenv.B = '{word('s.toml')}'")
    (local.folder / "sweep.toml").write_text(
        f"backend = 'local'\nvalues.c = '{word('sweep.toml')}'"
    )
    script = f"test -z {{{{ a }}}}{{{{ c }}}}{word('own.sh')}\n{STAND_IN}\n"
    (local.folder / "own.sh").write_text(script)
    (local.folder / private).chmod(0o600)
    local.submit("--wait", code=None)
    (local.folder / "old.md").touch()
    for name in ("old.md", "new.csv"):
        local.sweep("results", "-o", name)
    assert "open" in (local.folder / ".sweep/s/attempts/idx_0-run1/1.sh").read_text()
    assert open_files_with("hush", local.folder) == []


def test_a_report_is_as_private_as_its_sweep_or_its_table(sweep, tmp_path):
    made = sweep("n,val_loss\n1,2.5\n", "command = 'true {{ n }}'")
    made.submit(adopt=True)
    for source, mode in [(made, 0o644), (made, 0o640), ("s.csv", 0o600)]:
        made.sheet.chmod(mode)
        report(source).save("r.html")
        assert (tmp_path / "r.html").stat().st_mode & 0o777 == mode


def test_a_colleague_sees_a_sweep_just_while_they_can_read_its_sources(local, colleague):
    def sees(*words):
        return local.sweep(*words, user=colleague, code=None).returncode == 0

    local.user = users.USER
    local.trains(1)
    (local.folder / "t.csv").write_text("command\ntrue\n")
    for name, mode in [("s.toml", 0o640), ("t.csv", 0o600)]:
        (local.folder / name).chmod(mode)
    local.sweep("submit", "t.csv", "--wait")
    local.submit("--wait")
    assert sees("status") and sees("tail", 0) and sees("show", 0, "--script")
    assert not sees("status", "--sheet", "t.csv")
    (local.folder / "t.csv").chmod(0o644)
    local.sweep("submit", "t.csv")
    assert sees("status", "--sheet", "t.csv") and sees("tail", 0, "--sheet", "t.csv")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to any group")
def test_a_copy_takes_its_sources_group_or_else_is_private(tmp_path):
    one, two, copy = (tmp_path / name for name in "abc")
    for group, path in enumerate([one, two], 4000):
        path.touch(0o640)
        os.chown(path, -1, group)
    replace_file(copy, b"", readers_of(one))
    assert (copy.stat().st_gid, copy.stat().st_mode & 0o777) == (4000, 0o640)
    assert readers_of(one, two) == OWNER


def test_a_file_in_a_closed_folder_is_private_also_behind_a_link(tmp_path):
    (tmp_path / "closed").mkdir(0o700)
    (tmp_path / "closed/config").touch()
    (tmp_path / "link").symlink_to("closed/config")
    assert readers_of(tmp_path / "link") == OWNER
    assert readers_of(tmp_path / "closed/config") == Readers(everyone=True)


def test_a_file_that_is_shared_with_one_user_is_not_opened_to_its_group(tmp_path):
    # The owner may write, the user 4000 may read, and the group and the others may do nothing.
    entries = [(1, 6, -1), (2, 4, 4000), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (source := tmp_path / "s.csv").touch()
    try:
        os.setxattr(source, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access lists")
    replace_file(tmp_path / "copy", b"", readers_of(source))
    assert os.getxattr(tmp_path / "copy", "system.posix_acl_access") == acl
