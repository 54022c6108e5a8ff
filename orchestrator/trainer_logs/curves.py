"""A run's losses at each step, and a quick way to read them from a log.

A long log is mostly one line over and over, with other numbers. Such lines are read with a single
regex, which is many times quicker than the `LineReader` that reads all the others.
"""

import heapq
import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.trainer_logs.formats import FormatReader
from orchestrator.trainer_logs.lines import BAR, clean
from orchestrator.trainer_logs.reader import LineReader
from orchestrator.trainer_logs.reports import STANDARD, Figures, Report, read_json

if TYPE_CHECKING:
    from orchestrator.trainer_logs.series import Series, Spool

Point = tuple[int, int, float | None, float | None]
"""A step, the attempt that trained it (from 1), its training loss and its validation loss."""
Extend = Callable[[list[int], dict[str, list[float]]], None]  # Takes steps, and figures by name.

_CHUNK = 1 << 18
_NUMBER = rb"\d++(?:\.\d++)?+(?:[eE][-+]?\d\d?)?+"
_SIGNED = rb"(?:(?<=[ :=])-)?+" + _NUMBER
_LOSS = rb"(?=[0.]*+[1-9])" + _NUMBER  # Some formats give a loss of 0 a meaning of its own.
_GROUPS = {"step": rb"\d{1,15}", "train_loss": _LOSS, "val_loss": _LOSS}
_LOSSES = ("train_loss", "val_loss")
_LONGEST_REPEATED = 4000  # Bytes. The regex for a longer line would be slow to compile.


class Curve:
    """Points in the order of their steps, in 32 bytes each. A missing loss is stored as NaN.

    Given a spool, it keeps the other metrics there, as its `series`.
    """

    def __init__(self, spool: "Spool | None" = None) -> None:
        self.series: Series | None = spool.new_series() if spool else None
        self._reported: dict[str, int] = {}  # For each loss, the last step that `add_figures` had.
        self._steps, self._attempts = array("q"), array("q")
        self._train, self._val = array("d"), array("d")

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Point]:
        train, val = ((None if math.isnan(x) else x for x in xs) for xs in (self._train, self._val))
        return zip(self._steps, self._attempts, train, val, strict=True)

    def add(self, attempt: int, step: int, name: str, loss: float | None) -> None:
        losses = self._train if name == "train_loss" else self._val
        losses[self._place(step, attempt)] = math.nan if loss is None else loss

    def add_figures(self, attempt: int, step: int, figures: Figures) -> None:
        for name in (name for name in _LOSSES if name in figures):
            self.add(attempt, step, name, figures[name] if math.isfinite(figures[name]) else None)
            self._reported[name] = max(step, self._reported.get(name, 0))
        if self.series:
            self.series.add(step, figures)

    def extend(self, attempt: int, steps: list[int], figures: dict[str, list[float]]) -> None:
        """As `add` for each of these rising steps, but at once if all are new."""
        if self.series:
            self.series.extend(steps, figures)
        losses = {name: figures[name] for name in _LOSSES if name in figures}
        if steps and self._steps and steps[0] <= self._steps[-1]:
            for name, values in losses.items():
                for step, loss in zip(steps, values, strict=True):
                    self.add(attempt, step, name, loss)
            return
        self._steps.extend(steps)
        self._attempts.extend([attempt] * len(steps))
        for name, stored in (("train_loss", self._train), ("val_loss", self._val)):
            stored.extend(losses.get(name) or [math.nan] * len(steps))

    def update(self, other: "Curve") -> None:
        """Takes in every figure that the other has."""
        if self.series and other.series:
            self.series.take(other.series)
        self._add_points(other)

    def continued_by(self, later: "Curve") -> "Curve":
        """Adds the points of a later attempt. If a step repeats, the later attempt wins."""
        if self.series and later.series:
            self.series.take(later.series)
        if not self:
            later.series = self.series
            return later
        for step, attempt, train_loss, val_loss in later:
            # An evaluation just after a resume keeps the earlier attempt's training loss.
            if train_loss is not None or val_loss is None:
                self._attempts[self._place(step, attempt)] = attempt
                self.add(attempt, step, "train_loss", train_loss)
            self.add(attempt, step, "val_loss", val_loss)
        return self

    def corrected(self, exact: "Curve") -> "Curve":
        """With each figure of `exact` in place of its own, up to that figure's last step there."""
        if self.series and exact.series:
            self.series.correct(exact.series)
        if not exact:
            return self
        train_until, val_until = (exact._reported.get(name, -1) for name in _LOSSES)
        kept = (
            (
                step,
                attempt,
                train if step > train_until else None,
                val if step > val_until else None,
            )
            for step, attempt, train, val in self
        )
        curve = Curve()
        curve._add_points(heapq.merge(kept, exact, key=itemgetter(0)))
        curve.series = self.series
        return curve

    def fill_from(self, other: "Curve") -> None:
        """Takes the other's losses of a kind that it has none of, and the metrics that it lacks."""
        if self.series and other.series:
            other.series.correct(self.series)
            self.series = other.series
        has_train, has_val = (not all(map(math.isnan, xs)) for xs in (self._train, self._val))
        self._add_points(
            (step, attempt, None if has_train else train, None if has_val else val)
            for step, attempt, train, val in other
        )

    def _add_points(self, points: Iterable[Point]) -> None:
        for step, attempt, train_loss, val_loss in points:
            if train_loss is not None:
                self.add(attempt, step, "train_loss", train_loss)
            if val_loss is not None:
                self.add(attempt, step, "val_loss", val_loss)

    def _place(self, step: int, attempt: int) -> int:
        """The position of the step's point, which is made if there is none."""
        steps, place = self._steps, len(self._steps)
        if place and step <= steps[-1]:
            place = place - 1 if step == steps[-1] else bisect_left(steps, step)
            if steps[place] == step:
                return place
        steps.insert(place, step)
        self._attempts.insert(place, attempt)
        self._train.insert(place, math.nan)
        self._val.insert(place, math.nan)
        return place


class _Repeated(NamedTuple):
    """A regex for lines that differ only in their numbers, and the figure in each of its groups."""

    regex: re.Pattern[bytes]
    names: list[str]


def feed_file(path: Path, reader: LineReader, extend: Extend) -> None:
    """Reads a whole log. The figures of repeated lines go to `extend`, and not to the reader."""
    repeated = None
    with path.open("rb") as file:
        while block := file.read(_CHUNK) + file.readline(_CHUNK):
            line = block.rsplit(b"\n", 2)[-2:][0]
            # The user's patterns may tell lines apart by their numbers.
            if not (reader.patterns or (repeated and repeated.regex.match(line + b"\n"))):
                repeated = _lines_like(line, reader) or repeated
            if repeated:
                _read_repeats(block, repeated, reader, extend)
            else:
                reader.feed(block)
    reader.close()


def _lines_like(line: bytes, reader: LineReader) -> _Repeated | None:
    """None unless this is a training line whose step and losses stand in it as plain numbers.

    To learn what a number means, the line is read again with another number in its place. If one
    figure becomes that number, it is that figure. If more changes, the number may not vary.
    """
    formats = FormatReader(reader.formats, reads_all=reader.reads_all)

    def read(raw: bytes) -> Report:
        text = clean(raw.decode(errors="replace")).text
        is_plain = BAR not in text and "\r" not in text
        return (is_plain and (read_json(text) or formats.read(text))) or Report()

    def wanted(report: Report) -> Figures:
        return {k: v for k, v in report.figures.items() if reader.reads_all or k in STANDARD}

    report = read(line) if len(line) <= _LONGEST_REPEATED else Report()
    figures = wanted(report)
    if report.epoch_mean or not {"step", "train_loss"} <= figures.keys() or "val_step" in figures:
        return None
    # Only the reader knows whether a repeated validation loss is a new one.
    fixed = {"total_steps", "val_loss"} if report.repeats_val else {"total_steps"}
    pattern, names, end = b"^", [], 0
    for number in re.finditer(rb" *+(%b)" % _SIGNED, line):
        other = re.sub(rb"\d", lambda digit: b"%d" % (int(digit[0]) % 9 + 1), number[1], count=1)
        then = wanted(read(line[: number.start(1)] + other + line[number.end() :]))
        changed = [name for name in figures | then if figures.get(name) != then.get(name)]
        slot = re.escape(number[1]) if changed else _SIGNED
        if len(changed) == 1 and changed[0] not in fixed and then.get(changed[0]) == float(other):
            names.append(changed[0])
            slot = b"(%b)" % _GROUPS.get(changed[0], _SIGNED)
        pattern += re.escape(line[end : number.start()]) + b" *+" + slot
        end = number.end()
    if not figures.keys() - fixed <= {*names}:
        return None
    return _Repeated(re.compile(pattern + re.escape(line[end:]) + b"\n", re.MULTILINE), names)


def _read_repeats(block: bytes, repeated: _Repeated, reader: LineReader, extend: Extend) -> None:
    """Takes each line that keeps the pace of the two before it. The reader gets the others."""
    step_group = repeated.names.index("step") + 1
    taken: list[re.Match[bytes]] = []

    def feed(text: bytes) -> None:
        if taken:
            columns = zip(*(line.groups() for line in taken), strict=True)
            texts = dict(zip(repeated.names, columns, strict=True))
            steps = list(map(int, texts.pop("step")))
            extend(steps, {name: list(map(float, each)) for name, each in texts.items()})
            reader.skip_to(steps[-1])
            taken.clear()
        reader.feed(text)

    read = end = last_step = last_gap = 0
    training = False
    for line in repeated.regex.finditer(block):
        start, step = line.start(), int(line[step_group])
        gap = step - last_step if 0 < start == end else 0
        end = line.end()
        if 0 < gap == last_gap:
            if read < start:
                feed(block[read:start])
                read, progress = start, reader.progress
                training = progress.step == last_step and not progress.finished
            if training:
                taken.append(line)
                read = end
        last_step, last_gap = step, gap
    feed(block[read:])
