"""Running the user's `notify` command."""

import os
import subprocess
import sys

from orchestrator.model.secrets import redacted
from orchestrator.model.state import State
from orchestrator.policy.decision import Notify
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import notify_command

NOTIFY_TIMEOUT = 60


def notify(paths: Paths, state: State, notice: Notify) -> None:
    assert state.settings.notify
    message = f"{paths.name}: {notice.message}"
    variables = {"SWEEP_NAME": paths.name, "SWEEP_EVENT": notice.event, "SWEEP_MESSAGE": message}
    try:
        subprocess.run(
            ["bash", "-c", notify_command(paths, state.settings.notify)],
            input=f"{message}\n".encode(),
            stdout=sys.__stderr__,
            env=os.environ | variables,
            cwd=paths.located(state.workdir),
            timeout=NOTIFY_TIMEOUT,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        print(f"sweep: the notify command failed: {redacted(str(error))}", file=sys.stderr)
