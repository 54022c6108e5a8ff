"""A sheet's rows as they stand today: each line with its index, values and template."""

from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from msgspec.structs import replace

from orchestrator.config.expressions import Scope
from orchestrator.config.file import RESOURCE_NAMES, SHARED_CONFIG, Config, config_path, load_config
from orchestrator.model.errors import InputError, RowError, explain, nearest, spell_command
from orchestrator.model.secrets import masked_values
from orchestrator.model.state import State
from orchestrator.plan.fingerprint import Fingerprints
from orchestrator.plan.identity import Candidate, MatchKey, identify
from orchestrator.plan.settings import Settings
from orchestrator.plan.spellings import padded_among, spellings
from orchestrator.render.study import Row, Stage, Study, needs_of
from orchestrator.render.templates import Recipe
from orchestrator.sheet import Cell, Line, Sheet, read_sheet


class Plan(Study):
    """What the sheet and its config ask for. The stored state only supplies the rows' indexes."""

    def __init__(self, sheet: Sheet, config: Config, state: State | None) -> None:
        super().__init__(sheet, config)
        self._recipe = self._configured_recipe()
        recipes = [self._recipe_for(line.cells) for line in sheet.lines]
        self.reads = frozenset().union(*map(self.reads_of, {self._recipe, *recipes}))
        self.stages = self._stages()
        # A result column that a script reads becomes an input, and sweep stops writing to it.
        reads = self.reads.union(RESOURCE_NAMES, *(stage.reads for stage in self.stages.values()))
        self.inputs = self.values.reach(reads)
        ours = {"idx", *(set(state.columns.values()) - self.inputs if state else ())}
        self.columns = [name for name in self.values.columns if name not in ours]
        lines = [
            (line, cells, recipe)
            for line, recipe in zip(sheet.lines, recipes, strict=True)
            # Skip a line that has only results: the user cleared that row's own cells.
            if (cells := {k: v for k, v in line.cells.items() if k not in ours}) or not self.columns
        ]
        self.fingerprints = Fingerprints(self.values, self.reads, config.tuning)
        self.settings = Settings(self)
        self.rows = self._rows_of(lines, state)
        self.parents_first = self.rows
        if config.branch.is_used:
            self._branch(state)

    @classmethod
    def load(cls, sheet: Path, state: State | None) -> "Plan":
        config = load_config(sheet)
        return cls(read_sheet(sheet, config.tab, encoding=config.encoding), config, state)

    @cached_property
    def branches(self) -> dict[int, list[Row]]:
        """By the index of their parent."""
        found: dict[int, list[Row]] = {}
        for row in self.rows:
            if row.parent is not None:
                found.setdefault(row.parent, []).append(row)
        return found

    @cached_property
    def edited_at(self) -> float:
        """When the config or one of the user's templates was last saved."""
        folder, times = self.sheet.path.parent, [0.0]
        for name in (config_path(self.sheet.path).name, SHARED_CONFIG, *self.library.files):
            with suppress(OSError):
                times.append((folder / name).stat().st_mtime)
        return max(times)

    def _stages(self) -> dict[str, Stage]:
        """By name, each after those that it needs."""
        needs = {name: needs_of(table) for name, table in self.config.after.items()}
        for name, needed in needs.items():
            for unknown in set(needed) - needs.keys():
                cure = nearest(unknown, needs.keys() - {name}, "stage")
                raise InputError(
                    f"{self.config_name}: [after.{name}] needs {unknown!r}, which is no stage. "
                    f"{cure} Without `needs`, it follows the training."
                )
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            circle = " → ".join(error.args[1])
            raise InputError(
                f"{self.config_name}: these stages need each other: {circle}."
            ) from None
        stages: dict[str, Stage] = {}
        for name in order:
            stages[name] = Stage(name, self, stages)
        return stages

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
        inputs = masked_values(inputs)
        return Row(0, line, cells, scope, inputs, self.fingerprints.of(inputs), recipe)

    def _branch(self, state: State | None) -> None:
        """Values may be made from the parent's, and then tell better which line is which row."""
        from orchestrator.plan.tree import grow

        alone = self.rows
        for _ in range(2):
            places, grown = grow(alone, self.values), {}
            for row in alone:
                place, reads = places[row.idx], self.reads_of(row.recipe)
                full = self._row(row.line, row.cells, place.scope, row.recipe, reads)
                recipe = place.fault or full.recipe
                grown[row.idx] = replace(full, idx=row.idx, parent=place.parent, recipe=recipe)
            self.rows, self.parents_first = list(grown.values()), [grown[idx] for idx in places]
            indexes = [row.idx for row in self._numbered(self.rows, state)]
            if indexes == list(grown):
                return
            alone = [replace(row, idx=idx) for row, idx in zip(alone, indexes, strict=True)]

    def _numbered(self, described: list[Row], state: State | None) -> list[Row]:
        indexes = state and _indexes_if_unedited(described, state)
        if not indexes:
            lines = [Candidate(typed_index(row.line), _key_of(row)) for row in described]
            indexes = identify(lines, self._stored_keys(state), state.next_idx if state else 0)
        return [replace(row, idx=idx) for row, idx in zip(described, indexes, strict=True)]

    def _stored_keys(self, state: State | None) -> dict[int, list[MatchKey]]:
        if state is None:
            return {}
        known: dict[int, list[MatchKey]] = {}
        unstarted = ((idx, inputs, None) for idx, inputs in state.unstarted.items())
        runs = ((run.idx, run.inputs, run.settings) for run in state.trainings)
        for idx, inputs, settings in (*unstarted, *runs):
            key = MatchKey(self.fingerprints.of(inputs), inputs | padded_among(settings))
            known.setdefault(idx, []).append(key)
        return known


def _indexes_if_unedited(rows: list[Row], state: State) -> list[int] | None:
    """The usual case needs no search: each line has its own index, and that row's latest inputs."""
    latest = state.unstarted | {run.idx: run.inputs for run in state.trainings}
    indexes = []
    for row in rows:
        if (idx := typed_index(row.line)) is None or latest.pop(idx, None) != row.inputs:
            return None
        indexes.append(idx)
    return indexes


def _key_of(row: Row) -> MatchKey:
    padded = padded_among(spellings(row.fingerprint, row.scope))
    return MatchKey(row.fingerprint, row.inputs | padded)


def typed_index(line: Line) -> int | None:
    cell = line.cells.get("idx")
    return int(cell.value) if cell and isinstance(cell.value, int) and cell.value >= 0 else None
