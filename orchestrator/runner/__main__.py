"""`python -m orchestrator.runner HOME TOKEN [LOCAL_JOB_ID]`: what every job runs."""

import sys
from pathlib import Path

from orchestrator.backends.interface import allocation_of
from orchestrator.runner.claim import claim
from orchestrator.runner.stopping import Signals
from orchestrator.runner.supervisor import supervise
from orchestrator.store.attempts import load_ticket
from orchestrator.store.paths import Paths


def main(home: str, token: str, local_job_id: str | None = None) -> int:
    signals, paths = Signals(), Paths(Path(home))
    ticket = load_ticket(paths, token)
    allocation = allocation_of(paths, ticket.resources, local_job_id)
    try:
        claimed = claim(paths, ticket, allocation)
        return 0 if claimed is None or supervise(claimed, allocation, signals).done else 1
    finally:
        allocation.wake_keeper()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
