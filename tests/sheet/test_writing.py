import errno
import os

import pytest

from orchestrator.sheet import Delayed, read_sheet, write_back

SHEET = "lr,seed\n0.1,1\n0.2,2\n"
LOSS = {2: {"loss": 2.5}}
WRITTEN = "lr,seed,loss\n0.1,1,2.5\n0.2,2,\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SHEET, WRITTEN),
        ('"lr", seed \r\n3.00E-04,"1"', '"lr", seed ,loss\r\n3.00E-04,"1",2.5'),
        ("sep=;\nlr;seed\n0,1;1\n", "sep=;\nlr;seed;loss\n0,1;1;2,5\n"),
        ("lr;seed\n0.1;1\n", "lr;seed;loss\n0.1;1;2.5\n"),
        ('lr,seed\n"0,001",1\n', 'lr,seed,loss\n"0,001",1,"2,5"\n'),
        ("a,b,c\n1\n\n2\n,,\n", "a,b,c,loss\n1,,,2.5\n\n2\n,,\n"),
        ("a,b\n1,2\n3,4,note\n", "a,b,,loss\n1,2,,2.5\n3,4,note,\n"),
        ("Loss,a\n,1\n", "Loss,a\n2.5,1\n"),
        ("command\nrun 1,2\nrun 3; x\n", 'command,loss\n"run 1,2",2.5\nrun 3; x,\n'),
    ],
)
def test_only_our_cells_change(saved, edit, before, after):
    path = saved(before)
    assert edit(path, LOSS) == path
    assert path.read_bytes().decode() == after


@pytest.mark.parametrize(
    ("mark", "note", "encoding"),
    [
        ("\ufeff", "é", "utf-8"),
        ("\ufeff", "é", "utf-16-le"),
        ("\ufeff", "é", "utf-16-be"),
        ("", "é – €", "cp1252"),
        ("", "проверка", "cp1251"),
        ("", "学習率、テスト", "cp932"),
    ],
)
def test_the_encoding_is_kept(saved, edit, mark, note, encoding):
    path = saved(f"{mark}lr\tnote\r\n1\t{note}\r\n", encoding=encoding)
    edit(path, LOSS)
    assert path.read_bytes() == f"{mark}lr\tnote\tloss\r\n1\t{note}\t2.5\r\n".encode(encoding)


def test_new_columns_come_in_first_seen_order_and_none_empties_a_cell(saved, edit):
    path = saved(SHEET)
    edit(path, {3: {"idx": 0, "reason": None, "seed": None}, 2: {"step": 5, "idx": 1}})
    assert path.read_text() == "lr,seed,idx,reason,step\n0.1,1,1,,5\n0.2,,0,,\n"


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1+1"])
def test_our_text_never_becomes_a_formula(saved, edit, text):
    path = saved(SHEET)
    edit(path, {2: {"reason": text}})
    assert read_sheet(path).lines[0].cells["reason"].text == "'" + text.strip()


def test_a_sheet_that_already_shows_the_values_is_not_touched(saved, edit, backup):
    path = saved("lr,loss,step,reason,ok\n0.1,2.50,1.00E+05,'=x,TRUE\n")
    path.with_name("~$runs.csv").touch()
    edit(path, {2: {"loss": 2.5, "step": 100_000, "reason": "=x", "ok": "true"}})
    assert not backup.exists()


def test_the_previous_content_is_backed_up_as_privately(saved, edit, backup):
    path = saved(SHEET)
    path.chmod(0o640)
    os.utime(path, (0, 0))
    edit(path, LOSS)
    assert backup.read_text() == SHEET
    assert path.stat().st_mode & 0o777 == backup.stat().st_mode & 0o777 == 0o640
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_links_still_lead_to_one_file(saved, edit, link):
    path = saved(SHEET)
    other = path.with_name("link.csv")
    getattr(other, link)(path)
    edit(other, LOSS)
    assert other.samefile(path)
    assert path.read_text() == WRITTEN
    edit(other, {2: {"loss": None}})
    assert path.read_text() == WRITTEN.replace("2.5", "")


@pytest.mark.parametrize("hard_linked", [False, True])
def test_an_edit_saved_during_the_merge_is_merged_too(saved, backup, hard_linked):
    path = saved(SHEET)
    if hard_linked:
        path.with_name("link.csv").hardlink_to(path)

    def merge(sheet):
        if len(sheet.lines) == 2:
            path.write_text("lr,seed\n0.3,3\n0.2,2\n0.1,1\n")
        return {line.number: {"loss": 2.5} for line in sheet.lines if line.cells["seed"].value == 1}

    write_back(path, merge, backup)
    assert path.read_text() == "lr,seed,loss\n0.3,3,\n0.2,2,\n0.1,1,2.5\n"


def test_a_sheet_that_never_rests_is_left_for_later(saved, backup):
    path = saved(SHEET)

    def merge(sheet):
        path.write_text(path.read_text() + "0.3,3\n")
        return LOSS

    with pytest.raises(Delayed, match="keeps changing"):
        write_back(path, merge, backup)


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (lambda path: path.with_name("~$runs.csv").touch(), "open in Excel"),
        (lambda path: path.with_name(".~lock.runs.csv#").touch(), "open in LibreOffice"),
        (lambda path: path.chmod(0o444), "read-only"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_text(""), "half-saved"),
        (lambda path: path.write_text('lr,seed\n0.1,"cut of'), "half-saved"),
    ],
)
def test_a_sheet_that_is_not_ready_only_delays_the_write(saved, edit, mishap, reason):
    path = saved(SHEET)
    mishap(path)
    files = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(Delayed, match=reason):
        edit(path, LOSS)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == files


@pytest.mark.parametrize("hard_linked", [False, True])
def test_a_full_disk_leaves_the_sheet_whole(saved, edit, monkeypatch, hard_linked):
    path = saved(SHEET)
    if hard_linked:
        path.with_name("link.csv").hardlink_to(path)

    def sync_on_a_full_disk(descriptor):
        if os.fstat(descriptor).st_size > len(SHEET):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync_on_a_full_disk)
    with pytest.raises(Delayed, match="No space left"):
        edit(path, LOSS)
    assert path.read_text() == SHEET
    assert not list(path.parent.rglob("*.tmp"))


@pytest.mark.parametrize(
    ("limit", "most"), [("MAX_COLUMNS", 3), ("MAX_CELLS", 7), ("MAX_FILE_MB", 1)]
)
def test_results_that_would_make_the_sheet_too_large_to_read_go_beside_it(
    saved, edit, monkeypatch, limit, most
):
    monkeypatch.setattr(f"orchestrator.sheet.cells.{limit}", most)
    path = saved(SHEET)
    beside = edit(path, {2: {"loss": 2.5, "said": "x" * 2**20}})
    assert path.read_text() == SHEET and len(read_sheet(path).lines) == 2
    assert beside.read_text().startswith("lr,seed,loss,said\n0.1,1,2.5,xxx")
