"""Sweeps that a released version began, and that go on after an upgrade in place."""

import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import STAND_IN, Project, until

ROOT = Path(__file__).parents[1]
RELEASES = ("bd997f3", "040b384")

# The script exits with 0 whatever its trainer does, so only the runner can tell that row 2 failed.
OWN_SCRIPT = f"""#!/bin/bash
#SBATCH --time=00:10:00
{STAND_IN} --hold-at {{{{ hold_at }}}} --steps {{{{ steps }}}}
echo finished
"""
SHEET = "hold_at,steps\n1,3\n9,4\n9,not-a-number\n"

# When the upgrade comes, row 0 is done, 1 is running, 2 is queued, and the branches wait for 1.
TREE = "name,trunk,at,steps,hold_at\na,,,2,9\nb,,,8,2\nc,,,3,9\nearly,b,4,6,9\nlate,b,4,7,9\n"
TREE_CONFIG = f"""command = '''{STAND_IN} --steps {{{{ steps }}}} --hold-at {{{{ hold_at }}}} \
--save-at 4 {{% if parent %}}--init {{{{ parent.checkpoint }}}}{{% endif %}}'''
local.jobs = 1
slurm.options = ["--exclusive", "--nodelist=127.0.0.11"]
[branch]
parent = "{{{{ trunk }}}}"
step = "{{{{ at }}}}"
checkpoint = "step-{{{{ parent.step }}}}"
[after.eval]
command = '''echo '{{"trained": '$(cat {{{{ run_dir }}}}/step)'}}' '''
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The released source, out of git's history."""
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "-C", ROOT, "archive", "--output", folder / "source.tar", request.param]
    if not shutil.which("git") or subprocess.run(archive, check=False).returncode:
        pytest.skip(f"this checkout has no git history that holds the release, {request.param}")
    subprocess.run(["tar", "xf", "source.tar"], cwd=folder, check=True)
    return folder


class Installation(Project):
    """A project whose `sweep` is in a virtual environment of its own, which its jobs also use."""

    def __init__(self, project, venv):
        super().__init__(project.folder, project.backend, project.env)
        self.env.pop("PYTHONPATH", None)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        self._python = venv / "bin/python"
        [packages] = venv.glob("lib/*/site-packages")
        # A folder named in a .pth file lends its dependencies, but not its editable install.
        (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
        self._package = packages / "orchestrator"

    def install(self, source):
        """Replace the package's files, as `pip install --upgrade` does."""
        shutil.rmtree(self._package, ignore_errors=True)
        bytecode = shutil.ignore_patterns("__pycache__")
        copy = {"ignore": bytecode, "copy_function": shutil.copy}  # pip gives files a new date.
        shutil.copytree(source / "orchestrator", self._package, **copy)
        where = [self._python, "-P", "-c", "import orchestrator; print(*orchestrator.__path__)"]
        assert subprocess.check_output(where, env=self.env, text=True) == f"{self._package}\n"

    def start(self, *arguments, **options):
        return self.spawn(self._python, "-m", "orchestrator", *arguments, **options)


@pytest.fixture
def on_slurm(release, slurm, tmp_path_factory):
    return Installation(slurm, tmp_path_factory.mktemp("venv"))


@pytest.fixture
def on_this_machine(release, local, tmp_path_factory):
    return Installation(local, tmp_path_factory.mktemp("venv"))


def submit_own_script(project, config=""):
    (project.folder / "train.sbatch").write_text(OWN_SCRIPT)
    project.write(SHEET, f'template = "train.sbatch"\n{config}')
    project.submit()


def assert_it_finishes_unattended(project):
    """No command is run until the keeper has filled the sheet."""
    lines = project.wait_for_sheet()
    assert [(line["status"], line["attempts"], line["step"]) for line in lines] == [
        ("done", "1", "3"),
        ("done", "1", "4"),
        ("failed", "1", ""),
    ]
    assert "finished" in project.log(2)
    assert [len(project.starts(idx)) for idx in (0, 1)] == [1, 1]
    assert not any(row["stale"] for row in project.rows())
    report = json.loads(project.submit("--json").stdout)
    assert (report["started"], report["changed"], report["outdated"]) == ([], [], [])


def test_slurm_jobs_that_the_release_queued_finish_after_an_upgrade(on_slurm, cluster, release):
    on_slurm.install(release)
    (on_slurm.folder / "go").touch()
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        submit_own_script(on_slurm)
        queued = [row["job_id"] for row in on_slurm.rows()]
        on_slurm.install(ROOT)
        assert set(queued) < {job_id for job_id, _, _ in cluster.jobs("--states=PENDING")}
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    assert_it_finishes_unattended(on_slurm)
    assert [on_slurm.history(idx)[0]["job_id"] for idx in range(3)] == queued


def test_local_jobs_that_the_release_queued_finish_after_an_upgrade(on_this_machine, release):
    """The release's keeper, and its runner of row 0, live on through the upgrade."""
    project = on_this_machine
    project.install(release)
    submit_own_script(project, "local.jobs = 1")
    until(lambda: "still here" in project.log(0))
    project.install(ROOT)
    assert [row["status"] for row in project.rows()] == ["running", "queued", "queued"]
    (project.folder / "go").touch()
    assert_it_finishes_unattended(project)


@pytest.mark.parametrize("release", ["040b384"], indirect=True)
@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_a_tree_with_stages_finishes_after_an_upgrade(request, tmp_path_factory, backend, release):
    project = Installation(request.getfixturevalue(backend), tmp_path_factory.mktemp("venv"))
    project.install(release)
    project.write(TREE, TREE_CONFIG)
    project.submit()
    project.wait_for(1, step=2)
    project.wait_for(0, status="done")
    statuses = [row["status"] for row in project.rows()]
    assert statuses == ["done", "running", "queued", "waiting", "waiting"]
    project.install(ROOT)
    (project.folder / "go").touch()

    until(lambda: {line.get("eval_status") for line in project.cells()} == {"done"}, 200)
    assert [line["eval_trained"] for line in project.cells()] == ["2", "8", "3", "6", "7"]
    assert [(row["attempts"], row["stale"]) for row in project.rows()] == [(1, False)] * 5
    assert project.history(4)[0]["first_step"] == 5
    assert json.loads(project.submit("--json").stdout)["started"] == []


@pytest.mark.parametrize("release", ["040b384"], indirect=True)
def test_a_keeper_whose_package_is_replaced_starts_again(on_this_machine, release):
    project = on_this_machine
    project.install(ROOT)
    project.trains(2, "--hold-at 1", "local.jobs = 1")
    project.submit()
    project.wait_for(step=1)
    project.install(ROOT)
    until(lambda: "starts again" in (project.folder / ".sweep/s/keeper.log").read_text())
    (project.folder / "go").touch()
    assert [(line["status"], line["attempts"]) for line in project.wait_for_sheet()] == [
        ("done", "1")
    ] * 2

    until(lambda: not project.processes())
    project.install(release)
    assert "has format 3" in project.sweep("status", code=2).stderr
