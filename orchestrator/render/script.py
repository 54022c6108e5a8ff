"""Rendering a row into its script and resources, with every fault that would stop it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.backends.choice import scheduler_for
from orchestrator.config.expressions import Blank, Scope, SweepPath, required
from orchestrator.config.file import RESOURCE_NAMES, Config
from orchestrator.config.limits import OverBudget, TemplateBudget
from orchestrator.config.parents import filled
from orchestrator.config.values import defined
from orchestrator.model.errors import RowError, explain, nearest, refusal
from orchestrator.model.named_paths import named_paths
from orchestrator.model.script import BranchPoint, Request, Saves, Script, Target, split_header
from orchestrator.model.site import Site
from orchestrator.render import quoting
from orchestrator.render.templates import Recipe
from orchestrator.sheet import Spelling
from orchestrator.store.git import repository
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.frameworks.args import Args
    from orchestrator.frameworks.huggingface.output_dirs import OutputDir, OutputDirs
    from orchestrator.render.branches import Branching
    from orchestrator.render.containers import Container
    from orchestrator.render.study import Row, Study


_OWN_IN_CONTAINER = (
    "your own script calls srun, so sweep cannot run it in a container. Start the container in "
    'the script, and remove [container] or set image = "" in it.'
)
_SIGNAL_IN_PYXIS = "under Pyxis only SIGTERM reaches the trainer safely. Remove the signal."
_HAS_NUL = "its script holds a NUL character, which bash cannot run. Remove it."
# The shell sets these to the previous folder and the last command, which no job reads.
_SHELL_HISTORY = ("OLDPWD", "_")


class Folders(Struct, frozen=True):
    workdir: Path
    runs: Path  # The folder that holds this sweep's run folders.
    logs: Path
    scratch: Path | None = None  # The folder in which `sweep debug` writes.


class RenderedRow(Struct, frozen=True):
    script: Script | None  # A row with faults may still have one, for `show --script`.
    resources: Request
    faults: list[str]
    branch: BranchPoint | None = None


class TemplateApi:
    """The `sweep` object in a template: facts about the job, and checks that a template can add.

    Users' templates use these attributes and methods, so their names must not change.
    """

    def __init__(self, renderer: Renderer, resources: Request, env: Scope, own: bool) -> None:
        self.name = renderer.name
        self.resources = resources
        self.env = env
        self.own = own  # Whether the template is the user's own sbatch script.
        self.container = renderer.container.launch(resources.gpus) if renderer.container else None
        self.preamble = quoting.Raw()  # The `_preamble` template, rendered for this row.
        self.faults: list[str] = []
        self.declared_target: Target | None = None
        self.declared_saves: Saves | None = None
        self.branch: Branching | None = None  # None without a [branch] table.
        self._exists, self.workdir = renderer.exists, renderer.workdir
        self._renderer = renderer

    def refuse(self, message: str) -> None:
        """Keep the row from being submitted. The message should name a value that would work."""
        self.faults.append(message)

    def needs_file(self, name: str, path: str) -> None:
        may_be_in_the_image = self.container and Path(str(path)).is_absolute()
        if not (may_be_in_the_image or self._exists(str(path))):
            self.refuse(f"{name}: there is no file {path}. Set {name} to the right path.")

    def output_dir(self, args: Args, run_dir: str) -> OutputDir:
        """Where Hugging Face's Trainer is to save."""
        output = self._renderer.output_dirs.of(args, run_dir)
        if output.fault and output.fault not in self.faults:
            self.refuse(output.fault)
        return output

    def target(self, steps: int, tracker: str | None = None, evaluated: bool = False) -> None:
        self.declared_target = Target(int(steps), tracker and str(tracker), bool(evaluated))

    def saves(
        self,
        every: int | None = None,
        steps: int | None = None,
        folder: str | None = None,
        cooled: bool = False,
        facts: Mapping[str, object] = {},
    ) -> None:
        """Tell what the row's branches need to know. They read it as `sweep.branch.parent`."""
        told = {str(name): str(fact) for name, fact in facts.items() if fact is not None}
        folder = folder and str(self.workdir / str(folder))
        self.declared_saves = Saves(
            folder or None, every and int(every), steps and int(steps), bool(cooled), told
        )


class Renderer:
    """Renders the rows of one sheet. What they share, such as the preamble, is worked out once."""

    def __init__(
        self, study: Study, site: Site, paths: Paths, folders: Folders, config: Config
    ) -> None:
        """`config` is the study's, except for a stage, which has its own."""
        self.name, self.workdir = study.sheet.path.stem, folders.workdir
        self._study, self._paths, self._folders, self._config = study, paths, folders, config
        self._library = study.library
        workdir = folders.workdir
        # Unlike Path.exists, os.path.exists does not raise on a name that is too long for a file.
        self.exists = cache(lambda path: os.path.exists(workdir / path))  # noqa: PTH110
        scheduler, used = scheduler_for(site), [paths.home, workdir, folders.runs, folders.logs]
        self._common_faults = self.container.faults() if self.container else []
        self._common_faults += scheduler.folder_faults(config, used)
        self._budget = TemplateBudget()
        self._preambles: dict[bool, str] = {}  # By whether the script is the user's own.
        self._requests = scheduler.requests(site, config, config.retry.signal)
        self._cells_read = cache(self._find_cells_read)

    @cached_property
    def project(self) -> Path:
        return repository(self.workdir) or self.workdir

    @cached_property
    def output_dirs(self) -> OutputDirs:
        from orchestrator.frameworks.huggingface.output_dirs import OutputDirs

        args = (row.scope.get("args") for row in self._study.rows)
        return OutputDirs(args, self.workdir, quoting.Raw)

    @cached_property
    def container(self) -> Container | None:
        config = self._config
        if not config.container.is_used:
            return None
        from orchestrator.render.containers import Container

        mounted = [self.project, self._paths.home, *filter(None, [self._folders.scratch])]
        if config.after or config.branch.is_used:  # Such jobs read the folders of other runs.
            mounted += [self._folders.runs, self._folders.runs.resolve()]
        return Container(config.container, self.workdir, config.env, mounted)

    def render(
        self,
        row: Row,
        run_dir: str,
        branch: Branching | None = None,
        halved: Mapping[str, int] = {},
    ) -> RenderedRow:
        """Raises RowError if the row has no template, or a value of `[branch]` is wrong."""
        if isinstance(row.recipe, RowError):
            raise RowError(str(row.recipe))
        place: Scope = {"idx": row.idx, "run_dir": SweepPath(run_dir), **halved}
        if branch is None:
            scope = self._study.values.placed(row.scope, row.cells, place)
            return self._render(row, row.recipe, scope)
        scope = branch.placed(
            place, self._paths.stored(self._folders.scratch or self._folders.runs)
        )
        rendered = self._render(row, row.recipe, scope, branch)
        if rendered.script is None:
            return rendered
        script = branch.described(rendered.script)
        faults = [*branch.faults(script), *rendered.faults]
        return RenderedRow(script, rendered.resources, faults, branch.point(script, run_dir))

    def _render(
        self, row: Row, recipe: Recipe, scope: Scope, branch: Branching | None = None
    ) -> RenderedRow:
        faults = self._cell_faults(row, recipe) + self._common_faults
        script, resources = None, Request()
        try:
            asked = self._requested(row, scope)
            resources = self._requests.resolve(asked)
        except Exception as error:
            asked = {}
            faults.append(explain(error))
        api = TemplateApi(self, resources, self._variables(scope), recipe.own)
        api.branch = branch
        try:
            script = self._script(recipe, scope, api, faults)
            resources = self._requests.resolve(asked, script)
        except OverBudget as error:
            fault = f"its script cannot be made: {error}. Later rows were not checked."
            raise refusal(self._study.sheet.path.name, {row.idx: [fault]}) from None
        except Exception as error:  # A template may raise anything, and that is its row's fault.
            faults.append(explain(error))
        faults += self._requests.faults(resources)
        return RenderedRow(
            script, resources, [self._explain_undefined(fault, scope) for fault in faults]
        )

    def _variables(self, scope: Scope) -> Scope:
        return {key: scope[name] for key, name in self._study.values.env.items()}

    def _requested(self, row: Row, scope: Scope) -> dict[str, str]:
        """The resources that the row names, as text."""
        _check_time_cell(row)
        formulas = self._study.values.formulas
        return as_texts({k: scope[k] for k in RESOURCE_NAMES if k in row.cells or k in formulas})

    def _script(self, recipe: Recipe, scope: Scope, api: TemplateApi, faults: list[str]) -> Script:
        context, config = scope | {"sweep": api}, self._study.config
        for name in ("gpus", "nodes", "gpus_per_node"):
            if name not in scope or isinstance(scope[name], Blank):
                context[name] = getattr(api.resources, name)
        if isinstance(scope.get("command"), str):
            context["command"] = quoting.Raw(scope["command"])
        if api.container and isinstance(scope["python"], SweepPath):
            context["python"] = "python"  # The host's interpreter may not exist in the image.

        template = recipe.template  # Compiled here, so that it is not charged to the budget.
        if isinstance(template, RowError):
            raise RowError(str(template))
        with self._budget:
            api.preamble = self._preamble(context, api)
            rendered = self._budget.keep(template.render(context))

        def name_of(text: str) -> str:
            return next((k for k, v in defined(scope).items() if str(v) == text), "the value")

        text, refused = quoting.resolve(rendered, recipe.own, name_of)
        if recipe.own:
            arguments = _set_arguments(scope["script_args"]) if config.script_args else ""
            preamble, also_refused = quoting.resolve(api.preamble + arguments, False, name_of)
            header, body = split_header(text)
            text, refused = header + preamble + body, refused + also_refused + _not_bash(text)
            if api.container:
                refused.append(_OWN_IN_CONTAINER)
        faults += refused + api.faults + _ends_in_background(text)
        if "\0" in text and not refused:
            faults.append(_HAS_NUL)
        enter = str(api.container.words) if api.container else ""
        uses_pyxis = bool(api.container and api.container.pyxis)
        if uses_pyxis and (signal := api.resources.signal) and signal.name != "TERM":
            faults.append(_SIGNAL_IN_PYXIS)
        script = Script(
            text,
            recipe.own,
            api.declared_target,
            enter,
            template=recipe.file_name if recipe.own else "",
            saves=api.declared_saves,
            enters_by_step=uses_pyxis,
            paths=named_paths(f"{text}\n{enter}\n{self._inherited_paths}", self._links),
        )
        return with_configured_steps(script, scope)

    @cached_property
    def _links(self) -> frozenset[str]:
        """The links in the working folder, by which a script can name a checkpoint in one word."""
        with suppress(OSError), os.scandir(self.workdir) as entries:
            return frozenset(entry.name for entry in entries if entry.is_symlink())
        return frozenset()

    @cached_property
    def _inherited_paths(self) -> str:
        """The run folders that environment variables name, since a job inherits those."""
        variables = (value for name, value in os.environ.items() if name not in _SHELL_HISTORY)
        return " ".join(path for path in named_paths(" ".join(variables)) if "/idx_" in path)

    def _preamble(self, context: Scope, api: TemplateApi) -> quoting.Raw:
        """The preamble is most of a short script, so rows share it unless `setup` reads the row."""
        library = self._library
        if api.own not in self._preambles or library.setup_reads:
            self._preambles[api.own] = library.environment.get_template("_preamble").render(context)
        exports = "".join(
            f"export {name}={quoting.word(value)}\n" for name, value in api.env.items()
        )
        return quoting.Raw(self._preambles[api.own].replace("(exports)\n", exports, 1))

    def _find_cells_read(self, recipe: Recipe) -> list[str]:
        values = self._study.values
        names = values.reach([*self._study.reads_of(recipe), *RESOURCE_NAMES])
        return sorted(filter(values.reads_cell, names))

    def _cell_faults(self, row: Row, recipe: Recipe) -> list[str]:
        return [
            f"column {name}: {cell.problem}"
            for name in self._cells_read(recipe)
            if (cell := row.cells.get(name)) and cell.problem
            # `| text` makes an ambiguous number usable, but no other cell that has a problem.
            if cell.spelling is not Spelling.UNSURE or not self._is_read_as_text(name, recipe)
        ]

    def _is_read_as_text(self, name: str, recipe: Recipe) -> bool:
        definitions = (str(formula.definition) for formula in self._study.values.formulas.values())
        as_text = re.compile(rf"\b{name}\s*\|\s*text\b")
        return any(map(as_text.search, [*recipe.sources.values(), *definitions]))

    def _explain_undefined(self, fault: str, scope: Scope) -> str:
        missing = re.search(r"'(\w+)' is undefined$", fault)
        if not missing:
            return fault
        known = frozenset(name for name in scope if "." not in name)
        return fault[: missing.start()] + _unknown_name(missing[1], known, self._study.config_name)


def as_texts(resources: Scope) -> dict[str, str]:
    return {name: str(required(value)) for name, value in resources.items() if value is not None}


def with_configured_steps(script: Script, scope: Scope) -> Script:
    """Gives the script `first_step` and `last_step` of `[logs]`, where the row has them."""
    steps: dict[str, int] = {}
    for name in ("first_step", "last_step"):
        if (value := filled(scope.get(f"logs.{name}"))) is not None:
            if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
                raise RowError(f"{name} under [logs] is {value!r}. Use a number of steps.")
            steps[name] = int(value)
    first_step = steps.get("first_step", "default")
    return replace(script, first_step=first_step, configured_last_step=steps.get("last_step"))


@lru_cache
def _unknown_name(name: str, known: frozenset[str], config_name: str) -> str:
    return f"{name!r} is not a column, nor in [values] of {config_name}. " + nearest(
        name, known, "name"
    )


def _set_arguments(values: object) -> str:
    """The line that gives a script its `script_args`. An empty one keeps its place."""
    items = values if isinstance(values, list) else [values]
    return "set -- " + " ".join(quoting.word(item) or "''" for item in items) + "\n"


def _check_time_cell(row: Row) -> None:
    # To Slurm 20:00 is twenty minutes, to a spreadsheet twenty hours; and 0.5 may be half a day.
    if (time := row.cells.get("time")) and re.fullmatch(r"\d+[:.]\d+", str(time.value)):
        raise RowError(
            f"column time: {time.text} could be days, hours or minutes. Write 20:00:00 or 20h."
        )


def _not_bash(script: str) -> list[str]:
    shebang = script.partition("\n")[0]
    if shebang.startswith("#!") and not re.search(r"[/ ](ba)?sh\b", shebang):
        return [
            f"the script starts with {shebang}, but only bash can be run. Call it from `command`."
        ]
    return []


def _ends_in_background(script: str) -> list[str]:
    trailing_lines = r"(?:[\s;]+(?:(?:echo|disown|#)[^;\n]*+|fi\b))*+\s*\Z"
    if "&" in script and re.search(rf"^[^#\n]*(?<![&\\])&{trailing_lines}", script, re.MULTILINE):
        return ["its last command ends in &, so the job would end at once. Remove the &."]
    return []
