"""The one merge, between two files on this machine."""

import io
import random
from pathlib import Path

import openpyxl
import pytest

from orchestrator import Sweep
from orchestrator.config.file import RemoteTable
from orchestrator.mirror import config_files
from orchestrator.mirror.google import GoogleRecord
from orchestrator.mirror.laptop import Laptop, LaptopRecord
from orchestrator.mirror.link import Conflict, Link, Record, Unreachable
from orchestrator.mirror.merge import Offer, merge
from orchestrator.model.errors import InputError
from tests.project import STAND_IN, until

ROWS = "n,note,val_loss\n" + "".join(f"{n},note {n},{2 + n}\n" for n in range(4))


class Pair(Link):
    """`drops` is where the next sync loses its connection: before the merge, or after it."""

    def __init__(self, folder, mirror):
        folder.mkdir()
        super().__init__(folder / "s.csv", folder / "record.json", Record())
        self.mirror, self.drops = mirror, None

    def _places(self):
        return "the original", "the mirror"

    def _read_original(self):
        return self.sheet.read_bytes()

    def _merge(self, offer):
        merged = None if self.drops == "before" else merge(self.mirror, offer)
        if self.drops:
            raise Unreachable
        return merged

    def _write_original(self, content, merged):
        return self.sheet.write_bytes(merged.content)


@pytest.fixture
def pair(sweep, tmp_path):
    sweep(ROWS, "command = 'true {{ n }}'").sheet.unlink()
    made = Pair(tmp_path / "laptop", tmp_path / "s.csv")
    made.sheet.write_text(ROWS)
    made.sync()
    Sweep(made.mirror).submit(adopt=True)
    made.sync()
    return made


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_results_go_out_and_an_edit_made_on_an_older_copy_comes_in(pair):
    assert pair.sheet.read_text().count("done") == 4
    pair.sheet.write_text(ROWS.replace("note 2", "edited") + "9,added,\n")
    pair.sync()
    text = pair.sheet.read_text()
    assert text == pair.mirror.read_text()
    assert text.count("done") == 4 and "edited" in text and "9,added" in text


def test_an_edit_of_the_mirror_alone_goes_to_the_original_and_can_be_undone_there(pair):
    edit(pair.mirror, "note 1", "there")
    pair.sync()
    edit(pair.sheet, "there", "note 1")
    pair.sync()
    assert "there" not in pair.mirror.read_text()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("note 1", "there", "row 1: note note 1 → there"),
        ("note 1", "", "row 1: note note 1 → \\(empty\\)"),
        ("\n3,note 3", "\n8,new\n3,note 3", "line 5 was added"),
        ("\n3,note 3,5", "\n#", "row 3 was deleted"),
        ("note 1,3", "note 1,3.5", "row 1: val_loss 3 → 3.5"),
    ],
)
def test_edits_of_both_are_a_conflict_until_the_original_has_them_all(pair, old, new, said):
    edit(pair.mirror, old, new)
    edit(pair.sheet, "note 0", "here")
    before = pair.mirror.read_text(), pair.sheet.read_text()
    with pytest.raises(Conflict, match=f"(?s){said}.*row 0: note note 0 → here"):
        pair.sync()
    assert (pair.mirror.read_text(), pair.sheet.read_text()) == before
    edit(pair.sheet, old, new)
    pair.sync()
    assert "here" in pair.mirror.read_text()


def test_a_mirror_that_was_only_sorted_or_respelt_is_no_conflict(pair):
    header, *lines = pair.mirror.read_text().replace("\n2,", "\n2.0,").splitlines()
    pair.mirror.write_text("\r\n".join([header, *reversed(lines)]).replace(",", ";"))
    edit(pair.sheet, "note 0", "here")
    pair.sync()
    assert "here" in pair.mirror.read_text()


def test_a_second_laptop_with_an_older_copy_reverts_nothing(pair, tmp_path):
    other = Pair(tmp_path / "desktop", pair.mirror)
    other.sheet.write_text(ROWS)
    other.sync()
    edit(pair.sheet, "note 0", "newer")
    pair.sync()
    other.sync()
    assert "newer" in other.sheet.read_text()
    third = Pair(tmp_path / "third", pair.mirror)
    third.sheet.write_text(ROWS)
    with pytest.raises(Conflict, match="newer"):
        third.sync()


@pytest.mark.parametrize("seed", range(10))
def test_lost_connections_lose_no_edit_and_raise_no_conflict(pair, seed):
    chance, note = random.Random(seed), "note 1"
    for _ in range(12):
        edit(pair.sheet, note, note := chance.choice(["note 1", "one", "uno", "eins"]))
        pair.drops = chance.choice([None, "before", "after"])
        if pair.drops:
            with pytest.raises(Unreachable):
                pair.sync()
        else:
            pair.sync()
            assert f"1,{note}," in pair.mirror.read_text()
        assert f"1,{note}," in pair.sheet.read_text()


def test_an_undo_after_a_lost_reply_survives_an_edit_of_the_mirror(pair):
    edit(pair.sheet, "note 0", "mistake")
    pair.drops = "after"
    with pytest.raises(Unreachable):
        pair.sync()
    pair.drops = None
    edit(pair.sheet, "mistake", "note 0")
    edit(pair.mirror, "note 1", "there")
    with pytest.raises(Conflict, match="mistake → note 0"):
        pair.sync()
    with pytest.raises(InputError, match="Nothing was deleted"):
        Sweep(pair.mirror).clean(yes=True)
    edit(pair.sheet, "note 1", "there")
    pair.sync()
    assert "mistake" not in pair.mirror.read_text() + pair.sheet.read_text()
    assert Sweep(pair.mirror).clean(yes=True).deleted


def test_an_edit_whose_reply_was_lost_is_not_made_again_after_the_mirror_undid_it(pair):
    edit(pair.sheet, "note 0", "mistake")
    pair.drops = "after"
    with pytest.raises(Unreachable):
        pair.sync()
    pair.drops = None
    edit(pair.mirror, "mistake", "note 0")
    pair.sync()
    assert "mistake" not in pair.mirror.read_text() + pair.sheet.read_text()


@pytest.fixture
def send(tmp_path):
    """Sends one laptop's files to `tmp_path`."""

    def sending(laptop, files, *, replied=True):
        shared = config_files.SharedVersions(tmp_path / laptop, RemoteTable("host", "folder"))
        config_files.receive(tmp_path, offered := shared.offer(files))
        if replied:
            shared.confirm(offered)

    return sending


def test_a_config_from_the_laptop_replaces_only_what_that_laptop_has_had(send, tmp_path):
    (tmp_path / "sweep.toml").write_text("setup = ['theirs']")
    (tmp_path / "s.toml").write_text("command = 'x'")
    remote = b"command = 'x'\nremote.host = 'h'"
    send("a", {"s.toml": remote, "sweep.toml": None, "jobs/t.j2": b"1"})
    send("a", {"s.toml": None, "sweep.toml": None, "jobs/t.j2": b"2"}, replied=False)
    send("a", {"s.toml": None, "sweep.toml": None, "jobs/t.j2": b"1"})
    assert [path.name for path in tmp_path.glob("*.toml")] == ["sweep.toml"]
    assert (tmp_path / "jobs/t.j2").read_text() == "1"
    (tmp_path / "jobs/t.j2").write_text("edited")
    with pytest.raises(Conflict, match=r"jobs/t\.j2"):
        send("a", {"s.toml": remote, "jobs/t.j2": b"3"})
    assert not (tmp_path / "s.toml").exists()


@pytest.mark.parametrize("name", ["s.toml", "t.j2"])
@pytest.mark.parametrize("newer", [b"tab = 'new'", None])
def test_a_second_laptop_brings_back_no_old_or_deleted_file(send, tmp_path, name, newer):
    old = {name: b"tab = 'old'"}
    for laptop, files in [("a", old), ("b", old), ("a", {name: newer})]:
        send(laptop, files)
    for _ in range(2):
        with pytest.raises(Conflict, match="another machine"):
            send("b", old)
    send("b", {name: newer})
    send("b", old)
    assert (tmp_path / name).read_bytes() == old[name]


def test_two_laptops_may_each_have_their_own_remote(send, tmp_path):
    for laptop, tab in [("a", "old"), ("b", "old"), ("a", "new")]:
        send(laptop, {"s.toml": f"tab = '{tab}'\nremote.host = '{laptop}'".encode()})
    with pytest.raises(Conflict):
        send("b", {"s.toml": b"tab = 'old'\nremote.host = 'b'"})


def test_only_templates_in_the_sheets_folder_are_sent(sweep, tmp_path):
    (tmp_path / "b.j2").write_text("true")
    (tmp_path / "a.j2").write_text(f'{{% include "{tmp_path}/b.j2" %}}{{% include "there.j2" %}}')
    made = sweep("n\n1\n", "template = './a.j2'")
    assert config_files.gather(made.sheet).keys() == {"s.toml", "sweep.toml", "a.j2"}
    made = sweep("n\n1\n", f"template = '../{tmp_path.name}/a.j2'")
    with pytest.raises(InputError, match="outside the sheet's folder"):
        config_files.gather(made.sheet)


def test_stored_links_open_and_a_newer_one_is_refused(tmp_path):
    stored = Path(__file__).with_name("format-1")
    laptop = LaptopRecord.load(stored / "remote.json")
    assert (laptop.remote.host, laptop.base, laptop.status.screen) == ("cluster", b"n\n1\n", ["s"])
    google = GoogleRecord.load(stored / "google.json")
    assert (google.key, google.gid, google.has_results_tab) == ("KEY", 7, True)
    (tmp_path / "newer.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        GoogleRecord.load(tmp_path / "newer.json")


def test_a_conflict_that_is_half_mended_loses_no_edit_however_often_it_is_synced(pair):
    for n in (1, 2, 3):
        edit(pair.mirror, f"note {n}", f"there {n}")
    for old, new in [("note 0", "here"), ("note 1", "there 1"), ("note 2", "there 2")]:
        edit(pair.sheet, old, new)
    for _ in range(2):
        with pytest.raises(Conflict, match="mirror:\n    row 3: note note 3 → there 3\n  Edited"):
            pair.sync()
    pair.drops = "before"
    with pytest.raises(Unreachable):
        pair.sync()
    pair.drops = None
    with pytest.raises(Conflict):
        pair.sync()
    assert "0,here" in pair.sheet.read_text()


def test_a_loss_that_write_back_cleared_is_no_edit_of_the_mirror(pair, monkeypatch):
    pair.sheet.write_text(pair.sheet.read_text() + "7,ran\n")
    pair.sync()
    pair.mirror.with_suffix(".toml").write_text(f"command = '{STAND_IN} --loss {{{{ n }}}}'")
    Sweep(pair.mirror).submit(rows=[4])
    until(lambda: pair.sync() or pair.sheet.read_text().count("done") == 5)
    monkeypatch.setattr(pair, "_write_original", lambda *_: False)  # It is open in Excel.
    for old, new in [("7,ran", "8,ran"), ("note 0", "here")]:
        edit(pair.sheet, old, new)
        pair.sync()
    assert "stale" in pair.mirror.read_text() and "here" in pair.mirror.read_text()


def test_a_cell_moved_aside_from_a_renamed_result_column_is_no_edit(tmp_path):
    base = b"n,status,sweep_status\n1,mine,todo\n"
    (mirror := tmp_path / "s.csv").write_text(
        "n,status,sweep_status,typed_status\n1,mine,done,todo\n"
    )
    assert not merge(mirror, Offer(base, base, [], ["sweep_status"])).mirror_edits


def test_a_tab_can_be_renamed_in_the_workbook_and_its_config_at_once(tmp_path):
    def workbook(title, *header):
        book, file = openpyxl.Workbook(), io.BytesIO()
        book.active.title = title
        book.active.append(header)
        book.active.append([1, "done"][: len(header)])
        book.save(file)
        return file.getvalue()

    (mirror := tmp_path / "s.xlsx").write_bytes(workbook("old", "n", "status"))
    (tmp_path / "s.toml").write_text("tab = 'new'")
    renamed = workbook("new", "n")
    assert merge(mirror, Offer(renamed, workbook("old", "n"), [], ["status"])).content == renamed


def test_a_renamed_sheet_continues_its_sweep_though_it_was_edited_since_it_was_first_sent(pair):
    renamed = Pair(pair.sheet.parent / "renamed", pair.mirror.with_name("t.csv"))
    renamed.mirror.with_suffix(".toml").write_text("command = 'true {{ n }}'")
    renamed.sheet.write_text(pair.sheet.read_text())
    renamed.sync()
    edit(renamed.sheet, "note 0", "here")
    renamed.sync()
    assert not Sweep(renamed.mirror).submit(continues=pair.mirror).started


def test_going_back_to_an_earlier_remote_folder_reverts_no_edit(sweep, tmp_path, monkeypatch):
    def sync_with(folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / "s.toml").write_text(f"remote = {{host = 'h', folder = '{folder}'}}")
        monkeypatch.setattr(Laptop, "_merge", lambda _, o: merge(tmp_path / folder / "s.csv", o))
        Laptop(sheet).sync()

    sheet = sweep(ROWS, "").sheet
    sync_with("first")
    edit(sheet, "note 0", "newer")
    sync_with("second")
    with pytest.raises(Conflict):
        sync_with("first")
    assert "newer" in sheet.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_twins_under_a_title_with_decimal_commas_finish_between_two_syncs(
    sweep, tmp_path, encoding
):
    sweep("", f"command = '{STAND_IN} --loss {{{{ lr }}}}'").sheet.unlink()
    pair = Pair(tmp_path / "laptop", tmp_path / "s.csv")
    text = "My study\r\n\r\nlr;size;status\r\n0,5;1.000;ä\r\n0,5;1.000;ä\r\n"
    pair.sheet.write_bytes(text.encode(encoding))
    pair.sync()
    Sweep(pair.mirror).submit()
    until(lambda: pair.mirror.read_text(encoding).count("done") == 2)
    pair.sheet.write_bytes(f"{text}0,25;2.000;new\r\n".encode(encoding))
    pair.sync()
    assert pair.sheet.read_text(encoding).count("done") == 2
