import os
import subprocess
import sys
import time

import pytest

from orchestrator import SweepError
from orchestrator.store import lock
from orchestrator.store.lock import locked

PRELUDE = """
import os, pathlib, sys
from orchestrator.store.lock import locked
at = pathlib.Path(sys.argv[1])
"""
COUNT = """
for _ in range(50):
    with locked(at / "lock"):
        (at / "n").write_text(str(int((at / "n").read_text()) + 1))
"""


def python(code, folder):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code, folder])


def test_the_lock_admits_one_process_at_a_time(tmp_path):
    (tmp_path / "n").write_text("0")
    assert [process.wait() for process in [python(COUNT, tmp_path) for _ in range(4)]] == [0] * 4
    assert (tmp_path / "n").read_text() == "200"


def test_the_lock_of_a_dead_process_is_taken_at_once(tmp_path):
    assert python("with locked(at): os.kill(os.getpid(), 9)", tmp_path).wait() == -9
    with locked(tmp_path, patience=0) as lease:
        assert lease.confirm() is None


def test_the_lock_of_another_host_holds_until_its_heartbeat_is_old(tmp_path):
    (tmp_path / "1").symlink_to("elsewhere:1")
    with pytest.raises(SweepError, match="still holds"), locked(tmp_path, patience=0):
        pass
    os.utime(tmp_path / "1", (0, 0), follow_symlinks=False)
    with locked(tmp_path, patience=0):
        assert not (tmp_path / "1").is_symlink()


def test_a_holder_that_was_taken_for_dead_may_not_write(tmp_path):
    with locked(tmp_path) as slow:
        (tmp_path / "2").symlink_to("elsewhere:1")
        with pytest.raises(SweepError, match="took over"):
            slow.confirm()


SKEWS = [-86400, -3600, 0, 1, 3600]


@pytest.fixture
def short_lease(monkeypatch):
    for name, seconds in {"LEASE": 1.2, "WATCH": 0.6, "QUIET_WAIT": 0.1}.items():
        monkeypatch.setattr(lock, name, seconds)


def date(link, skew):
    os.utime(link, (time.time() + skew,) * 2, follow_symlinks=False)


@pytest.mark.thorough
@pytest.mark.parametrize("skew", SKEWS)
def test_a_dead_holders_lock_is_taken_whatever_its_date(tmp_path, short_lease, capsys, skew):
    (tmp_path / "1").symlink_to("elsewhere:7")
    date(tmp_path / "1", skew)
    with locked(tmp_path, patience=30):
        assert not (tmp_path / "1").is_symlink()
    assert capsys.readouterr().err.count("waiting for process 7 on elsewhere") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("skew", SKEWS)
def test_a_live_holder_keeps_the_lock_whatever_its_clock(tmp_path, short_lease, monkeypatch, skew):
    (tmp_path / "1").symlink_to("elsewhere:7")
    date(tmp_path / "1", skew)
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: (sleep(s), date(tmp_path / "1", skew)))
    with pytest.raises(SweepError, match="7 on elsewhere still holds"), locked(tmp_path, 1.5):
        pass


def test_submit_says_that_it_waits_for_a_lock_dated_an_hour_ahead_and_gets_it(local):
    local.trains(1)
    link = local.folder / ".sweep/s/lock/1"
    link.parent.mkdir(parents=True)
    link.symlink_to("elsewhere:7")
    date(link, 3600)
    submitted = local.submit()
    assert "waiting for process 7 on elsewhere" in submitted.stderr
    assert "submitted 1 row" in submitted.stdout
