"""A run with no target is done only if nothing went wrong after its last step, at any depth."""

import shutil

PROGRAMS = {
    "steps.py": """print('{"step": 1, "train_loss": 3}\\n{"step": 2, "train_loss": 2}')""",
    "target.py": """print('{"step": 2, "total_steps": 2, "train_loss": 2}')""",
    "silent.py": "",
    "crash.py": "import steps; raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')",
    "quit.py": "import sys; sys.exit('no shards under data/')",
    "killed.py": "import os, steps; os.kill(os.getpid(), 9)",
    "slow.py": "import time; time.sleep(60)",
    "logs_on.py": "import steps, time; time.sleep(60)",
    "system.py": "import os; os.system('python crash.py')",
    "detaches.py": "import subprocess; subprocess.Popen(['python', 'slow.py'])",
    "in_thread.py": "import threading; threading.Thread(target=lambda: 1 / 0).start()",
    "noisy.py": """
import atexit, os, socket, steps, threading
from multiprocessing import util
threading.Thread(target=socket.create_connection, args=[("127.0.0.1", 1)]).start()
util.Finalize(None, os.rmdir, ["/proc/self"], exitpriority=0)
atexit.register(lambda: 1 / 0)
""",
}


def statuses(project, wrappers, config=""):
    """Each wrapper is a row's `job.sh`, called by another script, and ends with an echo."""
    for name, text in PROGRAMS.items():
        (project.folder / name).write_text(text)
    for n, wrapper in enumerate(wrappers):
        shell, _, body = wrapper.rpartition(" :: ")
        (project.folder / f"job{n}.sh").write_text(f"{body}\necho finished\n")
        (project.folder / f"outer{n}.sh").write_text(f"{shell or 'bash'} job{n}.sh\ndate\n")
    sheet = "n\n" + "".join(f"{n}\n" for n in range(len(wrappers)))
    retry = "retry.pause_after = 0\nretry.max_stalls = 1\nlocal.jobs = 4"
    project.write(sheet, f'command = "bash outer{{{{ n }}}}.sh"\n{retry}\n{config}')
    project.submit("--wait", code=None)
    rows = zip(wrappers, project.rows(), strict=True)
    return {wrapper: row["reason"] or row["status"] for wrapper, row in rows}


def test_a_crash_is_seen_however_deep_it_lies(local):
    expected = {
        "python crash.py": "out_of_memory",
        "sh :: python crash.py": "out_of_memory",
        "python system.py": "out_of_memory",
        "python in_thread.py": "error",
        "python quit.py": "error",
        "python quit.py | tee out": "error",
        "python quit.py && python steps.py": "error",
        "python quit.py || echo it failed": "error",
        "main() { python quit.py; echo trained; }; main": "error",
        "python quit.py & sleep 1; python silent.py & wait": "error",
        "python crash.py || true": "out_of_memory",
        "python killed.py": "error",
        "sh :: python killed.py": "error",
        "source no-venv/bin/activate && python steps.py": "error",
    }
    assert statuses(local, expected) == expected
    assert "`python quit.py` in line 1 of a script that the row calls" in local.row(4)["error"]


def test_work_that_is_left_in_the_background_is_not_done(local):
    expected = {
        "nohup python slow.py >log 2>&1 &": "error",
        "python logs_on.py & sleep 1": "error",
        "python steps.py; python slow.py &": "error",
        "sh :: python slow.py &": "error",
        "python detaches.py": "error",
    }
    assert statuses(local, expected) == expected
    assert "slow.py` was still running" in local.row(0)["error"]


def test_a_secret_in_the_command_of_a_leftover_process_is_not_written_to_disk(local):
    local.env["MY_API_KEY"] = secret = "correct-horse-battery-staple"
    left = f"python slow.py {'x' * 50} $MY_API_KEY & sleep 0.5"  # The error is cut within the key.
    assert statuses(local, [left]) == {left: "error"}
    assert "x ***` was still running" in local.row()["error"]
    files = [file for file in local.folder.rglob("*") if file.is_file()]
    assert [file for file in files if secret[:10].encode() in file.read_bytes()] == []


def test_noise_monitors_and_failures_that_training_outlived_do_no_harm(local):
    harmless = [
        "python noisy.py",
        "python slow.py & python silent.py",
        "sh :: python slow.py & python steps.py",
        "while true; do sleep 1; done & python steps.py",
        "python steps.py; nvidia-smi; rm absent; grep -q x /dev/null && echo found",
        "python crash.py; sleep 0.1; python target.py",
        "python quit.py; python steps.py",
        "python steps.py; python -c 1/0 || true",
        "python target.py; python quit.py; python slow.py &",
    ]
    assert statuses(local, harmless) == dict.fromkeys(harmless, "done")


def test_last_step_is_the_target_of_a_log_that_names_none(local):
    def logs(steps):
        return f"""printf '{{"step": %d, "train_loss": 2}}\\n' {steps}"""

    expected = {
        logs("500 1000"): "done",
        logs("300 600 900"): "done",  # No report was due at step 1000.
        logs("300 600"): "unfinished",
        logs("300 600 900") + "; python quit.py": "error",
        logs("500 1000") + "; python quit.py": "done",
        "python target.py": "done",
        "python silent.py": "error",
    }
    assert statuses(local, expected, "logs.last_step = '{{ 10 * 100 }}'") == expected
    assert local.row(2)["total_steps"] == 1000
    assert "remove last_step" in local.row(6)["error"]


def test_a_job_that_is_submitted_by_the_full_path_of_sbatch_is_no_result(slurm):
    command = f"{shutil.which('sbatch')} -o /dev/null --begin=now+60 --wrap true >/dev/null"
    slurm.write("n\n1\n", f"command = '{command} # {{{{ n }}}}'")
    slurm.submit("--wait", code=1)
    assert "only submitted another job" in slurm.row()["error"]
    assert "wrap" not in slurm.run("squeue", "-h", "-o", "%j").stdout


def test_reparse_judges_by_todays_last_step(local):
    command = """command = '''echo '{"step": 40, "loss": {{ n }}}' '''\n"""
    local.write("n\n2\n", command)
    local.submit("--wait")
    local.write(local.sheet.read_text(), command + "logs.last_step = 100")
    local.sweep("results", "--reparse")
    assert "at step 40 of 100" in local.row()["error"]
    local.write(local.sheet.read_text(), command + "logs.last_step = 40")
    local.sweep("results", "--reparse")
    assert local.row()["status"] == "done"
