import json
import shutil
import signal

import pytest

from orchestrator.backends.probes import Probe, run_here
from tests.project import until


def examine(project, *arguments, code=0):
    """The findings by check. Nothing may be left in the folder."""
    before = sorted(project.folder.rglob("*"))
    report = json.loads(project.sweep("doctor", "--json", *arguments, code=code).stdout)
    assert sorted(project.folder.rglob("*")) == before
    assert report["ok"] == (code == 0)
    return {finding["check"]: finding for finding in report["findings"]}


def not_ok(findings):
    return {check: f["verdict"] for check, f in findings.items() if f["verdict"] != "ok"}


@pytest.mark.main_flow
def test_a_sound_cluster_passes_without_a_sheet_or_a_config(slurm, cluster):
    (slurm.folder / "sweep.toml").unlink()
    findings = examine(slurm)
    # The testbed gives 3 s of notice, and sends it to every process of a step.
    assert not_ok(findings) == {"preemption": "warning", "saving": "warning"}
    assert "Trainers save" in findings["saving"]["detail"]
    assert findings.keys() >= {"folder", "python", "sbatch", "limits", "accounting", "keeper"}
    until(lambda: cluster.jobs() == [])


def test_a_machine_without_slurm_is_examined_as_the_local_backend(local):
    (local.folder / "sweep.toml").unlink()
    local.shim("true", "")
    for name in ("bash", "timeout", "tail", "touch", "ln", "mv"):
        (local.folder / "bin" / name).symlink_to(shutil.which(name))
    local.env["PATH"] = str(local.folder / "bin")
    assert list(examine(local)) == ["machine", "folder", "python", "mount"]
    assert local.sweep("doctor").stdout.endswith("Sweeps will work here.\n")


def test_each_fault_of_a_site_comes_with_its_cure(slurm):
    sbatch = shutil.which("sbatch")
    slurm.shim("sbatch", f'[[ $SLURMD_NODENAME ]] && echo "not here" && exit 1; exec {sbatch} "$@"')
    slurm.shim("sacct", "echo 'no database' >&2; exit 1")
    slurm.shim("ln", "echo 'ln: Operation not permitted'; exit 1")
    slurm.write("n\n0\n", "command = 'true'\nslurm.keeper_partition = 'lost'")
    (slurm.folder / "sweep.toml").write_text("[container]\nimage = 'a'\nruntime = 'pyxis'")
    findings = examine(slurm, "--sheet", "s.csv", code=1)
    faulty = {"sbatch", "accounting", "folder", "keeper", "container", "preemption", "saving"}
    assert not_ok(findings).keys() == faulty
    assert findings["sbatch"]["detail"] == "not here"
    assert "sweep watch" in findings["sbatch"]["cure"]
    assert "keeper_partition" in findings["keeper"]["cure"]


def test_a_job_that_does_not_start_is_given_up_and_cancelled(slurm, cluster):
    cluster.run("sbatch", "-N4", "--exclusive", "-o/dev/null", "--wrap=sleep 600")
    assert examine(slurm, "--wait", 1)["job"]["verdict"] == "unknown"
    assert len(cluster.jobs()) == 1

    with slurm.start("doctor") as doctor:
        assert "Waiting" in doctor.stderr.readline()
        doctor.send_signal(signal.SIGTERM)
        doctor.wait(60)
    assert len(cluster.jobs()) == 1
    assert not list(slurm.folder.glob(".sweep*"))


def test_a_slurm_that_does_not_answer_is_a_finding(slurm):
    slurm.shim("scontrol", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "Unable to contact" in examine(slurm, code=1)["slurm"]["detail"]


def test_a_probe_that_is_killed_at_once_is_not_called_late():
    [found] = run_here([Probe("python", "kill -9 $$", "fine", "cure")])
    assert (found.verdict, found.detail) == ("failed", "exit code 137")
