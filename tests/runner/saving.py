"""Rows whose trainer counts its signals, started in each way that users start one."""

import json
from pathlib import Path

from tests.project import until

# It saves through a helper, as Megatron does, and reports on every rank what it has seen.
TRAINER = """
import json, multiprocessing, os, pathlib, signal, sys, time
if __name__ == "__main__":
    folder, signals = pathlib.Path(os.environ["SWEEP_RUN_DIR"]), []
    if os.environ["SWEEP_ATTEMPT"] != "1":
        print('{"step": 2, "total_steps": 2, "train_loss": 2}')
        sys.exit()
    for name in sys.argv[1:] or ["TERM"]:
        signal.signal(signal.Signals["SIG" + name], lambda number, _: signals.append(number))
    queue = multiprocessing.get_context("spawn").Manager().Queue()
    print('{"step": 1, "total_steps": 2, "train_loss": 3}', flush=True)
    (folder / f"ready-{os.getpid()}").touch()
    while not signals:
        time.sleep(0.1)
    print("saving", flush=True)
    time.sleep(2)
    try:
        queue.put(1)
        helper = "alive"
    except (OSError, EOFError):
        helper = "dead"
    (folder / f"saved-{os.getpid()}").write_text(json.dumps([len(signals), helper]))
"""
FILES = {
    "train.py": TRAINER,
    "job.sh": "trap 'kill $pid; exit' TERM\npython train.py & pid=$!\nwait",
    "launch.py": "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, 'train.py']))",
}
COMMANDS = [
    "python train.py",
    "setsid -w python train.py",
    "python train.py 2>&1 | tee -a $SWEEP_RUN_DIR/log | cut -c1-200",
    "timeout 1h python launch.py",
    "bash job.sh",
]
TORCHRUN = "torchrun --nproc_per_node 2 --master_port $MASTER_PORT train.py"
OWN_SCRIPTS = [
    "python train.py",
    "srun python train.py",
    "srun --ntasks 1 -l bash -c 'python train.py | tee /dev/null; true'",
]
ONCE = [1, "alive"]


def start(project, commands, config="", *, own=False, ranks=1):
    """Submit a row for each command, and wait until every rank of each is training."""
    for name, text in FILES.items():
        (project.folder / name).write_text(text)
    cases = "".join(f"{n}) {command} ;;\n" for n, command in enumerate(commands))
    body = f"case {{{{ n }}}} in\n{cases}esac\ntouch $SWEEP_RUN_DIR/next-$SWEEP_ATTEMPT\n"
    (project.folder / "train.sbatch").write_text(f"#!/bin/bash\n{body}")
    runs = 'template = "train.sbatch"' if own else f"command = '''{body}'''"
    project.write("n\n" + "".join(f"{n}\n" for n in range(len(commands))), f"{runs}\n{config}")
    project.submit()
    wanted = [ranks * (1 + ("torchrun" in command)) for command in commands]
    until(lambda: [len(_files(project, n, "ready")) for n in range(len(commands))] == wanted, 400)


def saves(project, rows):
    """For each row, what its ranks saw, once its first attempt has ended."""

    def have_ended():
        files = project.folder.glob(".sweep/s/attempts/*/1.json")
        return [json.loads(file.read_text()).get("ended") for file in files] == [True] * rows

    until(have_ended, 300)
    assert not any(_files(project, n, "next-1") for n in range(rows)), "a script went on"
    return [[json.loads(f.read_text()) for f in _files(project, n, "saved")] for n in range(rows)]


def _files(project, idx, prefix) -> list[Path]:
    return list(project.folder.glob(f"runs/s/idx_{idx}-run1/{prefix}*"))
