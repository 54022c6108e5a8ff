"""Jinja's sandbox, extended so that every step of a template is charged to a TemplateBudget.

Three overrides are public in Jinja but not in its manual, and no documented hook replaces them:
`concat` alone sees the output of a macro or a block, `wrap_str_format` alone sees a `str.format`
before it runs, and `handle_exception` alone can skip the rewriting of a traceback.
"""

import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Environment, StrictUndefined, nodes, pass_context
from jinja2.nodes import EvalContext
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter
from jinja2.visitor import NodeTransformer

from orchestrator.config.limits import (
    AMPLIFYING,
    active_budget,
    charged,
    check_call,
    check_operator,
    check_size,
)
from orchestrator.config.spelling import filtered, refuse_arithmetic_on_text

Function = Callable[..., Any]
Rewrite = Callable[[nodes.Template], None]  # It changes a template's tree before it is compiled.

# A filter that a rewrite inserts has a name in brackets, so that no template can call it.
_CHARGE = "(charge)"


class _InsertCharges(NodeTransformer):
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
    return filtered(node, _CHARGE)


def _step() -> nodes.Stmt:
    return nodes.ExprStmt(_charge(nodes.Const("", lineno=1)), lineno=1)


@pass_context  # Keeps Jinja from evaluating the filter at compile time.
def _charge_filter(_: Context, value: Any) -> Any:
    active_budget().spend(0)
    return charged(value)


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
    """Its templates are rendered inside `with TemplateBudget():`."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(
        self,
        *,
        finalize: Function,
        filters: Mapping[str, Function],
        rewrites: Sequence[Rewrite] = (),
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
        self._text_type, self._rewrites = text_type, rewrites
        self._safe_attributes: dict[tuple[type, str], bool] = {}
        self.filters = {
            name: function if name.startswith("(") else _limited(name, function)
            for name, function in {**self.filters, **filters, _CHARGE: _charge_filter}.items()
        }
        del self.globals["lipsum"]  # One call of it can make any amount of text.

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """A dict, since every render copies the globals, and Jinja's ChainMap is slow to copy."""
        return {**self.globals, **(d or {})}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer, which depends only on the type and the name, so it is remembered."""
        key = type(obj), attr
        if key not in self._safe_attributes:
            self._safe_attributes[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe_attributes[key]

    def compile(self, source: str | nodes.Template, *args: Any, **kwargs: Any) -> Any:
        tree = self.parse(source) if isinstance(source, str) else source
        for rewrite in self._rewrites:
            rewrite(tree)
        return super().compile(_InsertCharges().visit(tree).set_environment(self), *args, **kwargs)

    def concat(self, parts: Iterable[str]) -> str:
        parts = list(parts)
        size = sum(map(len, parts))
        active_budget().spend(size)
        check_size(size)
        return self._text_type("".join(parts))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            refuse_arithmetic_on_text(operator, left, right)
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
        """Skip Jinja's rewriting of the traceback, which would use up a failed row's budget."""
        raise


def _named_arguments(kwargs: Mapping[str, Any]) -> list[Any]:
    """The template's own keyword arguments. Those that Jinja adds start with an underscore."""
    return [value for name, value in kwargs.items() if not name.startswith("_")]


def _limited(name: str, function: Function) -> Function:
    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        # At compile time there is no budget, so this raises and Jinja does not fold the call.
        active_budget().spend(0)
        if name in AMPLIFYING:
            subject, *rest = (a for a in args if not isinstance(a, Environment | EvalContext))
            named = [kwargs] if name == "format" else kwargs.values()
            check_call(name, subject, [*rest, *named])
        return charged(function(*args, **kwargs))

    return limited
