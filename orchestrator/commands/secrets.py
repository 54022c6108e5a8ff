"""Getting each row the secrets of its own submit, and naming those that it may not get.

Secrets are never stored, so a job has them from the process that sends it. A local keeper is
handed each submit's in memory. A keeper on Slurm has only those of the command that queued it,
and they cannot be read back to compare.
"""

import os
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from orchestrator.backends.interface import backend_of
from orchestrator.config.file import config_path
from orchestrator.model.site import Phase
from orchestrator.model.state import ENDED, Run, State, Status
from orchestrator.model.units import name_rows
from orchestrator.passes.keeper_job import Keeping
from orchestrator.passes.run_pass import Look, Pass
from orchestrator.rows.plan import Plan
from orchestrator.store.environment import own_secrets, secrets_given, withheld_names
from orchestrator.store.paths import Paths
from orchestrator.store.state_file import load_keeper


def hand_over_secrets(paths: Paths, current: Pass, accepted: Sequence[Run]) -> None:
    """Have the pass replace a local keeper that lacks the secrets of the rows just accepted."""
    if not accepted or current.state.site.backend != "local" or not current.keeping.in_place:
        return
    from orchestrator.backends.local import running_keeper_environment

    theirs = running_keeper_environment(paths, current.state) or {}
    if secrets_given(paths, accepted[0].script.file, theirs) != own_secrets():
        without_keeper = replace(current.snapshot, keepers={})
        current.keeping = Keeping(paths, backend_of(paths, current.state), without_keeper)


class SecretWarnings:
    """Made before a command changes anything, from the sweep as the command found it."""

    def __init__(self, paths: Paths, plan: Plan, found: Look) -> None:
        self._paths, self._plan, self._before = paths, plan, found.state
        self._keeper = keeper = load_keeper(paths)
        listing = found.snapshot.keepers.get(keeper.job_id or "")
        self._had_keeper = bool(listing and listing.phase is Phase.PENDING and not listing.obstacle)

    def after(self, state: State, accepted: Sequence[Run]) -> list[str]:
        """`state` is as the command's pass left it, or as a preview says that it would."""
        keys = {run.key for run in accepted}
        live = [run for run in state.runs.values() if run.status not in ENDED]
        new = [run for run in live if run.key in keys]
        earlier = [run for run in live if run.key not in keys]
        if state.site.backend == "local":
            return [] if self._had_keeper else self._of_earlier(earlier)
        settings = state.settings
        same_request = (self._keeper.options, self._keeper.home) == (
            settings.keeper_options,
            state.home,
        )
        if not settings.keeper:
            warnings = self._of_new(filter(_waits, new), "the command that sends them")
        elif self._had_keeper and same_request:
            warnings = self._of_new(new, "the earlier command that queued the keeper")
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
    return run.status is Status.WAITING and run.note is not None
