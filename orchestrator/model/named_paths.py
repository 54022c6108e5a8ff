"""The paths that a script names. They are recorded with it, so that `clean` spares them."""

import re
from collections.abc import Collection

_SEPARATORS = r"""[\s\0'"`=,:;|&<>(){}]+"""
# What only the shell can fill in: a variable, a substitution or a choice in braces.
_EXPANSION = r"""["']?(?:\$\{[^{}\n]*\}|\$\w+|\$\([^()\n]*\)|\{[^{}\s]*\})["']?"""


def named_paths(text: str, links: Collection[str] = ()) -> tuple[str, ...]:
    """The words that may be paths, with * for each part that is not known until the script runs.

    A word with no slash counts if it is like a run's folder, or is one of the `links`.
    """
    words = re.split(_SEPARATORS, f"{re.sub(_EXPANSION, '*', text)} {text}")
    paths = (w for w in words if ("/" in w or "idx_" in w or w in links) and "$" not in w)
    return tuple(dict.fromkeys(path.removeprefix("-") for path in paths))
