"""Sheets that are not Unicode."""

import pytest

from orchestrator.model.errors import InputError
from orchestrator.sheet import read_sheet, write_back


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "naïve"),
        ("cp1252", "µP"),
        ("cp1251", "малая модель"),
        ("cp1253", "μεγάλο μοντέλο"),
        ("cp932", "大きいモデル"),
        ("gbk", "学习率"),
    ],
)
def test_a_code_page_reads_the_same_before_and_after_write_back(saved, edit, encoding, text):
    path = saved(f"name,lr\n{text},0.1\n", encoding=encoding)
    assert read_sheet(path).lines[0].cells["name"].value == text
    edit(path, {2: {"status": "failed", "reason": "out_of_memory"}})
    written = f"name,lr,status,reason\n{text},0.1,failed,out_of_memory\n"
    assert path.read_bytes() == written.encode(encoding)
    assert read_sheet(path).lines[0].cells["name"].value == text


def test_bytes_that_would_change_are_not_written_back(saved, edit):
    content = "name,lr\n大きいモデル".encode("cp932") + b"\x87\x90,0.1\n"  # A second code for ≒.
    path = saved(content)
    with pytest.raises(InputError, match=r'name its encoding .* encoding = "cp932"'):
        read_sheet(path)
    written = write_back(path, lambda _: {2: {"idx": 0}}, path.with_name("backup"), None, "cp932")
    assert (written.name, path.read_bytes()) == ("runs.results.csv", content)


def test_a_guess_is_named_only_if_a_script_reads_it_and_the_config_settles_it(sweep):
    study = sweep("", 'command = "echo {{ lr }}"')
    study.sheet.write_bytes("name,lr\nŁódź,0.1\n".encode("cp1250"))
    assert study.submit(dry_run=True).warnings == []

    config = study.sheet.with_suffix(".toml")
    config.write_text('command = "echo {{ name }}"\n')
    [warning] = study.submit(dry_run=True).warnings
    assert "read as windows-1252" in warning and "£ód" in warning

    config.write_text('command = "echo {{ name }}"\nencoding = "cp1250"')
    assert study.submit(dry_run=True).warnings == []
    assert "Łódź" in study.script(0).text
    study.sheet.write_text("name,lr\nŁódź,0.1\n", encoding="utf-8")
    assert "Łódź" in study.script(0).text


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(sweep, encoding):
    with pytest.raises(InputError, match=f"there is no encoding '{encoding}'"):
        sweep("n\n1\n", f'command = "true"\nencoding = "{encoding}"').submit(dry_run=True)


@pytest.mark.processes
def test_an_accented_cell_reaches_a_job_whose_locale_is_ascii(local):
    local.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    local.write("", 'command = "echo {{ name }}"')
    local.sheet.write_bytes("name\ngrößer\n".encode("cp1252"))
    local.submit("--wait")
    assert "größer" in local.log()
