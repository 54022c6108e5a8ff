"""The stages of `[after]`: which follows which, the rows that each is for, and what it reads."""

from __future__ import annotations

import zlib
from graphlib import CycleError, TopologicalSorter
from pathlib import PurePath
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from orchestrator.config.expressions import Formula, where
from orchestrator.config.file import Config, StageTable
from orchestrator.config.values import defined
from orchestrator.model.errors import InputError, RowError, nearest
from orchestrator.model.state import Inputs
from orchestrator.render.templates import TemplateLibrary
from orchestrator.rows.fingerprint import FORMULA, Fingerprints

if TYPE_CHECKING:
    from orchestrator.rows.plan import Plan, Row


class Stage:
    def __init__(self, name: str, table: StageTable, plan: Plan, before: dict[str, Stage]) -> None:
        """`before` has the stages that it needs."""
        self.name, self.table, self.needs = name, table, _needs(table)
        self.place = f"{plan.config_name}: [after.{name}]"
        self.follows: set[str] = set(self.needs).union(*(before[n].follows for n in self.needs))
        self.config = _config_of(table, plan.config)
        self.library = TemplateLibrary(self.config, plan.sheet.path.parent)
        self.resources = {
            key: Formula(definition, f"{self.place} {key}")
            for key, definition in asdict(table.resources).items()
            if definition is not None
        }
        try:
            self.recipe = self.library.for_command(table.command)
        except RowError as error:
            raise InputError(f"{self.place}: {error}") from None
        results = PurePath(table.results or "*")
        if results.is_absolute() or ".." in results.parts or "{{" in str(results):
            raise InputError(
                f'{self.place}: results is a pattern under stage_dir, such as "**/results*.json".'
            )
        self.reads = self.recipe.reads - {"stage_dir", "stages"}
        self.fingerprints = Fingerprints(plan.values, self.reads, plan.config.tuning)
        definition = repr([table.command.split(), table.setup, table.results])
        self._definition = {f"[after.{name}]{FORMULA}": f"{zlib.crc32(definition.encode()):x}"}

    def inputs(self, row: Row) -> Inputs:
        return self.fingerprints.inputs(self.reads, row.scope, row.cells) | self._definition

    def rows(self, plan: Plan) -> set[int]:
        """The rows for which its `where` holds. That sees their values, and not their results."""
        if self.table.where is None:
            return {row.idx for row in plan.rows}
        try:
            passes = where(self.table.where, {"idx", *plan.columns, *plan.values.formulas})
            return {row.idx for row in plan.rows if passes(defined(row.scope) | {"idx": row.idx})}
        except InputError as error:
            raise InputError(f"{self.place} {str(error).removeprefix('--')}") from None


def stages_of(plan: Plan) -> dict[str, Stage]:
    """By name, each after those that it needs."""
    tables = plan.config.after
    for name, table in tables.items():
        for needed in set(_needs(table)) - tables.keys():
            cure = nearest(needed, tables.keys() - {name}, "stage")
            raise InputError(
                f"{plan.config_name}: [after.{name}] needs {needed!r}, which is no stage. "
                f"{cure} Without `needs`, it follows the training."
            )
    try:
        order = list(TopologicalSorter({n: _needs(t) for n, t in tables.items()}).static_order())
    except CycleError as error:
        circle = " → ".join(error.args[1])
        raise InputError(f"{plan.config_name}: these stages need each other: {circle}.") from None
    stages: dict[str, Stage] = {}
    for name in order:
        stages[name] = Stage(name, tables[name], plan, stages)
    return stages


def _needs(table: StageTable) -> tuple[str, ...]:
    return (table.needs,) if isinstance(table.needs, str) else table.needs


def _config_of(table: StageTable, config: Config) -> Config:
    """A stage runs the sweep's `setup` before its own, and takes no signal but SIGTERM."""
    return replace(
        config,
        setup=config.setup + table.setup,
        container=table.container or config.container,
        retry=replace(config.retry, signal=None),
    )
