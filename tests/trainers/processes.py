"""Starts the trainers as users do, and reads their JSON lines."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
STEPS = 100
TINY = f"--width 16 --layers 2 --heads 2 --seq 16 --batch 32 --tokens {STEPS * 512} --log-every 1"
ALONE = ("-m",)


def torchrun(ranks):
    return (
        *("-m", "torch.distributed.run", "--nproc-per-node", str(ranks)),
        *("--master-addr", "127.0.0.1", "--master-port", free_port(), "-m"),
    )


def accelerate_launch(ranks):
    return (
        *("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(ranks)),
        *("--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), "-m"),
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Trainer:
    def __init__(self, process):
        self.process = process
        self.lines = []

    def read_until(self, step):
        for text in self.process.stdout:
            self.lines.append(json.loads(text))
            if self.lines[-1]["step"] == step:
                return
        raise AssertionError(f"The trainer ended before step {step}.")

    def rank(self, number):
        workers = self.process.children()
        return next(worker for worker in workers if worker.environ().get("RANK") == str(number))

    def finish(self, code=0):
        self.lines += map(json.loads, self.process.stdout)
        assert self.process.wait() == code
        return self.lines


@contextmanager
def started(trainer, out, flags="", launcher=ALONE, env=None):
    command = [sys.executable, *launcher, f"orchestrator.trainers.{trainer}", "--out", out]
    # One page holds about 60 lines, so a trainer cannot finish before the test has acted,
    # however slow the test is.
    with psutil.Popen(
        [*command, *TINY.split(), *flags.split()],
        cwd=REPOSITORY,
        env=os.environ | ENVIRONMENT | (env or {}),
        stdout=subprocess.PIPE,
        bufsize=0,
        pipesize=4096,
    ) as process:
        try:
            yield Trainer(process)
        finally:
            with suppress(psutil.NoSuchProcess):
                for survivor in [*process.children(recursive=True), process]:
                    survivor.kill()


def train(*args, code=0, **options):
    with started(*args, **options) as trainer:
        return trainer.finish(code)


def stop_last_rank(trainer, out, flags, ranks):
    """Train a little under torchrun, then send SIGTERM to one rank, which is not the first."""
    with started(trainer, out, flags, torchrun(ranks)) as running:
        running.read_until(step=5)
        running.rank(ranks - 1).terminate()
        return running.finish()


def losses(*attempts):
    """Every loss that was printed, by step; validation's comes last."""
    lines = [line for attempt in attempts for line in attempt]
    by_step = {line["step"]: line["train_loss"] for line in lines if "train_loss" in line}
    return by_step | {"validation": lines[-1]["val_loss"]}
