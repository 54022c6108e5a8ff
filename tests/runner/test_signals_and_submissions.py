"""Scripts that name their own signal, submit or requeue jobs, or need one task a GPU."""

import re

import pytest

from tests.project import STAND_IN, until
from tests.runner.interruptions import outcomes, time_limit_warner

SAVES_ON_USR1 = """
import os, pathlib, signal, sys, time
saved = pathlib.Path(os.environ["SWEEP_RUN_DIR"], "saved")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, lambda *_: (saved.touch(), sys.exit(0)))
print('{"step": %d, "total_steps": 2, "train_loss": 3}' % (1 + saved.exists()))
time.sleep(0 if saved.exists() else 600)
"""
LIGHTNING = """
import glob, os, time, lightning, torch
folder = os.environ["SWEEP_RUN_DIR"]

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        time.sleep(1 if os.environ["SWEEP_ATTEMPT"] == "1" else 0)
        loss = (self.layer(batch) - 1).square().mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=200, default_root_dir=folder
)
saved = max(glob.glob(f"{folder}/hpc_ckpt_*.ckpt"), default=None)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(400, 4)), ckpt_path=saved)
print(f"\\nrank {trainer.global_rank} of {trainer.world_size} ended from {saved}")
"""


def own(project, body, rows=1):
    (project.folder / "train.py").write_text(SAVES_ON_USR1)
    (project.folder / "train.sbatch").write_text(f"#!/bin/bash\n{body}\n")
    sheet = "n\n" + "".join(f"{n}\n" for n in range(rows))
    project.write(sheet, 'template = "train.sbatch"\nretry.pause_after = 0')


@pytest.mark.parametrize(
    "body",
    [
        "#SBATCH --signal=SIGUSR1@90\nsrun python train.py",
        "#SBATCH --signal=B:10\ntrap 'sbatch --wrap \"touch doubled\"; kill -USR1 $!; wait' USR1\n"
        "python train.py &\nwait",
        "#SBATCH --signal=B:USR1\npython train.py &\n"
        "trap 'kill -USR1 $!; wait; scontrol requeue $SLURM_JOB_ID; sleep 60' USR1\nwait",
    ],
    ids=["step", "resubmits", "requeues"],
)
def test_a_script_is_warned_with_its_own_signal_and_continued_once(slurm, cluster, body):
    warn = time_limit_warner(slurm, cluster)
    own(slurm, body)
    slurm.submit()
    warn(slurm.wait_for(step=1)["job_id"])
    slurm.wait_for(status="done")
    assert outcomes(slurm) == [("timeout", 1), (None, 2)]
    assert "Submitted batch job" not in slurm.log()


def test_a_command_is_warned_with_the_configured_signal_and_goes_no_further(local):
    (local.folder / "train.py").write_text(SAVES_ON_USR1)
    command = "python train.py | cat; echo $SWEEP_ATTEMPT >>finished"
    local.write("time\n4s\n", f"command = '{command}'\nretry.signal = 'USR1'")
    local.submit("--wait")
    assert outcomes(local) == [("timeout", 1), (None, 2)]
    assert (local.folder / "finished").read_text() == "2\n"


def test_a_trainer_that_does_not_handle_the_signal_gets_sigterm(local):
    local.trains(1, "--steps 8 --hold-at 3", 'resources.time = "4s"\nretry.signal = "B:USR1"')
    local.submit("--wait")
    assert outcomes(local) == [("timeout", 1), (None, 4)]


def test_a_wrapper_is_not_done_and_an_evaluation_after_training_runs(slurm):
    later = "--begin=now+20 --wrap 'touch doubled'"
    steps = [
        f"S=sbatch; PATH=${{PATH#*:}}; $S {later}",
        f'sh -c "sbatch --parsable {later}"',
        f"{STAND_IN}; sbatch --wrap 'touch evaluated'",
        f"sbatch -d afterany:$SWEEP_JOB_ID train.sbatch; {STAND_IN}",
        '[[ $SWEEP_ATTEMPT == 2 ]] || sbatch "$0"',
    ]
    cases = "".join(f"{n}) {step} ;;\n" for n, step in enumerate(steps))
    own(slurm, f"case {{{{ n }}}} in\n{cases}esac", len(steps))
    slurm.submit("--wait", code=1)
    rows = slurm.rows()
    ends = [(row["status"], row["attempts"]) for row in rows]
    assert ends == [("failed", 1), ("failed", 1), ("done", 1), ("done", 1), ("done", 2)]
    assert "only submitted another job" in rows[0]["error"]
    assert "sbatch was not run" in slurm.log(3)
    until((slurm.folder / "evaluated").exists)
    assert "wrap" not in slurm.run("squeue", "-h", "-t", "PENDING", "-o", "%j").stdout
    assert not (slurm.folder / "doubled").exists()


def test_a_trap_that_requeues_does_not_revive_a_cancelled_job(slurm, cluster):
    own(slurm, f"trap 'scontrol requeue $SLURM_JOB_ID' TERM\n{STAND_IN} --hold-at 2 &\nwait")
    slurm.submit()
    cluster.run("scancel", slurm.wait_for(step=2)["job_id"])
    assert slurm.wait_for(status="cancelled")["attempts"] == 1
    assert "already ending" in slurm.log()


def test_a_long_tmpdir_leaves_room_for_a_socket(local):
    (long := local.folder / ("t" * 66)).mkdir()
    local.env["TMPDIR"] = str(long)
    program = "import multiprocessing as m; m.Manager().shutdown()"
    local.write("n\n0\n", f"""command = "python -c '{program}'; realpath $TMPDIR" """)
    local.submit("--wait")
    assert f"{long}/sweep-" in local.log()
    assert not list(long.glob("sweep-*"))


def test_each_gpu_gets_a_task_and_one_that_fails_ends_the_rest(slurm):
    (slurm.folder / "task.py").write_text(
        "import os, sys, time\n"
        "names = 'PROCID', 'LOCALID', 'NTASKS', 'NTASKS_PER_NODE'\n"
        "os.write(1, b'task %d %d %d %d\\n' % tuple(int(os.getenv('SLURM_' + n)) for n in names))\n"
        "if '--fail' in sys.argv: sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(600)\n"
    )
    config = 'template = "tasks"\nvalues.script = "task.py"\nargs.fail = "{{ fail | switch }}"'
    slurm.write("gpus,nodes,fail\n4,2,false\n2,1,true\n", config)
    slurm.submit("--wait", code=1)
    assert sorted(re.findall("task (.*)", slurm.log())) == [f"{n} {n % 2} 4 2" for n in range(4)]
    assert [row["status"] for row in slurm.rows()] == ["done", "failed"]


@pytest.mark.slow
def test_lightning_with_two_tasks_goes_through_a_time_limit(slurm):
    (slurm.folder / "train.py").write_text(LIGHTNING)
    config = 'template = "tasks"\nvalues.script = "train.py"\nretry.signal = "USR1"'
    slurm.write("processes_per_node,time\n2,2m\n", config)
    slurm.submit()
    (line,) = slurm.wait_for_sheet(timeout=400)
    assert line["status"] == "done", slurm.log()[-3000:]
    assert [attempt["reason"] for attempt in slurm.history()] == ["timeout", None]
    assert len(re.findall(r"rank \d of 2 ended from \S+hpc_ckpt_1", slurm.log())) == 2
    assert float(line["train_loss"]) < 0.5
