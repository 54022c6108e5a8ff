"""Refusing what is wrong with a sheet or a config as a whole."""

import os
import re
from collections import Counter
from pathlib import Path

from orchestrator.config.file import RESOURCE_NAMES
from orchestrator.model.errors import InputError, nearest
from orchestrator.plan.fingerprint import tuning_key
from orchestrator.plan.rows import Plan, typed_index
from orchestrator.render.templates import Recipe
from orchestrator.sheet import column_name

_RESERVED = {"run_dir", "sweep", "self", "none", "true", "false"}


def check(plan: Plan, *, first_submit: bool) -> None:
    if not plan.rows:
        raise InputError(f"{plan.sheet.path.name} has no rows under its header.")
    if plan.config.args and "args" not in plan.reads:
        raise InputError(
            f"{plan.config_name}: [args] is unused. Put {{{{ args | flags }}}} in `command`."
        )
    if plan.config.script_args and "script_args" not in plan.reads:
        raise InputError(
            f"{plan.config_name}: script_args is for your own script, named by `template`. "
            "Put these arguments in `command` or [args]."
        )
    names = {
        *plan.columns,
        *plan.config.values,
        *plan.config.args,
        *plan.config.env,
        *plan.reads,
        *RESOURCE_NAMES,
    }
    known = set(map(column_name, names))
    for name in plan.config.tuning:
        if tuning_key(name) not in known:
            cure = nearest(name, known, "name")
            raise InputError(f"{plan.config_name}: tuning has an unknown {name!r}. {cure}")
    for name in plan.config.labels:
        if column_name(name) not in plan.values.columns:
            cure = nearest(name, plan.columns, "column")
            raise InputError(f"{plan.config_name}: labels has an unknown column {name!r}. {cure}")
    _check_halved(plan)
    _check_run_root(plan)
    _check_braces(plan)
    _check_shadowed_columns(plan)
    _check_indexes(plan, first_submit)


def _check_halved(plan: Plan) -> None:
    name = plan.values.halved
    if name is None:
        return
    place, bare = f"{plan.config_name}: halve_on_oom", name.removeprefix("args.")
    if name not in plan.values.reach(plan.reads):
        cure = nearest(bare, plan.columns, "column")
        raise InputError(f"{place} names {bare!r}, which the script does not read. {cure}")
    if tuning_key(name) not in map(tuning_key, plan.config.tuning):
        raise InputError(
            f"{place} may change only a value that leaves the result as it is. "
            f'If {bare} is one, add tuning = ["{bare}"].'
        )


def _check_run_root(plan: Plan) -> None:
    try:
        Path(os.path.expandvars(plan.config.run_root)).expanduser().stat()
    except (FileNotFoundError, PermissionError):
        return  # Accepting the rows creates the folder, and reports a failure to do so.
    except (OSError, RuntimeError) as error:
        why = getattr(error, "strerror", "There is no such user")
        raise InputError(f"{plan.config_name}: run_root cannot be a folder. {why}.") from None


def _check_braces(plan: Plan) -> None:
    """Refuse `{lr}` for `{{ lr }}`, with which every row would run the same command."""
    command = plan.config.command or ""
    for name in re.findall(r"(?<!\$)\{(\w+)\}", "" if "{{" in command else command):
        if name in plan.columns:
            raise InputError(
                f"{plan.config_name}: in `command`, write {{{{ {name} }}}} for {{{name}}}."
            )


def _check_shadowed_columns(plan: Plan) -> None:
    """Refuse a template that reads a column with a reserved name, such as `run_dir`."""
    shadowed = _RESERVED & {name for row in plan.rows for name in row.cells}
    if not shadowed:
        return
    recipes = {row.recipe for row in plan.rows if isinstance(row.recipe, Recipe)}
    texts = [source for recipe in recipes for source in recipe.sources.values()]
    texts += [str(formula.definition) for formula in plan.values.formulas.values()]
    for name in sorted(shadowed):
        if re.search(rf"\{{\{{-?\s*{name}(?![\w.])", "\n".join(texts)):
            raise InputError(
                f"{plan.sheet.path.name}, column {name}: in a template, {name} has a meaning "
                "of its own. Rename the column."
            )


def _check_indexes(plan: Plan, first_submit: bool) -> None:
    lines = [row.line for row in plan.rows if "idx" in row.line.cells]
    uses = Counter(map(typed_index, lines))
    for line in lines:
        idx = typed_index(line)
        if idx is None or (first_submit and uses[idx] > 1):
            fault = "not a whole number, 0 or more" if idx is None else "in more than one row"
            raise InputError(
                f"{plan.sheet.path.name}, line {line.number}, column idx: "
                f"{line.cells['idx'].text!r} is {fault}. "
                "Correct it, empty it, or rename the column."
            )
