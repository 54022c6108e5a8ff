"""`parent` in a template, and the values of `[branch]`."""

from typing import Any, NoReturn

from orchestrator.config.expressions import Blank, Scope, required
from orchestrator.config.spelling import HasValues, compared
from orchestrator.model.errors import RowError
from orchestrator.model.script import LAST_STEP


class Parent(HasValues):
    """Jinja reads `parent.lr` as `parent["lr"]`, since the class has no attribute of that name."""

    def __init__(self, values: Scope, **known: object) -> None:
        self._values = values | known

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name, Blank(hint=f"the parent has no value {name!r}."))

    def _compared(self) -> "Parent":
        return Parent(compared(self._values))

    def __str__(self) -> NoReturn:
        raise RowError("with [branch], parent is a row. Write parent.checkpoint or parent.idx.")


class NoParent(Blank):
    """`parent` in a row that has none. It acts like an empty cell, and so does `parent.lr`."""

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
            "parent.step is not known until the parent has ended, so it cannot be used in "
            "arithmetic. Give the row a step."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _unknown
    __floordiv__ = __rtruediv__ = __int__ = __float__ = __lt__ = __gt__ = _unknown


UNKNOWN_STEP = LastStep(LAST_STEP)


def whole_number(scope: Scope, name: str) -> int | None:
    """The value of `branch.step` or `branch.cooldown`. None if it is empty or absent."""
    value = filled(scope.get(name))
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 0):
        raise RowError(f"{name} is {value!r}. Use a whole number of steps.")
    return None if value is None else int(value)


def filled(value: object) -> object:
    """The value, or None if it is empty. Raises RowError if its formula failed."""
    if isinstance(value, str):
        return value.strip() or None
    return None if isinstance(value, Blank) else required(value)
