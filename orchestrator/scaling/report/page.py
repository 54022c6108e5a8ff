"""The page: its HTML, and the data that its scripts draw and filter."""

from __future__ import annotations

import base64
import gzip
import hashlib
import math
import re
from collections import Counter
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import msgspec
import numpy as np
from markupsafe import Markup, escape

from orchestrator.model.units import count
from orchestrator.results.columns import STANDARD, TRUNK
from orchestrator.results.table import STALE, Result, Table
from orchestrator.scaling import summary
from orchestrator.scaling.fitting import Fit
from orchestrator.scaling.law import PARAMETERS
from orchestrator.scaling.report.chart import MAKER, Chart
from orchestrator.scaling.report.law_charts import as_runs, residuals
from orchestrator.scaling.report.run_charts import CURVES
from orchestrator.scaling.runs import OF_ANOTHER_GROUP
from orchestrator.sheet import Value

if TYPE_CHECKING:
    from orchestrator.scaling.report import Report

_HERE = Path(__file__).parent
_SCRIPTS = ("numbers.js", "table.js", "budget.js", "charts.js", "curves.js", "start.js")

_STATUSES = ("done", "running", "queued", "waiting", "new", "stale", "cancelled", "failed")
_HIDDEN_COLUMNS = ("idx", "stale", "val_is_old", "ended_early", TRUNK)
_LONGEST_CELL = 300  # Characters.
_MOST_KEYS = 4

Column = list[Value | None]


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    plotly = _plotly() if report.charts else b""
    figures: dict[str, list[Chart]] = {}
    for chart in report.charts:
        figures.setdefault(chart.family or chart.name, []).append(chart)
    keys, columns = _key_columns(report), _columns(report)
    return environment.get_template("page.html.j2").render(
        vars(report),
        maker=MAKER,
        tally=_tally(report.table),
        known_statuses=_STATUSES,
        figures=figures.values(),
        curves=CURVES,
        keys=keys,
        header=columns,
        data=_data(report, columns, keys),
        script=script,
        plotly=_packed(plotly),
        drawings=_packed(_drawings(report)),
        hashes=[
            base64.b64encode(hashlib.sha256(s).digest()).decode() for s in (script.encode(), plotly)
        ],
        summary=summary,
        spell=_spell,
        plural=count,
    )


def _plotly() -> bytes:
    """Plotly.js, which comes in its makers' Python package."""
    return (files("plotly") / "package_data/plotly.min.js").read_bytes()


def _packed(content: bytes) -> str:
    """Unpacked, Plotly alone would nearly fill the 5 MB that a page may take."""
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


def _drawings(report: Report) -> bytes:
    """The charts by name, as JSON. A row is known by its place, since an `idx` may be repeated."""
    places = {row: place for place, row in enumerate(report.table.rows)}

    def plain(value: Any) -> Any:
        if isinstance(value, float):
            return _brief(value)
        if isinstance(value, list | tuple | np.ndarray):
            return list(map(plain, value.tolist() if isinstance(value, np.ndarray) else value))
        if isinstance(value, Result):
            return places[value]
        if is_dataclass(value):
            found = {each.name: getattr(value, each.name) for each in fields(value)}
            return {name: plain(each) for name, each in found.items() if each is not None}
        return value

    return msgspec.json.encode({chart.name: plain(chart) for chart in report.charts})


def _data(report: Report, columns: dict[str, Column], keys: list[str]) -> str:
    """JSON for a script element."""
    rows = report.table.rows
    by_idx = {row.idx: place for place, row in enumerate(rows)}
    fits = (report.fit.groups or {"": report.fit}) if report.fit else {}
    score = report.score
    data = {
        "columns": {name: list(map(_cell, cells)) for name, cells in columns.items()},
        "keys": keys,
        "loss": score and score.loss,
        "losses": [score and score.loss_of(row) for row in rows],
        "laws": {name: _law(each) for name, each in fits.items()},
        "forecasts": {
            by_idx[each.idx]: {"step": each.total_steps, "validated": each.val_loss is not None}
            | msgspec.structs.asdict(each.forecast)
            for each in report.statuses
            if each.forecast and each.idx in by_idx
        },
    }
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def _brief(number: float) -> float | None:
    """Six digits are more than a chart shows. A step keeps all of its own."""
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() and abs(number) < 1e9 else float(f"{number:.6g}")


def _law(fit: Fit) -> dict[str, Any]:
    """All that `Fit.predict` reads, so that the page gives the same answers."""
    return {
        "law": [float(getattr(fit.law, name)) for name in PARAMETERS],
        "resampled": np.hstack([getattr(fit.resampled, name) for name in PARAMETERS]).tolist(),
        "form": [float(getattr(fit.form.law, name)) for name in (*PARAMETERS, "k")],
        "isoflop": fit.frontier and [fit.frontier.coefficient, fit.frontier.size_exponent],
        "largest": float(fit.runs.flops.max()),
    }


def _columns(report: Report) -> dict[str, Column]:
    """The page's table. Its own headers have a space, which no column's name has."""
    rows, used = report.table.rows, report.columns
    ours: dict[str, Column] = {"idx": [row.idx for row in rows]}
    headers = report.table.ours
    first = ["name", "status", headers.get("status"), "reason", headers.get("reason")]
    first += [report.score.loss, report.score.other_loss] if report.score else []
    first += [used.params, used.tokens, used.flops] if used else []
    filled = {name for row in rows for name in row.values} - {
        "idx",
        *map(headers.get, _HIDDEN_COLUMNS),
    }
    lead = [name for name in dict.fromkeys(first) if name and name in filled]
    ours |= {name: [_value(row, name) for row in rows] for name in lead}
    if used and (report.fit or report.excluded):
        ours |= _against_the_law(report)
    forecasts = {each.idx: each.forecast for each in report.statuses if each.forecast}
    if forecasts:
        ours["final loss"] = [
            _brief(f.value) if (f := forecasts.get(r.idx)) else None for r in rows
        ]
    rest = (name for name in report.table.columns if name in filled and name not in ours)
    return ours | {name: [_value(row, name) for row in rows] for name in rest}


def _against_the_law(report: Report) -> dict[str, Column]:
    """With `by`, each row is set against the law of its own group."""
    rows, fit = report.table.rows, report.fit
    reasons = {each.row: f"{each.reason}: {each.detail}" for each in report.excluded}
    misses: dict[Result, float] = {}
    for group in (fit.groups.values() or [fit]) if fit else ():
        own = {
            e.row: f"{e.reason}: {e.detail}" for e in group.excluded if e.detail != OF_ANOTHER_GROUP
        }
        fitted = [row for seeds in group.runs.rows for row in seeds]
        reasons |= own | dict.fromkeys(fitted, "used")
        runs = as_runs([*fitted, *(row for row in own if row not in misses)], group.columns)
        misses |= {
            row: miss for [row], miss in zip(runs.rows, residuals(runs, group.law), strict=True)
        }
    found: dict[str, Column] = {"in the fit": [reasons.get(row, "used") for row in rows]}
    rounded: Column = [_brief(round(float(misses.get(row, math.nan)), 2)) for row in rows]
    return ({"residual %": rounded} if fit else {}) | found


def _key_columns(report: Report) -> list[str]:
    """The first few columns that tell rows apart, by which the page names a row."""
    rows, score = report.table.rows, report.score
    results = {"idx", *STANDARD, *((score.loss, score.other_loss) if score else ())}
    names = sorted(report.table.columns, key=lambda name: name != "name")
    keys: list[str] = []
    distinct = 1
    for name in (n for n in names if report.table.result_names.get(n, n) not in results):
        if len(keys) == _MOST_KEYS or distinct == len(rows):
            break
        split = len({tuple(row.values.get(key) for key in (*keys, name)) for row in rows})
        if split > distinct and max(len(str(row.values.get(name))) for row in rows) <= 32:
            keys, distinct = [*keys, name], split
    return keys


def _tally(table: Table) -> dict[str, int]:
    """Rows by status, in the order that a progress bar shows them."""
    counts = Counter(filter(None, (row.status for row in table.rows)))
    return {s: counts[s] for s in (*_STATUSES, *sorted(set(counts) - set(_STATUSES))) if counts[s]}


def _value(row: Result, name: str) -> Value | None:
    return row.status if name == "status" and row.standing == STALE else row.values.get(name)


def _cell(value: Value | None) -> Any:
    """Text, a number, or a number with the spelling that it was typed in, such as 1.3B."""
    if value is None or isinstance(value, str):
        return value and value[:_LONGEST_CELL] + "…" * (len(value) > _LONGEST_CELL)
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
