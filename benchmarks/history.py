"""`history` at 100,000 events, and what the journal costs a write of the state."""

import compileall
import sys
import time
import timeit
from pathlib import Path

from msgspec.structs import replace

from benchmarks.commands import write_sweep
from benchmarks.measure import SWEEP, bound, compare, cost, medians, scratch
from orchestrator import Sweep
from orchestrator.commands.ownership import new_state
from orchestrator.model.attempt import Attempt, Fault, Progress, Reason
from orchestrator.model.event import Event
from orchestrator.model.script import Request, ScriptRef
from orchestrator.model.site import Site
from orchestrator.model.state import Run, State, Status
from orchestrator.results.events import events_between
from orchestrator.store.journal import append_events
from orchestrator.store.lock import locked
from orchestrator.store.state_file import save_state

ROWS, ATTEMPTS, EDITS = 1000, 25, 50  # For each row, 50 events of attempts and 50 of the journal.


def aged(sweep: Sweep) -> State:
    began, preempted = time.time() - 3600 * ATTEMPTS, Fault(Reason.PREEMPTED, "preempted")

    def attempt(idx: int, number: int) -> Attempt:
        start, steps = began + 3600 * (number - 1) + idx, Progress(90 * number, 90 * number + 100)
        made = Attempt(number, "token", f"1_{idx}", start, start + 2000, ("node",), 2)
        return replace(
            made, progress=steps, ended=True, fault=preempted if number < ATTEMPTS else None
        )

    def run(idx: int) -> Run:
        attempts = tuple(attempt(idx, number + 1) for number in range(ATTEMPTS))
        made = Run(idx, 1, f"runs/{idx}", {}, ScriptRef("", 0), "", Request())
        return replace(made, status=Status.DONE, attempts=attempts)

    state = new_state(sweep.paths, sweep.sheet, Site("local", "here", {})).with_runs(
        map(run, range(ROWS))
    )
    with locked(sweep.paths.lock) as lease:
        save_state(sweep.paths, lease, state)
    edits = (
        Event(began + n, n % ROWS, None, "edited", "me", f"lr {n} → {n + 1}")
        for n in range(ROWS * EDITS)
    )
    append_events(sweep.paths, list(edits))
    return state


def main() -> None:
    compileall.compile_dir(Path(__file__).parents[1] / "orchestrator", quiet=1)
    with scratch() as folder:
        write_sweep(folder, ROWS)
        state = aged(sweep := Sweep(folder / "s.csv"))
        assert len(sweep.history().events) == 100_000
        history = [SWEEP, "history", "--sheet", "s.csv"]
        took = medians(
            3,
            pandas=lambda: cost([sys.executable, "-c", "import pandas"], folder),
            everything=lambda: cost(history, folder),
            as_json=lambda: cost([*history, "--json"], folder),
            recent=lambda: cost([*history, "--since", "2h"], folder),
        )
        pandas = took.pop("pandas").seconds
        for name, spent in took.items():
            most = 2 if name == "recent" else 5
            compare(f"history, {name}", spent.seconds, "import pandas", pandas, most)
            bound(f"history, {name}", spent.megabytes, "MB", 300)
        newest = min(timeit.repeat(lambda: sweep.history(last=50), number=1, repeat=5))
        whole = min(timeit.repeat(sweep.history, number=1, repeat=3))
        compare("history(last=50)", newest, "all events", whole, 0.5)
        journal = timeit.repeat(
            lambda: append_events(sweep.paths, events_between(None, state, 0)), number=1, repeat=5
        )
        bound("journal of 1,000 submits", 1000 * min(journal), "ms", 5)


if __name__ == "__main__":
    main()
