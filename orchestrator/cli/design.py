"""`sweep design`: from compute budgets, or a grid of values, to a sheet."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from orchestrator.cli.fit import parse_budgets
from orchestrator.cli.options import SHEET, json_option
from orchestrator.cli.output import print_json, say
from orchestrator.gpt import DEFAULT_SEQ, GPT2_VOCAB
from orchestrator.model.errors import InputError, spell_command
from orchestrator.model.units import count

if TYPE_CHECKING:
    from pandas import DataFrame

    from orchestrator.scaling import Shape

_LOG_RANGE = re.compile(r"(?:^|(?<=,))\s*log\(([^)]*)(\)?)")
_MOST_VALUES = 1000


def _log_spaced(found: re.Match[str]) -> str:
    """`log(1e-4,1e-2,3)` as `0.0001,0.001,0.01`. Ends written as integers give integers."""
    parts = [part.strip() for part in found[1].split(",")]
    try:
        low, high, number = map(float, parts)
    except ValueError:
        low = high = number = 0
    are_ends = 0 < low < math.inf and 0 < high < math.inf and low != high
    if not (found[2] and are_ends and number in range(2, _MOST_VALUES + 1)):
        raise click.BadParameter(
            f"write {found[0].strip()!r} as log(FIRST,LAST,COUNT), with two different numbers above"
            f" 0 and a count from 2 to {_MOST_VALUES}, such as log(1e-4,1e-2,5)."
        )
    values = [low * (high / low) ** (step / (number - 1)) for step in range(int(number))]
    is_whole = parts[0].isdigit() and parts[1].isdigit()
    return ",".join(dict.fromkeys(str(round(v)) if is_whole else f"{v:.6g}" for v in values))


def parse_axes(_context: click.Context, _option: click.Parameter, texts: list[str]) -> Any:
    """Values stay text, so that the sheet holds them as they were typed."""
    axes: dict[str, list[str]] = {}
    for text in texts:
        name, _, listed = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in _LOG_RANGE.sub(_log_spaced, listed).split(",")]
        if not name or not all(values):
            raise click.BadParameter(f"write {text!r} as NAME=VALUE,VALUE, such as seed=0,1.")
        axes.setdefault(name, []).extend(values)
    return axes


def positive(name: str, default: float, help: str) -> Callable[[Callable[..., None]], Any]:
    """An option for a number above 0, which must be an integer if its default is one."""

    def check(_context: click.Context, _option: click.Parameter, number: float) -> float:
        if not 0 < number < math.inf:
            raise click.BadParameter("give a number above 0.")
        return number

    metavar = "N" if isinstance(default, int) else "X"
    return click.option(name, metavar=metavar, default=default, callback=check, help=help)


@click.command(context_settings={"show_default": True})
@click.option(
    "--budgets",
    metavar="FLOPS,...",
    multiple=True,
    callback=parse_budgets,
    help="The training FLOPs (6ND) of each curve.",
)
@click.option(
    "--grid",
    "axes",
    metavar="NAME=A,B",
    multiple=True,
    callback=parse_axes,
    help="A column, and the values to try in it: a list, or log(FIRST,LAST,COUNT).",
)
@click.option("--shapes", metavar="SHAPES", help="Your own: a table, or a list like 12x768x12.")
@click.option(
    "--cooldowns",
    metavar="SHARE",
    type=float,
    help="Train one trunk a size, and branch this share of each run from it, such as 0.2.",
)
@positive("--sizes", 7, "Models for each budget.")
@positive("--spread", 4.0, "How many times larger and smaller than the optimum they reach.")
@positive("--tokens-per-param", 20.0, "Where the optimum is expected.")
@positive("--seq", DEFAULT_SEQ, "The sequence length.")
@positive("--vocab", GPT2_VOCAB, "The padded vocabulary.")
@click.option("--gpu", metavar="NAME", default="H100", help="The GPU, for its speed.")
@positive("--gpu-memory", 80.0, "One GPU's memory in GB.")
@positive("--mfu", 0.4, "The share of the GPU's peak to expect.")
@positive("--max-gpus", 64, "The most GPUs for one run.")
@positive("--max-hours", 24.0, "A longer run gets more GPUs.")
@click.option("-o", "--output", type=SHEET, help="The .csv, .tsv or .xlsx file to write.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@json_option
def command(
    budgets: list[float],
    axes: dict[str, list[str]],
    shapes: str | None,
    output: Path | None,
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write a sheet: IsoFLOP curves for some budgets, or a grid.

    Each budget gets models on both sides of its expected optimum, with the tokens, batch, learning
    rate and GPUs that each needs. Without -o, the sheet is printed as CSV.

    \b
    Examples:
      sweep design --budgets 3e18,1e19,3e19 -o scaling.csv
      sweep design --budgets 3e18,1e19,3e19 --cooldowns 0.2 -o cooldowns.csv
      sweep design --budgets 1e19,1e20 --shapes shapes.csv --grid seed=0,1
      sweep design --grid "lr=log(1e-4,1e-2,5)" --grid seed=0,1 -o lr.csv
    """
    if not budgets:
        _require_a_plain_grid(axes, ["shapes", *settings])
    if output and output.exists() and not force:
        raise InputError(f"{output} exists. Choose another name, or replace it with --force.")
    from orchestrator.scaling import design, grid
    from orchestrator.sheet import parse_value, write_table

    sheet = (
        design(budgets, shapes=_shapes(shapes), axes=axes, **settings) if budgets else grid(axes)
    )
    if output:
        write_table(output, list(sheet.columns), _with_gaps(sheet).itertuples(index=False))
    if as_json:
        values = sheet.map(lambda cell: parse_value(cell) if isinstance(cell, str) else cell)
        values = values.astype({"branch_step": "Int64"}) if settings["cooldowns"] else values
        print_json({"rows": _with_gaps(values).to_dict("records")})
    elif not output:
        click.echo(sheet.to_csv(index=False), nl=False)
    if budgets:
        _show_cost(sheet, settings)
    if output:
        init = spell_command("init", output, *(["--template", "megatron"] if budgets else []))
        say(f"Wrote {count(len(sheet), 'row')}. Next: {init}")


def _with_gaps(sheet: DataFrame) -> DataFrame:
    """The sheet with None, and not NaN, in the cells that a trunk leaves empty."""
    return sheet.astype(object).where(sheet.notna(), None)


def _require_a_plain_grid(axes: dict[str, list[str]], isoflop_options: list[str]) -> None:
    if not axes:
        raise click.UsageError("Give --budgets, --grid or both.")
    for name in isoflop_options:
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --budgets.")


def _shapes(text: str | None) -> list[Shape]:
    from orchestrator.scaling import Shape, read_shapes

    if not text:
        return []
    if Path(text).suffix:
        return read_shapes(text)
    return [Shape.parse(shape.strip()) for shape in text.split(",")]


def _show_cost(sheet: DataFrame, settings: dict[str, Any]) -> None:
    from orchestrator.scaling.summary import abbreviated, aligned, scientific

    gpu, mfu, max_hours = settings["gpu"], settings["mfu"], settings["max_hours"]
    sheet = sheet.assign(gpu_hours=sheet.gpus * sheet.est_hours)
    runs = sheet[sheet["parent"].notna()] if settings["cooldowns"] else sheet
    groups = [(scientific(rows.compute.max()), rows) for _, rows in runs.groupby("compute")]
    if settings["cooldowns"]:
        groups.insert(0, ("trunks", sheet[sheet["parent"].isna()]))
    cells = [["FLOPs", "rows", "parameters", "tokens", "most GPUs", "GPU-hours"]] + [
        [
            label,
            str(len(rows)),
            f"{abbreviated(rows.params.min())} to {abbreviated(rows.params.max())}",
            f"{abbreviated(rows.tokens.max())} to {abbreviated(rows.tokens.min())}",
            str(rows.gpus.max()),
            f"{rows.gpu_hours.sum():,.1f}",
        ]
        for label, rows in groups
    ]
    total = f"About {sheet.gpu_hours.sum():,.0f} GPU-hours on the {gpu}, at {mfu:.0%} of its peak."
    say(*aligned(cells), total)
    if settings["cooldowns"]:
        own_steps = sheet.train_iters - sheet.branch_step.fillna(0)
        shared = (sheet.compute * own_steps / sheet.train_iters).sum()
        apart = runs.compute.sum()
        say(
            f"Cooldowns save {1 - shared / apart:.0%} of the compute: {scientific(shared)} FLOPs,"
            f" against {scientific(apart)} for separate runs."
            if runs["parent"].duplicated().any()
            else "Cooldowns save no compute here: no two budgets share a size."
        )
    if late := (sheet.est_hours > max_hours).sum():
        say(f"Rows over {max_hours:g} hours: {late}. See --max-gpus.")
