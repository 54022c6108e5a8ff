"""The doctor's findings, each with its cure."""

import textwrap

import click

from orchestrator.api.doctor.examination import Examination
from orchestrator.api.doctor.findings import Verdict
from orchestrator.records.ranges import count

_COLOURS = {
    Verdict.OK: "green",
    Verdict.WARNING: "yellow",
    Verdict.FAILED: "red",
    Verdict.UNKNOWN: "magenta",
}
_INDENT = " " * 22


def doctor_screen(found: Examination, width: int) -> list[str]:
    place = f"{found.site} ({found.backend})" if found.site else found.backend
    lines = [click.style(f"{found.sweep} on {place}" if found.sweep else place, bold=True)]
    room = max(30, width - len(_INDENT))
    for finding in found.findings:
        first, *rest = [
            line
            for text in (finding.detail, finding.cure or "")
            for line in textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        ]
        verdict = click.style(f"{finding.verdict:7}", fg=_COLOURS[finding.verdict])
        lines += [f"  {verdict} {finding.check:12}{first}", *(_INDENT + line for line in rest)]
    return [*lines, _conclusion(found)]


def _conclusion(found: Examination) -> str:
    if found.failed:
        return f"{count(len(found.failed), 'check')} failed."
    if any(finding.verdict is Verdict.UNKNOWN for finding in found.findings):
        return "Nothing failed, but not everything could be tried."
    return "Sweeps will work here."
