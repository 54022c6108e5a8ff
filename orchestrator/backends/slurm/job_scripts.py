"""The batch scripts of a row's job and of the keeper's, and the variables that a keeper gets."""

import os
import shlex

from orchestrator.model.state import State

# USR2 is the time-limit warning, which must not kill the runner before it can listen.
_JOB_SCRIPT = "#!/bin/bash\ntrap '' USR2\nexec {runner}\n"
# A keeper that fails before it has queued a successor requeues its own job, up to 20 times.
_KEEPER_SCRIPT = """#!/bin/bash
{keeper} && exit
((${{SLURM_RESTART_COUNT:-0}} < 20)) && scontrol requeue "$SLURM_JOB_ID"
"""


def row_script(state: State, token: str) -> str:
    return _JOB_SCRIPT.format(runner=_command(state, "orchestrator.runner", token))


def keeper_script(state: State) -> str:
    return _KEEPER_SCRIPT.format(keeper=_command(state, "orchestrator.keeper"))


def keeper_variables() -> dict[str, str]:
    return dict(os.environ)


def _command(state: State, module: str, *arguments: str) -> str:
    return shlex.join([state.python, "-P", "-m", module, state.home, *arguments])
