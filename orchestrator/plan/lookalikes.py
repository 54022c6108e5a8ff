"""Refusing rows that were meant to differ, and would train the same thing."""

from collections.abc import Collection, Iterator

from orchestrator.config.expressions import names_read
from orchestrator.config.values import ORDER
from orchestrator.model.units import name_rows
from orchestrator.plan.rows import Plan
from orchestrator.render.study import Row
from orchestrator.render.templates import Recipe
from orchestrator.sheet import canonical, column_name

MOST_NAMES = 8
# These hold results, or name a row for its branches.
_NEVER_SETTINGS = {"name", "step", "attempts", "loss", "train_loss", "val_loss", "gpu_hours"}


def lookalike_faults(plan: Plan, starting: Collection[int]) -> dict[int, list[str]]:
    """For those of the rows that are about to start."""
    faults: dict[int, list[str]] = {}
    labels = set(map(column_name, plan.config.labels))
    for idx, fault in (*_unread_columns(plan, labels), *_hidden_columns(plan, labels)):
        if idx in starting:
            faults.setdefault(idx, []).append(fault)
    return faults


def _unread_columns(plan: Plan, labels: set[str]) -> Iterator[tuple[int, str]]:
    unread = [
        name for name in plan.columns if name not in {*_read(plan), *labels, *_NEVER_SETTINGS}
    ]
    alike: dict[object, list[Row]] = {}
    for row in plan.rows if unread and "idx" not in plan.values.reach(plan.reads) else ():
        if isinstance(row.recipe, Recipe):
            alike.setdefault((row.recipe, row.parent, *row.inputs.items()), []).append(row)
    for rows in (rows for rows in alike.values() if len(rows) > 1):
        if names := [name for name in unread if _differ_in_numbers(rows, name)][:MOST_NAMES]:
            listed, quoted = ", ".join(names), ", ".join(f'"{name}"' for name in names)
            fault = (
                f"{name_rows([row.idx for row in rows], 3)} would train the same, since nothing "
                f"reads {listed}. Pass {{{{ {names[0]} }}}} to the trainer, or if it is only for "
                f"people, add labels = [{quoted}] to {plan.config_name}."
            )
            yield from ((row.idx, fault) for row in rows)


def _read(plan: Plan) -> set[str]:
    """The columns that have an effect, also on no more than the order or a row's stages."""
    tables = plan.config.after.values()
    conditions = [f"{{{{ {table.where} }}}}" for table in tables if table.where]
    names = {ORDER, "logs.first_step", "logs.last_step", *plan.inputs}
    names.update(*(names_read(plan.library.environment.parse(each)) for each in conditions))
    return set(filter(plan.values.reads_cell, plan.values.reach(names)))


def _differ_in_numbers(rows: list[Row], name: str) -> bool:
    values = [row.cells[name].value for row in rows if name in row.cells]
    return len(set(values)) > 1 and all(isinstance(value, int | float) for value in values)


def _hidden_columns(plan: Plan, labels: set[str]) -> Iterator[tuple[int, str]]:
    """A constant under [values] takes the place of a column of its name."""
    constants = (name for name in plan.config.values if not plan.values.formulas[name].reads)
    for name in (n for n in constants if n in plan.columns and n in plan.inputs - labels):
        fault = (
            f"column {name} is not used, since [values] in {plan.config_name} sets {name} too. "
            "Remove it there, or rename the column."
        )
        for row in plan.rows:
            value, cell = row.scope[name], row.cells.get(name)
            is_plain = isinstance(value, str | int | float)
            if cell and is_plain and canonical(cell.value) != canonical(value):
                yield row.idx, fault
