"""Naming the secrets that a row may get with other values than its own submit had.

Secrets are never stored, so a job has them from the process that sends it. A local keeper is
handed each submit's in memory. On Slurm, a keeper or an ending job has only those of the command
that queued it, and they cannot be read back to compare.
"""

import os
from collections.abc import Collection, Iterable, Sequence

from orchestrator.backends.choice import backend_for
from orchestrator.config.file import config_path
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import name_rows
from orchestrator.passes.observe import Observation
from orchestrator.plan.rows import Plan
from orchestrator.policy.keeper import is_queued, serves
from orchestrator.store.environment import own_secrets, withheld_names
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper


class SecretWarnings:
    """Made before a command changes anything, from the sweep as the command found it."""

    def __init__(self, paths: Paths, plan: Plan, found: Observation) -> None:
        self._paths, self._plan, self._before = paths, plan, found.state
        self._keeper, self._snapshot = load_keeper(paths), found.snapshot

    def after(self, state: State, accepted: Sequence[Run]) -> list[str]:
        """`state` is as the command's pass left it, or as a preview says that it would."""
        keys = {run.key for run in accepted}
        live = [run for run in state.runs.values() if run.status not in ENDED]
        new = [run for run in live if run.key in keys]
        earlier = [run for run in live if run.key not in keys]
        if backend_for(state.site).carries_secrets:
            return [] if is_queued(self._keeper, self._snapshot) else self._of_earlier(earlier)
        if not state.settings.keeper:
            warnings = self._of_new(filter(_waits, new), "the job or command that sends them")
        elif serves(self._keeper, self._snapshot, state) or any(run.job for run in earlier):
            warnings = self._of_new(new, "an earlier command")
        else:  # The keeper is this command's, and may send any row.
            return self._of_earlier(earlier)
        return warnings + self._of_earlier(filter(self._may_be_sent_from_here, earlier))

    def _may_be_sent_from_here(self, run: Run) -> bool:
        """By this command's pass, or by those that `--wait` goes on to make."""
        return run.status is Status.WAITING or run.jobs_sent > self._before.runs[run.key].jobs_sent

    def _of_new(self, runs: Iterable[Run], source: str) -> list[str]:
        rows, names = sorted({run.idx for run in runs}), self._not_in_config(own_secrets())
        if not (rows and names):
            return []
        risk = (
            f"A job that is sent later for {name_rows(rows)}, after a wait or a failure, gets the "
            f"values of {source}, which may differ or be unset."
        )
        return [self._warning(names, risk)]

    def _of_earlier(self, runs: Iterable[Run]) -> list[str]:
        by_file: dict[str, set[int]] = {}
        for run in runs:
            by_file.setdefault(run.script.file, set()).add(run.idx)
        rows, names = set[int](), set[str]()
        for file, indexes in by_file.items():
            if withheld := self._not_in_config(withheld_names(self._paths, file, os.environ)):
                rows |= indexes
                names |= withheld
        if not names:
            return []
        risk = (
            f"A job that is sent from now on for {name_rows(sorted(rows))}, accepted earlier, may "
            "get this shell's values in place of those of its own submit."
        )
        if unset := sorted(names - os.environ.keys()):
            risk += f" This shell does not set {', '.join(unset)}."
        return [self._warning(names, risk)]

    def _not_in_config(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if name not in self._plan.config.env}

    def _warning(self, names: Collection[str], risk: str) -> str:
        config = config_path(self._plan.sheet.path).name
        return (
            f"Taken for secret, and so not stored: {', '.join(sorted(names))}. {risk} To fix a "
            f"value, set it under [env] in {config}, which is stored, or export it in `setup`."
        )


def _waits(run: Run) -> bool:
    return run.status is Status.WAITING and run.hold is not None
