import shutil

import pytest

STRAYS = ["README", ".DS_Store", ".gitignore", "state.json~", "1 copy.json", "notes.json", "#1#"]


@pytest.mark.processes
def test_stray_files_and_a_backup_in_the_state_folder_break_no_command(local):
    local.trains(1)
    local.submit("--wait")
    top = local.folder / ".sweep"
    shutil.copytree(top / "s", top / "s.bak", symlinks=True)
    for name in ("old", "s/snapshots", "s/crowded-out"):
        (top / name).mkdir(exist_ok=True)
    for folder in [top, *filter(lambda path: path.is_dir(), list(top.rglob("*")))]:
        for name in STRAYS:
            (folder / name).write_bytes(b"\xff not ours\n")

    for command in ("show 0", "tail 0", "pause", "resume", "cancel all --yes", "retry 0 --fresh"):
        local.sweep(*command.split())
    local.sweep("watch")
    local.sweep("clean", "--yes")
    assert local.row()["status"] == "done" and local.starts(0, run=2)
    assert (top / "s/snapshots/README").exists()
