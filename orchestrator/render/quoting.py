"""Keeping a cell from becoming shell code.

While a template renders, a value with special characters stands in it as a marker. `resolve` then
finds what surrounds each marker in the finished script, and quotes the value or refuses it.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import StrictUndefined, Undefined, nodes

from orchestrator.config.expressions import SweepPath, plain, why_undefined
from orchestrator.config.spelling import EmptyText, ambiguity_of, filtered, printed_values


class Raw(str):
    """Text that is shell code, and so goes into a script unquoted."""


CONTINUED = " \\\n    "
AS_ARGUMENT = "(as an argument)"  # A filter's name. The brackets keep templates from using it.

_HARMLESS = re.compile(r"[\w@%+=:,./-]*")
# A marker is one of these private-use characters, then its text in hex, then U+E004.
_TEXT, _PATH, _FAULT, _EMPTY = "\ue000", "\ue001", "\ue002", "\ue003"
_MARKER = re.compile("([\ue000-\ue003])([0-9a-fA-F]*)\ue004")
_ENDS_IN_OPTION = re.compile(r"\s(--?[A-Za-z][\w.-]*)[\s\\]+\Z")

# Bash's tokens that open or close a context: quotes, comments, here-documents, substitutions.
_TOKEN = re.compile(
    _MARKER.pattern
    + r"""|<<<|<<-?[ \t]*\\?(?P<quote>['"]?)(?P<delimiter>[^\s'"<>|&;()]+)(?P=quote)"""
    + r"""|\\[^\ue000-\ue003]|\$?\(\(|\$[('{\[]|\[\[|\]\]|(?<![^\s;&|(])\#|[()'"`}\]\n]"""
)
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "`": "`", "#": "\n", "${": "}", "$[": "]", "[[": "]]"}
_CLOSERS |= dict.fromkeys(["(", "$(", "((", "$(("], ")")
_OPENS_IN = {"'": (), "$'": (), "#": (), "`": (), '"': ("$(", "$((", "${", "`")}
_PLACES = {"#": "in a comment", "<<": "in a here-document", "`": "between backticks"}
_PLACES |= dict.fromkeys(["'", "$'", '"'], "between quotes")


def word(value: Any) -> str:
    """What `{{ value }}` puts in a script. A list gives a word for each item."""
    if type(value) is int:  # Most values are integers, so they take the shortest path.
        return str(value)
    if isinstance(value, Raw):
        return value
    if isinstance(value, StrictUndefined):
        return _marker(_FAULT, why_undefined(value))
    if value is None or isinstance(value, Undefined):
        return ""
    if isinstance(value, list | tuple):
        return " ".join(word(item) or ("''" if isinstance(item, str) else "") for item in value)
    if ambiguity := ambiguity_of(value):
        return refused(ambiguity)
    text = str(value).lower() if isinstance(value, bool) else str(plain(value))
    if _HARMLESS.fullmatch(text):
        return text
    return _marker(_PATH if isinstance(value, SweepPath) else _TEXT, text)


def refused(fault: str) -> Raw:
    """A word that keeps its row from being submitted. The rest of the script is still made."""
    return Raw(_marker(_FAULT, fault))


def raw(value: Any) -> Raw:
    return Raw(word(value) if isinstance(value, Undefined) else plain(value))


def quote(value: Any) -> Raw:
    """The `| quote` filter: quote the value without checking what surrounds it."""
    return Raw(word(value) if isinstance(value, Undefined) else shlex.quote(str(plain(value))))


def mark_arguments(tree: nodes.Template) -> None:
    """Send each variable that is a word of its own through `as_argument`."""
    for parts, at, before, after in list(printed_values(tree)):
        part = variable = parts[at]
        if isinstance(part, nodes.Filter) and part.name in ("default", "d") and part.node:
            variable = part.node
        if isinstance(variable, nodes.Name) and before[-1:].isspace() and not after[:1].strip():
            option = _ENDS_IN_OPTION.search(before[-200:])
            flag, has_default = option[1] if option else "", variable is not part
            parts[at] = filtered(part, AS_ARGUMENT, variable.name, flag, has_default)


def as_argument(value: Any, name: str, option: str, has_default: bool) -> Any:
    """Decides whether an empty text is the argument `''`, is left out, or is refused."""
    if not isinstance(value, str) or value != "" or isinstance(value, Raw):
        return value
    if isinstance(value, EmptyText) or option.lstrip("-").replace("-", "_") == name:
        return Raw(_marker(_EMPTY, ""))
    if not (option and has_default):
        return value
    fault = (
        f"{name} is empty and follows {option}. Add the filter `| quote` to give {option} an empty "
        "text, or `| raw` to give it nothing."
    )
    return Raw(_marker(_EMPTY, fault))


def one_command(text: str) -> Raw:
    """Lines of words as one command, whether or not they end in a backslash."""
    lines = (line.strip().removesuffix("\\").rstrip() for line in text.splitlines())
    return Raw(CONTINUED.join(line for line in lines if line and not line.startswith("#")))


def resolve(script: str, own: bool, name_of: Callable[[str], str]) -> tuple[str, list[str]]:
    """The script with its markers filled in, and a fault for each value that is unsafe there."""
    if "\ue004" not in script:
        return str(script), []
    places, faults = _places(script), []

    def fill(marker: re.Match[str]) -> str:
        kind, text, place = marker[1], bytes.fromhex(marker[2]).decode(), next(places)
        if kind == _FAULT:
            faults.append(text)
        elif kind == _EMPTY and place:
            return ""
        elif kind == _EMPTY and text:
            faults.append(text)
        elif kind == _PATH and place:
            return text
        elif kind == _TEXT and (own or place or "\0" in text):
            faults.append(_refusal(name_of(text), text, place))
        return shlex.quote(text)

    return _MARKER.sub(fill, script), faults


def _refusal(name: str, text: str, place: str | None) -> str:
    # A script may keep a command in a variable and evaluate it again, which undoes any quoting.
    cure = "Take the quotes away, and sweep quotes it" if place == "between quotes" else "Change it"
    return (
        f"{name} {text[:40]!r} has characters special to the shell, and stands "
        f"{place or 'in your own script'}, where sweep cannot quote it safely.\n"
        f"{cure}; or use the filter `| quote` if the place is safe, or `| raw` if it is code."
    )


def _marker(kind: str, text: str) -> str:
    return f"{kind}{text.encode(errors='replace').hex()}\ue004"


def _places(script: str) -> Iterator[str | None]:
    """For each marker, the place in which quoting would not protect it, or None."""
    inside: list[str] = []
    delimiters: list[str] = []
    position = 0
    while token := _TOKEN.search(script, position):
        text, position = token[0], token.end()
        innermost = inside[-1] if inside else ""
        if token[1]:
            yield _place(inside, script[token.start() - 1 : token.start()])
        elif innermost in ("'", "#") and (text[0] in "\\<" or text == "$'"):
            position = token.start() + 1  # Backslashes and << are plain text in this context.
        elif text == _CLOSERS.get(innermost):
            inside.pop()
        elif token["delimiter"] and innermost in ("", "(", "$(") and "((" not in "".join(inside):
            delimiters.append(token["delimiter"])
            yield from ("in a here-document" for _ in _MARKER.finditer(text))
        elif token["delimiter"] or (innermost == '"' and text == "$'"):
            position = token.start() + 1
        elif text in _OPENS_IN.get(innermost, _CLOSERS):
            inside += [text, "("] if text.endswith("((") else [text]
        while text == "\n" and delimiters and '"' not in inside and "'" not in inside:
            end = re.compile(rf"^\t*{re.escape(delimiters.pop(0))}$|\Z", re.MULTILINE)
            found = end.search(script, position)
            assert found
            yield from (_PLACES["<<"] for _ in _MARKER.finditer(script, position, found.end()))
            position = found.end()


def _place(inside: list[str], before: str) -> str | None:
    for opener in reversed(inside):
        if opener not in ("(", "$("):
            return _PLACES.get(opener, f"inside {opener}…")
    return f"after a {before}" if before in ("$", "\\") else None
