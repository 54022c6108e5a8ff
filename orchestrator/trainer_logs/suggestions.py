"""Writes `[logs] patterns` for a log that no format reads, from the log's own lines.

The lines are grouped into kinds that differ only in their numbers. In each kind, a loss is known by
its label and the step by counting up. A pattern is offered only if it reads those same numbers.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from orchestrator.model.attempt import Progress
from orchestrator.trainer_logs.lines import clean
from orchestrator.trainer_logs.names import TEST_WORDS, VALIDATION_WORDS, split_of
from orchestrator.trainer_logs.reader import LineReader
from orchestrator.trainer_logs.reports import number

_SAMPLE = 1 << 18  # Bytes read at each end of the log.
_LONGEST = 1000  # Characters of a line.
_MOST_KINDS = 20

_NUMBER = re.compile(
    r"((?:(?<![\w.])-)?(?<![\d.])(?:\d+(?:,\d{3}(?![\d.]))*(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+)"
    r"|\b(?i:nan|inf)\b)"
)
_LABEL = r"\b(?:[A-Za-z][\w/]*\W{1,3})?[A-Za-z][\w/]*\W*$"  # The last two words before a number.
_FILLER = {"tensor", "array", "np", "float", "is", "of", "avg", "mean", "average", "step", "epoch"}
_LOSS = {"loss", "nll", "xent", "ce", "entropy", "cost", "objective", "mse", "l"}
_NOT_THE_LOSS = {*TEST_WORDS, "best", "min", "aux", "z", "kl", "reg", "balancing"}
# Labels of a counter, the best first.
_COUNTERS = ("step", "iter", "it", "update", "upd", "batch", "epoch", "ep")
_GROUPS = {"step": r"\d[\d,]*", "total_steps": r"\d[\d,]*"}
_LOSS_GROUP = r"[-+.\w]*\w"


class Suggestion(Struct, frozen=True):
    lines: list[str]  # The latest line of each kind that looks like progress.
    patterns: list[str]  # Empty if none was found, or if none is needed.
    progress: Progress  # What is read from the log with them.


class _Line(Struct, frozen=True):
    text: str
    before: list[str]  # The text before each number.
    values: list[str]
    labels: list[list[str]]  # The words of that text, or of the number's column in a table.


def suggest_patterns(log: Path, reader_with: Callable[[list[str]], LineReader]) -> Suggestion:
    """`reader_with` makes a reader that has the given patterns."""
    sample = _sample(log)
    if _has_loss(progress := _read(sample, reader_with([]))):
        return Suggestion([], [], progress)
    kinds = _kinds(sample)
    roles = [_roles(kind) for kind in kinds]
    quoted: list[str] = []
    patterns: list[str] = []
    read: set[str] = set()
    for kind, wanted in zip(kinds, roles, strict=True):
        if not (losses := {name for name in wanted.values() if "loss" in name} - read):
            continue
        if "train_loss" not in losses:  # An evaluation's counter may not be training's.
            wanted = {at: name for at, name in wanted.items() if name in losses}
        candidates = _candidates(kind[-1], wanted)
        if pattern := next((p for p in candidates if _reads_rightly(p, kind, kinds, roles)), None):
            quoted.append(kind[-1].text)
            patterns.append(pattern)
            read |= losses
    if _has_loss(progress := _read(sample, reader_with(patterns))):
        return Suggestion(quoted, patterns, progress)
    return Suggestion([kind[-1].text for kind in kinds if len(kind) > 2][:3], [], Progress())


def _sample(log: Path) -> bytes:
    with log.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= 2 * _SAMPLE:
            return file.read(2 * _SAMPLE)
        head = file.read(_SAMPLE)
        file.seek(-_SAMPLE, os.SEEK_END)
        tail = file.read(_SAMPLE)
    return b"\n".join(head.splitlines()[:-1] + tail.splitlines()[1:])


def _read(sample: bytes, reader: LineReader) -> Progress:
    reader.feed(sample)
    reader.close()
    return reader.progress


def _has_loss(progress: Progress) -> bool:
    return (progress.train_loss, progress.val_loss, progress.best_loss) != (None, None, None)


def _words(text: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]


def _kinds(sample: bytes) -> list[list[_Line]]:
    """The commonest kinds of line with numbers, those that name a loss first."""
    kinds: dict[str, list[_Line]] = defaultdict(list)
    headers: dict[int, list[str]] = {}  # By their number of columns.
    for raw in sample.splitlines():
        text = clean(raw.decode(errors="replace")).text[:_LONGEST]
        parts = _NUMBER.split(text)
        before, values = parts[:-1:2], parts[1::2]
        if not values and _LOSS.intersection(_words(text)):
            for gap in (r"\s+", r"\s*[|,\t│]\s*|\s\s+"):
                columns = re.split(gap, text.strip(" |│"))
                headers[len(columns)] = columns
        if values and not text.startswith("sweep: "):
            labels = [_words(each) for each in before]
            if not any(labels) and len(values) in headers:
                labels = [_words(column) for column in headers[len(values)]]
            # Only the last words count, as a line may open with a day's or a host's name.
            kind = repr([words[-3:] for words in labels[1:]] + [_named(labels[0])])
            kinds[kind].append(_Line(text, before, values, labels))
    ranked = sorted(kinds.values(), key=lambda kind: (not _losses(kind[-1]), -len(kind)))
    return ranked[:_MOST_KINDS]


def _named(words: list[str]) -> list[str]:
    known = _LOSS | _NOT_THE_LOSS | {"train", *VALIDATION_WORDS, *_COUNTERS}
    return [word for word in words if word in known]


def _losses(line: _Line) -> dict[int, str]:
    """Which of the line's numbers are its losses."""
    found: dict[str, int] = {}
    split = "train_loss"
    for at, label in enumerate(line.labels):
        if splits := [each for each in map(split_of, label) if each]:
            split = "" if "test" in splits[-2:] else f"{splits[-1]}_loss"
        words = [word for word in label if word not in _FILLER][-2:]
        is_split = bool(words) and words[-1] in (*VALIDATION_WORDS, "train")
        says_loss = any(_LOSS.intersection(each) for each in line.labels[: at + 1])
        is_loss = bool(words) and (words[-1] in _LOSS or (is_split and says_loss))
        is_count = line.values[at].isdigit() and label[-1:] != ["loss"]
        is_first = split not in found or words == ["total", "loss"]
        if split and is_loss and is_first and not is_count and _NOT_THE_LOSS.isdisjoint(words):
            found[split] = at
    return {at: name for name, at in found.items()}


def _roles(kind: list[_Line]) -> dict[int, str]:
    """The figure that each wanted number of these lines is."""
    roles, last = _losses(kind[-1]), kind[-1]
    if not roles or (len(kind) == 1 and last.values[min(roles)].isdigit()):
        return {}  # One whole number is more likely a setting than a loss.
    counters = [(rank, at) for at in range(len(last.values)) if (rank := _rank(kind, at))]
    if counters:
        roles[at := min(counters)[1]] = "step"
        if last.before[at + 1 : at + 2] and last.before[at + 1].strip() in ("/", "of"):
            # A target that the last line falls short of would fail a finished run.
            first, step, total = (
                number(v) or 0 for v in (kind[0].values[at], *last.values[at : at + 2])
            )
            if step + (first == 0) >= total:
                roles[at + 1] = "total_steps"
    return roles


def _rank(kind: list[_Line], at: int) -> int:
    """How good a step the number at this place would be: 1 is the best, and 0 is no step."""
    texts = [line.values[at].replace(",", "") for line in kind]
    if not all(text.isdigit() and len(text) < 16 for text in texts):
        return 0
    steps, line = [int(text) for text in texts], kind[-1]
    late = sum(b < a for a, b in pairwise(steps))  # Ranks' lines can arrive out of order.
    restarts = any(b <= steps[0] < a for a, b in pairwise(steps))
    if restarts or late > len(steps) / 4 or (len(steps) > 1 and steps[-1] <= steps[0]):
        return 0
    label = "".join(line.labels[at][-1:])
    for rank, counter in enumerate(_COUNTERS, 1):
        if label in (counter, f"{counter}s", f"{counter}ation"):
            return rank
    after = "".join(line.before[at + 1 : at + 2])
    is_time = after[:1] in (":", "-") and len(after) == 1
    is_counter = after == "/" or (at == 0 and not is_time)
    return len(_COUNTERS) + 1 if is_counter and len(steps) > 1 else 0


def _candidates(line: _Line, wanted: dict[int, str]) -> Iterator[str]:
    """Patterns for the line: first with only the figures' labels, then with all of its text."""
    for whole in (False, True):
        pattern = "^" * whole
        for at in range(max(wanted) + 1):
            text, name = line.before[at], wanted.get(at)
            group = f"(?P<{name}>{_GROUPS.get(name, _LOSS_GROUP)})" if name else _LOSS_GROUP
            if name in _GROUPS and "," not in line.values[at]:
                group = rf"(?P<{name}>\d+)"
            if whole or name == "total_steps":
                pattern += _literal(text) + group
            elif name:
                label = re.search(_LABEL, "0" * bool(at) + text)
                if label:
                    anchor = rf"\b{_literal(label[0])}"
                else:  # The last sign alone, since a progress bar's drawing may stand before it.
                    anchor = _literal(text.rstrip()[-1:] + " ") if at else f"^{_literal(text)}"
                pattern += ".*?" * bool(pattern) + anchor + group
        yield pattern


def _literal(text: str) -> str:
    """A regex for the text with any padding, which can stand in TOML's single quotes."""
    escaped = re.sub(r"[][\\.^$*+?{}()|]", r"\\\g<0>", text)
    escaped = re.sub(r"['\x00-\x08\x0e-\x1f\x7f]", ".", escaped)
    padded = text.endswith(("[", "(", "=", "/", "|")) or not text
    return re.sub(r"\s+", r"\\s+", escaped).removesuffix(r"\s+") + r"\s*" * (
        padded or text[-1].isspace()
    )


def _reads_rightly(
    pattern: str, own: list[_Line], kinds: list[list[_Line]], roles: list[dict[int, str]]
) -> bool:
    """Whether the pattern reads all of its own lines, and no other number of any line as a loss."""
    search = re.compile(pattern).search
    for kind, wanted in zip(kinds, roles, strict=True):
        for line in kind:
            found = match.groupdict() if (match := search(line.text)) else {}
            right = {name: line.values[at] for at, name in wanted.items()}
            checked = found if kind is own else [name for name in found if "loss" in name]
            if (kind is own and not found) or any(found[n] != right.get(n) for n in checked):
                return False
    return True
