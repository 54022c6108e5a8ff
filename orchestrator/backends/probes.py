"""What `doctor` finds, and its probes. They are bash, since Python may be what is broken."""

import json
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from orchestrator.model.script import Request
from orchestrator.model.settings import Settings

PATIENCE = 60  # Seconds for each probe.
WARNING_EXIT_CODE = 3

# Each probe answers in one line: its number, its exit code and the last thing that it said.
_SCRIPT = f"""#!/bin/bash
probe() {{
    SECONDS=0
    said=$(timeout --kill-after=2 {PATIENCE} bash -c "$2" 2>&1 </dev/null)
    code=$?
    ((code && SECONDS >= {PATIENCE})) && said=${{said:-no answer in {PATIENCE} s}}
    echo "probe|$1|$code|$(tail -n 1 <<<"$said")"
}}
"""


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"  # Sweeps will run, with something missing.
    FAILED = "failed"
    UNKNOWN = "unknown"


class Finding(Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    cure: str | None = None


class Probe(Struct, frozen=True):
    check: str
    code: str  # Passes by exiting 0.
    fine: str
    cure: str
    warning_cure: str | None = None  # For a probe that may exit with WARNING_EXIT_CODE.

    def finding(self, exit_code: str, said: str) -> Finding:
        if exit_code == "0":
            return Finding(self.check, Verdict.OK, self.fine)
        if self.warning_cure and exit_code == str(WARNING_EXIT_CODE):
            return Finding(self.check, Verdict.WARNING, said, self.warning_cure)
        return Finding(self.check, Verdict.FAILED, said or f"exit code {exit_code}", self.cure)


class TrialSpec(Struct, frozen=True):
    """What `doctor` asks a backend to try."""

    request: Request  # The request of one of the rows.
    settings: Settings
    probes: list[Probe]  # To be run where a row would run.
    folder: Path | None  # An empty one, for a trial job's files.
    backend_was_named: bool
    wait: float  # Seconds in which a trial job must start.
    tell: Callable[[str], None]


def config_lines(table_name: str, **keys: object) -> str:
    """The end of a cure: TOML on lines of its own, indented so that a screen does not wrap it."""
    lines = [f"[{table_name}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    return "".join(f"\n  {line}" for line in lines)


def run_here(probes: Sequence[Probe]) -> list[Finding]:
    done = subprocess.run(["bash"], input=script_of(probes), capture_output=True, text=True)
    return findings_in(probes, done.stdout)


def script_of(probes: Sequence[Probe]) -> str:
    calls = (f"probe {number} {shlex.quote(probe.code)}\n" for number, probe in enumerate(probes))
    return _SCRIPT + "".join(calls)


def findings_in(probes: Sequence[Probe], output: str) -> list[Finding]:
    lines = re.findall(r"^\s*probe\|(\d+)\|(\d+)\|(.*?)\s*$", output, re.MULTILINE)
    answers = {int(number): answer for number, *answer in lines}
    return [probes[number].finding(*answer) for number, answer in answers.items()]
