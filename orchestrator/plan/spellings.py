"""The spellings that a run records, since its inputs hold 1.1 for both `1.1` and `1.10`.

Zeros that are added to a number such as 1.1 or 7 are an edit. Zeros that are dropped are what a
spreadsheet does on saving, and so are an edit only where the script uses the number as text.
"""

import re
from collections.abc import Collection

from orchestrator.config.expressions import Scope
from orchestrator.config.values import Values
from orchestrator.model.state import Inputs
from orchestrator.plan.fingerprint import AS_TYPED, Fingerprint

_PADDED = re.compile(r"0[0-9]+|[0-9]+\.[0-9]*[1-9]0+")
_USUAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")


def read_as_text(values: Values, by_templates: Collection[str]) -> set[str]:
    """The names that end up in a name or a path, or that `| text` reads."""
    by_formulas = (name for each in values.formulas.values() for name in each.reads_as_text)
    return values.reach([*by_templates, *by_formulas])


def spellings(fingerprint: Fingerprint, scope: Scope, as_text: Collection[str] = ()) -> Inputs:
    """The padded numbers among a node's values, and the other numbers that it reads as text."""
    found = {}
    for name, usual in fingerprint:
        value = scope.get(name)
        is_plain = type(value) is int or type(value) is float
        if value is None or (is_plain and name not in as_text):
            continue
        if not (isinstance(value, (str, int, float)) and _USUAL.fullmatch(usual)):
            continue
        if _PADDED.fullmatch(text := getattr(value, "text", str(value))):
            found[name + AS_TYPED] = text
        elif name in as_text or isinstance(value, str):
            found[name + AS_TYPED] = usual
    return dict(sorted(found.items())) if found else found


def padded_among(settings: Inputs | None) -> Inputs:
    """What tells apart the lines of two rows that have the same inputs."""
    items = (settings or {}).items()
    return {
        name: text for name, text in items if name.endswith(AS_TYPED) and _PADDED.fullmatch(text)
    }
