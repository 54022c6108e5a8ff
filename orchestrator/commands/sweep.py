"""The Python API. The command line is a thin layer over it.

Each method imports what it needs, so that `sweep tail` does not wait for Jinja, nor `sweep status`
for pandas.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from orchestrator.model.errors import InputError
from orchestrator.store.paths import Paths
from orchestrator.store.recent import sheets_near
from orchestrator.store.state_file import load_state

if TYPE_CHECKING:
    from pandas import DataFrame

    from orchestrator.commands.cancel import Changed
    from orchestrator.commands.clean import Cleaning
    from orchestrator.commands.debug import Debugged
    from orchestrator.commands.diff import Diff
    from orchestrator.commands.doctor import Examination
    from orchestrator.commands.gpus import GpuUse
    from orchestrator.commands.history import History, Since
    from orchestrator.commands.plot import Plot
    from orchestrator.commands.shell import ShellCommand
    from orchestrator.commands.show import Detail, RowScript
    from orchestrator.commands.status import Overview
    from orchestrator.commands.submission import Submission
    from orchestrator.commands.tail import RowLogs
    from orchestrator.results.arranging import Names
    from orchestrator.results.records import Record
    from orchestrator.results.selection import Rows


class Sweep:
    """A sheet and its runs. Bad input raises InputError, and any other failure SweepError."""

    def __init__(self, sheet: str | PathLike[str]) -> None:
        self.sheet = Path(sheet).expanduser().resolve()
        if self.sheet.suffix == ".toml":
            raise InputError(f"{self.sheet.name} is a config. Name the sheet that lies beside it.")
        self.paths = Paths.of_sheet(self.sheet)

    def __repr__(self) -> str:
        return f"Sweep({str(self.sheet)!r})"

    @property
    def name(self) -> str:
        return self.paths.name

    @classmethod
    def find(cls, *, guess: bool = True) -> Sweep:
        """The sweep last submitted from this folder or a parent."""
        sheets = sheets_near(Path.cwd())
        if not sheets:
            raise InputError(
                "No sweep was submitted from this folder or a parent. "
                "Name one with --sheet, or start one with `sweep submit SHEET`."
            )
        submitted = [sheet for sheet in sheets if _was_submitted(Paths.of_sheet(sheet))]
        if len(submitted) > 1 and not guess:
            names = ", ".join(sheet.name for sheet in submitted)
            raise InputError(f"There are several sweeps here ({names}). Name one with --sheet.")
        return cls(sheets[0])

    def init(self, template: str | None = None) -> Path:
        """Write a commented config beside the sheet, and return its path."""
        from orchestrator.commands.init import write_config

        return write_config(self.sheet, template)

    def submit(
        self,
        rows: Rows = None,
        *,
        where: str | None = None,
        stale: bool = False,
        keep: bool = False,
        new_code: bool = False,
        dry_run: bool = False,
        backend: Literal["auto", "slurm", "local", "kubernetes"] | None = None,
        new: bool = False,
        adopt: bool = False,
        take_over: bool = False,
        continues: str | PathLike[str] | None = None,
        confirm: Callable[[Submission], object] | None = None,
    ) -> Submission:
        """Check the rows and start those that are not started. It returns at once.

        `confirm` is shown a preview first, and raises to stop. What it saw is what is submitted.
        """
        from orchestrator.backends.survey import Survey
        from orchestrator.commands.ownership import continue_sweep
        from orchestrator.config.file import load_config, refuse_if_remote

        if stale and keep:
            raise InputError("--stale and --keep contradict each other. Give one.")
        if take_over:
            from orchestrator.commands.take_over import check_readable

            if new or continues is not None:
                raise InputError("--take-over goes with neither --new nor --continues.")
            check_readable(self.paths, self.sheet)
        if continues is not None:
            if new or dry_run:
                raise InputError("--continues goes with neither --new nor --dry-run.")
            continue_sweep(self.sheet, Path(continues).resolve())
            self.paths = Paths.of_sheet(self.sheet)
        config, stored = load_config(self.sheet), load_state(self.paths)
        refuse_if_remote(self.sheet, config)
        survey = Survey(backend or config.backend, config, stored)  # Slurm answers meanwhile.
        from orchestrator.commands.submit import Options, Submitter
        from orchestrator.plan.actions import Action
        from orchestrator.results.selection import Selection

        for_stale = Action.START if stale else Action.KEEP if keep else Action.LEAVE
        options = Options(Selection(rows, where), for_stale, new, adopt, new_code, take_over)
        submitter = Submitter(self.paths, self.sheet, config, stored, survey, options)
        return submitter.preview() if dry_run else submitter.submit(confirm)

    def status(
        self, rows: Rows = None, *, where: str | None = None, status: str | None = None
    ) -> Overview:
        """Where each row stands. It changes nothing, and needs no write access."""
        from orchestrator.commands.status import overview
        from orchestrator.results.selection import Selection

        found = overview(self.paths, self.sheet)
        if where and found.plan is None:
            raise InputError(found.warnings[0])
        found.entries = Selection(rows, where, status).apply(found.entries)
        return found

    def step(self) -> Overview:
        """Make one pass, as the keeper does."""
        from orchestrator.commands.ownership import changing
        from orchestrator.commands.status import overview

        with changing(self.paths, self.sheet) as made:
            pass
        return overview(self.paths, self.sheet, made.observation)

    def wait(
        self, rows: Rows = None, *, each: Callable[[Overview], None] | None = None
    ) -> Overview:
        """Make passes until these rows have ended or need a person. `each` sees every one."""
        from orchestrator.policy.looks import seconds_between_passes
        from orchestrator.results.selection import Selection

        began = time.monotonic()
        while True:
            found = self.step()
            found.entries = Selection(rows).apply(found.entries)
            if each:
                each(found)
            if found.settled:
                return found
            time.sleep(seconds_between_passes(found.shared, time.monotonic() - began))

    def cancel(
        self,
        rows: Rows = None,
        *,
        where: str | None = None,
        status: str | None = None,
        stage: str | None = None,
    ) -> Changed:
        """Stop rows with their stages, or one stage. They stay cancelled until they are retried."""
        from orchestrator.commands.cancel import cancel
        from orchestrator.results.selection import Selection

        return cancel(self.paths, self.sheet, Selection(rows, where, status, stage))

    def retry(
        self,
        rows: Rows = None,
        *,
        where: str | None = None,
        status: str | None = None,
        fresh: bool = False,
        resume: bool = False,
        as_submitted: bool = False,
        dry_run: bool = False,
        stage: str | None = None,
    ) -> Changed:
        """Resume failed and cancelled rows with today's sheet and config, and lift a pause."""
        from orchestrator.commands.retry import RetryOptions, retry
        from orchestrator.results.selection import Selection

        selection = Selection(rows, where, status, stage)
        options = RetryOptions(selection, fresh, resume, as_submitted)
        return retry(self.paths, self.sheet, options, dry_run=dry_run)

    def pause(
        self,
        rows: Rows = None,
        *,
        where: str | None = None,
        status: str | None = None,
        now: bool = False,
    ) -> Changed:
        """Take rows, or the whole sweep, out of the queue. `now` also has running rows stop."""
        from orchestrator.commands.pause import pause
        from orchestrator.results.selection import Selection

        return pause(self.paths, self.sheet, Selection(rows, where, status), now)

    def resume(
        self, rows: Rows = None, *, where: str | None = None, status: str | None = None
    ) -> Changed:
        """Bring back what a pause holds. Cancelled and failed rows stay so."""
        from orchestrator.commands.pause import resume
        from orchestrator.results.selection import Selection

        return resume(self.paths, self.sheet, Selection(rows, where, status))

    def rotate(self, *names: str) -> Changed:
        """Give the rows that are not done this process's values of these secret variables."""
        from orchestrator.commands.secrets import rotate

        return rotate(self.paths, self.sheet, names)

    def clean(self, *, yes: bool = False) -> Cleaning:
        """List the folders and checkpoints that nothing needs. Only `yes` deletes them."""
        from orchestrator.commands.clean import clean

        return clean(self.paths, self.sheet, yes)

    def show(self, idx: int, *, stage: str | None = None) -> Detail:
        from orchestrator.commands.show import detail

        return detail(self.paths, self.status(), idx, stage)

    def script(self, idx: int, *, stage: str | None = None) -> RowScript:
        """The row's frozen script, or before submission the one that it would get."""
        from orchestrator.commands.show import script_of

        return script_of(self.paths, self.status(), idx, stage)

    def details(self, rows: Rows = None, *, stage: str | None = None) -> dict[int, Detail]:
        """As `show`, for several rows, by their indexes."""
        from orchestrator.commands.show import detail, for_each

        return for_each(detail, self.paths, self.status(), rows, stage)

    def scripts(self, rows: Rows = None, *, stage: str | None = None) -> dict[int, RowScript]:
        """As `script`, for several rows, by their indexes."""
        from orchestrator.commands.show import for_each, script_of

        return for_each(script_of, self.paths, self.status(), rows, stage)

    def diff(self, idx: int, other: int | None = None, *, stage: str | None = None) -> Diff:
        """How two rows differ, or with no `other`, how a row differs from what it last ran."""
        from orchestrator.commands.diff import Differ

        differ = Differ(self.paths, self.status(), stage)
        return differ.since_last_run(idx) if other is None else differ.of_rows(idx, other)

    def plot(
        self,
        rows: Rows = None,
        *,
        metric: str | None = None,
        where: str | None = None,
        first_step: int = 0,
    ) -> Plot:
        """The rows' curves of a metric, by default the loss. `print` draws them."""
        from orchestrator.commands.plot import plot

        return plot(self.paths, self.status(rows, where=where), metric, first_step)

    def history(
        self, rows: Rows = None, *, since: Since = None, last: int | None = None
    ) -> History:
        """What happened, in order, or only the newest `last` events. It asks no backend."""
        from orchestrator.commands.history import history

        return history(self.paths, self.sheet, rows, since, last)

    def logs(self, idx: int, *, stage: str | None = None) -> RowLogs:
        from orchestrator.commands.tail import RowLogs

        return RowLogs(self.paths, idx, stage or "")

    def tail(
        self, idx: int, lines: int = 20, *, attempt: int | None = None, stage: str | None = None
    ) -> str:
        """The last lines of the row's log; empty if it has not started."""
        return self.logs(idx, stage=stage).last(lines, attempt)

    def gpus(self, idx: int | None = None) -> GpuUse:
        """Use and memory of each GPU of the running rows."""
        from orchestrator.commands.gpus import gpu_use

        return gpu_use(self.paths, self.sheet, idx)

    def shell_command(
        self, idx: int, command: Sequence[str] = (), *, node: int = 0, terminal: bool = False
    ) -> ShellCommand:
        """Its `words` run a command, or a shell, inside the row's live job."""
        from orchestrator.commands.shell import shell_command

        return shell_command(self.paths, self.sheet, idx, command, node=node, terminal=terminal)

    def debug(
        self,
        idx: int,
        *,
        stage: str | None = None,
        resume: bool = False,
        backend: Literal["auto", "slurm", "local", "kubernetes"] | None = None,
        terminal: bool = False,
        tell: Callable[[str], None] = lambda _: None,
    ) -> Debugged:
        """Run a row in the foreground and in a scratch folder. The sweep does not change."""
        from orchestrator.commands.debug import Debugger

        debugger = Debugger(self.paths, self.sheet, backend, tell)
        return debugger.run(idx, stage or "", resume=resume, terminal=terminal)

    def doctor(self) -> Examination:
        """Try a tiny job, to see whether this sweep will work on this site."""
        from orchestrator.commands.doctor import examine

        return examine(self.sheet)

    def update_sheet(self, *, reparse: bool = False) -> list[str]:
        """Write results into the sheet now, and return any warnings. It starts no job."""
        from orchestrator.commands.ownership import changing
        from orchestrator.passes.run_pass import Change, Role
        from orchestrator.results.reparse import reparse_all

        with changing(self.paths, self.sheet, Role.REPORT) as made:
            made.take(Change(reparse_all(self.paths, made.state) if reparse else made.state))
        return made.warnings

    def records(
        self, rows: Rows = None, *, where: str | None = None, columns: Names = (), sort: Names = ()
    ) -> list[Record]:
        """The results as plain dicts, one for each row of the sheet."""
        from orchestrator.results.arranging import arranged
        from orchestrator.results.records import records

        table = self.status(rows, where=where).table(with_origins=True)
        return arranged(records(table, spellings=True), columns, sort)

    def results(
        self,
        rows: Rows = None,
        *,
        where: str | None = None,
        by: str | Sequence[str] = (),
        columns: Names = (),
        sort: Names = (),
        pool: Names = (),
        write: bool = False,
    ) -> DataFrame:
        """The results, or their mean and spread `by` some columns. `write` updates the sheet."""
        from orchestrator.results.arranging import arranged
        from orchestrator.results.frames import results_frame
        from orchestrator.results.records import aggregated

        if write:
            self.update_sheet()
        if not by:
            return results_frame(self.records(rows, where=where, columns=columns, sort=sort))
        table = self.status(rows, where=where).table(with_origins=True)
        means = aggregated(table, by, pool) if table.rows else []
        return results_frame(arranged(means, columns, sort))

    def curves(
        self, rows: Rows = None, *, where: str | None = None, columns: Names = ()
    ) -> DataFrame:
        """Every step's losses and metrics. A step that was trained twice counts once."""
        from orchestrator.results.curves import Curves
        from orchestrator.results.frames import curves_frame

        found = self.status(rows, where=where)
        return curves_frame(Curves(self.paths, found.entries, found.plan, columns))

    def attempts(self) -> DataFrame:
        """Every attempt of every run, with its times, steps and why it fell short."""
        from orchestrator.results.frames import attempts_frame

        return attempts_frame([run for entry in self.status().entries for run in entry.runs])


def _was_submitted(paths: Paths) -> bool:
    # Unlike Path.exists, os.path.exists does not raise for a sweep that its owner keeps private.
    return any(map(os.path.exists, (paths.state, paths.remote)))
