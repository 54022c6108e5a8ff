"""Rendering a row into its script and resources, with every fault that would stop it."""

import re
from functools import lru_cache
from pathlib import Path

from jinja2 import Undefined
from msgspec import Struct

from orchestrator.plan import shell
from orchestrator.plan.config import RESOURCE_NAMES
from orchestrator.plan.expressions import EVALUATION_ERRORS, Blank, Scope, why_undefined
from orchestrator.plan.faults import RowError, nearest
from orchestrator.plan.limits import beyond_limits
from orchestrator.plan.resources import Requests
from orchestrator.plan.rows import Plan, Row
from orchestrator.plan.sbatch import directives, split_header
from orchestrator.plan.templates import Recipe
from orchestrator.plan.values import defined
from orchestrator.records.script import Resources, Script, Target
from orchestrator.records.site import Site


class Frozen(Struct, frozen=True):
    script: Script | None  # There may be a script to look at in spite of faults.
    resources: Resources
    faults: list[str]


class Hooks:
    """`sweep` in a template: what it may know of the job, and what it may say about it."""

    def __init__(self, freezer: "Freezer", resources: Resources, env: Scope, own: bool) -> None:
        self.name = freezer.name
        self.resources = resources
        self.env = env
        self.own = own
        self._freezer = freezer
        self.faults: list[str] = []
        self.declared_target: Target | None = None

    def refuse(self, message: str) -> None:
        """Keep the row from being submitted. The message should name a value that would work."""
        self.faults.append(message)

    def needs_file(self, name: str, path: str) -> None:
        if not self._freezer.exists(str(path)):
            self.refuse(f"{name}: there is no file {path}. Set {name} to the right path.")

    def target(self, steps: int, tracker: str | None = None, evaluated: bool = False) -> None:
        self.declared_target = Target(int(steps), tracker and str(tracker), bool(evaluated))


class Freezer:
    def __init__(self, plan: Plan, site: Site | None, workdir: Path) -> None:
        self.name = plan.sheet.path.stem
        self.exists = lru_cache(maxsize=None)(lambda path: (workdir / path).exists())
        self._plan, self._site = plan, site
        self._requests = Requests(plan.config.slurm, site)
        self._cells_read = lru_cache(maxsize=None)(self._find_cells_read)

    def freeze(self, row: Row, run_dir: Path) -> Frozen:
        if isinstance(row.recipe, RowError):
            return Frozen(None, Resources(), [str(row.recipe)])
        scope = self._plan.values.scope(row.cells, idx=row.idx, run_dir=shell.OurPath(run_dir))
        faults = self._cell_faults(row, row.recipe)
        script, resources = None, Resources()
        try:
            asked = self._asked(row, scope)
            resources = self._requests.resolve(asked)
        except RowError as error:
            asked = {}
            faults.append(str(error))
        try:
            script = self._render(row.recipe, scope, resources, faults)
            if row.recipe.own:
                resources = self._requests.resolve(asked, directives(script.text))
        except EVALUATION_ERRORS as error:
            faults.append(str(error))
        if self._site:
            faults += beyond_limits(resources, self._site)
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

    def _render(
        self, recipe: Recipe, scope: Scope, resources: Resources, faults: list[str]
    ) -> Script:
        env = {key: scope[name] for key, name in self._plan.values.env.items()}
        hooks = Hooks(self, resources, env, recipe.own)
        context = scope | {"sweep": hooks}
        for name in ("gpus", "nodes", "gpus_per_node"):
            if isinstance(scope.get(name, Blank()), Blank):
                context[name] = getattr(resources, name)
        if isinstance(scope.get("command"), str):
            context["command"] = shell.Raw(scope["command"])

        def name_of(text: str) -> str:
            return next((k for k, v in defined(scope).items() if str(v) == text), "the value")

        text, refused = shell.resolve(recipe.template.render(context), recipe.own, name_of)
        if recipe.own:
            ours = self._plan.library.named("_preamble").template.render(context)
            preamble, also_refused = shell.resolve(ours, False, name_of)
            header, body = split_header(text)
            text, refused = header + preamble + body, refused + also_refused + _not_bash(text)
        faults += refused + hooks.faults
        return Script(text, recipe.own, hooks.declared_target)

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
