"""`parent` in a template."""

from typing import Any, NoReturn

from orchestrator.config.expressions import Blank, Scope
from orchestrator.model.errors import RowError
from orchestrator.model.script import LAST_STEP


class Parent:
    """Jinja reads `parent.lr` as `parent["lr"]`, since the class has no attribute of that name."""

    def __init__(self, values: Scope, **known: object) -> None:
        self._values = values | known

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name, Blank(hint=f"the parent has no value {name!r}."))

    def __str__(self) -> NoReturn:
        raise RowError("with [branch], parent is a row. Write parent.checkpoint or parent.idx.")


class NoParent(Blank):
    """Like an empty cell, and so is each of its values."""

    __slots__ = ()

    def __getattr__(self, name: str) -> "NoParent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self


NO_PARENT = NoParent(hint="it has no parent. Put that between {% if parent %} and {% endif %}.")


class LastStep(str):
    """`parent.step` before the parent has ended. It can be a word of a script, but no operand."""

    def _unknown(self, *_: object) -> NoReturn:
        raise RowError(
            "parent.step cannot be reckoned with before the parent has ended. Give the row a step."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _unknown
    __floordiv__ = __rtruediv__ = __int__ = __float__ = __lt__ = __gt__ = _unknown


UNKNOWN_STEP = LastStep(LAST_STEP)
