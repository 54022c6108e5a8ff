"""`python -m orchestrator.runner HOME TOKEN [JOB_ID]`: what every job runs."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import SubprocessError

from orchestrator.backends.choice import allocation_of
from orchestrator.model.attempt import EXIT_CANNOT_START
from orchestrator.model.formats import FORMAT
from orchestrator.runner.claim import claim, make_a_pass
from orchestrator.runner.stopping import Signals
from orchestrator.runner.supervisor import supervise
from orchestrator.store.attempts import load_ticket
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper


def main(home: str, token: str, job_id: str | None = None) -> int:
    signals, paths = Signals(), Paths(Path(home))
    ticket = load_ticket(paths, token)
    allocation = allocation_of(paths, ticket.resources, job_id)
    if ticket.outlived_its_keeper and job_id and load_keeper(paths).format < FORMAT:
        # An older release queued this job, and its keeper cannot go on. A pass starts a new one.
        with suppress(OSError, SubprocessError):
            make_a_pass(paths, ticket.tasks[allocation.task].key)
    try:
        claimed = claim(paths, ticket, allocation)
    except OSError as error:  # A pass will try the row again, after a while.
        with suppress(OSError):
            os.write(2, f"sweep: the row cannot start: {error}\n".encode())
        return EXIT_CANNOT_START
    else:
        return supervise(claimed, allocation, signals) if claimed else 0
    finally:
        allocation.wake_keeper()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
