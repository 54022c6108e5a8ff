"""The variables of a row's templates: its cells, and the values that the config derives."""

import sys
from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from jinja2 import StrictUndefined, Undefined, UndefinedError
from msgspec.structs import asdict

from orchestrator.config.expressions import Blank, Failed, Formula, Scope, SweepPath
from orchestrator.config.file import Config
from orchestrator.config.limits import OverBudget, TemplateBudget
from orchestrator.config.spelling import cell_value, compared
from orchestrator.model.errors import InputError, explain
from orchestrator.sheet import Cell, column_name

LOCATION_NAMES = frozenset({"idx", "run_dir", "python"})
"""Names that say where a row runs, not what it is."""

ORDER = "config.order"  # The key `order` is renamed, since a column may have that name too.
_BRANCH_KEYS = ("parent", "step", "cooldown", "checkpoint")
_AMOUNTS = ("gpus", "nodes", "cpus", "mem", "time")  # For these resources, 2.0 is always 2.
_LOGS_KEYS = ("first_step", "last_step")


class Values:
    """The config's formulas, and how they depend on each other and on the sheet's columns.

    An entry of `[args]`, `[env]` or `[branch]` is a formula too, named as in `args.KEY`.
    """

    def __init__(self, config: Config, columns: Collection[str], config_name: str) -> None:
        self.columns = columns
        self._config_name, self._budget = config_name, TemplateBudget()
        resources = {k: v for k, v in asdict(config.resources).items() if v is not None}
        branch, logs = asdict(config.branch), asdict(config.logs)
        definitions = {
            **resources,
            **config.values,
            **({"script_args": list(config.script_args)} if config.script_args else {}),
            **{f"args.{key}": value for key, value in config.args.items()},
            **{f"env.{key}": value for key, value in config.env.items()},
            **({} if config.order is None else {ORDER: config.order}),
            **{f"branch.{key}": d for key in _BRANCH_KEYS if (d := branch[key]) is not None},
            **{f"logs.{key}": d for key in _LOGS_KEYS if (d := logs[key]) is not None},
        }
        if taken := config.values.keys() & {"idx", "run_dir", "sweep"}:
            raise InputError(
                f"{config_name}: {taken.pop()!r} is set by sweep. Rename it in [values]."
            )
        self.formulas = {
            name: Formula(d, f"{config_name}: {name}") for name, d in definitions.items()
        }
        self.args = {key: f"args.{key}" for key in config.args}
        self.env = {key: f"env.{key}" for key in config.env}
        self._defaults = resources.keys() - config.values.keys()  # A filled cell wins over these.
        self._amounts = [name for name in _AMOUNTS if name in columns or name in self.formulas]
        self._order = self._dependency_order()
        # In the formula that names the parent, and only there, `parent` is the sheet's column.
        naming = self.reach(["branch.parent"])
        self._naming = [name for name in self._order if name in naming]
        self._order = [name for name in self._order if name not in naming]
        # These formulas are evaluated again once the row's idx, folder and parent's run are known.
        placing = {"idx", "run_dir", "parent"} if config.branch.is_used else {"idx", "run_dir"}
        self.halved = self._named(config.retry.halve_on_oom)
        if self.halved:
            placing.add(self.halved)
        self._per_run = [name for name in self._order if self.reach([name]) & placing]
        self._base: Scope = {"python": SweepPath(sys.executable)}
        for name in columns:
            hint = f"column {name} is empty. Fill it, or write {{{{ {name} | default(…) }}}}."
            self._base[name] = Blank(hint=hint)

    def scope(self, cells: Mapping[str, Cell]) -> Scope:
        """A value that cannot be worked out is undefined, and says why when it is used."""
        scope = self._base | {name: cell_value(name, cell) for name, cell in cells.items()}
        return self._evaluate(self._naming + self._order, scope, cells)

    def placed(self, scope: Scope, cells: Mapping[str, Cell], place: Scope) -> Scope:
        """The scope once the row's `idx`, `run_dir`, `parent` or halved value is known."""
        scope = scope | place
        names = [name for name in self._per_run if name not in place]
        for name in names:  # Its formula may read the column of its own name.
            scope[name] = cell_value(name, cells[name]) if name in cells else self._base.get(name)
        return self._evaluate(names, scope, cells)

    def _evaluate(self, names: list[str], scope: Scope, cells: Mapping[str, Cell]) -> Scope:
        if names:  # Entering a budget reads the CPU clock, which is a system call.
            with self._budget:
                for name in names:
                    if name not in cells or name not in self._defaults:
                        scope[name] = self._value(name, scope)
        for name in self._amounts:
            scope[name] = compared(scope[name])
        if self.args:
            scope["args"] = {key: scope[name] for key, name in self.args.items()}
        return scope

    def _value(self, name: str, scope: Scope) -> object:
        try:
            return self._budget.keep(self.formulas[name].evaluate(scope))
        except OverBudget as error:
            raise InputError(
                f"{self._config_name}: {name} cannot be worked out: {error}."
            ) from None
        except Exception as error:
            hint = f"{name} cannot be worked out: {explain(error)}"
            # A formula that meets an empty cell is common and fails quickly, so it is not punished.
            if not isinstance(error, UndefinedError):
                self._budget.note_failure()
            elif not any(isinstance(scope.get(read), Failed) for read in self.formulas[name].reads):
                return StrictUndefined(hint=hint)
            return Failed(hint=hint)

    def needs(self, name: str) -> set[str]:
        """The names that this one is made from. In its own formula, a name means the column."""
        if name == "args" and self.args:
            return set(self.args.values())
        return self.formulas[name].reads - {name} if name in self.formulas else set()

    def reach(self, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """These names and all that they are made from, without passing through `stop`."""
        found, queue = set(), list(names)
        while queue:
            name = queue.pop()
            if name not in found and name not in stop:
                found.add(name)
                queue += self.needs(name)
        return found

    def reads_cell(self, name: str) -> bool:
        """Whether the column of this name is read, and not hidden by a value of the same name."""
        formula = self.formulas.get(name)
        unshadowed = formula is None or name in self._defaults or name in formula.reads
        return unshadowed and name in self.columns

    def _named(self, name: str | None) -> str | None:
        """The value, column or entry of `[args]` that the user means by this name."""
        known = [*self.formulas, *self.columns]
        alike = (
            n for n in known if column_name(n.removeprefix("args.")) == column_name(name or "")
        )
        return name and (name if name in known else next(alike, name))

    def _dependency_order(self) -> list[str]:
        graph = {name: self.needs(name) & self.formulas.keys() for name in self.formulas}
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            circle = " → ".join(error.args[1])
            raise InputError(
                f"{self._config_name}: these values depend on each other: {circle}."
            ) from None


def defined(scope: Scope) -> Scope:
    return {k: v for k, v in scope.items() if v is not None and not isinstance(v, Undefined)}
