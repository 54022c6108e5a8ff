"""Changing a sweep while it runs, through the real command and as an ordinary user."""

import json
import os
import pty
import sys
from pathlib import Path

import pytest

from orchestrator.model.errors import InputError
from tests.project import STAND_IN, on_every_backend, until

# One row runs at a time, on any backend.
ALONE = 'local.jobs = 1\nslurm.options = ["--exclusive"]\nslurm.keeper = false\n'
ALONE += "kubernetes.max_queued = 1\n"


def one_at_a_time(project, rows, flags="--hold-at 2", config=""):
    nodes = "resources.nodes = 4\n" * (project.backend == "slurm")
    project.trains(rows, flags, config + ALONE + nodes)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def statuses(project):
    return [row["status"] for row in project.rows()]


def started_in_order(project):
    starts = project.folder.glob("runs/s/*/starts")
    by_time = sorted(starts, key=lambda path: path.stat().st_mtime_ns)
    return [int(path.parent.name[4:].partition("-")[0]) for path in by_time]


@on_every_backend
def test_a_pause_survives_submits_and_resume_brings_back_just_what_it_held(backend, request):
    project = request.getfixturevalue(backend)
    one_at_a_time(project, 3)
    project.submit()
    project.wait_for(step=2)
    project.sweep("cancel", 2)
    assert "Left row 0: running" in project.sweep("pause").stdout
    with project.sheet.open("a") as sheet:
        sheet.write("3\n")
    project.submit()
    (project.folder / "go").touch()
    project.submit("--wait", code=1)
    assert statuses(project) == ["done", "waiting", "cancelled", "waiting"]
    assert f"Paused by {project.user or 'root'}, " in project.sweep("status").stdout
    assert "resumed row 3." in project.sweep("resume", 3).stdout
    project.wait_for(3, status="done")
    assert project.row(1)["status"] == "waiting"
    project.sweep("resume")
    project.wait_for(1, status="done")
    assert project.row(2)["status"] == "cancelled"


@on_every_backend
def test_pause_now_has_a_row_save_and_costs_it_no_retry(backend, request):
    project = request.getfixturevalue(backend)
    config = "retry.max_stalls = 1\nslurm.keeper = false\n"
    project.trains(2, "--steps 900 --pace 0.2 --forget", config)
    project.submit()
    for attempt in (1, 2, 3):
        until(lambda n=attempt: len(h := project.history()) == n and h[-1]["step"])
        project.sweep("pause", 0, "--now")
        until(lambda: project.history()[-1]["ended"])
        assert [(row["status"], row["reason"]) for row in project.rows()] == [
            ("waiting", None),
            ("running", None),
        ]
        assert "row 0: paused by" in project.sweep("status").stdout
        project.sweep("resume")
        until(lambda: project.submit() and project.row()["status"] != "waiting")
    assert [each["exit_code"] for each in project.history()[:3]] == [0, 0, 0]


def test_resume_lifts_the_pause_for_failures_and_retry_leaves_a_users(local):
    local.write("n\n" + "".join(f"{n}\n" for n in range(6)), "command = 'false {{ n }}'\n")
    (local.folder / "sweep.toml").write_text(
        'backend = "local"\nlocal.jobs = 1\nretry.pause_after = 2'
    )
    local.submit("--wait", code=1)
    failed = statuses(local).count("failed")
    assert "The pause is lifted" in local.sweep("resume").stdout
    until(lambda: statuses(local).count("failed") > failed)
    local.sweep("pause", "--now")
    assert "sweep resume" in local.sweep("retry", 0).stderr
    assert (local.row()["status"], local.row()["note"]) == ("waiting", "the sweep is paused")


@on_every_backend
def test_rows_start_in_order_and_a_new_order_reaches_those_that_have_not(backend, request):
    project = request.getfixturevalue(backend)
    one_at_a_time(project, 5, config='order = "{{ -n }}"\nresources.time = "{{ 30 + n % 2 }}"\n')
    project.submit()
    project.wait_for(4, step=2)
    edit(project.folder / "s.toml", "-n }}", "(n + 2) % 4 }}")
    project.submit()
    (project.folder / "go").touch()
    project.wait_for_sheet()
    assert started_in_order(project) == [4, 2, 3, 0, 1]


def test_an_order_that_is_no_number_is_refused_and_a_column_of_that_name_is_none(sweep):
    with pytest.raises(InputError, match="row 1: order is 'soon'"):
        sweep("p\n1\nsoon\n", "command = 'x {{ p }}'\norder = '{{ p }}'").submit(dry_run=True)
    assert sweep("order\nb\na\n", "command = 'x {{ order }}'").submit(dry_run=True).started == [
        0,
        1,
    ]


def test_a_pending_row_takes_its_time_and_partition_in_place_and_its_gpus_in_a_new_job(
    slurm, cluster
):
    config = 'command = "true"\nslurm.options = ["--begin=now+900"]\nslurm.keeper = false'
    config += '\ntuning = ["gpus"]'
    slurm.write("time,partition,gpus\n1h,main,1\n2h,main,1\n2h,main,2\n", config)
    slurm.submit()
    before = [row["job_id"] for row in slurm.rows()]
    edit(slurm.sheet, "1h,main,1", "5h,cancel,1")
    edit(slurm.sheet, "2h,main,2", "2h,main,4")
    slurm.submit()
    after = [row["job_id"] for row in slurm.rows()]
    assert (after[:2], statuses(slurm)) == (before[:2], ["queued"] * 3)
    assert after[2] != before[2]
    queue = cluster.run("squeue", "-hr", "-o", "%K %l %P %b").splitlines()
    assert sorted(line.replace("gres/", "") for line in queue) == [
        "0 5:00:00 cancel gpu:1",
        "1 2:00:00 main gpu:1",
        "2 2:00:00 main gpu:4",
    ]
    assert "renewed" not in slurm.submit().stdout


@pytest.mark.parametrize("ending", ["preempted", "exits short"])
def test_a_running_row_takes_its_edit_at_its_next_attempt(slurm, cluster, ending):
    command = f"echo has $SWEEP_GPUS_PER_NODE; {STAND_IN} --steps 4 --hold-at 2 --quit-after 3"
    slurm.write("gpus\n1\n", f"command = '{command}'\ntuning = ['gpus']\nslurm.keeper_every = '3s'")
    slurm.submit()
    job_id = slurm.wait_for(step=2)["job_id"]
    edit(slurm.sheet, "\n1,", "\n2,")
    assert "from its next attempt" in slurm.submit().stdout
    assert (slurm.row()["status"], slurm.row()["job_id"]) == ("running", job_id)
    cluster.preempt(job_id) if ending == "preempted" else (slurm.folder / "go").touch()
    slurm.wait_for(status="done", attempts=2)
    assert [line for line in slurm.log().splitlines() if "has" in line] == ["has 1", "has 2"]


def test_a_queued_local_row_takes_its_edit(local):
    one_at_a_time(local, 2, "--hold-at 2 --loss {{ mb }}", 'tuning = ["mb"]\nvalues.mb = 3\n')
    local.submit()
    local.wait_for(step=2)
    edit(local.folder / "s.toml", "mb = 3", "mb = 4")
    local.submit()
    (local.folder / "go").touch()
    assert [line["val_loss"] for line in local.wait_for_sheet()] == ["3.0", "4.0"]


@on_every_backend
def test_out_of_memory_halves_the_value_down_to_one_and_keeps_the_global_batch(backend, request):
    project = request.getfixturevalue(backend)
    config = """
    command = 'echo uses {{ mb }}x{{ accum }}; [ {{ mb }} -le {{ fits }} ] || ! echo MemoryError: x'
    tuning = ["mb"]
    values.accum = "{{ 60 // mb }}"
    retry.halve_on_oom = "mb"
    slurm.keeper_every = "3s"
    """
    project.write("mb,fits\n12,3\n5,0\n4,4\n", config)
    project.submit("--wait", code=1)
    used = [[x[5:] for x in project.log(n).splitlines() if x[:4] == "uses"] for n in range(3)]
    assert used == [["12x5", "6x10", "3x20"], ["5x12", "1x60"], ["4x15"]]
    assert [(c["mb"], c["mb_used"], c["status"], c["reason"]) for c in project.cells()] == [
        ("12", "3", "done", ""),
        ("5", "1", "failed", "out_of_memory"),
        ("4", "", "done", ""),
    ]
    assert "mb to 3" in project.sweep("show", 0).stdout


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("retry.halve_on_oom = 'mb'", 'add tuning = \\["mb"\\]'),
        ("retry.halve_on_oom = 'mbs'\ntuning = ['mb']", "does not read. Did you mean 'mb'"),
        ("retry.halve_on_oom = 'mb'\ntuning = ['mb']", "row 1: halve_on_oom needs a whole number"),
    ],
)
def test_a_value_that_cannot_be_halved_is_refused(sweep, config, said):
    with pytest.raises(InputError, match=said):
        sweep("mb\n8\nauto\n", f"command = 'x {{{{ mb }}}}'\n{config}").submit(dry_run=True)


def test_adopted_rows_are_done_cost_nothing_and_run_only_afresh(local):
    command = f"command = '{STAND_IN} --n {{{{ n }}}}'\nafter.eval.command = 'true'"
    local.write("n,val_loss\n0,2.5\n1,\n", command)
    assert "adopted  row 0" in local.submit("--adopt", "--wait").stdout
    row = local.row()
    assert (row["status"], row["imported"], row["val_loss"]) == ("done", True, 2.5)
    assert (row["attempts"], row["gpu_hours"], row["stages"]) == (0, None, {})
    assert "imported" in local.sweep("status").stdout
    edit(local.sheet, "\n0,2.5", "\n7,2.5")
    assert local.row()["stale"]
    edit(local.sheet, "\n7,2.5", "\n0,2.5")
    local.sweep("retry", 0)
    assert (local.starts(), local.cells()[0]["imported"]) == ([], "yes")
    local.sweep("retry", 0, "--fresh")
    local.submit("--wait")
    line = local.cells()[0]
    assert (line["val_loss"], line["sweep_val_loss"], line["imported"]) == ("2.5", "2.0", "")
    assert local.row()["stages"]["eval"]["status"] == "done"


def test_of_a_copied_sheet_only_the_done_rows_are_adopted_and_they_count_in_a_fit(local):
    sizes = [(n, d) for n in (1e7, 1e8, 1e9) for d in (1e9, 1e10, 1e11)]
    lines = [f"{n},{d},done,,1,9,3,{1.7 + 400 / n**0.34 + 410 / d**0.28},5\n" for n, d in sizes]
    header = "params,tokens,status,reason,attempts,step,train_loss,val_loss,gpu_hours\n"
    local.write(
        header + "".join(lines) + "1,1,failed,error,1,4,9,,1\n", "command = 'false {{ params }}'"
    )
    report = json.loads(local.submit("--adopt", "--json", "--wait", code=1).stdout)
    assert (report["adopted"], report["started"]) == (list(range(9)), [9])
    assert json.loads(local.sweep("fit", "--json").stdout)["alpha"] == pytest.approx(0.34, abs=0.01)


def test_retry_as_submitted_uses_the_frozen_script_whatever_the_sheet_and_config_say(local):
    local.write("n\n1\n", "command = 'echo said {{ n }}; test -e go'")
    local.submit("--wait", code=1)
    edit(local.sheet, "\n1,", "\n2,")
    (local.folder / "s.toml").write_text("command = [broken")
    (local.folder / "go").touch()
    local.sweep("retry", 0, "--as-submitted")
    local.wait_for(status="done", attempts=2)
    assert local.log().count("said 1") == 2


def test_on_a_terminal_cancel_asks_before_it_stops_several_rows(local):
    trunk = f"{sys.executable} -S {Path(__file__).parents[1] / 'trunk.py'}"
    saved = "mkdir {{ run_dir }}/step-000000002; touch {{ run_dir }}/step-000000002/progress.json"
    command = f"{saved}; {trunk} --steps 99 --pace 0.3 --hold-at 6 --n {{{{ n }}}}"
    local.write("n,gpus\n0,1\n1,1\n", f"command = '{command}'\nlocal.jobs = 2")
    local.env["CUDA_VISIBLE_DEVICES"] = "90,91"
    local.submit()
    until(lambda: all((row["step"] or 0) > 3 for row in local.rows()))
    assert "Ends in about" in local.sweep("status").stdout
    ours, theirs = pty.openpty()
    with local.start("cancel", "all", stdin=theirs, stderr=theirs):
        said = ""
        while "Cancel them?" not in said:
            said += os.read(ours, 999).decode()
        os.write(ours, b"n\n")
    assert "2 running rows" in said
    assert "GPU-hours since their last checkpoints" in said
    assert statuses(local) == ["running"] * 2
    local.sweep("cancel", "all")
    assert statuses(local) == ["cancelled"] * 2
