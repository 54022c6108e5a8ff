"""What `sweep clean` may delete, as far as the runs and the sheet decide it."""

from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct

from orchestrator.model.state import Run, Status


class Needs(Struct, frozen=True):
    """What the sheet and the frozen scripts ask for. Runs are given by their keys."""

    current: Collection[str]  # The sheet's rows and stages have these runs.
    undecided: Collection[str]  # Every run of a row or stage that is stale, or has left the sheet.
    wanted: Collection[str]  # Runs and pins that a new or stale row, or another sweep, would read.
    named: Mapping[str, Collection[str]]  # For each run, the other runs and pins that it names.
    pins: Collection[str]  # Those that exist.


def is_unfinished(run: Run) -> bool:
    """Whether it is live, or a retry could resume it."""
    return not run.cleaned and (run.active or run.status is not Status.DONE)


def superseded(runs: Mapping[str, Run], needs: Needs) -> list[Run]:
    """The ended runs that no row has, and that no run which stays follows or names."""
    reached = [*needs.current, *needs.undecided, *needs.wanted, *newer(runs, needs)]
    reached += [key for key, run in runs.items() if run.active]
    kept = set()
    for key in reached:
        if key not in kept and (run := runs.get(key)) and not run.cleaned:
            kept.add(key)
            reached += [*run.awaits, *(needs.named[key] if is_unfinished(run) else ())]
    return [run for key, run in runs.items() if key not in kept]


def newer(runs: Mapping[str, Run], needs: Needs) -> set[str]:
    """The runs that came after their row's current one, with their stages.

    The sheet that went back may be an old copy that was saved over the right one.
    """
    current = {(runs[key].idx, runs[key].stage): runs[key].number for key in needs.current}
    found = set[str]()
    for key, run in runs.items():
        is_later = run.number > current.get((run.idx, run.stage), run.number)
        if not run.cleaned and (is_later or (run.stage and run.awaits[0] in found)):
            found.add(key)
    return found


def with_followers(emptied: Collection[str], old: Collection[Run]) -> set[str]:
    """A superseded branch or stage cannot come back without the run that it followed."""
    gone = set(emptied)
    while more := {run.key for run in old if not gone.isdisjoint(run.awaits)} - gone:
        gone |= more
    return gone


def finished(runs: Mapping[str, Run], needs: Needs) -> list[Run]:
    """The rows' trainings of which only the last checkpoint is still of use."""
    read = {*needs.wanted, *(key for run in runs.values() for key in _reads(run, needs))}
    done = (runs[key] for key in needs.current if key not in read)
    return [run for run in done if not (run.stage or run.imported or is_unfinished(run))]


def idle_pins(runs: Mapping[str, Run], needs: Needs) -> dict[str, int]:
    """The pins whose branches are all done, each with its parent's index."""
    busy = {run.idx for run in runs.values() if run.stage and is_unfinished(run)}
    named = (needs.named[key] for key, run in runs.items() if is_unfinished(run))
    idle, used = {}, set(needs.wanted).union(*named)
    for run in runs.values():
        if run.branch and run.branch.pin in needs.pins:
            idle[run.branch.pin] = run.branch.idx
            if is_unfinished(run) or run.idx in busy or run.awaits[0] in needs.wanted:
                used.add(run.branch.pin)
    return {pin: idx for pin, idx in idle.items() if pin not in used}


def _reads(run: Run, needs: Needs) -> Iterator[str]:
    """The runs from whose folders this one may yet read. A pinned branch reads its pin."""
    if is_unfinished(run):
        yield from needs.named[run.key]
        if not (run.branch and run.branch.pin in needs.pins):
            yield from run.awaits
