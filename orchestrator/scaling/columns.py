"""Which columns of a table hold the size, the tokens and the loss, and in what units."""

import math
import re
from dataclasses import dataclass
from statistics import median

from orchestrator.records.errors import InputError
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN, USUAL_TOKENS_PER_PARAM
from orchestrator.scaling.table import Row, Table

_UNITS = {"1": 1.0, "M": 1e6, "B": 1e9}

# In order of preference.
_PARAMS = (
    *("params", "param_count", "parameters", "n_params", "num_params", "total_params"),
    *("parameter_count", "num_parameters", "model_params", "model_size", "n"),
)
_TOKENS = (
    *("tokens", "training_tokens", "train_tokens", "n_tokens", "num_tokens", "total_tokens"),
    *("tokens_seen", "token_count", "d"),
)
_FLOPS = ("compute", "flops", "flop", "training_flops", "training_flop", "total_flops", "c")
_LOSS = ("val_loss", "valid_loss", "validation_loss", "eval_loss", "test_loss", "loss")

_UNIT_SUFFIX = re.compile(r"(?:_in)?_(?:(?P<M>m|millions?)|(?P<B>b|bn|billions?))$")
_SURELY_A_COUNT = 1e5  # No one writes a size or a token count this large in millions.
_TOO_FEW_TOKENS = 1e4  # No one trains on fewer, so such a column is in billions.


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
    params_unit: float | None = None,
) -> Columns:
    """Whatever is not named is found under its usual names."""
    if tokens and flops:
        raise InputError("--tokens and --flops each give the tokens of a run. Use one of them.")
    params, tokens, flops, loss = (c and table.numeric(c) for c in (params, tokens, flops, loss))
    loss = loss or _find_loss(table)
    params = params or _usual(table, _PARAMS)
    tokens = None if flops else tokens or _usual(table, _TOKENS)
    flops = flops or _usual(table, _FLOPS)
    if not params:
        raise _missing(table, "the model's parameters", "--params")
    if not tokens and not flops:
        raise _missing(table, "the tokens or the FLOPs", "--tokens or --flops")
    tokens_unit = _tokens_unit(table, tokens) if tokens else 1.0
    params_unit = params_unit or _params_unit(table, params, tokens, tokens_unit, flops)
    return Columns(params, tokens, flops, loss, params_unit, tokens_unit)


def is_training_loss(column: str) -> bool:
    return not {"train", "training"}.isdisjoint(column.split("_"))


def _find_loss(table: Table) -> str:
    # Our own column is the one that write-back keeps up to date.
    if loss := next(filter(table.filled, ["sweep_val_loss", *_LOSS]), None):
        return loss
    losses = [name for name in table.columns if "loss" in name.split("_") and table.filled(name)]
    losses = [name for name in losses if not is_training_loss(name)] or losses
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


def _usual(table: Table, names: tuple[str, ...]) -> str | None:
    plain = {c: _UNIT_SUFFIX.sub("", c.removeprefix("sweep_")) for c in table.columns}
    return table.best_filled(c for name in names for c in table.columns if plain[c] == name)


def _missing(table: Table, what: str, option: str) -> CannotFit:
    return CannotFit(
        f"{table.name}: no column is known to hold {what}. Name one with {option}. "
        + table.choices()
    )


def _tokens_unit(table: Table, tokens: str) -> float:
    return _named_unit(tokens) or (1e9 if max(_amounts(table, tokens)) < _TOO_FEW_TOKENS else 1.0)


def _params_unit(
    table: Table, params: str, tokens: str | None, tokens_unit: float, flops: str | None
) -> float:
    """The unit that brings the sizes nearest to what the tokens and FLOPs imply."""
    sizes = _amounts(table, params)
    if max(sizes) >= _SURELY_A_COUNT:
        return 1.0
    if tokens:
        implied = median(_amounts(table, tokens)) * tokens_unit / USUAL_TOKENS_PER_PARAM
    else:
        product = median(_amounts(table, flops)) / FLOPS_PER_PARAM_TOKEN
        implied = math.sqrt(product / USUAL_TOKENS_PER_PARAM)
    nearest = min(_UNITS.values(), key=lambda unit: abs(math.log(median(sizes) * unit / implied)))
    return _named_unit(params) or nearest


def _named_unit(column: str) -> float | None:
    suffix = _UNIT_SUFFIX.search(column)
    return _UNITS[suffix.lastgroup] if suffix and suffix.lastgroup else None


def _amounts(table: Table, column: str | None) -> list[float]:
    amounts = [amount for row in table.rows if (amount := _positive(row, column))]
    if not amounts:
        raise CannotFit(f"{table.name}: `{column}` holds no number above 0. {table.choices()}")
    return amounts


def _positive(row: Row, column: str | None) -> float | None:
    number = row.number(column)
    return number if number and number > 0 else None
