"""Which columns of a table hold the size, the tokens and the loss, and in what units."""

import re
from dataclasses import dataclass
from itertools import product
from statistics import median

from orchestrator.model.errors import InputError
from orchestrator.results.table import FINISHED, Completion, Result, Table
from orchestrator.scaling.law import FLOPS_PER_PARAM_TOKEN
from orchestrator.sheet import column_name
from orchestrator.trainer_logs.names import VAL_LOSS_NAMES, split_of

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

_UNIT_SUFFIX = re.compile(r"(?:_in)?_(?:(?P<M>m|millions?)|(?P<B>b|bn|billions?))$")
_SURELY_PARAMS, _SURELY_TOKENS = 1e5, 1e6  # Numbers this large are not in millions or billions.
_FEWEST_PARAMS = 500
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
        loss = f"1 - `{self.loss}`" if self.one_minus else f"`{self.loss}`"
        other = f" or else `{self.other_loss}`" if self.other_loss else ""
        params = f"`{self.params}`{_UNIT_WORDS.get(self.params_unit, '')}"
        tokens = f"`{self.tokens}`{_UNIT_WORDS.get(self.tokens_unit, '')}"
        from_flops = f"`{self.flops}` / 6N"
        return f"L is {loss}{other}, N is {params}, D is {tokens if self.tokens else from_flops}"

    def loss_column(self, row: Result) -> str:
        other = self.other_loss
        return other if other and self.loss not in row.values and other in row.values else self.loss

    def loss_of(self, row: Result) -> float | None:
        value = row.number(self.loss_column(row))
        return 1 - value if self.one_minus and value is not None else value

    def completion_of(self, row: Result) -> Completion:
        return row.completion_in(self.loss_column(row))

    def has_result(self, row: Result) -> bool:
        return self.completion_of(row) == FINISHED and self.loss_of(row) is not None

    def is_typed(self, row: Result) -> bool:
        return self.loss_column(row) in row.typed

    def params_of(self, row: Result) -> float | None:
        params = _positive(row, self.params)
        return params and params * self.params_unit

    def tokens_of(self, row: Result) -> float | None:
        if tokens := _positive(row, self.tokens):
            return tokens * self.tokens_unit
        params, flops = self.params_of(row), self.budget_of(row)
        return flops / FLOPS_PER_PARAM_TOKEN / params if params and flops else None

    def budget_of(self, row: Result) -> float | None:
        return _positive(row, self.flops)


def find_columns(
    table: Table,
    *,
    params: str | None = None,
    tokens: str | None = None,
    flops: str | None = None,
    loss: str | None = None,
    params_unit: float | str | None = None,
    tokens_unit: float | str | None = None,
) -> Columns:
    """A column that the caller does not name is looked for under its usual names."""
    if tokens and flops:
        raise InputError("--tokens and --flops each give the tokens of a run. Use one of them.")
    if one_minus := bool(loss and loss.startswith("1-") and column_name(loss) not in table.columns):
        loss = loss and loss.removeprefix("1-")
    params, tokens, flops, loss = (c and table.numeric(c) for c in (params, tokens, flops, loss))
    loss, other_loss = loss_columns(table, loss)
    params = params or usual_column(table, PARAMS_NAMES)
    tokens = None if flops else tokens or find_tokens(table)
    flops = flops or usual_column(table, FLOPS_NAMES)
    if not params:
        raise _missing(table, "the model's parameters", "--params")
    if not tokens and not flops:
        raise _missing(table, "the tokens or the FLOPs", "--tokens or --flops")
    given = _given_unit("params_unit", params_unit), _given_unit("tokens_unit", tokens_unit)
    units = _units(table, params, tokens, flops, *given)
    return Columns(params, tokens, flops, loss, *units, other_loss, one_minus)


def is_training_loss(column: str) -> bool:
    return split_of(column) == "train"


def loss_columns(table: Table, named: str | None) -> tuple[str, str | None]:
    """The loss, and the column that fills its gaps, unless the user named the measured loss."""
    loss = named or find_loss(table)
    twin = table.twin(loss)
    is_only_ours = named and named in table.result_names
    return loss, twin if twin and table.filled(twin) and not is_only_ours else None


def find_loss(table: Table) -> str:
    # What `sweep` measured comes first, since write-back keeps it up to date.
    if loss := next(filter(table.filled, [table.ours.get("val_loss", ""), "val_loss"]), None):
        return loss
    losses = [name for name in table.columns if "loss" in name.split("_") and table.filled(name)]
    losses = [
        name for name in losses if name in table.result_names or table.twin(name) not in losses
    ]
    preferred = (
        [name for name in losses if name in VAL_LOSS_NAMES],
        [name for name in losses if split_of(name) == "val"],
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
    """The column of the first name wins. Of two others that disagree, the user has to choose."""
    plain = {c: _UNIT_SUFFIX.sub("", table.result_names.get(c, c)) for c in table.columns}
    found = [c for name in names for c in table.columns if plain[c] == name and table.filled(c)]
    best = table.best_filled(found)
    if best is None or plain[best] == names[0] or names is FLOPS_NAMES:
        return best
    rivals = (c for c in found if min(len(plain[c]), len(plain[best])) > 1)  # `n` may be anything.
    if other := next((c for c in rivals if not _are_in_proportion(table, best, c)), None):
        option = "--params" if names is PARAMS_NAMES else "--tokens"
        raise CannotFit(f"{table.name}: `{best}` and `{other}` differ. Choose one with {option}.")
    return best


def _are_in_proportion(table: Table, one: str, other: str) -> bool:
    """Whether two columns hold the same amounts, perhaps rounded or in other units."""
    pairs = ((_positive(row, one), _positive(row, other)) for row in table.rows)
    ratios = [a / b for a, b in pairs if a and b]
    return not ratios or max(ratios) < 1.05 * min(ratios)


def _missing(table: Table, what: str, option: str) -> CannotFit:
    return CannotFit(
        f"{table.name}: no column is known to hold {what}. Name one with {option}. "
        + table.choices()
    )


def _given_unit(option: str, unit: float | str | None) -> float | None:
    if isinstance(unit, str) and unit not in _UNITS:
        raise InputError(f"{option} {unit!r} is none of {', '.join(_UNITS)}.")
    return _UNITS[unit] if isinstance(unit, str) else unit


def _units(
    table: Table,
    params: str,
    tokens: str | None,
    flops: str | None,
    params_unit: float | None,
    tokens_unit: float | None,
) -> tuple[float, float]:
    """The two units, from the headers, the numbers' size or the FLOPs. Refuses if in doubt."""
    sizes, amounts = _amounts(table, params), _amounts(table, tokens or flops)
    if not tokens and max(amounts) < _SURELY_TOKENS:
        raise CannotFit(f"{table.name}: `{flops}` is too small for FLOPs. A PF-day is 8.64e19.")
    for_params = [params_unit] if params_unit else _possible_units(params, sizes, _SURELY_PARAMS)
    for_tokens = [tokens_unit or 1.0]
    if tokens and not tokens_unit:
        for_tokens = _possible_units(tokens, amounts, _SURELY_TOKENS)
    if not params_unit and len(for_params) > 1 and _are_counts(table, params, sizes):
        for_params = [1.0]
        for_tokens = for_tokens[:1] if min(amounts) >= min(sizes) else for_tokens

    def is_a_run(units: tuple[float, float]) -> bool:
        size, amount = median(sizes) * units[0], median(amounts) * units[1]
        length = amount if tokens else amount / FLOPS_PER_PARAM_TOKEN / size
        return 0.1 < length / size < 1e6 and size < 1e13 and length < 1e15

    possible = list(product(for_params, for_tokens))
    possible = list(filter(is_a_run, possible)) or possible
    if len(possible) > 1 and tokens and (scale := _scale_by_flops(table, params, tokens, flops)):
        possible = [each for each in possible if 0.1 < each[0] * each[1] / scale < 10] or possible
    if len(possible) == 1:
        return possible[0]
    unknown = {}
    if len({unit for unit, _ in possible}) > 1:
        unknown["--params-unit"] = f"`{params}` ({min(sizes):g} to {max(sizes):g})"
    if len({unit for _, unit in possible}) > 1:
        unknown["--tokens-unit"] = f"`{tokens}` ({min(amounts):g} to {max(amounts):g})"
    raise CannotFit(
        f"{table.name}: the unit of {' and '.join(unknown.values())} cannot be told. Give "
        f"{' and '.join(unknown)} as 1, M or B, or put the unit in the header, as in `params (M)`."
    )


def _are_counts(table: Table, column: str, sizes: list[float]) -> bool:
    """Whether the sizes are plain counts: a trainer reported them, or they are large and exact.

    Sizes in millions are round, or have a fraction, or lie below 1,000.
    """
    are_exact = all(n >= 1000 and n % 1 == 0 for n in sizes) and any(n % 10 for n in sizes)
    return are_exact or column in table.result_names


def _possible_units(column: str, amounts: list[float], surely: float) -> list[float]:
    """The units that give at least 500 parameters or tokens. From `surely` up, the unit is 1."""
    suffix = _UNIT_SUFFIX.search(column)
    if max(amounts) >= surely * (100 if suffix else 1):
        return [1.0]
    if suffix and suffix.lastgroup:
        return [_UNITS[suffix.lastgroup]]
    return [unit for unit in _UNITS.values() if unit * min(amounts) >= _FEWEST_PARAMS] or [1.0]


def _scale_by_flops(table: Table, params: str, tokens: str, flops: str | None) -> float | None:
    """The product of the two units, if the table states its FLOPs."""
    cells = ([_positive(row, column) for column in (flops, params, tokens)] for row in table.rows)
    scales = [c / FLOPS_PER_PARAM_TOKEN / n / d for c, n, d in cells if c and n and d and c > 1e9]
    return median(scales) if scales else None


def _amounts(table: Table, column: str | None) -> list[float]:
    amounts = [amount for row in table.rows if (amount := _positive(row, column))]
    if not amounts:
        raise CannotFit(
            f"{table.name}: `{column}` holds no usable number above 0. {table.choices()}"
        )
    return amounts


def _positive(row: Result, column: str | None) -> float | None:
    number = row.number(column)
    return number if number and 0 < number < _MOST else None
