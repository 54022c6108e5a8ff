"""`sweep report --live`, asked over HTTP. The page itself is tried in tests/scaling/report."""

import json
import re

import psutil
import pytest
from markupsafe import escape

from tests.live import MARKUP, order, served, write_trainer
from tests.mirror.test_laptop import laptop  # noqa: F401
from tests.project import until

PASSWORD, KEY = "correct-horse.battery", "hf_" + "a1" * 17


def column(live, name):
    response = live.get("/update?$")
    return response.status == 200 and json.loads(response.text)["data"]["columns"].get(name)


def test_it_answers_only_its_own_address_shows_no_secret_and_changes_nothing(local):
    local.write(f"n,hub\n0,{KEY}\n", write_trainer(local.folder, "{{ hub }}"))
    order(local.folder, 0, "fail")
    local.env["SERVICE_PASSWORD"] = PASSWORD
    local.submit("--wait", code=1)
    del local.env["SERVICE_PASSWORD"]  # The page is served from another shell.
    until(lambda: not local.processes())
    assert PASSWORD in local.log() and KEY in local.log()

    def files():
        return {path: path.lstat().st_mtime_ns for path in local.folder.rglob("*")}

    before = files()
    with served(local, "s.csv") as live:
        process, token = psutil.Process(live.process.pid), live.query.removeprefix("token=")
        assert [each.laddr for each in process.net_connections()] == [("127.0.0.1", live.port)]
        assert len(token) >= 40
        assert token not in f"{process.cmdline()} {process.environ()}" and not process.children()

        page, update, row = map(live.get, ["/?$", "/update?$", "/row?$&idx=0"])
        assert page.headers["Referrer-Policy"] == "no-referrer" and "Set-Cookie" not in page.headers
        for response in (page, update, row):
            assert response.status == 200
            assert not any(secret in response.text for secret in (PASSWORD, KEY, token))
        assert f"{escape(MARKUP)} signed in as *** ***" in row.text
        assert "<img" not in row.text + json.loads(update.text)["html"]
        assert live.get(f"/update?$&seen={json.loads(update.text)['version']}").text == ""
        assert "no such row" in live.get("/row?$&idx=7").text

        for target in (
            "/",
            "/update",
            "/row?idx=0",
            "/?token=",
            "/?$x",
            "/?token=%ff%00",
            "/s.csv",
        ):
            assert live.get(target).status == 403, target
        for host in ("example.org", f"localhost.example.org:{live.port}", ""):
            assert live.get("/?$", Host=host).status == 403, host
        assert live.get("/row?$", Host="localhost:8000").status == 200  # As through `ssh -L`.
        for target in (
            "/s.csv?$",
            "/../s.toml?$",
            "/logs/s/?$",
            "/row?$&idx=../0",
            "/row?$&idx=-1",
        ):
            assert live.get(target).status == 404, target
        for method in ("POST", "PUT", "DELETE"):
            assert live.get("/?$", method).status == 405
        live.stop()
    assert files() == before


def test_options_that_do_not_go_with_it_are_refused(local):
    assert "writes no file" in local.sweep("report", "--live", "-o", "a.html", code=2).stderr
    assert "--port needs --live" in local.sweep("report", "--port", 8000, code=2).stderr


@pytest.mark.slow
def test_it_serves_a_sheet_before_its_submit_and_outlasts_a_broken_config(local):
    config = write_trainer(local.folder)
    local.write("n\n0\n", config)
    assert "no column" in local.sweep("report", "s.csv", "--live", "--loss", "x", code=2).stderr
    with served(local, "s.csv") as live:
        taken = local.sweep("report", "s.csv", "--live", "--port", live.port, code=2)
        assert "Choose another --port" in taken.stderr
        assert column(live, "status") == ["new"]
        local.submit()
        until(lambda: column(live, "step") == [10])
        (local.folder / "s.toml").write_text("command = ")
        order(local.folder, 0, "fail")
        until(lambda: "row 0 failed" in live.get("/update?$").text)
        assert "sheet-is-old" in live.get("/update?$").text
        (local.folder / "s.toml").write_text(config)
        until(lambda: column(live, "status") == ["failed"])


@pytest.mark.slow
def test_many_pages_ask_slurm_no_more_often_than_one_and_none_asks_nothing(slurm):
    slurm.write("n\n0\n", write_trainer(slurm.folder))
    slurm.submit()
    slurm.wait_for(step=10)
    calls = slurm.folder / "calls"
    slurm.shim("squeue", f'date +%s.%N >> {calls}; exec "$REAL" "$@"')
    with served(slurm) as live:
        with pytest.raises(AssertionError):
            until(lambda: len(calls.read_text().split()) > 1, timeout=6)
        until(lambda: live.get("/update?$") and len(calls.read_text().split()) > 4, every=0.01)
    times = list(map(float, calls.read_text().split()))
    assert times[-1] - times[0] > 2 * (len(times) - 1)


@pytest.mark.slow
def test_a_laptop_serves_it_through_its_one_login_and_comes_back_after_a_cut(laptop):  # noqa: F811
    laptop.write("n\n0\n1\n", "command = 'echo started {{ n }}; until [ -e go ]; do sleep 1; done'")
    laptop.submit()

    def on_the_cluster():
        sessions = psutil.Process(laptop.server._process.pid).children(recursive=True)
        words = {each: each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])}
        return [each for each in sessions if "serve" in words.get(each, [])]

    assert "no column" in laptop.sweep("report", "--live", "--loss", "x", code=2).stderr
    with served(laptop) as live:
        until(lambda: "started 1" in live.get("/row?$&idx=1").text or not column(live, "status"))
        assert re.search(r"<h1>s</h1>", live.get("/?$").text)
        [feed] = on_the_cluster()
        assert not feed.net_connections("inet")
        everyone = [feed, *psutil.Process(live.process.pid).children(recursive=True)]
        assert live.query[6:] not in str([each.cmdline() for each in everyone])
        assert laptop.server.logins == 1

        laptop.server.cut_connections()
        assert "connection to cluster" in live.get("/update?$").text
        laptop.sweep("cancel", 1)
        until(lambda: column(live, "status") == ["running", "cancelled"])
        live.stop()
    until(lambda: not on_the_cluster())
