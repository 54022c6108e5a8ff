"""A sheet's rows as they stand today: each line with its index, values and template."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.config.expressions import Scope
from orchestrator.config.file import RESOURCE_NAMES, Config, config_path, load_config
from orchestrator.config.values import Values
from orchestrator.model.errors import InputError, RowError, explain, nearest, spell_command
from orchestrator.model.state import Inputs, State
from orchestrator.render.templates import Recipe, TemplateLibrary
from orchestrator.rows.fingerprint import Fingerprint, Fingerprints
from orchestrator.rows.identity import Candidate, MatchKey, identify
from orchestrator.sheet import Cell, Line, Sheet, column_name, read_sheet

if TYPE_CHECKING:
    from orchestrator.rows.stages import Stage

_RESERVED = {"run_dir", "sweep", "self", "none", "true", "false"}
_BRANCH_NAMES = ["branch.parent", "branch.step", "branch.cooldown"]


class Row(Struct, frozen=True):
    idx: int
    line: Line
    cells: dict[str, Cell]  # Without the idx and result columns that sweep writes.
    scope: Scope
    inputs: Inputs
    fingerprint: Fingerprint
    recipe: Recipe | RowError
    parent: int | None = None  # The index of the row that it branches from.


class Plan:
    """What the sheet and its config ask for. The stored state only supplies the rows' indexes."""

    def __init__(self, sheet: Sheet, config: Config, state: State | None) -> None:
        self.sheet, self.config = sheet, config
        self.config_name = config_path(sheet.path).name
        names = [column.name for column in sheet.columns if column.name not in ("", "idx")]
        self.values = Values(config, dict.fromkeys(names), self.config_name)
        self.library = TemplateLibrary(config, sheet.path.parent)
        self._recipe = self._configured_recipe()
        recipes = [self._recipe_for(line.cells) for line in sheet.lines]
        self.reads = frozenset().union(*map(self.reads_of, {self._recipe, *recipes}))
        self.stages: dict[str, Stage] = {}
        if config.after:
            from orchestrator.rows.stages import stages_of

            self.stages = stages_of(self)
        # A result column that a script reads becomes an input, and sweep stops writing to it.
        reads = self.reads.union(RESOURCE_NAMES, *(stage.reads for stage in self.stages.values()))
        self.inputs = self.values.reach(reads)
        ours = {"idx", *(set(state.columns.values()) - self.inputs if state else ())}
        self.columns = [name for name in names if name not in ours]
        lines = [
            (line, cells, recipe)
            for line, recipe in zip(sheet.lines, recipes, strict=True)
            # Skip a line that has only results: the user cleared that row's own cells.
            if (cells := {k: v for k, v in line.cells.items() if k not in ours}) or not self.columns
        ]
        self.fingerprints = Fingerprints(self.values, self.reads, config.tuning)
        self.rows = self._rows_of(lines, state)
        self.parents_first = self.rows
        if config.branch.is_used:
            self._branch(state)
        self.rows_of_stage: dict[str, set[int]] = {}
        for name, stage in self.stages.items():
            needed = (self.rows_of_stage[each] for each in stage.needs)
            self.rows_of_stage[name] = stage.rows(self).intersection(*needed)

    @classmethod
    def load(cls, sheet: Path, state: State | None) -> "Plan":
        config = load_config(sheet)
        return cls(read_sheet(sheet, config.tab), config, state)

    def reads_of(self, recipe: Recipe | RowError | None) -> frozenset[str]:
        if not isinstance(recipe, Recipe):
            return frozenset()
        given = [*self.values.env.values()]
        given += _BRANCH_NAMES * self.config.branch.is_used
        given += ["script_args"] * bool(recipe.own and self.config.script_args)
        return recipe.reads.union(given) if given else recipe.reads

    def check(self, first_submit: bool) -> None:
        """Refuse what is wrong with the sheet or the config as a whole."""
        if not self.rows:
            raise InputError(f"{self.sheet.path.name} has no rows under its header.")
        if self.config.args and "args" not in self.reads:
            raise InputError(
                f"{self.config_name}: [args] is unused. Put {{{{ args | flags }}}} in `command`."
            )
        if self.config.script_args and "script_args" not in self.reads:
            raise InputError(
                f"{self.config_name}: script_args is for your own script, named by `template`. "
                "Put these arguments in `command` or [args]."
            )
        names = {
            *self.columns,
            *self.config.values,
            *self.config.args,
            *self.reads,
            *RESOURCE_NAMES,
        }
        known = set(map(column_name, names))
        for name in self.config.tuning:
            if column_name(name.removeprefix("args.")) not in known:
                cure = nearest(name, known, "name")
                raise InputError(f"{self.config_name}: tuning has an unknown {name!r}. {cure}")
        self._check_halved()
        self._check_run_root()
        self._check_braces()
        self._check_shadowed_columns()
        self._check_indexes(first_submit)

    def _check_halved(self) -> None:
        name = self.values.halved
        if name is None:
            return
        place, bare = f"{self.config_name}: halve_on_oom", name.removeprefix("args.")
        if name not in self.values.reach(self.reads):
            cure = nearest(bare, self.columns, "column")
            raise InputError(f"{place} names {bare!r}, which the script does not read. {cure}")
        if column_name(bare) not in (
            column_name(n.removeprefix("args.")) for n in self.config.tuning
        ):
            raise InputError(
                f"{place} may change only a value that leaves the result as it is. "
                f'If {bare} is one, add tuning = ["{bare}"].'
            )

    def _check_run_root(self) -> None:
        try:
            Path(os.path.expandvars(self.config.run_root)).expanduser().stat()
        except (FileNotFoundError, PermissionError):
            return  # Accepting the rows creates the folder, and reports a failure to do so.
        except (OSError, RuntimeError) as error:
            why = getattr(error, "strerror", "There is no such user")
            raise InputError(f"{self.config_name}: run_root cannot be a folder. {why}.") from None

    def _check_braces(self) -> None:
        """Refuse `{lr}` for `{{ lr }}`, with which every row would run the same command."""
        command = self.config.command or ""
        for name in re.findall(r"(?<!\$)\{(\w+)\}", "" if "{{" in command else command):
            if name in self.columns:
                raise InputError(
                    f"{self.config_name}: in `command`, write {{{{ {name} }}}} for {{{name}}}."
                )

    def _check_shadowed_columns(self) -> None:
        """Refuse a template that reads a column with a reserved name, such as `run_dir`."""
        shadowed = _RESERVED & {name for row in self.rows for name in row.cells}
        if not shadowed:
            return
        recipes = {row.recipe for row in self.rows if isinstance(row.recipe, Recipe)}
        texts = [source for recipe in recipes for source in recipe.sources.values()]
        texts += [str(formula.definition) for formula in self.values.formulas.values()]
        for name in sorted(shadowed):
            if re.search(rf"\{{\{{-?\s*{name}(?![\w.])", "\n".join(texts)):
                raise InputError(
                    f"{self.sheet.path.name}, column {name}: in a template, {name} has a meaning "
                    "of its own. Rename the column."
                )

    def _check_indexes(self, first_submit: bool) -> None:
        lines = [row.line for row in self.rows if "idx" in row.line.cells]
        uses = Counter(map(typed_index, lines))
        for line in lines:
            idx = typed_index(line)
            if idx is None or (first_submit and uses[idx] > 1):
                fault = "not a whole number, 0 or more" if idx is None else "in more than one row"
                raise InputError(
                    f"{self.sheet.path.name}, line {line.number}, column idx: "
                    f"{line.cells['idx'].text!r} is {fault}. "
                    "Correct it, empty it, or rename the column."
                )

    def _configured_recipe(self) -> Recipe | None:
        try:
            if self.config.template:
                return self.library.named(self.config.template)
            if self.config.command:
                return self.library.for_command(self.config.command)
        except RowError as error:
            raise InputError(f"{self.config_name}: {error}") from None
        if "command" in self.values.columns:
            return None
        raise InputError(
            f"{self.sheet.path.name} does not say what to run. Give it a `command` column, or set "
            f"`command` or `template` in {self.config_name}: "
            f"`{spell_command('init', self.sheet.path.name)}` writes one."
        )

    def _recipe_for(self, cells: dict[str, Cell]) -> Recipe | RowError:
        command = cells.get("command")
        if self._recipe and (command is None or "command" in self._recipe.reads):
            return self._recipe
        try:
            if command and "{{" in command.text:
                return self.library.for_command(command.text)
            return self.library.for_command("{{ command }}")
        except RowError as error:
            return error

    def _rows_of(
        self,
        lines: list[tuple[Line, dict[str, Cell], Recipe | RowError]],
        state: State | None,
    ) -> list[Row]:
        reads = {recipe: self.reads_of(recipe) for recipe in {recipe for _, _, recipe in lines}}
        described = [
            self._row(line, cells, self.values.scope(cells), recipe, reads[recipe])
            for line, cells, recipe in lines
        ]
        return self._numbered(described, state)

    def _row(
        self,
        line: Line,
        cells: dict[str, Cell],
        scope: Scope,
        recipe: Recipe | RowError,
        reads: frozenset[str],
    ) -> Row:
        try:
            inputs = self.fingerprints.inputs(reads, scope, cells)
        except Exception as error:  # A formula can make any object, printable or not.
            inputs, recipe = {}, RowError(f"a value cannot be stored: {explain(error)}")
        if recipe is not self._recipe and "command" in cells:
            inputs["command"] = cells["command"].text
        return Row(0, line, cells, scope, inputs, self.fingerprints.of(inputs), recipe)

    def _branch(self, state: State | None) -> None:
        """Values may be made from the parent's, and then tell better which line is which row."""
        from orchestrator.rows.tree import grow

        alone = self.rows
        for _ in range(2):
            nodes, grown = grow(alone, self.values), {}
            for row in alone:
                node, reads = nodes[row.idx], self.reads_of(row.recipe)
                full = self._row(row.line, row.cells, node.scope, row.recipe, reads)
                recipe = node.fault or full.recipe
                grown[row.idx] = replace(full, idx=row.idx, parent=node.parent, recipe=recipe)
            self.rows, self.parents_first = list(grown.values()), [grown[idx] for idx in nodes]
            indexes = [row.idx for row in self._numbered(self.rows, state)]
            if indexes == list(grown):
                return
            alone = [replace(row, idx=idx) for row, idx in zip(alone, indexes, strict=True)]

    def _numbered(self, described: list[Row], state: State | None) -> list[Row]:
        candidates = [
            Candidate(typed_index(row.line), MatchKey(row.fingerprint, row.inputs))
            for row in described
        ]
        indexes = identify(candidates, self._stored_keys(state), state.next_idx if state else 0)
        return [replace(row, idx=idx) for row, idx in zip(described, indexes, strict=True)]

    def _stored_keys(self, state: State | None) -> dict[int, list[MatchKey]]:
        if state is None:
            return {}
        known: dict[int, list[MatchKey]] = {}
        runs = ((run.idx, run.inputs) for run in state.trainings)
        for idx, inputs in (*state.unstarted.items(), *runs):
            known.setdefault(idx, []).append(MatchKey(self.fingerprints.of(inputs), inputs))
        return known


def typed_index(line: Line) -> int | None:
    cell = line.cells.get("idx")
    return int(cell.value) if cell and isinstance(cell.value, int) and cell.value >= 0 else None
