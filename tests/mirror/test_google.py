"""A Google Sheet, against a stand-in on loopback."""

import json
import shutil
import sys
from copy import deepcopy
from pathlib import Path

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from tests.mirror.google_stand_in import ACCOUNT, GID, TOKEN, URL, Formula, Google, private_key
from tests.mirror.test_laptop import laptop  # noqa: F401 (a fixture)
from tests.project import STAND_IN, await_idle_keepers, until

MIRROR = "scaling_märz.csv"


@pytest.fixture
def google(monkeypatch, tmp_path_factory):
    with Google() as server:
        server.env = server.variables(tmp_path_factory.mktemp("google"))
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()
    assert not server.faults, server.faults[0]


@pytest.fixture
def run(google, sweep, tmp_path):
    """Runs a command in this process. The rows have their losses, so none needs a job."""
    google.tab.rows = [["lr", "note", "val_loss"], *([2**n, f"n{n}", 3 - n / 8] for n in range(4))]
    Path("sweep.toml").write_text("backend = 'local'\ncommand = 'true {{ lr }}'")

    def invoke(*words, code=0):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == code, result.output
        await_idle_keepers(tmp_path)
        return result.output

    return invoke


def losses_by_note(google):
    """What the formula of the docs would show, for each row."""
    rows = google.results.records()
    results = {row["idx"]: row.get("val_loss", row.get("sweep_val_loss")) for row in rows}
    return {row["note"]: results[row["idx"]] for row in google.tab.records()}


def test_a_sheet_runs_from_its_url_and_the_keeper_brings_its_results(google, local):
    local.env |= google.env
    typed = [
        ["Cooldown study"],
        [],
        ["Loss at", "tag", "time", "flags", "on"],
        [0.1 + 0.2, "007", "2:00:00", "--a=1,2; x", True],
        [Formula("=A4*10", 3), "=x"],
    ]
    google.tab.rows = deepcopy(typed)
    assert f"sweep submit '{MIRROR}'" in local.sweep("init", URL).stderr
    command = f"echo {{{{ tag }}}}; {STAND_IN} --hold-at 1 --loss {{{{ loss_at }}}}"
    (local.folder / MIRROR).with_suffix(".toml").write_text(f"command = '{command}'")
    google.tab.rows[4][1] = typed[4][1] = "x"
    assert "submitted 2 rows" in local.sweep("submit", URL).stdout
    (local.folder / "go").touch()
    until(lambda: [row["status"] for row in google.results.records()] == ["done"] * 2)
    assert [(r["idx"], r["val_loss"]) for r in google.results.records()] == [(0, 0.3), (1, 3)]
    assert [row["idx"] for row in google.tab.records(header=2)] == [0, 1]
    assert [row[: len(own)] for row, own in zip(google.tab.rows, typed, strict=True)] == typed
    assert local.sweep("tail", 0, "-n", 99).stdout.count("007\n") == 1
    stored = b"".join(path.read_bytes() for path in local.folder.rglob("*") if path.is_file())
    assert TOKEN.encode() not in stored and private_key().split()[4].encode() not in stored


@pytest.mark.parametrize("write", range(5))
@pytest.mark.parametrize("meddling", ["sort", "insert a column", "insert a row"])
@pytest.mark.thorough
def test_the_owners_cells_survive_whatever_is_done_as_we_write(google, run, write, meddling):
    def meddle():
        if meddling == "sort":
            google.tab.rows[1:] = reversed(google.tab.rows[1:])
        elif meddling == "insert a row":
            google.tab.rows.insert(1, [99, "late", 9])
        else:
            google.insert_column(1, "mine")
        typed.extend(google.tab.records())

    typed = []
    google.before_write = [None] * write + [meddle]
    run("submit", URL, "--adopt")
    google.tab.rows.append([50, "last", 8])
    run("submit", URL, "--adopt")
    run("submit", URL, "--adopt")
    assert typed and len(google.tab.records()) in (5, 6)
    for before, after in zip(typed, google.tab.records(), strict=False):
        assert {k: v for k, v in before.items() if k != "idx"}.items() <= after.items()
    assert losses_by_note(google) == {r["note"]: r["val_loss"] for r in google.tab.records()}


def test_columns_that_look_results_up_are_not_taken_for_typed_cells(google, run):
    run("submit", URL, "--adopt")
    google.results.title = "renamed"
    lookup = Formula("=VLOOKUP($D2, renamed!$A:$Z, 2, FALSE)", "#N/A")
    google.tab.put(0, 4, [["status"], *[[lookup]] * 4])
    google.tab.rows.append([*google.tab.rows[1]])  # A copied row has its original's idx.
    google.tab.rows[5][0] = 64
    rows = json.loads(run("status", "--json"))["rows"]
    assert [(row["status"], row["stale"]) for row in rows][::4] == [("done", False), ("new", False)]
    assert [row["idx"] for row in google.tab.records()] == [0, 1, 2, 3, ""]
    assert [row["status"] for row in google.results.records()] == ["done"] * 4
    assert "#N/A" not in Path(MIRROR).read_text()


def test_extend_appends_its_rows_once_even_if_the_reply_is_lost(google, run):
    run("submit", URL, "--adopt")
    run("status")
    google.before_write = [lambda: setattr(google, "loses_reply", True)]
    assert "The sheet is behind" in run("best", "--over", "lr", "--extend")
    for _ in range(2):
        run("status")
    assert [row["lr"] for row in google.tab.records()] == [1, 2, 4, 8, 16]


def test_an_edit_of_the_mirror_is_named_and_never_lost(google, run):
    run("submit", URL, "--adopt")
    Path(MIRROR).write_text(Path(MIRROR).read_text().replace("n1", "mine"))
    assert "row 1: note n1 → mine" in run("status")
    assert "differs in its two copies" in run("clean", "--yes", code=2)
    google.tab.rows[3][1] = "theirs"
    assert "row 2: note n2 → theirs" in run("submit", URL, code=2)
    assert "mine" in Path(MIRROR).read_text() and google.tab.rows[2][1] == "n1"


def test_a_sheet_shared_by_link_is_read_in_full_and_its_results_stay_here(google, run, monkeypatch):
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    assert "anyone who has the link" in run("submit", URL, code=2)
    google.by_link, google.tab.rows[1][0] = True, 0.0003125
    assert f"Results stay in {MIRROR}" in run("submit", URL, "--adopt")
    google.tab.rows[1:] = reversed(google.tab.rows[1:])
    rows = json.loads(run("results", "--json"))["rows"]
    assert {row["lr"]: row["idx"] for row in rows} == {0.0003125: 0, 2: 1, 4: 2, 8: 3}
    assert google.calls == []


def test_a_sheet_that_is_not_shared_names_the_account(google, run):
    google.role = None
    assert f"{ACCOUNT} may not read" in run("submit", URL, code=2)
    assert not Path(".sweep").exists()
    google.role = "viewer"
    assert f"{ACCOUNT} may not write" in run("submit", URL, "--adopt")
    assert Path(MIRROR).read_text().count("done") == 4


@pytest.mark.parametrize(
    ("denial", "cure"),
    [
        ("SERVICE_DISABLED", "Enable the Google Sheets API"),
        ("ACCESS_TOKEN_SCOPE_INSUFFICIENT", "Your credentials lack the scope"),
    ],
)
def test_a_refusal_that_sharing_would_not_mend_names_its_own_cure(google, run, denial, cure):
    google.denial = denial
    said = run("submit", URL, code=2)
    assert cure in said and "Share it" not in said


def test_a_protected_tab_gets_its_results_and_blocks_no_submit(google, run):
    google.is_protected = True
    for _ in range(2):
        assert f"Let {ACCOUNT} edit the range" in " ".join(run("submit", URL, "--adopt").split())
    assert [row["idx"] for row in google.results.records()] == [0, 1, 2, 3]
    assert "No rows were added" in run("best", "--over", "lr", "--extend")
    google.is_protected = False
    run("status")
    assert [row["lr"] for row in google.tab.records()] == [1, 2, 4, 8, 16]
    assert [row["idx"] for row in google.tab.records()][:4] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "error",
    [
        "#N/A (Did not find value 'x' in VLOOKUP evaluation.)",
        "#DIV/0! (Function DIVIDE parameter 2 cannot be zero.)",
        "#NAME? (Unknown function: 'LOGG'.)",
    ],
)
def test_an_error_with_its_explanation_does_not_reach_a_script(google, run, error):
    google.tab.rows = [["lr"], [Formula("=B9", error)]]
    assert f"{error.split()[0]} is a spreadsheet's error" in run("submit", URL, code=2)


def test_429_and_5xx_are_waited_out(google, run):
    google.failures = [429, 0, 503, 0, 500]
    run("submit", URL, "--adopt")
    assert len(google.results.records()) == 4 and not google.failures


def test_without_a_connection_the_mirror_serves(google, run, monkeypatch):
    run("submit", URL, "--adopt")
    with Google() as gone:
        gone.shutdown()
    monkeypatch.setenv("SWEEP_GOOGLE_SERVER", gone.address)
    said = run("status")
    assert "no connection to Google" in said and "s ago" in said and "4 done" in said
    assert "name it in place of the URL" in run("submit", URL, code=1)
    assert "nothing to start" in run("submit", MIRROR)
    assert "nothing was deleted" in run("clean", "--yes", code=1)


def test_one_tab_is_one_sweep_however_its_url_is_spelt_and_wherever(google, run, monkeypatch):
    google.tabs = {GID: google.tab}
    run("submit", URL.partition("?")[0], "--adopt")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert "nothing to start" in run("submit", URL.replace("/d/", "/u/1/d/"))
    Path("../.sweep").rename("../elsewhere")
    Path("sweep.toml").write_text("backend = 'local'\ncommand = 'true'")
    assert "already runs this tab" in run("submit", URL, code=2)
    assert "no tab with gid=5" in run("submit", URL.replace(str(GID), "5"), code=2)
    assert "not the address" in run("submit", "https://docs.google.com/document/d/x", code=2)


def test_an_old_folder_leaves_a_tab_alone_that_another_has_taken_over(
    google, run, monkeypatch, tmp_path, tmp_path_factory
):
    run("submit", URL, "--adopt")
    assert Path(MIRROR).stat().st_mode & 0o077 == 0
    google.tabs = {gid: google.tabs[gid] for gid in (0, GID)}
    monkeypatch.chdir(new := tmp_path_factory.mktemp("new"))
    shutil.copy(tmp_path / "sweep.toml", new)
    run("submit", URL, "--adopt")
    google.tab.rows.append([50, "last", 8])
    written = deepcopy(google.tabs)
    monkeypatch.chdir(tmp_path)
    assert "another folder now writes" in " ".join(run("results").split())
    assert "already runs this tab" in run("submit", URL, "--adopt", code=2)
    monkeypatch.chdir(shutil.copytree(new, new.with_name(f"{new.name}-copy"), symlinks=True))
    run("status")
    assert google.tabs == written
    monkeypatch.chdir(new.rename(new.with_name(f"{new.name}-moved")))
    run("submit", URL, "--adopt")
    assert losses_by_note(google)["last"] == 8


def test_a_tab_of_results_from_an_earlier_release_is_marked_by_its_sweep(google, run):
    run("submit", URL, "--adopt")
    google.ranges = {name: area for name, area in google.ranges.items() if "owner" not in name}
    record = Path(".sweep", Path(MIRROR).stem, "google.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"owner": "", "home": ""}))
    assert "another folder" not in run("submit", URL)
    assert sum("owner" in name for name in google.ranges) == 1


@pytest.mark.thorough
def test_a_large_table_of_results_goes_in_several_requests(google, run):
    google.tab.height = 9000
    google.tab.rows[1:] = [[n, f"n{n}", 2.5] for n in range(1, 8001)]
    run("submit", URL, "--adopt")
    assert len(losses_by_note(google)) == 8000 and google.calls.count("values.update") == 3


def test_a_laptop_carries_a_google_sheet_to_a_cluster_without_internet(google, laptop):  # noqa: F811
    laptop.env |= google.env
    google.tab.rows = [["note", "command"], ["a", f"{STAND_IN} --loss 4"]]
    laptop.sweep("submit", URL, "--wait")
    google.tab.rows.append(["b", f"{STAND_IN} --loss 5"])
    assert "submitted 1 row" in laptop.sweep("submit", URL, "--wait").stdout
    assert losses_by_note(google) == {"a": 4, "b": 5}


def test_a_tab_that_was_empty_at_first_is_read_once_it_is_filled(google, run):
    rows, google.tab.rows = google.tab.rows, []
    assert "it is empty" in run("init", URL, code=2)
    google.tab.rows = rows
    run("submit", URL, "--adopt")
    assert len(google.results.records()) == 4


def test_without_the_extra_the_mirror_serves(google, run, monkeypatch):
    run("submit", URL, "--adopt")
    for name in ("google", "google_tab", "sheets_api"):
        monkeypatch.delitem(sys.modules, f"orchestrator.mirror.{name}")
    monkeypatch.setitem(sys.modules, "google.auth", None)
    assert "needs an extra" in run("status")
    assert "needs an extra" in run("submit", URL, code=2)


def test_a_count_of_results_above_a_column_does_not_hide_that_column(google, run):
    run("submit", URL, "--adopt")
    google.results.title = "out"
    google.tab.rows[:0] = [[Formula('=COUNTIF(out!B:B, "done")', 4)], []]
    rows = json.loads(run("results", "--json"))["rows"]
    assert [(row.get("lr"), row["status"]) for row in rows] == [(2**n, "done") for n in range(4)]


def test_a_column_that_one_formula_fills_with_results_is_not_read(google, run):
    run("submit", URL, "--adopt")
    google.results.title = "out"
    lookup = Formula("=ARRAYFORMULA(VLOOKUP(D2:D, out!A:Z, 2, FALSE))", "spilt")
    google.tab.put(0, 4, [["seen"], [lookup], *[["spilt"]] * 3])
    run("status")
    assert "spilt" not in Path(MIRROR).read_text()


def test_a_sweep_is_not_continued_to_or_from_a_mirror(google, run):
    run("submit", URL, "--adopt")
    Path("mine.csv").write_text(Path(MIRROR).read_text())
    assert "google.json" in run("submit", "mine.csv", "--continues", MIRROR, code=2)
    assert "cannot continue" in run("submit", URL, "--continues", "mine.csv", code=2)
    Path(".sweep", Path(MIRROR).stem, "google.json").unlink()
    assert "nothing to start" in run("submit", "mine.csv", "--continues", MIRROR)


def test_without_a_connection_a_deleted_mirror_is_not_offered(google, run, monkeypatch):
    run("submit", URL, "--adopt")
    Path(MIRROR).unlink()
    with Google() as gone:
        gone.shutdown()
    monkeypatch.setenv("SWEEP_GOOGLE_SERVER", gone.address)
    assert run("submit", URL, code=1) == "There is no connection to Google Sheets.\n"


def test_what_every_sync_of_a_long_watch_warns_of_is_said_once(google, run, monkeypatch):
    def follow(sweep, _):
        mirror.write_text(mirror.read_text().replace("n1", "mine"))
        google.calls.clear()
        until(lambda: google.calls.count("get") > 3, every=0.05)
        return sweep.status()

    run("submit", URL, "--adopt")
    run("status")
    mirror = Path(MIRROR)
    monkeypatch.setattr("orchestrator.cli.elsewhere.SYNC_EVERY", 0.2)
    monkeypatch.setattr("orchestrator.cli.watch.follow", follow)
    monkeypatch.setattr("orchestrator.mirror.google.GoogleSheet.is_behind", True)
    assert run("watch").count("n1 → mine") == 1
