"""Rendering a row into its script and resources, with every fault that would stop it."""

from __future__ import annotations

import os
import re
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Undefined
from msgspec import Struct

from orchestrator.backends.slurm.options import directives, split_header
from orchestrator.backends.interface import backend_for
from orchestrator.config.budget import Budget, OverBudget
from orchestrator.config.expressions import Blank, Scope, why_undefined
from orchestrator.config.file import RESOURCE_NAMES, SHARED_CONFIG, config_path
from orchestrator.config.values import defined
from orchestrator.model.errors import RowError, explain, nearest, refusal
from orchestrator.model.script import Resources, Script, Target
from orchestrator.model.site import Site
from orchestrator.render import git, quoting
from orchestrator.render.resources import Requests
from orchestrator.render.templates import Recipe
from orchestrator.rows.plan import Plan, Row
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.render.containers import Container
    from orchestrator.render.snapshot import CodeSnapshot


class Surroundings:
    """The code is looked at only when a row is frozen, and then once."""

    def __init__(self, plan: Plan, paths: Paths, workdir: Path, outputs: set[Path]) -> None:
        self.workdir = workdir
        self._config, self._sheet = plan.config, plan.sheet.path
        self._paths, self._outputs = paths, outputs

    @cached_property
    def commit(self) -> str | None:
        return git.commit(self.workdir, self._sheet)

    @cached_property
    def snapshot(self) -> CodeSnapshot | None:
        if not self._config.snapshot:
            return None
        from orchestrator.render.snapshot import CodeSnapshot

        # The configs are frozen into the script, and an edit to one is no new code.
        left_out = self._outputs | {config_path(self._sheet), self._sheet.with_name(SHARED_CONFIG)}
        store, globs = self._paths.snapshots, self._config.snapshot_exclude
        return CodeSnapshot(self.workdir, store, left_out, globs)

    @cached_property
    def container(self) -> Container | None:
        if not self._config.container.is_used:
            return None
        from orchestrator.render.containers import Container

        shared = [self.snapshot.root if self.snapshot else self.workdir, self._paths.home]
        return Container(self._config.container, self.workdir, self._config.env, shared)


_OWN_IN_CONTAINER = (
    "your own script calls srun, so sweep cannot run it in a container. Start the container in "
    'the script, and remove [container] or set image = "" in it.'
)
_HAS_NUL = "its script holds a NUL character, which bash cannot run. Remove it."


class Frozen(Struct, frozen=True):
    script: Script | None  # There may be a script to look at in spite of faults.
    resources: Resources
    faults: list[str]


class Hooks:
    """`sweep` in a template: what it may know of the job, and what it may say about it."""

    def __init__(self, freezer: Freezer, resources: Resources, env: Scope, own: bool) -> None:
        self.name = freezer.name
        self.resources = resources
        self.env = env
        self.own = own
        self.snapshot = freezer.surroundings.snapshot
        container = freezer.surroundings.container
        self.container = container.entrance(resources.gpus) if container else None
        self.preamble = quoting.Raw()  # `_preamble`, rendered for this row.
        self._freezer = freezer
        self.faults: list[str] = []
        self.declared_target: Target | None = None

    def refuse(self, message: str) -> None:
        """Keep the row from being submitted. The message should name a value that would work."""
        self.faults.append(message)

    def needs_file(self, name: str, path: str) -> None:
        may_be_in_the_image = self.container and Path(str(path)).is_absolute()
        if not (may_be_in_the_image or self._freezer.exists(str(path))):
            self.refuse(f"{name}: there is no file {path}. Set {name} to the right path.")

    def target(self, steps: int, tracker: str | None = None, evaluated: bool = False) -> None:
        self.declared_target = Target(int(steps), tracker and str(tracker), bool(evaluated))


class Freezer:
    def __init__(self, plan: Plan, site: Site | None, surroundings: Surroundings) -> None:
        self.name = plan.sheet.path.stem
        self.surroundings = surroundings
        # Unlike Path.exists, this does not raise on a name that no file could have.
        self.exists = cache(lambda path: os.path.exists(surroundings.workdir / path))  # noqa: PTH110
        container = surroundings.container
        self._container_faults = container.faults(site) if container else []
        self._plan = plan
        self._budget = Budget()
        self._preambles: dict[tuple[object, ...], quoting.Raw] = {}
        self._beyond_limits = cache(lambda asked: backend_for(site).beyond_limits(asked, site) if site else [])
        self._requests = Requests(plan.config.slurm, site)
        self._cells_read = cache(self._find_cells_read)

    def freeze(self, row: Row, run_dir: str) -> Frozen:
        if isinstance(row.recipe, RowError):
            return Frozen(None, Resources(), [str(row.recipe)])
        scope = self._plan.values.placed(row.scope, row.cells, row.idx, run_dir)
        faults = self._cell_faults(row, row.recipe) + self._container_faults
        script, resources = None, Resources()
        try:
            asked = self._asked(row, scope)
            resources = self._requests.resolve(asked)
        except Exception as error:
            asked = {}
            faults.append(explain(error))
        env = {key: scope[name] for key, name in self._plan.values.env.items()}
        hooks = Hooks(self, resources, env, row.recipe.own)
        try:
            script = self._render(row.recipe, scope, hooks, faults)
            if row.recipe.own:
                resources = self._requests.resolve(asked, directives(script.text))
        except OverBudget as error:
            fault = f"its script cannot be made: {error}. Later rows were not checked."
            raise refusal(self._plan.sheet.path.name, {row.idx: [fault]}) from None
        except Exception as error:  # A template may raise anything, and that is its row's fault.
            faults.append(explain(error))
        faults += self._beyond_limits(resources)
        return Frozen(script, resources, [self._with_cure(fault, scope) for fault in faults])

    def _asked(self, row: Row, scope: Scope) -> dict[str, str]:
        """The resources that the row names, as text."""
        _check_time_cell(row)
        formulas = self._plan.values.formulas
        named = {
            name: scope[name] for name in RESOURCE_NAMES if name in row.cells or name in formulas
        }
        for value in named.values():
            if isinstance(value, Undefined):
                raise RowError(why_undefined(value))
        return {name: str(value) for name, value in named.items() if value is not None}

    def _render(self, recipe: Recipe, scope: Scope, hooks: Hooks, faults: list[str]) -> Script:
        context = scope | {"sweep": hooks}
        for name in ("gpus", "nodes", "gpus_per_node"):
            if name not in scope or isinstance(scope[name], Blank):
                context[name] = getattr(hooks.resources, name)
        if isinstance(scope.get("command"), str):
            context["command"] = quoting.Raw(scope["command"])
        if hooks.container and isinstance(scope["python"], quoting.OurPath):
            context["python"] = "python"  # The image's, and not the one that runs sweep.

        template = recipe.template  # Compiling a command cell is not charged to the budget.
        if isinstance(template, RowError):
            raise RowError(str(template))
        with self._budget:
            hooks.preamble = self._preamble(context, hooks)
            rendered = self._budget.keep(template.render(context))

        def name_of(text: str) -> str:
            return next((k for k, v in defined(scope).items() if str(v) == text), "the value")

        text, refused = quoting.resolve(rendered, recipe.own, name_of)
        if recipe.own:
            preamble, also_refused = quoting.resolve(hooks.preamble, False, name_of)
            header, body = split_header(text)
            text, refused = header + preamble + body, refused + also_refused + _not_bash(text)
            refused += [_OWN_IN_CONTAINER] * bool(hooks.container)
        faults += refused + hooks.faults + _ends_in_background(text)
        faults += [_HAS_NUL] * ("\0" in text and not refused)
        enter = str(hooks.container.words) if hooks.container else ""
        return Script(text, recipe.own, hooks.declared_target, enter, self.surroundings.commit)

    def _preamble(self, context: Scope, hooks: Hooks) -> quoting.Raw:
        """It is most of a short script, and the same for every row unless `setup` reads the row."""
        library = self._plan.library
        key = hooks.own, *map(quoting.word, hooks.env.values())
        if key not in self._preambles or library.named("_preamble").reads != {"sweep"}:
            self._preambles[key] = quoting.Raw(
                library.environment.get_template("_preamble").render(context)
            )
        return self._preambles[key]

    def _find_cells_read(self, recipe: Recipe) -> list[str]:
        values = self._plan.values
        names = values.reach([*self._plan.reads_of(recipe), *RESOURCE_NAMES])
        return sorted(filter(values.reads_cell, names))

    def _cell_faults(self, row: Row, recipe: Recipe) -> list[str]:
        return [
            f"column {name}: {cell.problem}"
            for name in self._cells_read(recipe)
            if (cell := row.cells.get(name)) and cell.problem
            # `| text` settles which number an ambiguous cell is, but does not mend #REF!.
            if cell.text[0] in "#=" or not self._is_read_as_text(name, recipe)
        ]

    def _is_read_as_text(self, name: str, recipe: Recipe) -> bool:
        definitions = (str(formula.definition) for formula in self._plan.values.formulas.values())
        as_text = re.compile(rf"\b{name}\s*\|\s*text\b")
        return any(map(as_text.search, [*recipe.sources.values(), *definitions]))

    def _with_cure(self, fault: str, scope: Scope) -> str:
        missing = re.search(r"'(\w+)' is undefined$", fault)
        if not missing:
            return fault
        known = frozenset(name for name in scope if "." not in name)
        return fault[: missing.start()] + _unknown_name(missing[1], known, self._plan.config_name)


@lru_cache
def _unknown_name(name: str, known: frozenset[str], config_name: str) -> str:
    return f"{name!r} is not a column, nor in [values] of {config_name}. " + nearest(
        name, known, "name"
    )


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
    afterthoughts = r"(?:[\s;]+(?:(?:echo|disown|#)[^;\n]*+|fi\b))*+\s*\Z"
    if "&" in script and re.search(rf"^[^#\n]*(?<![&\\])&{afterthoughts}", script, re.MULTILINE):
        return ["its last command ends in &, so the job would end at once. Remove the &."]
    return []
