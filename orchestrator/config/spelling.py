"""A value has two forms: the one that a script gets, and the one in which rows are compared.

A script gets `1.10` as it was typed, since it may be a version. Rows are compared by the number,
since a spreadsheet may save it as `1.1`. That also goes for a text which a formula makes of it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jinja2 import StrictUndefined, Undefined, nodes

from orchestrator.model.errors import RowError
from orchestrator.sheet import Cell, Spelling, Value, parse_value
from orchestrator.sheet.values import Boolean, Text

IN_A_NAME = "(in a name)"  # A filter's name. The brackets keep templates from using it.

_NAME_BEFORE = re.compile(r"[\w/.-]\Z")
_SHORT_OPTION = re.compile(r"(?<!\S)-\w\Z")  # As in -j4.
_NAME_AFTER = re.compile(r"[/_-]|\.\w")
_DIGITS = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_LABEL = re.compile(r"0[0-9]+|[1-9][0-9]*\.[0-9]*[1-9]0+")


class EmptyText(str):
    """The cell `=""`, or an empty constant. Unlike a formula's empty result, it is a value."""


class StatedSwitch(Boolean):
    """A true or false for which the config has said what the trainer takes."""

    off: str | None  # The flag for false. Without one, false is left out.


class _Typed:
    """A value whose spelling is known."""

    text: str
    spelling: Spelling | None = None
    ambiguity: str | None = None  # Why it may be a list, and what to write instead.

    def __str__(self) -> str:
        as_typed = self.spelling in (Spelling.KEPT, Spelling.LABEL, Spelling.UNSURE)
        return self.text if as_typed else repr(self)


class _TypedInt(_Typed, int):
    pass


class _TypedFloat(_Typed, float):
    pass


class _Derived(str):
    """A text that a formula made of a number's spelling."""

    compared: str
    ambiguity: str | None


class HasValues:
    """An object in a template's scope through which other values are read."""

    def _compared(self) -> "HasValues":  # Its underscore hides it from templates.
        raise NotImplementedError


def cell_value(name: str, cell: Cell) -> Value:
    """The cell's value, from which `| text` can get back to what was typed."""
    value = cell.value
    if isinstance(value, str):
        if type(value) is str and cell.text[0] == "=":
            return Text(value) if value else EmptyText()
        return value
    if str(value) == cell.text:
        return value
    typed = _typed(value, cell.text)
    typed.spelling = cell.spelling
    if cell.spelling is Spelling.UNSURE:
        typed.ambiguity = (
            f"column {name}: {cell.text} could be a number or a list. For a number, write {value} "
            f"in the cell. For a list, read it as {{{{ {name} | text }}}}."
        )
    return typed


def _typed(number: int | float, text: str) -> _TypedInt | _TypedFloat:
    typed = _TypedInt(number) if isinstance(number, int) else _TypedFloat(number)
    typed.text = text
    return typed


def as_typed(value: Any) -> Text:
    """The filter `| text`."""
    return Text(getattr(value, "text", None) or str(value))


def as_stated_switch(value: Any, off: str | None = None) -> Any:
    """The filter `| switch`: true is a bare flag, and false is the flag `off` or nothing."""
    if value is None or isinstance(value, Undefined):
        return value
    truth = parse_value(str(value))
    if not isinstance(truth, Boolean) and truth not in (0, 1):
        raise RowError(f"{value!r} is not a switch. Write TRUE or FALSE")
    stated = StatedSwitch("true" if truth else "false")
    stated.off = off
    return stated


def strict_conversion(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja's `| int` or `| float`, which would turn TRUE or a word into 0 without an error."""

    def converted(value: Any, default: Any = ..., *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, Boolean):
            value = bool(value)
        if (number := convert(value, default, *args, **kwargs)) is not ...:
            return number
        return StrictUndefined(
            hint=f"{str(value)[:40]!r} is not a number. Write one, or give the filter a number to "
            "use in its place, as in `| int(0)`."
        )

    return converted


def is_true(value: Any) -> bool:
    """The test `is true`. Jinja's own passes only Python's True, and so no cell."""
    return isinstance(value, bool | Boolean) and bool(value)


def is_false(value: Any) -> bool:
    return isinstance(value, bool | Boolean) and not value


def refuse_arithmetic_on_text(operator: str, left: Any, right: Any) -> None:
    """Python makes "3232" of `"32" * 2`, and a trainer would take that for the product."""
    digits = [each for each in (left, right) if type(each) in (str, _Derived)]
    digits = list(filter(_DIGITS.fullmatch, digits))
    is_repeated = operator == "*" and digits and 1 not in (left, right)
    if is_repeated or (operator == "+" and len(digits) == 2):
        raise RowError(
            f"{digits[0]!r} is a text, which {operator} would make longer. For a number, write it "
            "without quotes, or add `| int` or `| float`. For a text, add `| text`."
        )


def mark_literal_digits(tree: nodes.Template) -> None:
    """Digits that stand between quotes in the expression itself, as in `"0" * 3`, are text."""
    for node in list(tree.find_all((nodes.Add, nodes.Mul))):
        for side in ("left", "right"):
            operand = getattr(node, side)
            is_text = isinstance(operand, nodes.Const) and isinstance(operand.value, str)
            if is_text and _DIGITS.fullmatch(operand.value):
                setattr(node, side, filtered(operand, "text"))


def filtered(node: nodes.Expr, name: str, *arguments: object) -> nodes.Filter:
    """The expression `node | name(*arguments)`."""
    given: list[nodes.Expr] = [nodes.Const(each, lineno=node.lineno) for each in arguments]
    return nodes.Filter(node, name, given, [], None, None, lineno=node.lineno)


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested lists and tables, in which each single value is converted."""
    if isinstance(value, list):
        return [map_leaves(convert, item) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(convert, item) for key, item in value.items()}
    return convert(value)


def is_label(text: str) -> bool:
    """Whether the number has zeros that matter in a name, as `007` and `1.10` do."""
    return bool(_LABEL.fullmatch(text))


def ambiguity_of(value: Any) -> str | None:
    return value.ambiguity if isinstance(value, _Typed | _Derived) else None


def checked(value: Any) -> Any:
    """The value, unless it is ambiguous. Then RowError says what to write instead."""
    if ambiguity := ambiguity_of(value):
        raise RowError(ambiguity)
    return value


def compared(value: Any) -> Any:
    """The form in which rows are compared, where each number has its usual spelling.

    A single value that already has that spelling is returned as the same object.
    """
    if type(value) in (int, float, str):  # Nearly all values.
        return value
    if isinstance(value, _TypedInt | _TypedFloat):
        return _typed(value, value.text) if value.spelling else value
    if isinstance(value, _Derived):
        return value.compared
    if isinstance(value, HasValues):
        return value._compared()
    return map_leaves(compared, value) if isinstance(value, list | dict) else value


def paired(value: Any, usual: Any, ambiguity: str | None) -> Any:
    """A formula's result, which remembers the result that the usual spellings give."""
    if isinstance(value, str) and isinstance(usual, str) and value != usual:
        derived = _Derived(value)
        derived.compared, derived.ambiguity = usual, ambiguity
        return derived
    if isinstance(value, list) and isinstance(usual, list) and len(value) == len(usual):
        return [paired(*items, ambiguity) for items in zip(value, usual, strict=True)]
    if isinstance(value, dict) and isinstance(usual, dict):
        return {key: paired(item, usual.get(key), ambiguity) for key, item in value.items()}
    return value


def in_a_name(value: Any) -> Any:
    """`v{{ version }}` gives `v2.0`, although `--version {{ version }}` gives `2`."""
    is_kept = isinstance(value, _Typed) and value.spelling is Spelling.KEPT_IN_NAMES
    return value.text if is_kept else value


def mark_names(tree: nodes.Template) -> None:
    """Send each value that the template makes part of a name or a path through `in_a_name`."""
    for parts, at in list(_parts_of_names(tree)):
        parts[at] = filtered(parts[at], IN_A_NAME)


def names_read_as_text(tree: nodes.Template) -> set[str]:
    """The variables that a template makes part of a name or a path, or reads with `| text`."""
    places: list[nodes.Node] = [parts[at] for parts, at in _parts_of_names(tree)]
    places += [each for each in tree.find_all(nodes.Filter) if each.name == "text"]
    return names_in(places)


def names_in(places: Iterable[nodes.Node]) -> set[str]:
    found = (node for place in places for node in (place, *place.find_all(nodes.Name)))
    return {node.name for node in found if isinstance(node, nodes.Name)}


def printed_values(tree: nodes.Template) -> Iterator[tuple[list[nodes.Expr], int, str, str]]:
    """Each printed value: its list of parts, its position, and the text on either side."""
    for node in tree.find_all((nodes.Output, nodes.Concat)):
        assert isinstance(node, nodes.Output | nodes.Concat)
        texts = ["", *map(_literal_text, node.nodes), ""]
        for at, part in enumerate(node.nodes):
            if not isinstance(part, nodes.Literal):
                yield node.nodes, at, texts[at], texts[at + 2]


def _parts_of_names(tree: nodes.Template) -> Iterator[tuple[list[nodes.Expr], int]]:
    for parts, at, before, after in printed_values(tree):
        follows_a_name = _NAME_BEFORE.search(before[-1:]) and not _SHORT_OPTION.search(before[-3:])
        if follows_a_name or _NAME_AFTER.match(after):
            yield parts, at


def _literal_text(node: nodes.Expr) -> str:
    """The text of a literal. A variable may hold anything, so it gives NUL, which fits no rule."""
    if isinstance(node, nodes.TemplateData):
        return node.data
    return str(node.value) if isinstance(node, nodes.Const) else "\0"
