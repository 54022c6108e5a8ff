"""Sweeps that pass between the released version and today's, in one installation."""

import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import STAND_IN, Project, until

ROOT = Path(__file__).parents[1]
RELEASE = "bd997f3"

# The script exits with 0 whatever its trainer does, so only the runner can tell that row 2 failed.
OWN_SCRIPT = f"""#!/bin/bash
#SBATCH --time=00:10:00
{STAND_IN} --hold-at {{{{ hold_at }}}} --steps {{{{ steps }}}}
echo finished
"""
SHEET = "hold_at,steps\n1,3\n9,4\n9,not-a-number\n"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The released source, out of git's history."""
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "-C", ROOT, "archive", "--output", folder / "source.tar", RELEASE]
    if not shutil.which("git") or subprocess.run(archive, check=False).returncode:
        pytest.skip(f"this checkout has no git history that holds the release, {RELEASE}")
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
        shutil.copytree(source / "orchestrator", self._package, ignore=bytecode)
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


def finish_today_then_downgrade(project, release, config=""):
    project.install(ROOT)
    project.trains(1, config=config)
    project.submit("--wait")
    until(lambda: not project.processes())
    project.install(release)


def test_the_release_carries_on_a_sweep_of_today_that_uses_nothing_new(on_this_machine, release):
    project = on_this_machine
    finish_today_then_downgrade(project, release)
    assert [(r["status"], r["val_loss"], r["stale"]) for r in project.rows()] == [
        ("done", 2.0, False)
    ]
    project.sheet.write_text(project.sheet.read_text() + "1\n")
    report = json.loads(project.submit("--wait", "--json").stdout)
    assert (report["started"], report["changed"]) == ([1], [])


def test_the_release_refuses_a_sweep_of_format_2_by_name(on_this_machine, release):
    project = on_this_machine
    finish_today_then_downgrade(project, release, '[logs]\ndivergence = "nan"')
    state = project.folder / ".sweep/s/state.json"
    before = state.read_bytes()
    assert "unknown key 'divergence'" in project.submit(code=2).stderr
    project.trains(1)  # Without the new key in the config, only the state's format is in the way.
    for command in (["status"], ["submit", "s.csv"], ["cancel", "all"]):
        said = project.sweep(*command, code=2).stderr
        assert "has format 2" in said
        assert "Upgrade to a newer sweep" in said
    assert state.read_bytes() == before
