"""Turning a proposal into the sweep's state, for `submit` and `retry` alike."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from orchestrator.backends.choice import scheduler_for
from orchestrator.config.file import settings_of
from orchestrator.model.errors import InputError, refusal
from orchestrator.model.script import Request
from orchestrator.model.state import State
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.proposal import Proposal
from orchestrator.plan.rows import Plan
from orchestrator.store.paths import Paths, claim_folder
from orchestrator.store.privacy import follow_sources
from orchestrator.store.snapshots import save_assignments


def refuse_faults(plan: Plan, faults: Mapping[int, Sequence[str]]) -> None:
    if faults:
        raise refusal(plan.sheet.path.name, faults, "Nothing was submitted.")


def accepted_state(plan: Plan, proposal: Proposal) -> State:
    """The proposal's state, with what passes and runners need of today's config."""
    refuse_faults(plan, proposal.faults)
    state = _with_contests(proposal.state, plan)
    sent = (run for run in state.runs.values() if not run.imported)
    some = next(iter(proposal.accepted or sent), None)
    settings = settings_of(plan.config, state.site, some.resources if some else Request())
    return replace(state, settings=settings, python=sys.executable)


def _with_contests(state: State, plan: Plan) -> State:
    contests = {}
    if plan.config.prune.is_used:
        from orchestrator.results.contests import contests_of

        contests = contests_of(state, plan)
    changed = (run for key, run in state.runs.items() if run.contest != contests.get(key))
    return state.with_runs(replace(run, contest=contests.get(run.key)) for run in changed)


def save_frozen(paths: Paths, plan: Plan, proposal: Proposal, freezer: Freezer) -> None:
    """Write the scripts and the code that the proposal's runs refer to, before the state does."""
    state, needs_jobs = proposal.state, bool(proposal.accepted)
    sheet, libraries = plan.sheet.path, [plan.library, *(s.library for s in plan.stages.values())]
    templates = [sheet.parent / Path(name).expanduser() for x in libraries for name in x.files]
    inherits = scheduler_for(state.site).inherits_environment
    freezer.scripts.save(paths, follow_sources(paths, sheet, templates), with_environment=inherits)
    try:
        claim_folder(paths.located(state.logs), state.id)
        if needs_jobs:
            claim_folder(freezer.root, state.id)
    except PermissionError as error:
        raise InputError(
            f"{error.filename} cannot be written. Logs and runs go below the folder of the "
            "first submit, and run_root moves the runs."
        ) from None
    if needs_jobs or proposal.given_new_code:
        freezer.project.save()
        save_assignments(paths, state)
