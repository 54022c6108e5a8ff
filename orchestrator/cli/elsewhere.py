"""A command on a sheet that has a mirror: sync, run it where the sweep is, and sync again."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click
import msgspec

from orchestrator.cli import WORDS
from orchestrator.cli.exports import check_target, exported_from
from orchestrator.cli.output import conclude, on_terminal, print_json, print_lines, print_text
from orchestrator.commands.sweep import Sweep
from orchestrator.mirror.link import Link, NotInstalled, Unreachable
from orchestrator.model.errors import InputError, SweepError
from orchestrator.model.units import brief_time
from orchestrator.store.paths import sources_of
from orchestrator.store.readers import readers_of
from orchestrator.store.recent import remember

if TYPE_CHECKING:
    from orchestrator.mirror.google import GoogleSheet
    from orchestrator.mirror.laptop import Laptop

SYNC_EVERY = 60.0  # Seconds, during a command that waits for the sweep.

_CHANGE_THE_SWEEP = {
    "submit",
    "cancel",
    "retry",
    "pause",
    "resume",
    "rotate",
    "results",
    "watch",
    "best",
}
_SHOW_NO_ROWS = {"tail", "shell", "gpus"}


class _Command:
    """The command that is running."""

    def __init__(self) -> None:
        self.context = click.get_current_context()
        self.name, self.given = self.context.info_name or "", self.context.params
        self.deletes = self.name == "clean" and self.has("yes")
        reads_rows = self.name in ("submit", "retry", "init", "debug") or self.has("extends")
        # These act on what the sheet says, so they must not go on with an older copy of it.
        self.needs_edits = self.deletes or (reads_rows and not self.has("as_submitted"))
        self.waits = self.name == "watch" or (self.name == "submit" and self.has("wait"))

    def has(self, *parameters: str) -> bool:
        return any(self.given.get(each) for each in parameters)


def follow_google(mirror: Path | None, url: str | None = None) -> Sweep:
    """Sync now, and again when the command ends."""
    command = _Command()
    if command.has("continues"):
        raise InputError(
            "A Google Sheet cannot continue another sheet's sweep. "
            "Once its jobs have ended, use --adopt, which runs only the rows that have no loss yet."
        )
    try:
        from orchestrator.mirror.google import GoogleSheet

        link = GoogleSheet(mirror) if mirror else GoogleSheet.at(url or "", Path.cwd())
    except (InputError, PermissionError) as error:
        # The mirror can still be read if the google extra is missing or the link is private.
        if not mirror or command.needs_edits:
            raise
        conclude([f"Google Sheets is not kept up to date: {error}"])
        return Sweep(mirror)
    if command.name not in _SHOW_NO_ROWS or link.is_behind:
        try:
            _sync(link, strictly=command.needs_edits)
        except Unreachable as error:
            if command.deletes:
                raise Unreachable(f"{error} So nothing was deleted.") from None
            _go_on_without_google(link, error, refuse=bool(url) and command.needs_edits)
            return Sweep(link.sheet)
    _refuse_to_delete_out_of_sync(link, command)
    if command.name == "submit":
        _check_google_submit(link)
    command.context.with_resource(_publishing(link, command))
    return Sweep(link.sheet)


def _go_on_without_google(link: GoogleSheet, error: Unreachable, refuse: bool) -> None:
    if not link.sheet.exists():
        raise error
    said = f"{error} {link.sheet.name} is the sheet as it was {link.record.age}."
    if refuse:
        raise Unreachable(f"{said} To go on with that, name it in place of the URL.")
    conclude([said])


def _check_google_submit(link: GoogleSheet) -> None:
    if link.is_taken and link.tab.results:
        raise InputError(
            f"A sweep in another folder already runs this tab, and writes its results to "
            f'"{link.tab.results["title"]}". Nothing was submitted.\n'
            "Go on in that folder. To run every row again from here, delete that tab first."
        )
    if (why := link.tab.why_read_only) and not link.warnings:
        conclude([f"Results stay in {link.sheet.name}: {why.rstrip('.')}."])


@contextmanager
def _publishing(link: GoogleSheet, command: _Command) -> Iterator[None]:
    try:
        with _syncing_meanwhile(link, command):
            yield
    finally:
        may_have_news = command.name in _CHANGE_THE_SWEEP or link.paths.remote.exists()
        if may_have_news and link.is_behind and not link.tab.why_read_only:
            _sync_if_possible(link)


def forward(sweep: Sweep) -> NoReturn:
    """Run the command on the machine of [remote], and end as it does."""
    from orchestrator.mirror.laptop import Laptop

    command, link = _Command(), Laptop(sweep.sheet)
    if command.has("tables") or len(command.given.get("sheets", ())) > 1:
        raise InputError(
            f"{sweep.sheet.name} runs on {link.remote.machine}, so it cannot be fitted with "
            "others. Name it without --sheet, to fit the results that it holds here."
        )
    link.wants_status = command.name == "status"
    try:
        _sync(link, strictly=command.needs_edits)
    except Unreachable as error:
        if command.name != "status":
            raise
        _show_last_status(link, command, error)
    _refuse_to_delete_out_of_sync(link, command)
    _warn_of_version(link, command)
    remember(Path.cwd(), sweep.sheet, submitted=False)  # The connection may drop in mid-command.
    with _syncing_meanwhile(link, command):
        code = _run_there(link, command, sweep)
    if command.name == "submit" and not command.has("dry_run") and code != InputError.exit_code:
        remember(Path.cwd(), sweep.sheet)
    if code == 0 and (old := command.given.get("continues")) and Sweep(old).name != sweep.name:
        Sweep(old).paths.remote.unlink(missing_ok=True)  # It would count as a second sweep.
    if command.name in _CHANGE_THE_SWEEP:
        link.wants_status = True
        _sync_if_possible(link)
    sys.exit(code)


def _run_there(link: Laptop, command: _Command, sweep: Sweep) -> int:
    words, given = command.context.meta[WORDS], command.given
    if command.has("live"):
        from orchestrator.cli.live import serve_page
        from orchestrator.mirror.live import RemoteFeed

        with closing(RemoteFeed(link, [words[0], "--feed", *words[1:]])) as feed:
            serve_page(feed, given["port"], given["as_json"])
        return 0
    exports = {key: given[key] for key in ("output", "figures") if given.get(key)}
    if command.name == "report":
        exports.setdefault("output", Path(f"{sweep.name}-report.html"))
    elif exports:
        check_target(exports["output"].resolve(), sweep)
    else:
        terminal = sys.stdin.isatty() and on_terminal() and sys.stderr.isatty()
        return link.run(words, terminal=terminal, with_input=command.name in ("shell", "debug"))
    reply = link.export(words, {key: str(path) for key, path in exports.items()})
    files = {Path(name): content for name, content in reply.files.items()}
    if any(not {file, file.parent} & {*exports.values()} for file in files):
        raise SweepError(f"{link.remote.machine} sent a file that was not asked for.")
    if command.name == "report":
        from orchestrator.scaling.report import write_files

        write_files(files, readers_of(*sources_of(sweep.sheet)), force=given["force"])
    else:
        for path, content in files.items():
            with exported_from(sweep.sheet, path):
                path.write_bytes(content)
    print_text(reply.stderr, err=True)
    print_text(reply.stdout)
    return reply.exit_code


def _show_last_status(link: Laptop, command: _Command, error: Unreachable) -> NoReturn:
    if not (last := link.record.status):
        raise error
    if command.has("rows", "where", "status"):
        raise Unreachable(f"{error}\nWithout a filter, `sweep status` shows what it last knew.")
    age = time.time() - last.time
    said = f"{error}\nThis is the status of {brief_time(age)} ago."
    if command.has("as_json"):
        found: dict[str, Any] = msgspec.json.decode(last.json)
        print_json(found | {"warnings": [said, *found["warnings"]], "offline": {"age": age}})
    else:
        print_lines([click.style(said, fg="yellow"), *last.screen])
    sys.exit(0)


def _warn_of_version(link: Laptop, command: _Command) -> None:
    theirs, ours = link.connection.their_version, version("sweep-orchestrator")
    if command.name in ("submit", "doctor") and theirs not in (None, ours):
        conclude(
            [f"This is sweep {ours}, and {link.remote.machine} has {theirs}, which runs this."]
        )


def _sync(link: Link[Any], *, strictly: bool) -> None:
    """Unless `strictly`, only the lack of a connection keeps a command from going on."""
    try:
        link.sync()
    except (SweepError, OSError) as error:
        if strictly or isinstance(error, Unreachable | NotInstalled):
            raise
        link.warnings.append(f"{link.sheet.name} is not in sync: {error}")
    finally:
        told = click.get_current_context().meta.setdefault(__name__, set())
        conclude([each for each in dict.fromkeys(link.warnings) if each not in told])
        told.update(link.warnings)


def _refuse_to_delete_out_of_sync(link: Link[Any], command: _Command) -> None:
    if command.deletes and link.unshared:
        raise InputError(
            f"{link.sheet.name} differs in its two copies. Nothing was deleted. "
            "Run this again once both have every edit."
        )


def _sync_if_possible(link: Link[Any]) -> None:
    try:
        _sync(link, strictly=False)
    except Unreachable as error:
        conclude([f"The sheet is behind. {error}"])


@contextmanager
def _syncing_meanwhile(link: Link[Any], command: _Command) -> Iterator[None]:
    ended = threading.Event()

    def sync_now_and_then() -> None:
        while not ended.wait(SYNC_EVERY):
            with suppress(SweepError, OSError):  # The sync after the command reports any fault.
                link.sync()

    if command.waits:
        threading.Thread(target=sync_now_and_then, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
