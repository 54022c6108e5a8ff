"""`sweep serve`: the cluster's end of `[remote]`. A laptop runs it through ssh; no user does."""

import base64
import io
import os
import re
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from orchestrator.cli import main, reporting_errors
from orchestrator.cli.status import status_screen
from orchestrator.commands.sweep import Sweep
from orchestrator.mirror import config_files
from orchestrator.mirror.link import Conflict
from orchestrator.mirror.merge import merge, note_conflict
from orchestrator.mirror.protocol import Command, Exported, Failed, LastStatus, Sync, Synced
from orchestrator.mirror.ssh import greeting
from orchestrator.model.errors import InputError, SweepError
from orchestrator.store.paths import Paths, mark_for_mirrors
from orchestrator.store.privacy import keep_private
from orchestrator.store.state_file import load_state

GRACE = 15.0  # Seconds for which a command may go on after the laptop has hung up.


@click.command()
@click.argument("encoded", required=False)
def command(encoded: str | None) -> None:
    """Run the command in the argument, or else reply to a request on standard input."""
    click.echo(greeting())
    if not sys.stderr.isatty():  # On a terminal both streams are one, so one greeting does.
        click.echo(greeting(), err=True)
    threading.Thread(target=_end_after_hangup, daemon=True).start()
    if encoded:
        return _run(msgspec.json.decode(base64.b64decode(encoded), type=Command), {})
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Sync | Command)
    reply: msgspec.Struct
    try:
        reply = _sync(request) if isinstance(request, Sync) else _export(request)
    except (SweepError, OSError) as error:
        reply = Failed(str(error), isinstance(error, InputError))
    return click.echo(msgspec.json.encode(reply))


def _end_after_hangup() -> None:
    """Without a terminal no SIGHUP comes, and `watch` would stay on the login node for days."""
    watched = select.poll()
    watched.register(1, select.POLLERR | select.POLLHUP)
    watched.poll()
    time.sleep(GRACE)
    os.kill(os.getpid(), signal.SIGHUP)


def _sheet(request: Sync | Command) -> Path:
    """The mirror's path. Its folder is made and entered, so that jobs start in it."""
    spelt = os.path.expandvars(request.folder)
    if unset := re.search(r"\$\{?\w+\}?", spelt):
        raise InputError(f"The folder of [remote] has {unset[0]}, which is not set there.")
    folder = (Path.home() / Path(spelt).expanduser()).resolve()
    mark_for_mirrors(folder)
    os.chdir(folder)
    return folder / request.sheet


def _sync(request: Sync) -> Synced:
    sheet = _sheet(request)
    try:
        config_files.receive(sheet.parent, request.files)
    except Conflict:
        note_conflict(Paths.of_sheet(sheet), True)
        raise
    merged, status = merge(sheet, request.offer), None
    paths = Paths.of_sheet(sheet)
    keep_private(paths, load_state(paths))
    if request.screen:
        with suppress(SweepError):  # The command itself reports what is wrong.
            found, (width, height) = Sweep(sheet).status(), request.screen
            json = msgspec.Raw(msgspec.json.encode(found.as_json(), enc_hook=str))
            screen = status_screen(found, width, height - 3, bars=False)
            status = LastStatus(time.time(), screen, json)
    return Synced(merged, status)


def _run(request: Command, paths: dict[str, Any]) -> None:
    """Run the command as it was typed on the laptop, but with the paths of this machine."""
    sheet, (name, *words) = _sheet(request), request.words
    os.environ.update(request.variables)
    parent = click.get_current_context().find_root()
    if not (chosen := main.get_command(parent, name)):
        raise InputError(f"The sweep on the cluster has no command {name}. Upgrade it.")
    with chosen.make_context(name, words, parent) as context:
        given = context.params
        if old_sheet := given.get("continues"):
            given["continues"] = sheet.with_name(old_sheet.name)
        given |= paths | ({"sheets": [sheet]} if "sheets" in given else {"sheet": sheet})
        chosen.invoke(context)


def _export(request: Command) -> Exported:
    """Run a command that writes files, and return them under their paths on the laptop."""
    buffers, code = (io.BytesIO(), io.BytesIO()), 0
    out, err = (io.TextIOWrapper(each, "utf-8", write_through=True) for each in buffers)
    with tempfile.TemporaryDirectory() as scratch:
        theirs = {key: Path(path) for key, path in request.exports.items()}
        ours = {key: Path(scratch, key, path.name or key) for key, path in theirs.items()}
        for path in ours.values():
            path.parent.mkdir()
        try:
            with redirect_stdout(out), redirect_stderr(err), reporting_errors():
                _run(request, ours)
        except click.ClickException as error:
            error.show(err)
            code = error.exit_code
        except SystemExit as end:
            code = int(end.code or 0)
        texts, files = [each.getvalue().decode() for each in buffers], {}
        for key, path in ours.items():
            texts = [text.replace(str(path), str(theirs[key])) for text in texts]
            for file in filter(Path.is_file, [path, *path.glob("*")]):
                files[str(theirs[key] / file.relative_to(path))] = file.read_bytes()
    return Exported(code, texts[0], texts[1], files)
