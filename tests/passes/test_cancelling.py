import psutil
import pytest

from tests.project import on_every_backend, until

# Four rows fill the cluster, so rows 4 to 6 are pending.
FULL = '[resources]\ngpus = 8\n[slurm]\nkeeper_every = "3s"'


@pytest.mark.main_flow
def test_rows_cancelled_in_any_way_stay_cancelled(slurm, cluster):
    slurm.trains(7, "--steps 6 --hold-at 3", FULL)
    slurm.submit()
    slurm.wait_for(3, step=3)
    ids = [row["job_id"] for row in slurm.rows()]
    cluster.run("scancel", ids[4])
    assert "cancelled rows 0, 5" in slurm.sweep("cancel", "0,5").stdout
    cluster.run("scancel", ids[1])
    (slurm.folder / "go").touch()
    statuses = [line["status"] for line in slurm.wait_for_sheet()]
    assert statuses == ["cancelled"] * 2 + ["done"] * 2 + ["cancelled"] * 2 + ["done"]
    assert "nothing to start" in slurm.submit().stdout
    assert [len(slurm.starts(idx)) for idx in range(7)] == [1, 1, 1, 1, 0, 0, 1]
    assert slurm.row(1)["reason"] == "cancelled"


def test_a_row_cancelled_while_it_waits_to_be_continued_stays_cancelled(slurm, cluster):
    slurm.trains(1, "--steps 6 --hold-at 3", FULL)
    slurm.submit()
    job_id = slurm.wait_for(step=3)["job_id"]
    cluster.run("scontrol", "requeuehold", job_id)
    until(lambda: (job_id, "PENDING") in [job[:2] for job in cluster.jobs()])
    cluster.run("scancel", job_id)
    assert slurm.wait_for_sheet()[0]["status"] == "cancelled"
    assert len(slurm.starts()) == 1


@pytest.mark.usefixtures("colleague")  # Skips where the user is root too.
def test_a_row_cancelled_by_somebody_else_continues_also_if_accounting_is_late(slurm, cluster):
    slurm.shim("sacct", f'[[ -e {slurm.folder}/answers ]] && exec $REAL "$@"')
    slurm.trains(1, "--steps 6 --hold-at 3", FULL)
    slurm.submit()
    cluster.run("scancel", slurm.wait_for(step=3)["job_id"], user="root")
    until(lambda: slurm.cells()[0]["status"] == "cancelled")
    (slurm.folder / "answers").touch()
    slurm.wait_for(status="done", attempts=2)


def test_a_cancel_holds_even_if_slurm_never_hears_of_it(slurm):
    slurm.trains(1, "--steps 6 --hold-at 3")
    slurm.shim("scancel", "echo 'scancel: error: Unable to contact slurm controller' >&2; exit 8")
    slurm.submit()
    slurm.wait_for(step=3)
    slurm.sweep("cancel", "0", code=1)
    until(lambda: not psutil.pid_exists(slurm.starts()[0][1]))
    assert slurm.row()["status"] == "cancelled"


@on_every_backend
def test_retry_at_once_after_cancel_resumes_in_the_same_folder(request, backend):
    project = request.getfixturevalue(backend)
    project.trains(1, "--steps 6 --hold-at 3")
    project.submit()
    project.wait_for(step=3)
    project.sweep("cancel", "0")
    project.sweep("retry", "0")
    project.wait_for(status="done")
    assert [(a["first_step"], a["reason"]) for a in project.history()] == [
        (1, "cancelled"),
        (4, None),
    ]
