"""Which runs will still be read by rows that have yet to run, in this sweep or in another."""

import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.named_paths import named_paths
from orchestrator.model.script import Script
from orchestrator.model.state import Run, State
from orchestrator.plan.actions import Action
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.proposal import propose
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match, matches
from orchestrator.policy.cleaning import is_unfinished
from orchestrator.store.attempts import load_script, load_ticket
from orchestrator.store.paths import Paths
from orchestrator.store.recent import homes_near
from orchestrator.store.run_references import RunReferences
from orchestrator.store.state_file import load_state


def scripts_of(paths: Paths, run: Run) -> Iterator[Script]:
    """A job that was running when its row was edited still has the script of its ticket."""
    yield load_script(paths, run.script)
    if run.job and (task := load_ticket(paths, run.job.token).tasks.get(run.job.task)):
        yield load_script(paths, task.script)


def paths_of_unsubmitted(paths: Paths, state: State, plan: Plan) -> set[str]:
    """What the new and stale rows and stages would name, if they were submitted now."""

    def lacks_a_run(match: Match) -> bool:
        return match.run is None or match.stale

    def rules(match: Match) -> Action:
        return Action.START if lacks_a_run(match) else Action.LEAVE

    if not any(map(lacks_a_run, matches(plan, state).values())):
        return set()
    named = set[str]()
    for step in propose(plan, state, Freezer(paths, state, plan), rules).steps.values():
        if step.rendered and step.rendered.script:
            named.update(step.rendered.script.paths or ())
        elif lacks_a_run(step.before):  # It cannot be rendered, so its values are searched.
            named.update(named_paths(" ".join(step.before.node.inputs.values())))
    return named


def awaited_by_other_sweeps(
    paths: Paths, state: State, references: RunReferences
) -> dict[str, set[str]]:
    """By the name of each other sweep in this folder, our runs and pins that it may yet read."""
    awaited: dict[str, set[str]] = {}
    for other in map(Paths, homes_near(paths.base, paths.located(state.workdir))):
        try:
            if other.home != paths.home and (theirs := load_state(other)):
                awaited.setdefault(other.name, set()).update(_awaited(other, theirs, references))
        except (SweepError, OSError) as error:
            raise InputError(
                f"The sweep {other.name} in this folder cannot be read, so nothing shows what it "
                f"needs of {paths.name}. Nothing was deleted. Mend this first: {error}"
            ) from None
    return awaited


def _awaited(paths: Paths, state: State, references: RunReferences) -> set[str]:
    named, sheet = set[str](), paths.located(state.sheet)
    for run in filter(is_unfinished, state.runs.values()):
        for script in scripts_of(paths, run):
            if script.paths is None:
                return set(references.everything)
            named.update(script.paths)
    if os.path.lexists(sheet):
        named |= paths_of_unsubmitted(paths, state, Plan.load(sheet, state))
    workdir: Path = paths.located(state.workdir)
    if references.names_the_root(named, workdir):
        return set(references.everything)
    return references.of(named, workdir)
