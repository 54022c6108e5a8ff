"""Jinja as sweep uses it for derived values and `--where`: sandboxed and strict."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jinja2 import StrictUndefined, Undefined, meta, nodes
from jinja2.exceptions import TemplateRuntimeError, UndefinedError
from jinja2.filters import do_default, do_float, do_int

from orchestrator.config import conditions, spelling
from orchestrator.config.limits import TemplateBudget, charged
from orchestrator.config.sandbox import Function, Rewrite, Sandbox
from orchestrator.gpt import gpt_flops, gpt_params
from orchestrator.model.errors import InputError, RowError, explain, nearest
from orchestrator.sheet.values import Boolean, as_boolean

Scope = dict[str, Any]
"""The names that a template sees for one row."""

# The dashes of `{{- x -}}` only control the space around it, and are no minus signs.
_SOLE_EXPRESSION = re.compile(r"\s*\{\{(?:-\s)?((?:(?!\}\}|\{\{).)*?)-?\}\}\s*", re.DOTALL)
_JSON_TEXT_OR_SHORT_FLOAT = r'("(?:[^"\\]|\\.)*")|(?<![\d.])(\d)e'


class Blank(StrictUndefined):
    """An empty cell: false in a test, replaced by `| default`, and an error anywhere else."""

    __slots__ = ()
    __bool__ = Undefined.__bool__  # type: ignore[assignment]
    __eq__ = Undefined.__eq__  # type: ignore[assignment]
    __ne__ = Undefined.__ne__  # type: ignore[assignment]
    __hash__ = Undefined.__hash__  # type: ignore[assignment]


class Failed(StrictUndefined):
    """What a formula gives that met an error. Unlike an empty cell, no `| default` replaces it."""

    __slots__ = ()


def _default(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value if isinstance(value, Failed) else do_default(value, *args, **kwargs)


def _is_defined(value: Any) -> bool:
    return isinstance(value, Failed) or not isinstance(value, Undefined)


class SweepPath(str):
    """A path that sweep supplies, such as `run_dir`. Unlike a cell, it may stand between quotes."""


def plain(value: Any) -> Any:
    """Whole numbers become integers, since trainers refuse `100.0`."""
    return int(value) if type(value) is float and value.is_integer() else value


def why_undefined(value: Undefined) -> str:
    """The message of the error that using the value raises."""
    try:
        value[0]
    except TemplateRuntimeError as error:
        return str(error)
    raise AssertionError("Jinja let an undefined value be used")


def required(value: Any) -> Any:
    """The value, unless it is undefined. Then RowError says why."""
    if isinstance(value, Undefined):
        raise RowError(why_undefined(value))
    return value


def _as_yaml(value: Any) -> str | Undefined:
    """The filter `| yaml`. PyYAML takes 1e-05 for text, so that is written 1.0e-05."""
    if isinstance(value, Undefined):
        return value
    if isinstance(value, list | tuple):
        return "[" + ", ".join(str(_as_yaml(item)) for item in value) + "]"
    if ambiguity := spelling.ambiguity_of(value):
        # The result stays ambiguous, so that a script which prints it is refused.
        text: str = spelling.paired(str(value), _as_yaml(spelling.compared(value)), ambiguity)
        return text
    is_bare = isinstance(value, str) and re.fullmatch(r"[A-Za-z_/][\w./-]*", value)
    if is_bare:
        return str(value)
    text = str(value) if isinstance(value, float) else _as_json(value, ensure_ascii=False)
    return re.sub(_JSON_TEXT_OR_SHORT_FLOAT, lambda found: found[1] or f"{found[2]}.0e", text)


def _as_json(value: Any, **options: Any) -> str:
    """The cell FALSE is written as false, since the text "FALSE" would be true to a trainer."""

    def leaf(item: Any) -> Any:
        is_switch = isinstance(item, Boolean) and item.lower() in ("true", "false")
        return bool(item) if is_switch else spelling.checked(item)

    return json.dumps(spelling.map_leaves(leaf, value), **options)


def new_environment(
    filters: Mapping[str, Function] = {}, rewrites: Sequence[Rewrite] = (), **options: Any
) -> Sandbox:
    ours: dict[str, Function] = {
        "text": spelling.as_typed,
        "switch": spelling.as_stated_switch,
        "yaml": _as_yaml,
        "default": _default,
        "d": _default,
        "int": spelling.strict_conversion(do_int),
        "float": spelling.strict_conversion(do_float),
        spelling.IN_A_NAME: spelling.in_a_name,
        conditions.AS_A_SWITCH: conditions.as_a_switch,
    }
    marks = [spelling.mark_literal_digits, spelling.mark_names, conditions.mark_switches]
    environment = Sandbox(filters={**ours, **filters}, rewrites=[*marks, *rewrites], **options)
    environment.tests.update(true=spelling.is_true, false=spelling.is_false)
    environment.tests.update(defined=_is_defined, undefined=lambda value: not _is_defined(value))
    environment.policies["json.dumps_function"] = _as_json
    functions = (gpt_params, gpt_flops, math.ceil, math.floor, math.sqrt, math.log)
    environment.globals.update({function.__name__: function for function in functions})
    return environment


def names_read(tree: nodes.Template) -> set[str]:
    """The variables that a template reads. Functions count, since `log` may also be a column."""
    assert tree.environment
    names = {node.name for node in tree.find_all(nodes.Name)}
    return meta.find_undeclared_variables(tree) | names & tree.environment.globals.keys()


_VALUES = new_environment(finalize=plain)


class Formula:
    """A value from the config: a constant, a template, or a list or table that holds some."""

    def __init__(self, definition: Any, place: str) -> None:
        self.definition = definition
        self.reads: set[str] = set()
        self.reads_as_text: set[str] = set()
        try:
            self.evaluate = self._compile(definition)
        except Exception as error:
            quoted = f" {definition[:200]!r}" if isinstance(definition, str) else " it"
            raise InputError(f"{place}: cannot read{quoted}: {explain(error)}") from None

    @property
    def alias(self) -> str | None:
        """The name that the formula only repeats: `num_gpu` for `{{ num_gpu }}`."""
        found = re.fullmatch(r"\s*\{\{\s*(\w+)\s*(?:\|\s*int\s*)?\}\}\s*", str(self.definition))
        return found[1] if found else None

    def _compile(self, definition: Any) -> Callable[[Scope], Any]:
        if isinstance(definition, list):
            items = [self._compile(item) for item in definition]
            return lambda scope: charged([item(scope) for item in items])
        if isinstance(definition, dict):
            table = {key: self._compile(item) for key, item in definition.items()}
            return lambda scope: charged({key: item(scope) for key, item in table.items()})
        if definition == "":
            return lambda _: spelling.EmptyText()
        if not isinstance(definition, str) or not re.search(r"\{[{%]", definition):
            return lambda _: plain(definition)
        reads = names_read(tree := _VALUES.parse(definition))
        self.reads |= reads
        self.reads_as_text |= spelling.names_read_as_text(tree)
        if sole := _SOLE_EXPRESSION.fullmatch(definition):
            if (name := sole[1].strip()) in reads:  # A bare `{{ name }}` needs no Jinja.
                return lambda scope: scope[name] if name in scope else StrictUndefined(name=name)
            expression = _VALUES.compile_expression(sole[1], undefined_to_none=False)
            return _in_both_forms(lambda scope: _result(expression(scope)), reads)
        return _in_both_forms(_VALUES.from_string(definition).render, reads)


def _in_both_forms(evaluate: Callable[[Scope], Any], reads: set[str]) -> Callable[[Scope], Any]:
    """A formula that reads `1.10` is evaluated again for `1.1`, the form that rows compare in."""

    def both(scope: Scope) -> Any:
        value, usual = evaluate(scope), {}
        for name in reads:
            if (other := spelling.compared(read := scope.get(name))) is not read:
                usual[name] = other
        if not usual or not isinstance(value, str | list | dict):
            return value
        try:
            ambiguities = (
                ambiguity
                for name in sorted(usual)
                if (ambiguity := spelling.ambiguity_of(scope[name]))
                # A formula that reads the cell with `| text` gives the same for both forms.
                if evaluate(scope | {name: usual[name]}) != value
            )
            return spelling.paired(value, evaluate(scope | usual), next(ambiguities, None))
        except (TemplateRuntimeError, LookupError, ValueError):  # Only the typed form has a result.
            return value

    return both


def _result(value: Any) -> Any:
    """Jinja gives a plain Undefined for `x if y` when y is false, which means "no value"."""
    return None if type(value) is Undefined else plain(value)


def where(expression: str, names: Collection[str]) -> Callable[[Mapping[str, object]], bool]:
    """The test of `--where`. A row that lacks a value which the test needs does not pass."""
    try:
        read = names_read(_VALUES.parse("{{ " + expression + " }}"))
        test = _VALUES.compile_expression(expression, undefined_to_none=False)
    except Exception as error:
        raise InputError(
            f"--where {expression!r}: {explain(error)}. "
            "Write it like \"gpus <= 8 and opt == 'adam'\"."
        ) from None
    if unknown := sorted(read - set(names) - _VALUES.globals.keys()):
        cure = nearest(unknown[0], names, "name")
        raise InputError(f"--where: there is no {unknown[0]!r}. {cure} Put text in quotes.")
    blanks = {name: Blank(name=name) for name in read if name in names}
    budget = TemplateBudget()

    def passes(row: Mapping[str, object]) -> bool:
        try:
            with budget:
                values = {k: as_boolean(row[k]) for k in read if row.get(k) is not None}
                return bool(test(blanks | values))
        except UndefinedError:
            return False
        except Exception as error:
            given = ", ".join(f"{name} is {row[name]!r}" for name in sorted(read & row.keys()))
            place = f", where {given}" if given else ""
            raise InputError(f"--where {expression!r}: {explain(error)}{place}.") from None

    return passes
