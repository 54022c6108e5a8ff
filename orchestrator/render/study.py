"""What scripts are rendered from: a sheet's rows, and the config's values, templates and stages."""

from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import asdict, replace

from orchestrator.config.expressions import Formula, Scope
from orchestrator.config.file import Config, StageTable, config_path
from orchestrator.config.values import Values
from orchestrator.model.errors import InputError, RowError
from orchestrator.model.state import Inputs
from orchestrator.render.templates import Recipe, TemplateLibrary
from orchestrator.sheet import Cell, Line, Sheet

_BRANCH_NAMES = ["branch.parent", "branch.step", "branch.cooldown"]


class Row(Struct, frozen=True):
    idx: int
    line: Line
    cells: dict[str, Cell]  # Without the idx and result columns that sweep writes.
    scope: Scope
    inputs: Inputs
    fingerprint: frozenset[tuple[str, str]]
    recipe: Recipe | RowError
    parent: int | None = None  # The index of the row that it branches from.


class Study:
    """A sheet with its config. `plan.rows.Plan` fills in the columns and the rows."""

    columns: list[str]  # The user's own, without those that sweep writes.
    rows: list[Row]

    def __init__(self, sheet: Sheet, config: Config) -> None:
        self.sheet, self.config = sheet, config
        self.config_name = config_path(sheet.path).name
        names = [column.name for column in sheet.columns if column.name not in ("", "idx")]
        self.values = Values(config, dict.fromkeys(names), self.config_name)
        self.library = TemplateLibrary(config, sheet.path.parent)

    def reads_of(self, recipe: Recipe | RowError | None) -> frozenset[str]:
        if not isinstance(recipe, Recipe):
            return frozenset()
        given = [*self.values.env.values()]
        if self.config.branch.is_used:
            given += _BRANCH_NAMES
        if recipe.own and self.config.script_args:
            given.append("script_args")
        return recipe.reads.union(given) if given else recipe.reads


class Stage:
    """A table of `[after]`."""

    def __init__(self, name: str, study: Study, before: dict[str, "Stage"]) -> None:
        """`before` holds the stages that were made earlier, among them all that this one needs."""
        table = study.config.after[name]
        self.name, self.table, self.needs = name, table, needs_of(table)
        self.place = f"{study.config_name}: [after.{name}]"
        self.follows: set[str] = set(self.needs).union(*(before[n].follows for n in self.needs))
        self.config = _config_of(table, study.config)
        self.library = TemplateLibrary(self.config, study.sheet.path.parent)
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


def needs_of(table: StageTable) -> tuple[str, ...]:
    return (table.needs,) if isinstance(table.needs, str) else table.needs


def _config_of(table: StageTable, config: Config) -> Config:
    """A stage runs the sweep's `setup` before its own, and takes no signal but SIGTERM."""
    return replace(
        config,
        setup=config.setup + table.setup,
        container=table.container or config.container,
        retry=replace(config.retry, signal=None),
    )
