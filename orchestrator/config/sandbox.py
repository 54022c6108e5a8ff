"""Jinja's sandbox, which keeps a template from Python's insides, made to keep to a Budget too."""

import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Environment, StrictUndefined, nodes, pass_context
from jinja2.compiler import CodeGenerator, Frame
from jinja2.nodes import EvalContext
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter
from jinja2.visitor import NodeTransformer

from orchestrator.config.budget import (
    AMPLIFYING,
    active_budget,
    charged,
    check_call,
    check_operator,
    check_size,
)

Function = Callable[..., Any]

_CHARGE = "(charge)"  # A filter that no template can spell.
_SAFE: dict[tuple[type, str], bool] = {}


class _Charges(NodeTransformer):
    """Adds a charge to the steps for which Jinja's sandbox has no hook."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, _step())
                if isinstance(node.test, nodes.Expr):
                    node.test = _charge(node.test)
            case nodes.Include() | nodes.Import() | nodes.FromImport():
                return [_step(), node]
            case nodes.Concat() | nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _charge(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _charge(node)
        return node


def _charge(node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, _CHARGE, [], [], None, None, lineno=node.lineno)


def _step() -> nodes.Stmt:
    return nodes.ExprStmt(_charge(nodes.Const("", lineno=1)), lineno=1)


@pass_context  # Jinja does not call such a filter while it compiles.
def _charge_filter(_: Context, value: Any) -> Any:
    active_budget().spend(0)
    return charged(value)


class _ChargingGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        _Charges().visit(node).set_environment(self.environment)
        super().visit_Template(node, frame)


class _MeasuringFormatter(SandboxedFormatter):
    """Tries out a call of `str.format`, and stops before a field that is too wide."""

    size = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        check_size(sum(map(int, re.findall(r"\d+", format_spec))))
        text = super().format_field(value, format_spec)
        self.size += len(text)
        check_size(self.size)
        return text


class Sandbox(SandboxedEnvironment):
    """Its templates are rendered inside `with Budget():`."""

    code_generator_class = _ChargingGenerator
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(
        self,
        *,
        finalize: Function,
        filters: Mapping[str, Function],
        text_type: type[str] = str,
        **options: Any,
    ) -> None:
        """`text_type` is the type of what a template, a macro or `super()` returns."""
        super().__init__(
            undefined=StrictUndefined,
            finalize=lambda value: charged(finalize(value)),
            auto_reload=False,
            cache_size=-1,
            optimized=False,
            **options,
        )
        self._text_type = text_type
        self.filters = {name: _limited(name, f) for name, f in {**self.filters, **filters}.items()}
        self.filters[_CHARGE] = _charge_filter
        del self.globals["lipsum"]  # It makes any amount of text in one call.

    def concat(self, parts: Iterable[str]) -> str:
        parts = list(parts)
        size = sum(map(len, parts))
        active_budget().spend(size)
        check_size(size)
        return self._text_type("".join(parts))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        check_operator(operator, left, right)
        return charged(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, list | dict | set):  # `append` and its like keep their arguments.
            charged(args)
        elif isinstance(owner, str | bytes | int) and function.__name__ in AMPLIFYING:
            check_call(function.__name__, owner, [*args, *_named_arguments(kwargs)])
        active_budget().spend(0)
        return charged(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        formatted = super().wrap_str_format(value)
        if formatted is None:
            return None

        def measured(*args: Any, **kwargs: Any) -> str:
            fields = ((), *args) if value.__name__ == "format_map" else (args, kwargs)
            _MeasuringFormatter(self).vformat(value.__self__, *fields)
            return formatted(*args, **kwargs)

        return measured

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja would rewrite the traceback, which is slow, and which nobody sees."""
        raise

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """A plain dict. Copying Jinja's ChainMap would take most of the time of each render."""
        return {**self.globals, **(d or {})}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer turns on the type alone, and is slow to give."""
        key = type(obj), attr
        if key not in _SAFE:
            _SAFE[key] = super().is_safe_attribute(obj, attr, value)
        return _SAFE[key]


def _named_arguments(kwargs: Mapping[str, Any]) -> list[Any]:
    """Inside a loop or a block, Jinja adds its local variables under a name with an underscore."""
    return [value for name, value in kwargs.items() if not name.startswith("_")]


def _limited(name: str, function: Function) -> Function:
    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        # With no budget this raises, which makes Jinja's compiler leave the call to the render.
        active_budget().spend(0)
        if name in AMPLIFYING:
            subject, *rest = (a for a in args if not isinstance(a, Environment | EvalContext))
            named = [kwargs] if name == "format" else kwargs.values()
            check_call(name, subject, [*rest, *named])
        return charged(function(*args, **kwargs))

    return limited
