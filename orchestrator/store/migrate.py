"""Bringing what earlier releases stored forward to today's format. No other module knows theirs.

Formats 1 and 2 were written by version 0.1.0. Each function here takes one decoded JSON document of
those formats and gives today's. They are applied whenever such a file is read, since only the
state is ever rewritten, and a runner of that version may still be writing its attempt's file.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.model import holds
from orchestrator.model.attempt import Attempt, Cause, Reason
from orchestrator.model.named_paths import named_paths
from orchestrator.model.script import Script
from orchestrator.model.secrets import masked_values, redacted
from orchestrator.model.state import State, Ticket

Document = dict[str, Any]

# Those formats knew a fault's cause by its message. The first pattern that matches all of it wins.
_CAUSES = {
    r".*, by --reparse": Cause.REPARSED,
    r"stopped by sweep": Cause.STOPPED_BY_US,
    r"told by sweep to save and stop": Cause.ASKED_TO_SAVE,
    r"the job was requeued": Cause.REQUEUED,
    r"the job reached its time limit": Cause.TIME_IS_UP,
    r"a later attempt took over": Cause.SUPERSEDED,
    r"exited 0 .*": Cause.READ_FROM_LOG,
}

# They stored a hold as its words, with a flag for those that need the user.
_HOLDS: dict[str, type[holds.Hold]] = {
    "the cap on queued jobs": holds.Cap,
    "the sweep is paused": holds.Paused,
    "it is paused": holds.RowPaused,
    "rows that come before it are being queued again": holds.OutOfTurn,
    "it would pass budget_gpu_hours": holds.Budget,
    "the row's earlier job has not ended": holds.EarlierJob,
    "to be tried again, since ": holds.BackingOff,
    "needs ": holds.Parent,
    "its checkpoint is gone: ": holds.CheckpointGone,
    "": holds.BackendSays,
}
_WHEN_BLOCKED: dict[type[holds.Hold], type[holds.Hold]] = {
    holds.Parent: holds.ParentStopped,
    holds.BackendSays: holds.CannotStart,
}

# Their own scripts reported failed commands with a trap, which would replace the one of today.
_TRAP = r"set -E; trap '[^']*sweep: line \$(?:LINENO|sweep_line) failed with[^']*' ERR\n"
_STOP_TRAP = """trap 'trap "exit 143" DEBUG' TERM\n"""
_WATCH = '. "${SWEEP_WATCH:-/dev/null}"\n'

# With `snapshot = true`, their scripts entered a folder of frozen code by themselves.
_SNAPSHOT_LINES = r"(?m)^(?:cd|export PYTHONPATH=)[^\n]*/snapshots/\w{12}/[^\n]*$"
_UNLESS_NEW_CODE = r"[[ -n ${SWEEP_CODE-} ]] || \g<0>"

# Format 1 kept no list of the secrets that it withheld. It left out the variables that match this.
_WITHHELD = (
    r"^[^=]*?(SECRET|PASSW|APIKEY|(^|_)(TOKEN|KEY|PASS|PWD|PAT|AUTH|CREDENTIALS?|JWT|COOKIE)[_=])"
    r"|://[^/\s]*@|^(SSH_|XDG_RUNTIME|XDG_SESSION|DBUS_|DISPLAY=)"
)

_VERDICT_LINE = f"sweep: (?:done\n|(?:{'|'.join(Reason)}): )".encode()
_TAIL = 1 << 16  # Bytes at the end of a log in which that line is looked for.


def state(stored: Document) -> Document:
    """Its `format` stays, so that the first write knows to keep a copy of the old file."""
    for run in stored.get("runs", {}).values():
        _type_fault(run)
        _type_fault(run.get("pause"))
        _type_hold(run)
        run["resources"] = _request(run["resources"])
        if (job := run.get("job")) and (array := job.pop("array", None)):
            job["id"] = f"{array}_{job['task']}"
        run["attempts"] = list(map(attempt, run.get("attempts", ())))
        run |= {key: masked_values(run[key]) for key in ("inputs", "trained_on") if run.get(key)}
    stored["unstarted"] = {k: masked_values(v) for k, v in stored.get("unstarted", {}).items()}
    _type_fault(stored.get("pause"))
    stored["site"]["largest_batch"] = stored["site"].pop("max_array", 1000)
    return stored


def attempt(stored: Document) -> Document:
    _type_fault(stored)
    fault = stored.get("fault") or {}
    was_warned = fault.get("reason") in (Reason.PREEMPTED, Reason.TIMEOUT)
    return stored | {"told_to_save": was_warned or fault.get("cause") == Cause.ASKED_TO_SAVE}


def ticket(stored: Document) -> Document:
    return stored | {"outlived_its_keeper": True, "resources": _request(stored["resources"])}


def script(stored: Document) -> Document:
    """Old scripts name no first step, so only a branch's start is checked."""
    text = re.sub(_TRAP, "", stored["text"], count=1).replace(_STOP_TRAP, _STOP_TRAP + _WATCH)
    enters_by_step = stored.get("enter", "").startswith('srun "${step[@]}"')
    snapshot = re.search(r"^cd .*/snapshots/(\w{12})/.*# The code as it was submitted", text, re.M)
    text = re.sub(_SNAPSHOT_LINES, _UNLESS_NEW_CODE, text) if snapshot else text
    found = {"enters_by_step": enters_by_step, "snapshot": snapshot[1] if snapshot else ""}
    paths = named_paths(f"{text} {stored.get('enter', '')}")
    return stored | found | {"text": text, "paths": paths}


FORWARD: dict[type, Callable[[Document], Document]] = {
    State: state,
    Attempt: attempt,
    Ticket: ticket,
    Script: script,
}


def withheld_names(sender: Mapping[str, str]) -> list[str]:
    """For a file of scripts that has no list of its secrets."""
    return [name for name, value in sender.items() if re.search(_WITHHELD, f"{name}={value}", re.I)]


def judged_length(log: Path) -> int:
    """For an attempt that did not record it: its log's length before the runner's verdict."""
    with log.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        start = file.seek(max(0, size - _TAIL))
        lines = [start + line.start() for line in re.finditer(_VERDICT_LINE, file.read())]
    return lines[-1] if lines else size


def _request(stored: Document) -> Document:
    """Old requests held their account and their named nodes only as sbatch options."""
    options = stored.pop("options", [])
    named = dict(each.partition("=")[::2] for each in options)
    stored |= {"queue": stored.pop("partition", None), "account": named.get("--account")}
    return stored | {"native": options, "names_its_nodes": "--nodelist" in named}


def _type_fault(owner: Document | None) -> None:
    if fault := owner and owner.get("fault"):
        message = fault.get("message", "")
        matching = (cause for words, cause in _CAUSES.items() if re.fullmatch(words, message, re.S))
        fault |= {"cause": next(matching, None), "message": redacted(message)}


def _type_hold(run: Document) -> None:
    words, is_blocked = run.pop("note", None), run.pop("blocked", False)
    if words is not None:
        start, kind = next(item for item in _HOLDS.items() if words.startswith(item[0]))
        name = _WHEN_BLOCKED.get(kind, kind).__name__ if is_blocked else kind.__name__
        run["hold"] = {"type": name, "detail": words.removeprefix(start)}
