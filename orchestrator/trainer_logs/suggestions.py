"""Writes `[logs] patterns` for a log that no format reads, from the log's own lines.

The lines are grouped into kinds that differ only in their numbers. In each kind, a loss is known by
its label and the step by counting up. A pattern is offered only if it reads those same numbers.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from operator import add
from pathlib import Path

from msgspec import Struct

from orchestrator.model.attempt import Progress
from orchestrator.trainer_logs.lines import clean
from orchestrator.trainer_logs.names import TEST_WORDS, VALIDATION_WORDS, figure_of, split_of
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
_SAYS_NOTHING = {*_FILLER, *_COUNTERS, "lr"}  # These do not say what a later number measures.
_UNITS = {"s", "ms", "sec", "min", "h", "gb", "mb", "gib", "mib", "k", "m", "b", "e", "x"}
# One or two words, and what stands between them and their number.
_METRIC_LABEL = r"(?<![\w/@.-])((?:[A-Za-z]\w* )?[A-Za-z][\w/@-]*(?: ?\(\w+\))?)(\s*[:=]\s*|\s+)$"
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
    end: str  # The text after the last number.

    def after(self, at: int) -> str:
        return [*self.before, self.end][at + 1]

    def up_to(self, at: int) -> str:
        return "".join(map(add, self.before[:at], self.values)) + self.before[at]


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
        candidates = _candidates(kind[-1], _kept(wanted, losses))
        if pattern := next((p for p in candidates if _reads_rightly(p, kind, kinds, roles)), None):
            quoted.append(kind[-1].text)
            patterns.append(pattern)
            read |= losses
    if patterns:
        patterns += _for_other_metrics(kinds, roles)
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
            kinds[kind].append(_Line(text, before, values, labels, parts[-1]))
    ranked = sorted(kinds.values(), key=lambda kind: (not _losses(kind[-1]), -len(kind)))
    return ranked[:_MOST_KINDS]


def _named(words: list[str]) -> list[str]:
    known = _LOSS | _NOT_THE_LOSS | {"train", *VALIDATION_WORDS, *_COUNTERS}
    return [word for word in words if word in known]


def _losses(line: _Line) -> dict[int, str]:
    """Which of the line's numbers are its losses."""
    found: dict[str, int] = {}
    split, of_a_loss = "train_loss", False
    for at, label in enumerate(line.labels):
        if splits := [each for each in map(split_of, label) if each]:
            split = "" if "test" in splits[-2:] else f"{splits[-1]}_loss"
        words = [word for word in label if word not in _FILLER][-2:]
        is_split = bool(words) and words[-1] in (*VALIDATION_WORDS, "train")
        # A bare `val` is of what was last named: a loss after `loss`, and not after `accuracy`.
        if named := [word for word in label if word not in _SAYS_NOTHING and not split_of(word)]:
            of_a_loss = named[-1] in _LOSS
        elif is_split and split in found:  # The loss has been given, so this is something else.
            of_a_loss = False
        is_percent = line.after(at).lstrip().startswith("%")
        is_loss = (
            bool(words) and (words[-1] in _LOSS or (is_split and of_a_loss)) and not is_percent
        )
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
        pattern = "^" if whole else ""
        for at in range(max(wanted) + 1):
            text, name = line.before[at], wanted.get(at)
            group = f"(?P<{name}>{_GROUPS.get(name, _LOSS_GROUP)})" if name else _LOSS_GROUP
            if name in _GROUPS and "," not in line.values[at]:
                group = rf"(?P<{name}>\d+)"
            if whole or name == "total_steps":
                pattern += _literal(text) + group
            elif name:
                label = re.search(_LABEL, f"0{text}" if at else text)  # 0 is the number before.
                if label:
                    anchor = rf"\b{_literal(label[0])}"
                else:  # The last sign alone, since a progress bar's drawing may stand before it.
                    anchor = _literal(text.rstrip()[-1:] + " ") if at else f"^{_literal(text)}"
                pattern = f"{pattern}.*?{anchor}{group}" if pattern else anchor + group
        yield pattern


def _for_other_metrics(kinds: list[list[_Line]], roles: list[dict[int, str]]) -> list[str]:
    """A pattern for each other figure beside a loss, so that a line without it is still read."""
    metrics = [_metrics(kind[-1], wanted) for kind, wanted in zip(kinds, roles, strict=True)]
    patterns: dict[str, str] = {}
    for kind, wanted, named in zip(kinds, roles, metrics, strict=True):
        for at, name in named.items():
            if name in patterns:
                continue
            for pattern in _metric_candidates(kind[-1], at, name, wanted):
                if _reads_only(pattern, name, kind, kinds, metrics):
                    patterns[name] = pattern
                    break
    return list(patterns.values())


def _metrics(line: _Line, roles: dict[int, str]) -> dict[int, str]:
    """A name for each labelled number that has no role, in a line that has a loss."""
    found: dict[str, int] = {}
    words: list[str] = []
    for at in range(len(line.values) if roles else 0):
        earlier, words = words, _metric_words(line, at)
        if len(words) == 1 and split_of(words[0]) and at - 1 in found.values():
            words = [*(word for word in earlier if not split_of(word)), *words]  # `acc 0.7 val 0.6`
        is_named = any(word not in (*_FILLER, *_COUNTERS) and not split_of(word) for word in words)
        is_a_device = line.values[at].isdigit() and line.before[at].endswith(":")  # As `cuda:0`.
        is_a_time = re.match(r"[-:/]\d", line.after(at) + "".join(line.values[at + 1 : at + 2]))
        if at in roles or not is_named or is_a_time or is_a_device:
            continue
        name = "_".join(words)
        if "train_loss" not in roles.values() and not split_of(name) and name != "lr":
            name = f"val_{name}"
        if name.isidentifier() and figure_of(name) in (None, "tokens_per_second"):
            found.setdefault(name, at)
    return {at: name for name, at in found.items()}


def _metric_words(line: _Line, at: int) -> list[str]:
    if not any(map(_words, line.before)):  # It is a line of a table.
        return line.labels[at]
    match = re.search(_METRIC_LABEL, line.up_to(at))
    words = re.findall(r"[a-z\d]+", match[1].lower()) if match else []
    follows_a_number = at > 0 and words[:1] == line.before[at].lower().split()[:1]
    return words[1:] if follows_a_number and words[:1] and words[0] in _UNITS else words


def _metric_candidates(line: _Line, at: int, name: str, roles: dict[int, str]) -> Iterator[str]:
    """Patterns for a metric: by its label alone, and then with the line's step and losses."""
    if match := re.search(_METRIC_LABEL, line.up_to(at)):
        for group in (_LOSS_GROUP, r"[\d,.]*\d"):  # A unit may follow the number.
            yield rf"\b{_literal(match[0])}(?P<{name}>{group})"
    yield from _candidates(line, _kept(roles, roles.values()) | {at: name})


def _kept(roles: dict[int, str], losses: Collection[str]) -> dict[int, str]:
    """The roles that a pattern may read.

    A line with no training loss gives only its losses, since its counter may be an evaluation's.
    """
    if "train_loss" in losses:
        return roles
    return {at: name for at, name in roles.items() if "loss" in name and name in losses}


def _reads_only(
    pattern: str,
    name: str,
    own: list[_Line],
    kinds: list[list[_Line]],
    metrics: list[dict[int, str]],
) -> bool:
    """Whether the pattern reads the metric in all of its own lines, and nothing else anywhere."""
    search = re.compile(pattern).search
    for kind, named in zip(kinds, metrics, strict=True):
        at = next((at for at, each in named.items() if each == name), None)
        for line in kind:
            read = match[name] if (match := search(line.text)) else None
            if (read or kind is own) and (at is None or read != line.values[at]):
                return False
    return True


def _literal(text: str) -> str:
    """A regex for the text with any padding, which can stand in TOML's single quotes."""
    escaped = re.sub(r"[][\\.^$*+?{}()|]", r"\\\g<0>", text)
    escaped = re.sub(r"['\x00-\x08\x0e-\x1f\x7f]", ".", escaped)
    padded = text.endswith(("[", "(", "=", "/", "|")) or not text
    pattern = re.sub(r"\s+", r"\\s+", escaped).removesuffix(r"\s+")
    return rf"{pattern}\s*" if padded or text[-1].isspace() else pattern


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
