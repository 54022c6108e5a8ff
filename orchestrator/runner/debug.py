"""`python -m orchestrator.runner.debug SCRATCH [node]`: `sweep debug` inside its interactive job.

The script gets the variables of an attempt, and the terminal in place of a log. Nothing watches it.
"""

import os
import random
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from orchestrator.backends.choice import interactive_allocation
from orchestrator.backends.foreground import run_in_foreground
from orchestrator.model.script import Request, Script
from orchestrator.runner.agent import adopt_orphans, on_this_node
from orchestrator.runner.launch import PORTS, WATCH, reserve_port, run_variables, shell_flags
from orchestrator.runner.save_signal import kill_all
from orchestrator.store.paths import Paths

TICKET, SCRIPT = ".debug.json", ".debug.sh"  # In the scratch folder.


class DebugTicket(Struct, frozen=True):
    home: str
    backend: str
    idx: int
    run_id: str
    run_dir: str
    script: Script
    request: Request


def main(scratch: Path, is_a_node: bool) -> int:
    ticket = msgspec.json.decode((scratch / TICKET).read_bytes(), type=DebugTicket)
    if is_a_node:
        return _run_script(ticket.script, scratch / SCRIPT)
    allocation = interactive_allocation(Paths(Path(ticket.home)), ticket.backend, ticket.request)
    is_spread = len(allocation.nodes) > 1 and not ticket.script.makes_its_steps
    step = allocation.on_each_node()
    with reserve_port(random.choice(PORTS)) as port:
        run = ticket.idx, Path(ticket.run_dir), ticket.run_id, ticket.request
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        os.environ |= run_variables(*run, allocation, port)
        os.environ |= {"SWEEP_ATTEMPT": "1", "SWEEP_LOG": os.devnull, "SWEEP_WATCH": str(WATCH)}
        os.environ |= {"SWEEP_DEBUG_RUN": "1", "WANDB_MODE": "disabled"}
        os.environ |= allocation.script_variables(
            ticket.script, scratch / SCRIPT, is_spread=is_spread
        )
        if not is_spread:
            return _run_script(ticket.script, scratch / SCRIPT)
        again = [sys.executable, "-P", "-m", "orchestrator.runner.debug", str(scratch), "node"]
        return run_in_foreground([*step, *again])


def _run_script(script: Script, file: Path) -> int:
    adopt_orphans()
    with on_this_node():
        try:
            return run_in_foreground(["bash", *shell_flags(script.text), str(file)])
        finally:
            kill_all()  # A worker that is left would keep its GPU.


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), is_a_node=len(sys.argv) > 2))
