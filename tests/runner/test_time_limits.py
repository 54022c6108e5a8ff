import pytest

from tests.project import until


def shorten(cluster, job_id, seconds):
    cluster.run("scontrol", "update", f"JobId={job_id}", f"EndTime=now+{seconds}")


@pytest.mark.main_flow
def test_a_limit_shorter_than_the_lead_still_gives_time_to_train_and_to_save(slurm):
    slurm.trains(
        1, "--steps 8 --hold-at 3", '[resources]\ntime = "1m"\n[retry]\nwarn_before = "5m"'
    )
    slurm.submit()
    slurm.wait_for(status="done", attempts=2, timeout=150)
    first, second = slurm.history()
    assert (first["reason"], first["exit_code"], second["first_step"]) == ("timeout", 0, 4)
    assert first["updated"] - first["started"] > 30
    assert first["job_id"] == second["job_id"]


@pytest.mark.main_flow
def test_a_trainer_that_ignores_the_warning_is_continued_by_the_keeper(slurm, cluster):
    slurm.trains(1, "--steps 8 --hold-at 3 --on-term ignore", '[resources]\ntime = "1h"')
    slurm.submit()
    shorten(cluster, slurm.wait_for(step=3)["job_id"], 2)
    assert slurm.wait_for_sheet()[0]["status"] == "done"
    assert [attempt["reason"] for attempt in slurm.history()] == ["timeout", None]


def test_exit_0_short_of_the_target_is_unfinished_and_continues(slurm):
    slurm.trains(1, "--steps 1000 --quit-after 400 --pace 0")
    slurm.submit()
    slurm.wait_for(status="done", step=1000)
    assert [(a["step"], a["reason"]) for a in slurm.history()] == [
        (400, "unfinished"),
        (800, "unfinished"),
        (1000, None),
    ]


def test_locally_a_time_limit_warns_and_continues(local):
    local.trains(1, "--steps 8 --hold-at 3", '[resources]\ntime = "4s"')
    local.submit("--wait")
    assert [(a["reason"], a["exit_code"]) for a in local.history()] == [("timeout", 0), (None, 0)]


def test_each_timeout_of_a_program_without_steps_is_a_stall(local):
    local.write("command,time\nsleep 600,2s\n", "[retry]\nmax_stalls = 2")
    local.submit("--wait", code=1)
    row = local.row()
    assert (row["status"], row["reason"], row["attempts"]) == ("failed", "timeout", 2)
    assert "no lasting progress in 2 attempts" in row["error"]


def test_a_run_that_keeps_restarting_from_step_0_is_flagged_and_given_up(local):
    local.trains(1, "--steps 10 --quit-after 4 --forget")
    local.submit("--wait", code=1)
    row = local.row()
    assert (row["reason"], row["attempts"], row["restarted"]) == ("unfinished", 4, True)
    assert "restarted from step 0" in local.sweep("status").stdout


def test_many_attempts_that_each_get_further_cost_nothing(local):
    local.trains(1, "--steps 8 --quit-after 1", "[retry]\nmax_stalls = 1")
    local.submit("--wait")
    assert local.row()["attempts"] == 8


def test_a_command_after_the_one_that_was_stopped_does_not_run(local):
    local.trains(1, "--steps 8 --hold-at 3; touch after-$SWEEP_ATTEMPT", '[resources]\ntime = "4s"')
    local.submit("--wait")
    until((local.folder / "after-2").exists)
    assert not (local.folder / "after-1").exists()


def test_an_attempt_stopped_while_it_resumes_is_not_done_by_an_earlier_ones_last_step(local):
    last_step = 'echo \'{"step": 9, "total_steps": 9}\''
    (local.folder / "train.sh").write_text(
        f"case $SWEEP_ATTEMPT in\n1) {last_step}; sleep 600;;\n"
        f"2) trap 'exit 0' TERM; sleep 600 & wait;;\n*) {last_step};;\nesac\n"
    )
    local.write("command,time\nexec bash train.sh,4s\n")
    local.submit("--wait")
    assert [attempt["reason"] for attempt in local.history()] == ["timeout", "timeout", None]


def test_a_trainer_that_counts_from_zero_is_done_and_one_that_stops_near_its_end_is_told_why(local):
    line = """'{"step": %d, "total_steps": 105}\\n'"""
    (local.folder / "train.sh").write_text(f"printf {line} $(seq $1 $2 104)\n")
    local.write("command\nbash train.sh 0 1\nbash train.sh 10 10\n", "retry.max_stalls = 1")
    local.submit("--wait", code=1)
    assert (local.row(0)["status"], local.row(0)["attempts"]) == ("done", 1)
    assert "100 of 105. If that is its end, have it report step 105" in local.row(1)["error"]


SAVES_ALOUD = """
import os, signal, sys, time
def save(*_):
    time.sleep(0.3)
    print("saving", flush=True)
    open("saved", "w").close()
    sys.exit()
signal.signal(signal.SIGTERM, save)
if not os.path.exists("saved"):
    time.sleep(600)
"""


@pytest.mark.parametrize(
    "command",
    [
        "python train.py | cut -c1-200",
        "python train.py 2>&1 | tee out | while read -r line; do echo $line; done",
        "python train.py > >(rev | rev)",
        "python train.py | python handles_sigterm.py",
        "yes | cat | python train.py | cut -c1-200",
    ],
)
def test_a_trainer_saves_whatever_reads_its_output(local, command):
    (local.folder / "train.py").write_text(SAVES_ALOUD)
    (local.folder / "handles_sigterm.py").write_text(
        "import signal, sys\nsignal.signal(15, lambda *_: sys.exit())\n"
        "sys.stdout.writelines(sys.stdin)"
    )
    local.write("time\n6s\n", f'command = "{command}"\nretry.max_stalls = 1')
    local.submit("--wait", code=None)
    assert (local.folder / "saved").exists()
    assert "saving" in local.log()
