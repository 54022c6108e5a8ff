"""Masking the secrets that sweep knows in what a command prints or exports.

A secret is known by its shape, by the name of its column or variable, or by a stored digest. Once
it is known, it is masked wherever else it turns up, as in a script or a log.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec

from orchestrator.model.secrets import (
    Label,
    digest,
    masked,
    masked_values,
    numbered,
    redacted,
    secrets_in,
)
from orchestrator.model.state import Run
from orchestrator.render.study import Row
from orchestrator.results.table import Table
from orchestrator.results.view import Entry
from orchestrator.store.attempts import load_script
from orchestrator.store.environment import digest_of, load_digests, own_secrets
from orchestrator.store.paths import Paths
from orchestrator.trainer_logs.tail import strip_colour

_SHORTEST_SECRET = 4  # Characters. Anything shorter is masked only where its name marks it.
_SHORTEST_INSIDE_A_WORD = 8
# A variable such as DATA_KEY may hold a dataset's name, which must stay readable in a cell.
_SHORTEST_KEY = 12
_LONGEST_LINE = 1000
_WORD_ENDS = (r"\s", r"\s\"'`,;=:@()\[\]{}<>", r"\s\"'")


class Masker:
    """Puts a label in the place of each known secret, and of whatever else looks like one."""

    def __init__(self, known: Collection[str], label: Label = lambda _: "***") -> None:
        self._label = label
        patterns = filter(None, map(_pattern_for, sorted(known, key=len, reverse=True)))
        self._known = "|".join(patterns)

    def __call__(self, text: str, name: str = "") -> str:
        """`name` is that of the text's column or value."""
        if name and _is_wholly_secret(name, text):
            return self._label(text)
        return masked(self.without_known(text), self._label)

    def without_known(self, text: str) -> str:
        if not self._known:
            return text
        return re.sub(self._known, lambda found: self._label(found[0]), text)


def _pattern_for(secret: str) -> str | None:
    """A short secret may be a number or a part of another word by chance."""
    if len(secret) >= _SHORTEST_INSIDE_A_WORD:
        return re.escape(secret)
    if len(secret) < _SHORTEST_SECRET or secret.isdigit():
        return None
    return rf"(?<![\w./-]){re.escape(secret)}(?![\w/-]|\.\w)"


def _is_wholly_secret(name: str, text: str) -> bool:
    return masked(text, name=name) == digest(text)


def secrets_of_rows(rows: Iterable[Row | None] = ()) -> set[str]:
    """The secrets in these rows' cells and values, and the keys among this shell's variables."""
    typed, variables = set[str](), set(own_secrets().values())
    for row in filter(None, rows):
        texts = {name: value for name, value in row.scope.items() if isinstance(value, str)}
        texts |= {name: cell.text for name, cell in row.cells.items()}
        for name, secret in _secrets_among(texts):
            (variables if name.startswith("env.") else typed).add(secret)
    return typed | {each for each in variables if len(each) >= _SHORTEST_KEY}


def mask_for_tables(tables: Iterable[Table]) -> Callable[[str], str]:
    """For what is printed about these tables. It numbers the secrets in their cells."""
    rows = (row.values for table in tables for row in table.rows)
    texts = ({name: cell for name, cell in row.items() if type(cell) is str} for row in rows)
    known = {secret for each in texts for _, secret in _secrets_among(each)}
    return Masker(known | secrets_of_rows(), numbered()).without_known


def _secrets_among(texts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each secret, after the name of the text that holds it."""
    for name, shown in masked_values(texts).items():
        if shown != (text := texts[name]):
            found = [text] if _is_wholly_secret(name, text) else secrets_in(text)
            yield from ((name, secret) for secret in found)


def secrets_of_entry(paths: Paths, entry: Entry) -> set[str]:
    """Also those that its runs were submitted with, which the sheet may no longer hold."""
    known = secrets_of_rows([entry.row])
    for run in entry.runs:
        if stored := " ".join([*run.given.values(), *(run.trained_on or {}).values()]):
            words = _words_in(_script_text(paths, run))
            known.update(word for word in words if digest(word) in stored)
    return known


def masked_log(paths: Paths, entry: Entry, lines: Sequence[str]) -> list[str]:
    """Lines of the entry's log, without the secrets of its row, its script and its submit."""
    if not lines:
        return []
    lines = list(map(strip_colour, lines))
    known = secrets_of_entry(paths, entry) | set(own_secrets().values())
    if (run := entry.run) and not run.imported:
        known.update(secrets_in(_script_text(paths, run)))
        with suppress(OSError):  # A colleague may not read the digests.
            # Only a digest of each variable is stored, so every word is tried against it.
            digests = load_digests(paths, run.script.file).items()
            words = _words_in("\n".join(_cut(lines, 2 * _LONGEST_LINE))) if digests else ()
            known.update(w for name, it in digests for w in words if digest_of(name, w) == it)
    # The lines get their final length last, since a part of a secret might not be recognised.
    lines = Masker(known).without_known("\n".join(lines)).split("\n")
    text = redacted("\n".join(_cut(lines, 2 * _LONGEST_LINE)), known)
    return _cut(text.split("\n"), _LONGEST_LINE)


def _cut(lines: Iterable[str], length: int) -> list[str]:
    return [line[:length] for line in lines]


def _script_text(paths: Paths, run: Run) -> str:
    with suppress(OSError, msgspec.DecodeError):  # A colleague may not read the script.
        if not run.imported:
            return load_script(paths, run.script).text
    return ""


def _words_in(text: str) -> set[str]:
    """The text is split in several ways, since a secret may itself hold punctuation."""
    patterns = (f"[^{ends}]{{{_SHORTEST_SECRET},}}" for ends in _WORD_ENDS)
    words = {word for pattern in patterns for word in re.findall(pattern, text)}
    return words | {word.partition("=")[2] for word in words} | {w.rstrip(".,") for w in words}
