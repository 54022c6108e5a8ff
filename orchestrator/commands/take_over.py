"""`submit --take-over`: a colleague becomes the sweep's owner.

Nobody can cancel another user's job, so the files fence them. A running job is told that it is
outdated, and so ends with its attempt. A pending one loses its permit, and its row gets a new job.
"""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from orchestrator.model.errors import InputError
from orchestrator.model.script import ScriptRef
from orchestrator.model.secrets import secrets_in, without
from orchestrator.model.state import Run, State, Status
from orchestrator.model.units import name_rows
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import matches
from orchestrator.store.attempts import load_script
from orchestrator.store.paths import Paths, sources_of
from orchestrator.store.permissions import (
    Access,
    Lack,
    explained,
    lacks_at,
    lacks_below,
    make_own,
    user_name,
)


def check_readable(paths: Paths, sheet: Path) -> None:
    """Call this before the files are loaded, so that a refusal says how to get permission."""
    files = (*sources_of(sheet), paths.state)
    _refuse(paths, (lack for file in files for lack in lacks_at(file, Access.READ)))


def check_permissions(paths: Paths, state: State, sheet: Path) -> None:
    _refuse(paths, _lacks(paths, state, sheet))


def _refuse(paths: Paths, lacks: Iterable[Lack]) -> None:
    lines, commands = explained(lacks)
    if lines:
        raise InputError(
            "\n  ".join([f"{paths.name} cannot be taken over yet. You need permission to", *lines])
            + "\n  ".join(["\nTheir owner, or an administrator, grants that with", *commands])
            + "\nNothing was changed."
        )


def _goes_on(run: Run) -> bool:
    """Whether it has a job, or may be given one."""
    return run.active or not (run.status is Status.DONE or run.cleaned)


def _lacks(paths: Paths, state: State, sheet: Path) -> Iterator[Lack]:
    home, runs = paths.home, list(filter(_goes_on, state.runs.values()))
    yield from lacks_at(sheet, Access.WRITE)
    yield from lacks_at(paths.located(state.workdir), Access.LIST)
    yield from lacks_below(home, Access.FILL, home)
    roots = {paths.located(run.folder).parent for run in state.runs.values()}
    for folder in sorted({paths.located(state.logs), *roots}):
        yield from lacks_at(folder, Access.FILL, folder)
        yield from lacks_at(folder.with_name(f".{folder.name}.sweep-id"), Access.READ)
    for root in sorted(roots):
        yield from lacks_below(root / "pins", Access.FILL, root)
    for key in sorted({key for run in runs for key in run.awaits} & state.runs.keys()):
        followed = paths.located(state.runs[key].folder)
        yield from lacks_below(followed, Access.LIST, followed.parent)
    for run in runs:
        folder = paths.located(run.folder)
        yield from lacks_below(folder, Access.FILL, folder.parent)
        if os.access(paths.scripts / run.script.file, os.R_OK):
            script = load_script(paths, run.script)
            if script.saves and script.saves.folder:
                saves = paths.located(script.saves.folder)
                if not saves.is_relative_to(folder):
                    yield from lacks_below(saves, Access.FILL, saves.parent)
            if state.python in (script.paths or ()):
                yield from lacks_at(Path(state.python), Access.RUN)


def with_new_owner(state: State) -> State:
    owner = user_name(os.getuid())
    former = {name: uid for name, uid in state.former_owners.items() if name != owner}

    def marked(run: Run) -> Run:
        assert run.job
        sender = run.job.sent_by or state.owner
        job = replace(run.job, sent_by="" if sender == owner else sender, outdated=True)
        return replace(run, job=job)

    state = state.with_runs(marked(run) for run in state.runs.values() if run.job)
    former_owners = former | {state.owner: state.uid}
    return replace(state, owner=owner, uid=os.getuid(), former_owners=former_owners)


def with_new_scripts(
    before: State, state: State, plan: Plan, freezer: Freezer
) -> tuple[State, list[str]]:
    """Freeze the scripts anew, since a job gets the variables of the command that froze its own.

    `state` is what the submit makes of `before`. A script keeps its text, unless that holds a
    secret: then the row gets the script of today's config, or else one with the secret masked.
    It also returns warnings.
    """
    found = cache(lambda: matches(plan, state))
    typed, masked = set[int](), set[int]()

    def renewed(run: Run, ref: ScriptRef, halved: dict[str, int]) -> ScriptRef:
        script = freezer.script_of(replace(run, script=ref))
        if not (secrets := secrets_in(script.text)):
            return freezer.freeze(script)
        match, today = found().get((run.idx, run.stage)), None
        if match and match.run and match.run.key == run.key and not match.stale:
            today = freezer.render(match, run.folder, run, halved).script
        if run.active and today is None:
            masked.add(run.idx)
        elif run.active and today and any(secret in today.text for secret in secrets):
            typed.add(run.idx)
        return freezer.freeze(today or replace(script, text=without(secrets, script.text)))

    def with_scripts(run: Run) -> Run:
        if not (halving := run.halving):
            return replace(run, script=renewed(run, run.script, {}))
        name = plan.values.halved or halving.name
        scripts = {n: renewed(run, ref, {name: n}) for n, ref in halving.scripts.items()}
        script = scripts[halving.value_of(run.script)]
        return replace(run, script=script, halving=replace(halving, scripts=scripts))

    old = (run for key, run in state.runs.items() if key in before.runs and _goes_on(run))
    runs = [with_scripts(run) for run in old if run.script == before.runs[run.key].script]
    warnings = []
    if typed:
        warnings.append(
            f"A secret is typed into the sheet, config or template of {name_rows(sorted(typed))}. "
            "If it is not yours to use, replace it, and run `sweep cancel` and `sweep retry "
            "--resume` on them."
        )
    if masked:
        warnings.append(
            f"A secret was taken out of the script of {name_rows(sorted(masked))}, whose settings "
            "have been edited since. `sweep cancel` and `sweep retry --resume` give today's."
        )
    return state.with_runs(runs), warnings


def adopt_files(paths: Paths) -> None:
    """The new owner must own these two files, since they are written in place and not replaced."""
    for file in (paths.keeper_log, paths.written_cells):
        make_own(file)
