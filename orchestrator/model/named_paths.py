"""The paths that a script names. They are recorded with it, so that `clean` spares them."""

import re
from functools import lru_cache

_SEPARATORS = r"""[\s\0'"`=,:;|&<>(){}]+"""
# What only the shell can fill in: a variable, a substitution or a choice in braces.
_EXPANSION = r"""["']?(?:\$\{[^{}\n]*\}|\$\w+|\$\([^()\n]*\)|\{[^{}\s]*\})["']?"""


def named_paths(text: str, links: frozenset[str] = frozenset()) -> tuple[str, ...]:
    """The words that may be paths, with * for each part that is not known until the script runs.

    A word with no slash counts if it is like a run's folder, or is one of the `links`.
    """
    return tuple(dict.fromkeys(path for line in text.split("\n") for path in _in_line(line, links)))


@lru_cache(maxsize=1 << 10)  # Most lines are the same in every row's script.
def _in_line(line: str, links: frozenset[str]) -> list[str]:
    spelt = f"{re.sub(_EXPANSION, '*', line)} {line}" if "$" in line or "{" in line else line
    words = re.split(_SEPARATORS, spelt)
    paths = (w for w in words if ("/" in w or "idx_" in w or w in links) and "$" not in w)
    return [path.removeprefix("-") for path in paths]
