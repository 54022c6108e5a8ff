"""The GPT shapes that a design chooses from: a built-in ladder, or the user's own."""

import re
from dataclasses import dataclass

from orchestrator.model.errors import InputError
from orchestrator.scaling.table import Row, Source, Table, load

_COLUMNS = {
    "layers": ("num_layers", "num_layer", "n_layers", "n_layer", "layers", "depth"),
    "hidden": ("hidden_size", "hidden", "d_model", "model_dim", "n_embd", "width"),
    "heads": ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads"),
}

# Wider models take coarser steps, so that their heads divide among the GPUs they are split over.
_WIDTHS = (
    *range(64, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 3072, 256),
    *range(3072, 6144, 512),
    *range(6144, 16385, 1024),
)


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int

    def __post_init__(self) -> None:
        if min(self.layers, self.hidden, self.heads) < 1:
            raise InputError(f"Shape {self}: layers, hidden size and heads must each be above 0.")
        if self.hidden % self.heads:
            raise InputError(
                f"Shape {self}: hidden size {self.hidden} is not a multiple of {self.heads} heads."
            )

    def __str__(self) -> str:
        return f"{self.layers}x{self.hidden}x{self.heads}"

    @classmethod
    def parse(cls, text: str) -> "Shape":
        match = re.fullmatch(r"(\d+)x(\d+)x(\d+)", text)
        if not match:
            raise InputError(f"Shape {text}: write it as LAYERSxHIDDENxHEADS, such as 12x768x12.")
        return cls(*map(int, match.groups()))


def ladder() -> list[Shape]:
    """Shapes in the usual proportions: 12 layers at width 768, 24 at 2048, 40 at 4096."""
    shapes = []
    for hidden in _WIDTHS:
        # Layers must divide among pipeline stages, of which a wider model needs more.
        stages = max(2, 1 << (hidden // 1024).bit_length())
        layers = stages * round(12 * (hidden / 768) ** 0.7 / stages)
        shapes.append(Shape(layers, hidden, hidden // (64 if hidden < 2048 else 128)))
    return shapes


def read_shapes(source: Source) -> list[Shape]:
    """The shapes in a table with columns for layers, hidden size and heads."""
    table = load(source)
    columns = [_column(table, what) for what in _COLUMNS]
    rows = [row for row in table.rows if any(column in row.values for column in columns)]
    return [Shape(*(_whole(table, row, column) for column in columns)) for row in rows]


def _column(table: Table, what: str) -> str:
    if column := table.best_filled(_COLUMNS[what]):
        return column
    names = ", ".join(_COLUMNS[what])
    raise InputError(f"{table.name}: no column gives the {what}. Call it one of: {names}.")


def _whole(table: Table, row: Row, column: str) -> int:
    number = row.number(column)
    if number is None or number % 1:
        place = f"line {row.line}" if row.line else f"row {row.idx}"
        raise InputError(f"{table.name}: {place}: `{column}` must be a whole number.")
    return int(number)
