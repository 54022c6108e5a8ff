"""Which columns of a table hold the size, the tokens and the loss, and in what units."""

import math
import re
from dataclasses import dataclass
from itertools import product
from statistics import median

from orchestrator.model.errors import InputError
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, USUAL_TOKENS_PER_PARAM
from orchestrator.scaling.table import Row, Table
from orchestrator.sheet import column_name

_UNITS = {"1": 1.0, "M": 1e6, "B": 1e9}
_UNIT_WORDS = {1e6: " × 1e6 (it is in millions)", 1e9: " × 1e9 (it is in billions)"}

# In order of preference.
PARAMS_NAMES = (
    *("params", "param_count", "parameters", "n_params", "num_params", "total_params"),
    *("parameter_count", "num_parameters", "model_params", "model_size", "n"),
)
_TOKENS = (
    *("tokens", "training_tokens", "train_tokens", "n_tokens", "num_tokens", "total_tokens"),
    *("tokens_seen", "token_count", "d"),
)
FLOPS_NAMES = ("compute", "flops", "flop", "training_flops", "training_flop", "total_flops", "c")
_LOSS = ("val_loss", "valid_loss", "validation_loss", "eval_loss")
_VALIDATION = {"val", "valid", "validation", "eval"}

_UNIT_SUFFIX = re.compile(r"(?:_in)?_(?:(?P<M>m|millions?)|(?P<B>b|bn|billions?))$")
_SURELY_PARAMS, _SURELY_TOKENS = 1e5, 1e6  # Numbers this large are not in millions or billions.
_USUAL_SIZE = 5e8
_MOST = 1e40  # Beyond this, products of sizes and tokens overflow.


class CannotFit(InputError):
    """The table does not yet hold what a fit needs."""


@dataclass(frozen=True)
class Columns:
    params: str
    tokens: str | None  # Without it, tokens are FLOPs / 6N.
    flops: str | None
    loss: str
    params_unit: float
    tokens_unit: float
    other_loss: str | None = None  # Of `val_loss` and `sweep_val_loss`, the one that fills gaps.
    one_minus: bool = False  # The loss is 1 minus its column, as an error rate is of an accuracy.

    def __str__(self) -> str:
        loss = f"{'1 - ' * self.one_minus}`{self.loss}`"
        other = f" or else `{self.other_loss}`" if self.other_loss else ""
        params = f"`{self.params}`{_UNIT_WORDS.get(self.params_unit, '')}"
        tokens = f"`{self.tokens}`{_UNIT_WORDS.get(self.tokens_unit, '')}"
        from_flops = f"`{self.flops}` / 6N"
        return f"L is {loss}{other}, N is {params}, D is {tokens if self.tokens else from_flops}"

    def loss_column(self, row: Row) -> str:
        other = self.other_loss
        return other if other and self.loss not in row.values and other in row.values else self.loss

    def loss_of(self, row: Row) -> float | None:
        value = row.number(self.loss_column(row))
        return 1 - value if self.one_minus and value is not None else value

    def params_of(self, row: Row) -> float | None:
        params = _positive(row, self.params)
        return params and params * self.params_unit

    def tokens_of(self, row: Row) -> float | None:
        if tokens := _positive(row, self.tokens):
            return tokens * self.tokens_unit
        params, flops = self.params_of(row), self.budget_of(row)
        return flops / FLOPS_PER_PARAM_TOKEN / params if params and flops else None

    def budget_of(self, row: Row) -> float | None:
        return _positive(row, self.flops)


def find_columns(
    table: Table,
    *,
    params: str | None = None,
    tokens: str | None = None,
    flops: str | None = None,
    loss: str | None = None,
    params_unit: float | str | None = None,
) -> Columns:
    """A column that the caller does not name is looked for under its usual names."""
    if tokens and flops:
        raise InputError("--tokens and --flops each give the tokens of a run. Use one of them.")
    if one_minus := bool(loss and loss.startswith("1-") and column_name(loss) not in table.columns):
        loss = loss and loss.removeprefix("1-")
    params, tokens, flops, loss = (c and table.numeric(c) for c in (params, tokens, flops, loss))
    only_ours = bool(loss and loss.startswith("sweep_"))
    loss = loss or find_loss(table)
    twin = loss.removeprefix("sweep_") if loss.startswith("sweep_") else f"sweep_{loss}"
    other_loss = twin if table.filled(twin) and not only_ours else None
    params = params or usual_column(table, PARAMS_NAMES)
    tokens = None if flops else tokens or find_tokens(table)
    flops = flops or usual_column(table, FLOPS_NAMES)
    if not params:
        raise _missing(table, "the model's parameters", "--params")
    if not tokens and not flops:
        raise _missing(table, "the tokens or the FLOPs", "--tokens or --flops")
    if isinstance(params_unit, str) and params_unit not in _UNITS:
        raise InputError(f"params_unit {params_unit!r} is none of {', '.join(_UNITS)}.")
    given = _UNITS[params_unit] if isinstance(params_unit, str) else params_unit
    units = _units(table, params, tokens, flops, given)
    return Columns(params, tokens, flops, loss, *units, other_loss, one_minus)


def is_training_loss(column: str) -> bool:
    return not {"train", "training"}.isdisjoint(column.split("_"))


def find_loss(table: Table) -> str:
    # `sweep_val_loss` comes first, since write-back keeps it up to date.
    if loss := next(filter(table.filled, ["sweep_val_loss", *_LOSS]), None):
        return loss
    losses = [name for name in table.columns if "loss" in name.split("_") and table.filled(name)]
    losses = [name for name in losses if f"sweep_{name}" not in losses]
    preferred = (
        [name for name in losses if _VALIDATION.intersection(name.split("_"))],
        [name for name in losses if name == "test_loss"],
        [name for name in losses if name == "loss"],
        [name for name in losses if not is_training_loss(name)],
    )
    losses = next(filter(None, preferred), losses)
    if len(losses) > 1:
        raise CannotFit(
            f"{table.name}: it has several losses: {', '.join(losses)}. Choose one with --loss."
        )
    if not losses:
        raise CannotFit(
            f"{table.name}: no row has a loss yet. Wait for runs to finish,"
            " or name the loss column with --loss."
        )
    return losses[0]


def find_tokens(table: Table) -> str | None:
    tokens = usual_column(table, _TOKENS)
    is_a_width = tokens == "d" and max(_amounts(table, "d")) < _SURELY_PARAMS
    return None if is_a_width and usual_column(table, FLOPS_NAMES) else tokens


def usual_column(table: Table, names: tuple[str, ...]) -> str | None:
    plain = {c: _UNIT_SUFFIX.sub("", c.removeprefix("sweep_")) for c in table.columns}
    return table.best_filled(c for name in names for c in table.columns if plain[c] == name)


def _missing(table: Table, what: str, option: str) -> CannotFit:
    return CannotFit(
        f"{table.name}: no column is known to hold {what}. Name one with {option}. "
        + table.choices()
    )


def _units(
    table: Table, params: str, tokens: str | None, flops: str | None, given: float | None
) -> tuple[float, float]:
    """The units of size and tokens that come nearest to the usual tokens a parameter."""
    sizes, amounts = _amounts(table, params), _amounts(table, tokens or flops)
    if not tokens and max(amounts) < _SURELY_TOKENS:
        raise CannotFit(f"{table.name}: `{flops}` is too small for FLOPs. A PF-day is 8.64e19.")

    def implausibility(units: tuple[float, float]) -> float:
        size, amount = median(sizes) * units[0], median(amounts) * units[1]
        ratio = amount / size if tokens else amount / FLOPS_PER_PARAM_TOKEN / size / size
        # Millions for both give the same ratio as billions for both. A usual size breaks the tie.
        unusual_size = abs(math.log(size / _USUAL_SIZE)) * (units[0] != 1)
        return abs(math.log(ratio / USUAL_TOKENS_PER_PARAM)) + unusual_size / 10

    for_params = [given] if given else _possible_units(params, sizes, 500, _SURELY_PARAMS)
    for_tokens = _possible_units(tokens, amounts, 1e4, _SURELY_TOKENS) if tokens else [1.0]
    return min(product(for_params, for_tokens), key=implausibility)


def _possible_units(column: str, amounts: list[float], fewest: float, surely: float) -> list[float]:
    """The units that put every amount at `fewest` or more. Amounts from `surely` up are in ones."""
    suffix = _UNIT_SUFFIX.search(column)
    if max(amounts) >= surely * (100 if suffix else 1):
        return [1.0]
    if suffix and suffix.lastgroup:
        return [_UNITS[suffix.lastgroup]]
    return [unit for unit in _UNITS.values() if unit * min(amounts) >= fewest] or [1.0]


def _amounts(table: Table, column: str | None) -> list[float]:
    amounts = [amount for row in table.rows if (amount := _positive(row, column))]
    if not amounts:
        raise CannotFit(
            f"{table.name}: `{column}` holds no usable number above 0. {table.choices()}"
        )
    return amounts


def _positive(row: Row, column: str | None) -> float | None:
    number = row.number(column)
    return number if number and 0 < number < _MOST else None
