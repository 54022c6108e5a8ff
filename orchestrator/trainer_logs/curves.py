"""A run's losses at every step, and a quick way to read them from a log.

A long log is mostly one line over and over, with other numbers. Such lines are read with a single
regex, which is many times quicker than the `LineReader` that reads all the others.
"""

import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.trainer_logs.formats import FormatReader, Formats
from orchestrator.trainer_logs.lines import BAR, clean
from orchestrator.trainer_logs.reader import LineReader
from orchestrator.trainer_logs.reports import read_json

Point = tuple[int, int, float | None, float | None]
"""A step, the attempt that trained it (from 1), its training loss and its validation loss."""
Extend = Callable[[list[int], dict[str, list[float]]], None]  # Takes steps, and losses by name.

_CHUNK = 1 << 18
_NUMBER = rb"\d++(?:\.\d++)?+(?:[eE][-+]?\d\d?)?+"
_LOSS = rb"(?=[0.]*+[1-9])" + _NUMBER  # Some formats give a loss of 0 a meaning of its own.
_GROUPS = {"step": rb"\d{1,15}", "train_loss": _LOSS, "val_loss": _LOSS}
_LONGEST_REPEATED = 4000  # Bytes. The regex for a longer line would be slow to compile.


class Curve:
    """Points in the order of their steps, in 32 bytes each. A missing loss is stored as NaN."""

    def __init__(self) -> None:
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

    def extend(self, attempt: int, steps: list[int], losses: dict[str, list[float]]) -> None:
        """As `add` for each of these rising steps, but at once if all are new."""
        if steps and self._steps and steps[0] <= self._steps[-1]:
            for name, values in losses.items():
                for step, loss in zip(steps, values, strict=True):
                    self.add(attempt, step, name, loss)
            return
        self._steps.extend(steps)
        self._attempts.extend([attempt] * len(steps))
        for name, stored in (("train_loss", self._train), ("val_loss", self._val)):
            stored.extend(losses.get(name) or [math.nan] * len(steps))

    def continued_by(self, later: "Curve") -> "Curve":
        """If a step repeats, the later attempt wins."""
        if not self:
            return later
        for step, attempt, train_loss, val_loss in later:
            # An evaluation just after a resume keeps the earlier attempt's training loss.
            if train_loss is not None or val_loss is None:
                self._attempts[self._place(step, attempt)] = attempt
                self.add(attempt, step, "train_loss", train_loss)
            self.add(attempt, step, "val_loss", val_loss)
        return self

    def corrected(
        self, name: str, losses: dict[int, float], attempt_at: Callable[[int], int]
    ) -> "Curve":
        """With these in place of its own losses of that name, up to the last of their steps."""
        curve, last = Curve(), max(losses)
        points = [
            (step, attempt, each, loss)
            for step, attempt, *both in self
            for each, loss in zip(("train_loss", "val_loss"), both, strict=True)
            if loss is not None and (each != name or step > last)
        ]
        points += [(step, attempt_at(step), name, loss) for step, loss in losses.items()]
        for step, attempt, each, loss in sorted(points):
            curve.add(attempt, step, each, loss if math.isfinite(loss) else None)
        return curve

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


def feed_file(path: Path, reader: LineReader, extend: Extend) -> None:
    """Reads a whole log. The losses of repeated lines go to `extend`, and not to the reader."""
    repeated = None
    with path.open("rb") as file:
        while block := file.read(_CHUNK) + file.readline(_CHUNK):
            if not reader.patterns:  # The user's patterns may tell lines apart by their numbers.
                repeated = _regex_like(block.rsplit(b"\n", 2)[-2:][0], reader.formats) or repeated
            if repeated:
                _read_repeats(block, repeated, reader, extend)
            else:
                reader.feed(block)
    reader.close()


def _regex_like(line: bytes, formats: Formats) -> re.Pattern[bytes] | None:
    """A regex for lines that differ from this one only in their numbers.

    It has a group for the step and for each loss. There is none unless this is a training line in
    which these figures stand as plain numbers.
    """
    text = clean(line.decode(errors="replace")).text
    if len(line) > _LONGEST_REPEATED or BAR in text or "\r" in text:
        return None
    report = read_json(text) or FormatReader(formats).read(text)
    figures = report.figures.copy() if report and not report.epoch_mean else {}
    fixed = [figures.get("total_steps")]
    if report and report.repeats_val:  # Only the reader knows whether such a loss is a new one.
        fixed.append(figures.pop("val_loss", None))
    if "step" not in figures or "train_loss" not in figures or "val_step" in figures:
        return None
    wanted = {figures[name]: name.encode() for name in _GROUPS if name in figures}
    *pieces, ending = re.split(rb" *+(%b)" % _NUMBER, line)
    pattern = b"^"
    for words, number in zip(pieces[::2], pieces[1::2], strict=True):
        if name := wanted.get(float(number)):
            # Of two equal numbers either may be the figure, so they must be equal in every line.
            group = b"(?P<%b>%b)" % (name, _GROUPS[name.decode()])
            slot = b"(?P=%b)" % name if group in pattern else group
        else:
            slot = re.escape(number) if float(number) in fixed else _NUMBER
        pattern += re.escape(words) + b" *+" + slot
    regex = re.compile(pattern + re.escape(ending) + b"\n", re.MULTILINE)
    return regex if regex.groupindex.keys() == _GROUPS.keys() & figures.keys() else None


def _read_repeats(
    block: bytes, repeated: re.Pattern[bytes], reader: LineReader, extend: Extend
) -> None:
    """Takes each line that keeps the pace of the two before it. The reader gets the others."""
    names = [name for name in repeated.groupindex if name != "step"]
    taken: list[re.Match[bytes]] = []

    def feed(text: bytes) -> None:
        if taken:
            steps = [int(line["step"]) for line in taken]
            extend(steps, {name: [float(line[name]) for line in taken] for name in names})
            reader.skip_to(steps[-1])
            taken.clear()
        reader.feed(text)

    read = end = last_step = last_gap = 0
    training = False
    for line in repeated.finditer(block):
        start, step = line.start(), int(line["step"])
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
