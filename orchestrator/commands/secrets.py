"""`rotate`, and the warning for rows whose secrets the keeper does not hold."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from orchestrator.backends.choice import scheduler_of
from orchestrator.commands.ownership import changing
from orchestrator.model.errors import InputError, nearest, spell_command
from orchestrator.model.state import ENDED, Run, Status
from orchestrator.model.units import name_rows
from orchestrator.passes.observe import Observation
from orchestrator.passes.run_pass import Change, run_pass
from orchestrator.passes.secrets import Secrets
from orchestrator.policy.keeper import is_queued
from orchestrator.store.environment import digest_of, load_digests, own_digests, save_digests
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper

if TYPE_CHECKING:
    from orchestrator.commands.cancel import Changed


def rotate(paths: Paths, sheet: Path, names: Sequence[str]) -> Changed:
    """Give the rows that are not done this shell's values of these secrets, set or unset."""
    from orchestrator.commands.cancel import Changed  # Here, so that `submit` need not load it.

    report = Changed(paths.name)
    with changing(paths, sheet) as made:
        runs = [run for run in made.state.runs.values() if run.status is not Status.DONE]
        old = {file: load_digests(paths, file) for file in {run.script.file for run in runs}}
        known = {name for digests in old.values() for name in digests}
        if (name := min(set(names) - known, default=None)) is not None:
            raise InputError(
                f"No unfinished row was submitted with a secret {name}. "
                + (nearest(name, known, "secret") or "A `retry` takes this shell's variables.")
            )
        today = {name: digest_of(name, os.environ[name]) for name in names if name in os.environ}
        unset = sorted(set(names) - today.keys())
        new = {
            file: {name: today.get(name, was) for name, was in digests.items() if name not in unset}
            for file, digests in old.items()
        }
        changed = {file for file in old if new[file] != old[file]}
        runs = [run for run in runs if run.script.file in changed]
        # Their jobs are marked first, so that a rotate which is cut short can be repeated.
        made.keeper.forget_secrets(changed)
        made.take(Change(made.state.with_runs(map(_with_job_outdated, runs))))
        made.save()
        for file in changed:
            save_digests(paths, file, new[file])
    if any(job.dismissed for job in made.state.jobs):  # A second pass replaces these jobs.
        made = run_pass(paths)
    report.rows = sorted({run.idx for run in runs})
    if unset:
        report.warnings.append(f"This shell does not set {', '.join(unset)}, so nor will the rows.")
    if running := sorted({run.idx for run in runs if run.status is Status.RUNNING}):
        report.warnings.append(f"For {name_rows(running)}, this applies from the next attempt.")
    report.errors, report.warnings = made.errors, report.warnings + made.warnings
    return report


def _with_job_outdated(run: Run) -> Run:
    """A job keeps the variables that it was sent with, also when it is requeued."""
    is_live = run.job and not run.job.dismissed and run.status not in ENDED
    return replace(run, job=replace(run.job, outdated=True)) if run.job and is_live else run


def secret_warnings(paths: Paths, found: Observation, accepted: Sequence[Run]) -> list[str]:
    """Warn if the keeper holds another value of a secret, since it can hold only one of each.

    `found` is the sweep as it was before the command.
    """
    state, keeper = found.state, load_keeper(paths)
    if not (accepted and is_queued(keeper, found.snapshot)):
        return []
    secrets = Secrets(paths, scheduler_of(paths, state).senders())
    keys = {run.key for run in accepted}
    others = replace(state, runs={key: run for key, run in state.runs.items() if key not in keys})
    in_the_way = secrets.covered(others, keeper.secrets) - secrets.at_hand(others)
    if not (in_the_way and secrets.beyond(own_digests(), keeper.secrets)):
        return []
    names = sorted({name for each in in_the_way for name in secrets.missing(each)})
    return [
        f"Earlier rows were submitted with another {', '.join(names)}, which the keeper holds. So "
        f"it cannot send {name_rows(sorted({run.idx for run in accepted}))} later, after a wait or "
        "a failure. Leave `sweep watch` running in this shell, or give every row this shell's "
        f"value: `{spell_command('rotate', *names)}`."
    ]
