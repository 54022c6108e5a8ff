import json
import os
import resource
import signal
import subprocess

import psutil
import pytest

from tests.project import until


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_submit_killed_around_sbatch_doubles_and_loses_nothing(slurm, moment):
    kill = "[[ $* = *--array* && ! -e killed ]] && { >killed; kill -9 $(<pid); exit; }"
    real = '$REAL "$@"'
    slurm.shim("sbatch", f"{kill}\n{real}" if moment == "before" else f"{real}\n{kill}; exit 0")
    slurm.trains(3, config='[resources]\ncpus = "{{ n + 1 }}"')
    with slurm.start("submit", "s.csv") as submit:
        (slurm.folder / "pid").write_text(str(submit.pid))
        assert submit.wait() == -signal.SIGKILL
    slurm.submit("--wait")
    assert [len(slurm.starts(idx)) for idx in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_several_submits_at_once_start_each_row_once(request, backend):
    project = request.getfixturevalue(backend)
    project.trains(6)
    submits = [project.start("submit", "s.csv", "--json") for _ in range(4)]
    started = [json.loads(submit.communicate()[0])["started"] for submit in submits]
    assert sorted(started) == [[], [], [], [0, 1, 2, 3, 4, 5]]
    project.wait_for_sheet()
    assert [len(project.starts(idx)) for idx in range(6)] == [1] * 6


def test_a_submit_killed_at_each_of_its_writes_doubles_and_loses_nothing(local):
    # An audit hook kills the nth submit at its nth rename or link, until one gets through.
    hook = (
        "import os, sys\n"
        "left = [int(os.environ.pop('DIE_AT', -1))]\n"
        "def hook(event, _):\n"
        "    if event in ('os.rename', 'os.symlink', 'os.link', 'subprocess.Popen'):\n"
        "        left[0] -= 1\n"
        "        if left[0] == 0: os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(hook)\n"
    )
    (local.folder / "sitecustomize.py").write_text(hook)
    local.env["PYTHONPATH"] = str(local.folder)
    deaths = 0
    while True:
        local.write(
            "n\n" + "".join(f"{n}\n" for n in range(deaths + 1)), "command = 'echo {{ n }} >>ran'"
        )
        local.env["DIE_AT"] = str(deaths + 1)
        if local.submit(code=None).returncode == 0:
            break
        deaths += 1
    del local.env["DIE_AT"]
    local.submit("--wait")
    assert deaths > 8
    assert sorted(map(int, (local.folder / "ran").read_text().split())) == list(range(deaths + 1))


def test_jobs_outlive_a_killed_local_keeper_and_the_next_one_adopts_them(local):
    local.trains(3, "--hold-at 1", "[local]\njobs = 1")
    local.submit()
    local.wait_for(step=1)
    [keeper] = local.processes("keeper")
    keeper.kill()
    until(lambda: "The keeper is gone" in local.sweep("status").stdout)
    local.submit()
    until(lambda: json.loads(local.sweep("status", "--json").stdout)["keeper"]["alive"])
    assert [row["status"] for row in local.rows()] == ["running", "queued", "queued"]
    (local.folder / "go").touch()
    local.wait_for_sheet()
    assert [len(local.starts(idx)) for idx in range(3)] == [1, 1, 1]


def test_after_a_reboot_submit_continues_what_was_running(local):
    local.trains(2, "--steps 6 --hold-at 3", "[local]\njobs = 1")
    local.submit()
    local.wait_for(step=3)
    everything = [*local.processes(), psutil.Process(local.starts()[0][1])]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in everything:
            process.send_signal(number)
    (local.folder / "go").touch()
    local.submit("--wait")
    assert [(a["first_step"], a["reason"]) for a in local.history()] == [
        (1, "node_failure"),
        (4, None),
    ]
    assert len(local.starts(1)) == 1


def test_a_trainer_whose_runner_and_agent_were_killed_is_ended_before_the_next_attempt(local):
    local.trains(1, "--steps 6 --hold-at 3 --on-term ignore")
    local.submit()
    local.wait_for(step=3)
    orphan, ours = psutil.Process(local.starts()[0][1]), local.processes("runner")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in sorted(ours, key=lambda process: -process.pid):
            process.send_signal(number)
    local.wait_for(status="done", attempts=2)
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_the_local_queue_survives_a_closed_terminal(local):
    local.trains(3, "--hold-at 1", "[local]\njobs = 1")
    with local.start("submit", "s.csv", "--wait", start_new_session=True) as terminal:
        until(local.starts)
        os.killpg(terminal.pid, signal.SIGHUP)
    (local.folder / "go").touch()
    assert [(line["status"], line["attempts"]) for line in local.wait_for_sheet()] == [
        ("done", "1")
    ] * 3


def test_a_disk_that_takes_no_more_loses_no_record_and_no_cell(local):
    local.trains(2)
    local.submit("--wait")
    until(lambda: not local.processes())
    local.sheet.write_text(local.sheet.read_text() + "2\n")
    sheet, state = local.sheet.read_bytes(), (local.folder / ".sweep/s/state.json").read_bytes()

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    with local.start("submit", "s.csv", preexec_fn=small_disk, stdout=subprocess.DEVNULL) as submit:
        assert "File too large" in submit.communicate()[1]
    assert submit.returncode == 1
    assert (local.sheet.read_bytes(), (local.folder / ".sweep/s/state.json").read_bytes()) == (
        sheet,
        state,
    )
    local.submit("--wait")
    assert [len(local.starts(idx)) for idx in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        (b"", 1, "damaged"),
        (b"{}", 1, "damaged"),
        (b'{"format": 1, "runs": {', 1, "damaged"),
        (b'{"format": 1}', 1, "damaged"),
        (b"\xff\x00" * 50, 1, "damaged"),
        (None, 1, "damaged"),
        (b'{"format": 99}', 2, "newer sweep"),
    ],
)
def test_a_damaged_or_newer_state_is_never_taken_for_an_empty_sweep(local, content, code, message):
    local.trains(1)
    local.submit("--wait")
    until(lambda: not local.processes())
    state = local.folder / ".sweep/s/state.json"
    state.unlink() if content is None else state.write_bytes(content)
    assert message in local.submit(code=code).stderr
    assert message in local.sweep("status", code=code).stderr
    assert content is None or state.read_bytes() == content


def test_a_script_that_signals_its_own_job_is_not_restarted_for_ever(local):
    local.write("command\nkill 0; sleep 5\n")
    local.submit("--wait", code=1)
    assert local.row()["attempts"] == 3


def test_a_run_folder_that_cannot_be_made_is_an_error_and_no_fault_of_the_node(local):
    local.trains(1)
    (local.folder / "runs/s").mkdir(parents=True)
    (local.folder / "runs/s/idx_0-run1").touch()
    local.submit("--wait", code=1)
    assert (local.row()["reason"], local.row()["attempts"]) == ("error", 1)
    assert "File exists" in local.sweep("tail", "0").stdout
