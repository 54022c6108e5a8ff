"""The page: its HTML, and the data that its scripts draw and filter."""

from __future__ import annotations

import base64
import gzip
import hashlib
import math
import re
from collections import Counter
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import msgspec
import numpy as np
from markupsafe import Markup, escape

from orchestrator.model.units import count, name_rows
from orchestrator.results.columns import TRUNK
from orchestrator.results.table import STALE, Result, Table
from orchestrator.scaling import summary
from orchestrator.scaling.answers import Fit
from orchestrator.scaling.columns import Columns
from orchestrator.scaling.law import PARAMETERS, Floats
from orchestrator.scaling.report.chart import MAKER, Chart
from orchestrator.scaling.report.law_charts import as_runs, residuals
from orchestrator.scaling.report.names import (
    brief,
    differing_columns,
    key_columns,
    name_column,
    score_names,
    setting_columns,
    shared_cells,
)
from orchestrator.scaling.report.run_charts import CURVES
from orchestrator.scaling.runs import Exclusion
from orchestrator.sheet import Value

if TYPE_CHECKING:
    from orchestrator.scaling.report import Report

_HERE = Path(__file__).parent
_SCRIPTS = (
    *("numbers.js", "patch.js", "rows.js", "filter.js", "table.js", "budget.js"),
    *("ticks.js", "charts.js", "curves.js", "start.js"),
)

_STATUSES = ("done", "running", "queued", "waiting", "new", "stale", "cancelled", "failed")
_HIDDEN_COLUMNS = ("idx", "stale", "val_is_old", "ended_early", TRUNK)
_DECADES = 10  # Of compute, below and above the largest run, for which the page has intervals.
_LONGEST_CELL = 300  # Characters.
_ALWAYS_HELD = 80  # Columns. The table shows as many at once.
_MOST_OTHER_CELLS = 120_000  # Of the columns beyond those, such as scores. They take about 1 MB.

Column = list[Value | None]


class Content(NamedTuple):
    """What differs from one report to the next, and so what a live page is sent again."""

    html: str
    data: bytes  # JSON, for the table and the filter.
    drawings: bytes  # JSON, for the charts.


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["prose"] = _prose
    environment.globals.update(
        summary=summary, spell=_spell, plural=count, known_statuses=_STATUSES
    )
    return environment


def render(report: Report) -> str:
    return page_of(report.table.name, content_of(report), has_charts=bool(report.charts))


def page_of(name: str, content: Content, *, has_charts: bool, live_version: str = "") -> str:
    """With a `live_version`, which names this content, the page asks its server for newer ones."""
    names = (*_SCRIPTS, "live.js") if live_version else _SCRIPTS
    script = "\n".join((_HERE / each).read_text(encoding="utf-8") for each in names)
    plotly = _plotly() if has_charts else b""
    hashes = (hashlib.sha256(each).digest() for each in (script.encode(), plotly))
    template = templates().get_template("page.html.j2")
    return template.render(
        name=name,
        maker=MAKER,
        live_version=live_version,
        content=content.html,
        data=content.data.decode().replace("<", "\\u003c"),
        drawings=_packed(content.drawings),
        script=script,
        plotly=_packed(plotly),
        hashes=[base64.b64encode(each).decode() for each in hashes],
    )


def content_of(report: Report, live_html: str = "") -> Content:
    """`live_html` is the section that only a live page has."""
    figures: dict[str, list[Chart]] = {}
    for chart in report.charts:
        figures.setdefault(chart.family or chart.name, []).append(chart)
    keys = key_columns(report.table, report.by, report.score)
    settings = setting_columns(report.table, report.by, report.score)
    name = name_column(report.table)
    columns, left_off = _columns(report, name)
    places = {row: place for place, row in enumerate(report.table.rows)}
    template = templates().get_template("content.html.j2")
    html = template.render(
        vars(report),
        live_html=live_html,
        tally=_tally(report.table),
        figures=figures.values(),
        curves=CURVES,
        keys=keys,
        name_column=name,
        settings=settings,
        left_off=left_off,
        column_count=len(columns),
        places_of=lambda rows: " ".join(str(places[row]) for row in rows),
        name_rows=lambda rows: name_rows([row.idx for row in rows], 4),
        shared_cells=shared_cells,
        differing_columns=differing_columns,
        brief=brief,
        optimum_cells=_optimum_cells,
    )
    data = _data(report, columns, places, keys=keys, settings=settings, name=name)
    return Content(html, data, _drawings(report, places))


def _plotly() -> bytes:
    """Plotly.js, which comes in its makers' Python package."""
    return (files("plotly") / "package_data/plotly.min.js").read_bytes()


def _packed(content: bytes) -> str:
    """Gzips it, since Plotly alone would nearly fill the 5 MB that a page may take."""
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


def _drawings(report: Report, places: dict[Result, int]) -> bytes:
    """The charts by name, as JSON. A row is known by its place, since an `idx` may be repeated."""

    def plain(value: Any) -> Any:
        if isinstance(value, float):
            return _brief(value)
        if isinstance(value, np.ndarray):
            return _all_brief(value)
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, Result):
            return places[value]
        if is_dataclass(value):
            found = {each.name: getattr(value, each.name) for each in fields(value)}
            return {name: plain(each) for name, each in found.items() if each is not None}
        return value

    return msgspec.json.encode({chart.name: plain(chart) for chart in report.charts})


def _data(
    report: Report, columns: dict[str, Column], places: dict[Result, int], **naming: Any
) -> bytes:
    rows, score = report.table.rows, report.score
    by_idx = {row.idx: place for row, place in places.items()}
    data = {
        "columns": {name: list(map(_cell, cells)) for name, cells in columns.items()},
        "names": list(columns),  # JavaScript puts the keys that are numbers first.
        "mostColumns": _ALWAYS_HELD,
        **naming,
        "loss": score and score.loss,
        "results": [score and row.number(score.loss_column(row)) for row in rows],
        "isOneMinus": score and score.one_minus,
        "groups": [
            {
                "name": group.name,
                "rows": [places[row] for row in group.table.rows],
                "fit": group.fit and _law(group.fit),
            }
            for group in report.groups
        ],
        "trunks": [places[row] for row in rows if row.is_trunk],
        "parents": {
            by_idx[each.idx]: {"row": by_idx[each.parent.idx], "step": each.parent.step}
            for each in report.statuses
            if each.parent and by_idx.keys() >= {each.idx, each.parent.idx}
        },
        "forecasts": {
            by_idx[each.idx]: {"step": each.total_steps, "validated": each.val_loss is not None}
            | msgspec.structs.asdict(each.forecast)
            for each in report.statuses
            if each.forecast and each.idx in by_idx
        },
    }
    return msgspec.json.encode(data)


def _brief(number: float) -> float | None:
    """Rounds to six digits, which is more than a chart shows. A whole step stays exact."""
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() and abs(number) < 1e9 else float(f"{number:.6g}")


def _all_brief(numbers: Floats) -> Any:
    """As `_brief` for each, but quickly. JSON has null for those that are not finite."""
    sizes, whole = np.abs(numbers), numbers.round()
    is_kept = (numbers == whole) & (sizes < 1e9)
    if is_kept.all():
        return whole.astype(int).tolist()
    with np.errstate(all="ignore"):
        decimals = 5 - np.floor(np.log10(sizes))
        up, down = 10 ** decimals.clip(0), 10 ** (-decimals).clip(0)
        return np.where(is_kept, numbers, (numbers * up / down).round() * down / up).tolist()


def _law(fit: Fit) -> dict[str, Any]:
    """The form that predicts, and its intervals for round budgets on either side of the runs."""
    largest = float(fit.runs.flops.max())
    top = math.floor(math.log10(largest))
    powers = range(max(1, top - _DECADES), top + _DECADES)
    budgets = [float(f"{lead}e{power}") for power in powers for lead in (1, 1.5, *range(2, 10))]
    optima = fit.form.optima(np.array(budgets))
    return {
        "law": [float(getattr(fit.form.law, name)) for name in (*PARAMETERS, "k")],
        "budgets": budgets,
        "params": optima.params[1:].tolist(),
        "loss": optima.loss[1:].tolist(),
        "isoflop": fit.frontier and [fit.frontier.coefficient, fit.frontier.size_exponent],
        "largest": largest,
    }


def _optimum_cells(fit: Fit, flops: float) -> summary.Cells:
    """What a reader sees where no script runs, as in a mail program's preview."""
    optima = fit.form.optima(np.array([flops]))
    lines = {
        "parameters": map(summary.abbreviated, optima.params.ravel()),
        "tokens": map(summary.abbreviated, optima.tokens.ravel()),
        "loss": map(summary.figures, optima.loss.ravel()),
    }
    body = ([name, value, f"{low} to {high}"] for name, (value, low, high) in lines.items())
    return [["", "by the law", "95% interval"], *body]


def _columns(report: Report, name_column: str | None) -> tuple[dict[str, Column], int]:
    """The page's table, and how many columns it has no room for.

    The page's own headers have a space, which no column's name has.
    """
    table, used = report.table, report.columns
    rows, headers = table.rows, table.ours
    ours: dict[str, Column] = {"idx": [row.idx for row in rows]}
    first = [name_column, "status", headers.get("status"), "reason", headers.get("reason")]
    first += [report.score.loss, report.score.other_loss] if report.score else []
    first += report.by
    first += [used.params, used.tokens, used.flops] if used else []
    filled = set().union(*(row.values for row in rows)) - {
        "idx",
        *map(headers.get, _HIDDEN_COLUMNS),
    }
    lead = [name for name in dict.fromkeys(first) if name and name in filled]
    ours |= {name: [_value(row, name) for row in rows] for name in lead}
    if used:
        ours |= _against_the_law(report, used)
    forecasts = {each.idx: each.forecast for each in report.statuses if each.forecast}
    if forecasts:
        ours["final loss"] = [
            _brief(f.value) if (f := forecasts.get(r.idx)) else None for r in rows
        ]
    scores = dict.fromkeys(
        name for name in score_names(table) if name in filled and name not in ours
    )
    rest = [n for n in table.columns if n in filled and n not in ours and n not in scores]
    others = [*rest, *scores]
    always = max(0, _ALWAYS_HELD - len(ours))
    room = always + _MOST_OTHER_CELLS // max(1, len(rows))
    ours |= {name: [_value(row, name) for row in rows] for name in others[:always]}
    for name in others[always:room]:
        cells = (_value(row, name) for row in rows)
        ours[name] = [_brief(cell) if type(cell) is float else cell for cell in cells]
    return ours, len(others[room:])


def _against_the_law(report: Report, columns: Columns) -> dict[str, Column]:
    """Each row is set against the law of its own group."""
    reasons: dict[Result, str] = {}
    misses: dict[Result, float] = {}
    for group in report.groups:
        reasons |= dict.fromkeys(group.table.rows, "used" if group.fit else "usable")
        reasons |= {each.row: f"{each.reason}: {each.detail}" for each in group.excluded}
        if group.fit:
            runs = as_runs(group.table.rows, columns)
            percents = residuals(runs, group.fit.form.law).round(2).tolist()
            misses |= {row: miss for [row], miss in zip(runs.rows, percents, strict=True)}
    rows, unmatched = report.table.rows, f"{Exclusion.FILTERED}: not matched by --where"
    found: dict[str, Column] = {"in the fit": [reasons.get(row, unmatched) for row in rows]}
    rounded: Column = [_brief(misses.get(row, math.nan)) for row in rows]
    return ({"residual %": rounded} if misses else {}) | found


def _tally(table: Table) -> dict[str, int]:
    """Rows by status, in the order that a progress bar shows them."""
    counts = Counter(filter(None, (row.status for row in table.rows)))
    return {s: counts[s] for s in (*_STATUSES, *sorted(set(counts) - set(_STATUSES))) if counts[s]}


def _value(row: Result, name: str) -> Value | None:
    return row.status if name == "status" and row.completion == STALE else row.values.get(name)


def _cell(value: Value | None) -> Any:
    """Text, a number, or a number with the spelling that it was typed in, such as 1.3B."""
    if value is None or isinstance(value, str):
        return f"{value[:_LONGEST_CELL]}…" if value and len(value) > _LONGEST_CELL else value
    if not abs(value) < 1e308:
        return str(value)
    number = value + 0 if abs(value) < 2**53 else float(value)
    return (
        number if type(value) in (int, float) or str(value) == str(number) else [number, str(value)]
    )


def _spell(value: Value | None) -> str:
    if type(value) not in (int, float) or value is None or isinstance(value, str):
        return "" if value is None else str(value)
    if abs(value) >= 1e15:
        return summary.scientific(value, 3)
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.5g}"


def _prose(text: str) -> Markup:
    """A terminal sentence as HTML: `names` become code, and powers superscripts."""
    named = re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(text)))
    return Markup(re.sub(r"C\^(-?\d+\.\d+)", r"<var>C</var><sup>\1</sup>", named))
