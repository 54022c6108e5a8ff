"""`sweep show`."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli.options import (
    json_option,
    open_sweep,
    several_rows_argument,
    sheet_option,
    stage_option,
)
from orchestrator.cli.output import (
    Column,
    clip,
    coloured,
    conclude,
    date_and_time,
    hours,
    loss,
    number,
    print_json,
    print_lines,
    say,
    section,
    short_path,
    table,
    wrap,
)
from orchestrator.model.errors import spell_command
from orchestrator.model.state import Status
from orchestrator.model.units import brief_time

if TYPE_CHECKING:
    from orchestrator.commands.show import Detail, RowScript
    from orchestrator.model.attempt import Attempt
    from orchestrator.results.view import ParentRef, RowStatus
    from orchestrator.trainer_logs.suggestions import Suggestion


@click.command()
@several_rows_argument
@click.option("--script", is_flag=True, help="Print its script, to read. `debug` runs it.")
@stage_option
@sheet_option
@json_option
def command(
    rows: tuple[str, ...], script: bool, stage: str | None, sheet: Path | None, as_json: bool
) -> None:
    """Show rows' values, attempts and first real error.

    With --json, one index gives an object, and a list or a range gives a list of them.

    \b
    Examples:
      sweep show 39
      sweep show 16,20-22
      sweep show 39 --script
    """
    from orchestrator.commands.show import RowScript

    if not (chosen := ",".join(rows)):
        raise click.UsageError("Say which rows: `sweep show 39`, `sweep show 16,20-22`.")
    sweep = open_sweep(sheet)
    shown: Mapping[int, Detail | RowScript] = (sweep.scripts if script else sweep.details)(
        chosen, stage=stage
    )
    if as_json:
        objects = [each.as_json() for each in shown.values()]
        return print_json(objects[0] if chosen.strip().isdecimal() else objects)
    for place, (idx, found) in enumerate(shown.items()):
        if place:
            click.echo()
        if isinstance(found, RowScript):
            _print_script(f"{sweep.name}, row {idx}", found)
            debug = spell_command("debug", idx, *(["--stage", stage] if stage else []))
            advice = f"To try it, use `{debug}`. In a shell, it would write to the run's folder."
            say(click.style(advice, dim=True))
        else:
            print_lines(_screen(sweep.name, found, shutil.get_terminal_size().columns))
    return None


def _print_script(name: str, found: RowScript) -> None:
    asks = f", asks for {shlex.join(found.options)}" if found.options else ""
    when = "as submitted" if found.frozen else "as it would be submitted"
    say(click.style(found.mask(f"{name}, {when}{asks}"), dim=True))
    text = found.mask(found.text)
    click.echo(text, nl=False)
    if text != found.text:
        say(click.style("Its secrets are shown as ***.", dim=True))
    conclude([f"It cannot be submitted yet: {fault}" for fault in found.faults])


def _screen(sweep: str, detail: Detail, width: int) -> list[str]:
    row = detail.row
    flags = [
        name
        for name in ("stale", "removed", "restarted", "diverging", "imported")
        if getattr(row, name)
    ]
    reason = row.current_reason if row.status is not Status.CANCELLED else None
    reason = reason if row.beaten_by is None else row.reason
    said = ", ".join(filter(None, [reason, row.note, *flags]))
    name = f"row {row.idx}, stage {detail.stage}" if detail.stage else f"row {row.idx}"
    heading = click.style(f"{sweep}, {name}: ", bold=True) + coloured(row.status)
    lines = [f"{heading} ({said})" if said else heading]
    for label, fact in _facts(detail):
        wrapped = wrap(fact, width - 13) if fact else []
        lines += [f"  {'' if i else label:11}{line}" for i, line in enumerate(wrapped)]
    paths = {"run folder": row.run_dir, "log": row.log}
    paths["checkpoint"] = detail.origin["checkpoint"]
    lines += [f"  {label:11}{short_path(path)}" for label, path in paths.items() if path]
    lines += section("Values", _values(detail.values, width - 2))
    lines += section("Branches", _followers({str(b.idx): b for b in detail.branches}, "idx"))
    lines += section("Stages", _followers(row.stages, "stage"))
    lines += section("Attempts", _attempts(detail.attempts))
    if row.status is Status.FAILED and row.error:
        error = list(detail.excerpt)
        if not any(row.error in line for line in error):
            error.append(row.error)
        lines += section("Error", [clip(line, 1000) for line in error])
    if detail.suggestion:
        lines += section("No step or loss was read", _advice(detail.suggestion, width - 2))
    return lines


def _facts(detail: Detail) -> Iterator[tuple[str, str | None]]:
    """Each line's label and text. A line without text is not shown."""
    from orchestrator.plan.fingerprint import spell_differences
    from orchestrator.results.origins import brief_versions

    row = detail.row
    if row.status is not Status.FAILED:
        yield "last stop", row.error
    if lost := row.lost_steps:
        told = f"told to save at step {lost.stopped_at:,}"
        yield "lost steps", f"{told}, but went on from {lost.resumed_at:,}"
    yield "changed", spell_differences(detail.changed)
    yield "trained on", _trained_on(detail.kept)
    yield "halved", ", ".join(f"{name} to {n}, as memory ran out" for name, n in row.halved.items())
    yield "grows from", ", from ".join(map(_place, detail.lineage))
    if row.step is not None:
        yield "step", f"{row.step:,} of {row.total_steps:,}" if row.total_steps else f"{row.step:,}"
    yield "loss", _losses(row)
    if end := row.forecast:
        yield "forecast", f"ends at {loss(end.value)} (95%: {loss(end.low)} to {loss(end.high)})"
    yield "metrics", _metrics(detail.metrics)
    if row.gpu_hours:
        yield "GPU-hours", hours(row.gpu_hours)
    if detail.resources:
        yield "asks for", " ".join(detail.resources.native)
    yield "job", row.job_id
    yield "code", brief_versions(detail.origin["code"] or "")
    if edited := dict.fromkeys(name for each in detail.attempts for name in each.edited_meanwhile):
        files = ", ".join(edited)
        yield "edited", f"{files}, while it ran. A program started after that had the edit."


def _metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in metrics.items())


def _advice(suggestion: Suggestion, width: int) -> list[str]:
    progress, quoted = suggestion.progress, [f"  {clip(line, 300)}" for line in suggestion.lines]
    lines = ["These lines of the log look like progress:", *quoted, ""] if quoted else []
    figures = {
        "step": number(progress.step),
        "train_loss": loss(progress.train_loss),
        "val_loss": loss(progress.val_loss),
    }
    read = ", ".join(f"{k} {v}" for k, v in figures.items() if getattr(progress, k) is not None)
    if suggestion.patterns:
        read += "".join(f", {name} {number(value)}" for name, value in progress.metrics.items())
        return [
            *lines,
            *wrap(f"Put this in the config. It reads {read or 'a loss that is NaN'}:", width),
            "",
            "[logs]",
            "patterns = [",
            *(f"  '{pattern}'," for pattern in suggestion.patterns),
            "]",
            "",
            "Then `sweep results --reparse` fills the sheet.",
        ]
    if read:
        return wrap(f"The log gives {read} now. `sweep results --reparse` fills the sheet.", width)
    return lines + wrap(
        "No line of the log names a loss. If the trainer writes TensorBoard, CSV or JSON files, "
        'name them in the config, as in [logs] files = ["**/metrics.csv"], and run '
        '`sweep results --reparse`. Or have it print lines like {"step": 1, "train_loss": 2.5}.',
        width,
    )


def _place(parent: ParentRef) -> str:
    return f"row {parent.idx} at " + ("its end" if parent.step is None else f"step {parent.step:,}")


def _followers(rows: Mapping[str, RowStatus], header: str) -> list[str]:
    """A row's branches, or its stages."""

    def news(row: RowStatus) -> str:
        return clip(row.note or row.error or _losses(row) or _metrics(row.metrics), 56)

    columns = {
        header: list(rows),
        "from": [str(r.parent.step or "the end") if r.parent else "" for r in rows.values()],
        "status": ["stale" if r.ended_stale else coloured(r.status) for r in rows.values()],
        "": list(map(news, rows.values())),
    }
    return _filled_columns(columns)


def _filled_columns(columns: Mapping[str, list[str]]) -> list[str]:
    return table([Column(header, cells) for header, cells in columns.items() if any(cells)])


def _trained_on(kept: dict[str, tuple[str | None, str | None]]) -> str:
    """The values that `submit --keep` changed after the run had trained on them."""
    from orchestrator.plan.fingerprint import CELL, FORMULA

    return ", ".join(
        f"another formula for {name.removesuffix(FORMULA)}"
        if name.endswith(FORMULA)
        else f"{name.removesuffix(CELL)} {then or '(empty)'} (kept as {now or '(empty)'})"
        for name, (then, now) in kept.items()
    )


def _losses(row: RowStatus) -> str:
    losses = {"train": row.train_loss, "validation": row.val_loss}
    text = ", ".join(f"{name} {loss(value)}" for name, value in losses.items() if value is not None)
    if row.val_is_before_last_step:
        text += f" ({'old: ' if row.val_is_old else ''}from step {row.val_step})"
    return text


def _values(values: dict[str, str], width: int) -> list[str]:
    """The row's values: the short ones in two columns, then the long ones on a line each."""
    widest = max(map(len, values), default=0)
    pairs = [clip(f"{name:{widest}}  {value}", 1000) for name, value in values.items()]
    short = [pair for pair in pairs if len(pair) < width // 2]
    half = (len(short) + 1) // 2 if len(short) > 8 else len(short)
    right = short[half:] + [""] * half
    side_by_side = [
        f"{a:{width // 2}}{b}".rstrip() for a, b in zip(short[:half], right, strict=False)
    ]
    return side_by_side + [pair for pair in pairs if len(pair) >= width // 2]


def _attempts(attempts: tuple[Attempt, ...]) -> list[str]:
    columns = {
        "#": [str(a.number) for a in attempts],
        "started": [date_and_time(a.started) for a in attempts],
        "took": [brief_time(a.updated - a.started) for a in attempts],
        "job": [a.shared_job or a.job_id for a in attempts],
        "nodes": [_nodes(a.nodes) for a in attempts],
        "steps": [_steps(a) for a in attempts],
        "outcome": [
            "running" if not a.ended else a.fault.reason if a.fault else "done" for a in attempts
        ],
    }
    return _filled_columns(columns)


def _nodes(nodes: Sequence[str]) -> str:
    return f"{nodes[0]} +{len(nodes) - 1}" if len(nodes) > 1 else nodes[0]


def _steps(attempt: Attempt) -> str:
    progress = attempt.progress
    return "" if progress.first_step is None else f"{progress.first_step}-{progress.step}"
