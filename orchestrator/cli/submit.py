"""`sweep submit`."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from orchestrator.cli.options import SHEET, json_option, open_sweep, rows_option, where_option
from orchestrator.cli.output import clip, conclude, hours, print_json, print_lines, say
from orchestrator.cli.watch import exit_code, follow
from orchestrator.model.units import brief_ranges, count, name_rows

if TYPE_CHECKING:
    from orchestrator.commands.submission import PassedOver, Submission
    from orchestrator.policy.bills import Bill

MOST_CHANGES = 20
MOST_QUOTED = 5  # So many lines skipped for one reason are quoted. The rest are only numbered.

# What each `Effect` of an edit means for the row.
_MEANINGS = {
    "stale": "stale: `--stale` starts a new run; `--keep` says it trains the same",
    "kept": "keeps its run and results, under the new values",
    "new_run": "starts again in a new run folder; the old run is kept",
    "applied": "the checkpoint carries on, with the new values",
    "next_attempt": "the checkpoint carries on; the new values apply from its next attempt",
    "on_retry": "the checkpoint carries on; the new values apply from the next `sweep retry`",
    "none": "it is done, and its results stand",
}


@click.command()
@click.argument("sheet", type=SHEET)
@rows_option
@where_option
@click.option("--stale", is_flag=True, help="Also start edited rows, each in a new run folder.")
@click.option("--keep", is_flag=True, help="Edited rows keep their runs, as after a rename.")
@click.option("--new-code", is_flag=True, help="Unfinished rows go on with the code as it is now.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing.")
@click.option("--wait", is_flag=True, help="Stay until the rows have ended.")
@click.option(
    "--backend", type=click.Choice(["auto", "slurm", "local", "kubernetes"]), help="Where to run."
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option("--new", is_flag=True, help="For a copy of a filled sheet: run every row again.")
@click.option("--adopt", is_flag=True, help="Rows with a loss typed in are done, and do not run.")
@click.option("--take-over", is_flag=True, help="Go on with a colleague's sweep, as its owner.")
@click.option("--continues", type=SHEET, metavar="OLD", help="For a renamed sheet: its old name.")
@json_option
def command(sheet: Path, dry_run: bool, wait: bool, yes: bool, as_json: bool, **how: Any) -> None:
    """Check the rows, and start those that are not started.

    It is safe to run again, and returns at once: a keeper sees the rows through.

    \b
    Examples:
      sweep submit scaling.csv --dry-run
      sweep submit scaling.csv --rows 0-5 --wait
      sweep submit scaling.csv --where "num_gpu <= 8 and compute < 1e20"
      sweep submit "https://docs.google.com/spreadsheets/d/ID/edit#gid=0"
    """
    sweep = open_sweep(sheet)
    asks = not (yes or how["continues"]) and sys.stdin.isatty() and sys.stderr.isatty()
    shown: list[str] = []

    def ask(preview: Submission) -> None:
        if preview.taken_over_from or (preview.shared and (preview.started or preview.stages)):
            say(*_screen(preview))
            conclude(preview.warnings)
            shown.extend(preview.warnings)
            click.confirm("Submit?", default=True, abort=True, err=True)

    report = sweep.submit(dry_run=dry_run, confirm=ask if asks else None, **how)
    waits = wait and not dry_run and not report.errors
    if not as_json:
        print_lines(_screen(report))
    elif not waits:
        print_json(report)
    conclude([each for each in report.warnings if each not in shown], report.errors)
    if waits:
        overview = follow(sweep, report.selected, quiet=as_json)
        if as_json:
            print_json(asdict(report) | {"rows": overview.as_json()["rows"]})
        sys.exit(exit_code(overview))


def _screen(report: Submission) -> list[str]:
    lines = [*_skipped_lines(report), *_edits(report), *_taken_over(report), _summary(report)]
    if report.started and report.gpus:
        cost = "There is no time limit to reckon GPU-hours by."
        if report.gpu_hours:
            cost = f"Up to {hours(report.gpu_hours)} GPU-hours within their time limits."
        lines.append(f"  {count(report.gpus, 'GPU')} in all. {cost}")
    if report.packed:
        lines.append(f"  {count(len(report.packed), 'row')} will be packed into shared jobs.")
    if report.bill:
        lines += _bill(report.bill)
    if report.steps is not None:
        whole = report.steps + report.shared_steps
        lines.append(f"  {report.steps:,} steps to train. Without branches it would be {whole:,}.")
    verb = "Would submit" if report.dry_run else "Submitted"
    lines += [
        f"  {verb} the stage {name} for {name_rows(rows)}." for name, rows in report.stages.items()
    ]
    lines += [f"  {name_rows(rows)} will wait: {why}." for why, rows in report.held.items()]
    return lines


def _taken_over(report: Submission) -> list[str]:
    if not (former := report.taken_over_from):
        return []
    verb = "would take" if report.dry_run else "took"
    lines = [f"{report.sweep}: {verb} over from {former}. New jobs get your variables."]
    if rows := report.in_their_jobs:
        lines.append(f"  Running on in their jobs, until this attempt ends: {name_rows(rows)}.")
    return lines


def _bill(bill: Bill) -> list[str]:
    span = "for each hour that the rows run" if bill.per_hour else "within the time limits"
    lines = [f"  Whole nodes are billed: {hours(bill.gpu_hours)} GPU-hours {span}."]
    if bill.without_packing > bill.gpu_hours:
        lines.append(f"  Without packing it would be {hours(bill.without_packing)}.")
    if bill.with_packing < bill.gpu_hours:
        lines.append(f"  With pack = true under [slurm] it would be {hours(bill.with_packing)}.")
    return lines


def _summary(report: Submission) -> str:
    rest = ", ".join(f"{number:,} {status}" for status, number in report.untouched.items())
    if not report.started:
        what = "no row to train" if report.stages else "nothing to start"
        return f"{report.sweep}: {what}{f' ({rest})' if rest else ''}."
    verb = "would submit" if report.dry_run else "submitted"
    arrays = f" in {count(report.arrays, 'array')}" if report.shared and report.arrays else ""
    rows = count(len(report.started), "row")
    others = f" Left as they are: {rest}." if rest else ""
    return f"{report.sweep}: {verb} {rows} to {report.place}{arrays}.{others}"


def _skipped_lines(report: Submission) -> list[str]:
    """Say which tab and which header line were read, and which lines were skipped."""
    alike: dict[str, list[PassedOver]] = {}
    for passed in report.passed_over:
        alike.setdefault(passed.why, []).append(passed)
    lines = _labelled("tab", report.tab_note) if report.tab_note else []
    lines += _labelled("header", report.header_note) if report.header_note else []
    for why, group in alike.items():
        lines += [
            f"skipped  line {each.line}: {clip(each.text, 60)}" for each in group[:MOST_QUOTED]
        ]
        if others := [each.line for each in group[MOST_QUOTED:]]:
            lines += _labelled("skipped", f"also {brief_ranges(others, most=len(others))}")
        lines += _labelled("", why)
    return lines


def _labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        clip(text, len(text)), 80, initial_indent=f"{label:9}", subsequent_indent=" " * 9
    )


def _edits(report: Submission) -> list[str]:
    from orchestrator.plan.actions import Effect
    from orchestrator.plan.fingerprint import spell_differences

    lines = []
    if report.added:
        lines.append(f"added    {name_rows(report.added)}")
    if report.adopted:
        lines.append(
            f"adopted  {name_rows(report.adopted)}: done, by the losses that were typed in"
        )
    if report.removed:
        lines.append(f"removed  {name_rows(report.removed)}: nothing is cancelled or deleted")
    for stage, rows in report.dropped.items():
        lines.append(f"dropped  the stage {stage} of {name_rows(rows)}, which had not begun")
    if report.renewed:
        lines.append(f"renewed  {name_rows(report.renewed)}: scripts and requests are as of now")
    if report.outdated:
        lines.append(f"changed  setup, the template or the container; {name_rows(report.outdated)}")
        lines.append("         keep their scripts until `sweep cancel` and `sweep retry --resume`")
    if rows := report.older_code:
        unfinished = count(len(rows), "unfinished row")
        lines.append(f"code     older code is held by {unfinished}: {name_rows(rows)}")
        lines.append("         `--new-code` gives today's, from the next attempt on")
    if report.new_code:
        lines.append(f"code     {name_rows(report.new_code)}: today's, from the next attempt on")
    alike: dict[tuple[str, Effect], list[int]] = {}
    for change in report.changed:
        cells = spell_differences(change.cells)
        if change.stage:
            cells = f"stage {change.stage}: {cells}"
        alike.setdefault((cells, change.effect), []).append(change.idx)
    groups = sorted(alike.items(), key=lambda group: list(Effect).index(group[0][1]))
    for (cells, effect), rows in groups[:MOST_CHANGES]:
        lines += [
            f"changed  {name_rows(rows)}: {clip(cells, 300)}",
            f"         {_MEANINGS[effect]}",
        ]
    if others := [idx for _, rows in groups[MOST_CHANGES:] for idx in rows]:
        lines.append(f"changed  {name_rows(others)} too; --json has every cell")
    return lines
