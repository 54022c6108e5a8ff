"""Words such as `off` in a template's conditions.

To Jinja every text is true, so `{% if flash %}--flash{% endif %}` would turn the option on for the
cell `off`. Reading the word as false would be a guess too, since `none` may name a choice.
"""

from typing import Any

from jinja2 import nodes

from orchestrator.config.spelling import filtered, names_in
from orchestrator.model.errors import RowError
from orchestrator.sheet.values import is_placeholder

AS_A_SWITCH = "(as a switch)"  # A filter's name. The brackets keep templates from using it.

_MAY_MEAN_FALSE = {"off", "disabled", "disable", "n", "f"}


def may_mean_false(value: object) -> bool:
    return type(value) is str and (value.lower() in _MAY_MEAN_FALSE or is_placeholder(value))


def as_a_switch(value: Any, name: str) -> Any:
    if may_mean_false(value):
        raise RowError(
            f"{name} is {value!r}, which a condition would count as true. Write TRUE or FALSE, "
            f"or compare it, as in `{name} != '{value}'`."
        )
    return value


def mark_switches(tree: nodes.Template) -> None:
    """Send each variable that a condition only tests for truth through `as_a_switch`.

    In `{% if mode %}--mode {{ mode }}{% endif %}` the word reaches the trainer, so it is no switch.
    """
    for node in list(tree.find_all((nodes.If, nodes.CondExpr, nodes.Not))):
        tested = "node" if isinstance(node, nodes.Not) else "test"
        passed_on = names_in(node.iter_child_nodes(exclude=[tested]))
        setattr(node, tested, _marked(getattr(node, tested), passed_on))


def _marked(test: nodes.Expr, passed_on: set[str]) -> nodes.Expr:
    if isinstance(test, nodes.And | nodes.Or):
        test.left, test.right = _marked(test.left, passed_on), _marked(test.right, passed_on)
    elif isinstance(test, nodes.Name) and test.name not in passed_on:
        return filtered(test, AS_A_SWITCH, test.name)
    return test
