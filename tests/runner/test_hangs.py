import time

import psutil

from tests.project import STAND_IN, until

IMPATIENT = '[retry]\nhang_after = "2s"\n'


def test_a_log_that_talks_while_its_step_stands_still_is_restarted(slurm):
    # Each node leaves a process in a session of its own, which ignores SIGTERM.
    stray = '(trap "" TERM; setsid sleep 600 & echo $! >>strays)'
    command = f"{stray}; {STAND_IN} --steps 6 --hold-at 3"
    slurm.write("nodes\n2\n", f"command = '{command}'\n{IMPATIENT}")
    slurm.submit()
    slurm.wait_for(status="done", attempts=2)
    assert slurm.history()[0]["reason"] == "hang"
    strays = list(map(int, (slurm.folder / "strays").read_text().split()))
    assert len(strays) == 4
    assert not any(map(psutil.pid_exists, strays))


def test_neither_a_slow_start_nor_a_program_without_steps_is_a_hang(local):
    local.write(f"command\nsleep 5; {STAND_IN}\necho hello; sleep 5\n", IMPATIENT)
    local.submit("--wait")
    assert [row["attempts"] for row in local.rows()] == [1, 1]


def test_a_start_up_that_never_ends_is_a_hang_once_steps_are_expected(local):
    local.write(
        'command\n"echo \'{""total_steps"": 5}\'; sleep 600"\n',
        '[retry]\nstartup = "2s"\nmax_stalls = 1',
    )
    local.submit("--wait", code=1)
    assert local.row()["reason"] == "hang"


def test_when_one_node_fails_the_others_do_not_wait_for_it(slurm):
    command = "[ $SWEEP_NODE_RANK = 0 ] || exit 3; echo $$ >pid; exec sleep 600"
    slurm.write("nodes\n2\n", f"command = '{command}'")
    slurm.submit()
    assert slurm.wait_for(status="failed")["reason"] == "error"
    until(lambda: not psutil.pid_exists(int((slurm.folder / "pid").read_text())))


def test_a_job_that_was_suspended_has_not_hung(slurm, cluster):
    slurm.trains(1, "--steps 20 --pace 0.3", '[retry]\nhang_after = "5s"')
    slurm.submit()
    until(lambda: "train_loss" in slurm.log(), every=0.05)
    job_id = cluster.jobs("-t", "RUNNING")[0][0]
    cluster.run("scontrol", "suspend", job_id)
    time.sleep(10)
    cluster.run("scontrol", "resume", job_id)
    assert slurm.wait_for(status="done")["attempts"] == 1


def test_after_the_last_step_output_is_a_sign_of_life_and_silence_is_not(local):
    evaluation = "for n in $(seq 12); do echo scoring $n; sleep 0.5; done"
    local.write(
        f"command\n{STAND_IN}; {evaluation}\n{STAND_IN}; sleep 600\n",
        f'{IMPATIENT}startup = "3s"\nmax_stalls = 1',
    )
    local.submit("--wait", code=1)
    talking, silent = local.rows()
    assert (talking["status"], talking["attempts"]) == ("done", 1)
    assert silent["reason"] == "hang"
    assert "no output for" in silent["error"]
