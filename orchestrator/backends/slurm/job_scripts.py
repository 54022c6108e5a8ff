"""The batch scripts of a row's job and of the keeper's, and the variables that a keeper gets."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.slurm.commands import slurm, table
from orchestrator.model.errors import BackendError
from orchestrator.model.state import State
from orchestrator.store.paths import Paths

# USR2 is the time-limit warning, which must not kill the runner before it can listen.
_ROW_SCRIPT = "#!/bin/bash\ntrap '' USR2\nexec {runner}\n"

# Unless the keeper exits 0, its job requeues itself. So it has a successor whatever fails: the
# disk, the state or Python itself. It gives up only when no pass has succeeded for six hours.
_KEEPER_SCRIPT = """#!/bin/bash
true >>{log} && exec >>{log} 2>&1
timeout 8m {keeper} && exit
tries=${{SLURM_RESTART_COUNT:-0}}
((tries < 20)) || [[ $(find {record} -mmin -360) ]] || exit 1
sleep $((tries < 20 ? tries : 20))
until scontrol requeue "$SLURM_JOB_ID"; do sleep 15; done
"""

# Of the SBATCH_* defaults in a user's profile, these say where jobs go. The rest size a row's job.
_PLACING = re.compile(r"SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION|WCKEY|CLUSTERS)$|(?!SBATCH_)")


def row_script(state: State, token: str) -> str:
    return _ROW_SCRIPT.format(runner=_command(state, "orchestrator.runner", token))


def worker_script(state: State, pool: str) -> str:
    return _ROW_SCRIPT.format(runner=_command(state, "orchestrator.worker", pool))


def keeper_script(state: State) -> str:
    paths = Paths(Path(state.home))
    return _KEEPER_SCRIPT.format(
        keeper=_command(state, "orchestrator.keeper"),
        log=shlex.quote(str(paths.keeper_log)),
        record=shlex.quote(str(paths.keeper)),
    )


def keeper_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PLACING.match(name)}


def other_sweeps(state: State) -> list[Path]:
    """The homes of the owner's other sweeps that have jobs, read from those jobs' scripts."""
    homes = []
    with suppress(BackendError):
        jobs = table(slurm("squeue", "--all", "-h", "-u", state.owner, "-o", "%A|%j"), 2)
        named = ((re.search(r"\.([0-9a-f]{6})\.\w+$", name), job_id) for job_id, name in jobs)
        for sweep_id, job_id in {found[1]: job_id for found, job_id in named if found}.items():
            script = slurm("scontrol", "write", "batch_script", job_id, "-")
            call = re.search(r" -m orchestrator\.(?:runner|keeper|worker) (.+)", script)
            if call and sweep_id != state.id:
                homes.append(Path(shlex.split(call[1])[0]))
    return homes


def _command(state: State, module: str, *arguments: str) -> str:
    return shlex.join([state.python, "-P", "-m", module, state.home, *arguments])
