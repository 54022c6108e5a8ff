"""The testbed is what the other tests take it for."""

import errno
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.project import until
from tests.testbed import users


@pytest.mark.main_flow
def test_a_row_runs_as_the_user_on_the_chosen_slurm(slurm, cluster, slurm_user, slurm_release):
    slurm.write("n\n1\n", "command = 'id -un; readlink -f $(command -v squeue)'")
    slurm.submit()
    assert slurm.wait_for_sheet()[0]["status"] == "done"
    assert f"\n{slurm_user}\n{slurm_release or '/usr'}/bin/squeue" in f"\n{slurm.log()}"
    assert slurm.sheet.owner() == slurm_user
    version = slurm.run("sbatch", "--version").stdout.split()[-1]
    assert f"= {version}" in cluster.run("scontrol", "show", "config")


def test_a_colleague_can_read_and_submit_but_not_write_in_the_users_folder(
    slurm, cluster, colleague
):
    slurm.write("n\n")
    assert slurm.run("cat", "s.csv", user=colleague).stdout == "n\n"
    assert "Permission denied" in slurm.run("touch", "s.csv", user=colleague, code=1).stderr
    cluster.run("sbatch", "--hold", "--wrap=true", user=colleague)
    until(lambda: cluster.run("squeue", "-h", "-o", "%u") == colleague)


@pytest.mark.usefixtures("colleague")
def test_a_closed_folder_shows_only_what_is_asked_for_and_is_left_as_it_was():
    def readable(path):
        return not subprocess.run(["test", "-r", path], **users.as_user(users.USER)).returncode

    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        shown, private = Path(name, "shown"), Path(name, "private")
        shown.touch()
        private.write_text("root's")
        with users.reachable([shown]):
            assert (readable(shown), readable(private)) == (True, False)
            assert private.read_text() == "root's"
        assert not readable(shown)


@pytest.mark.parametrize("exhaust", ["fill", "use_up_inodes"])
def test_a_small_disk_takes_no_file_until_it_is_freed(small_disk, tmp_path, exhaust):
    disk = small_disk(tmp_path / "disk", inodes=50)
    getattr(disk, exhaust)()
    with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
        (disk.folder / "file").write_text("text")
    disk.free()
    assert (disk.folder / "file").write_text("text") == 4
