"""Runs that wait for runs: a branch for its parent's checkpoint, a stage for what it follows."""

from collections.abc import Mapping, Sequence

from orchestrator.model import holds
from orchestrator.model.script import BranchPoint
from orchestrator.model.state import Run, Status

MOST_STEPS = 12  # A message names at most this many of the checkpoints that exist.


def hold_for(run: Run, runs: Mapping[str, Run]) -> holds.AnyHold | None:
    """Why the run may not start yet, for the sake of another."""
    point = run.branch
    if point and point.pinned is not None:
        return None
    for awaited in map(runs.get, run.awaits):
        if awaited is None:  # It was cancelled while it waited behind an earlier run of its row.
            return holds.ParentStopped("a run that was withdrawn")
        if awaited.status in (Status.FAILED, Status.CANCELLED):
            return holds.ParentStopped(_stopped(run, awaited))
        if point and point.instead is not None:
            return holds.CheckpointGone(_gone(point))
        if awaited.status is not Status.DONE or (point and point.pin):
            return holds.Parent(_wanted(run, awaited))
    return None


def with_inherited_blocks(waiting: Sequence[Run], runs: Mapping[str, Run]) -> list[Run]:
    """A run that waits for one which needs the user will not start without the user either."""
    now = {**runs, **{run.key: run for run in waiting}}
    followers: dict[str, list[Run]] = {}
    for run in waiting:
        for key in run.awaits if isinstance(run.hold, holds.Parent) else ():
            followers.setdefault(key, []).append(run)
    blocked = [now[key] for key in followers if now[key].blocked]
    while blocked:
        awaited = blocked.pop()
        for run in followers.pop(awaited.key, ()):
            hold = holds.ParentStopped(f"{_name(run, awaited)}, which cannot start")
            now[run.key] = run.becomes(Status.WAITING, hold)
            blocked.append(now[run.key])
    return [now[run.key] for run in waiting]


def _name(run: Run, awaited: Run) -> str:
    return awaited.stage or ("the training" if run.stage else f"row {awaited.idx}")


def _wanted(run: Run, awaited: Run) -> str:
    step = run.branch.step if run.branch else None
    return f"{_name(run, awaited)} {'to finish' if step is None else f'at step {step}'}"


def _stopped(run: Run, awaited: Run) -> str:
    how = "failed" if awaited.status is Status.FAILED else "was cancelled"
    stage = f" --stage {awaited.stage}" if awaited.stage else ""
    return f"{_name(run, awaited)}, which {how} (sweep retry {awaited.idx}{stage})"


def _gone(point: BranchPoint) -> str:
    steps = point.instead or ()
    wanted = "from its end" if point.step is None else f"of step {point.step}"
    if point.flaw == "unnumbered":
        return (
            f"row {point.idx} saves every step as {point.name}, so none is known to be {wanted}. "
            "Have it save as a name with {{ parent.step }} in it, or leave this row's step empty"
        )
    if point.flaw == "ambiguous":
        return (
            f"row {point.idx} has several {wanted} that match checkpoint under [branch]. "
            "Make that match only one"
        )
    nearest = sorted(steps, key=lambda step: abs(step - (point.step or steps[-1])))[:MOST_STEPS]
    others = ", ".join(map(str, sorted(nearest)))
    if point.flaw == "unfinished":
        cure = f"Give this row another step: {others}" if steps else "Train that row afresh"
        return f"row {point.idx} did not finish saving the one {wanted}. {cure}"
    if not steps:
        cure = "Mend" if point.name else "If its layout is your own, set"
        return f"row {point.idx} has none {wanted}, nor any other. {cure} checkpoint under [branch]"
    return f"row {point.idx} has none {wanted}, only of {others}. Give this row one of those steps"
