"""`[logs] files`: an attempt's figures from TensorBoard, CSV and JSON lines files in its folder.

The folder also holds the files of earlier attempts, and perhaps those of a copied base model. A
TensorBoard event counts if it is dated within the attempt. Text has no dates, and a copy may have
a new time. So new text counts if the file was seen to grow, or was last written in the second half
of the attempt, because a copy is made once and before training starts.
"""

import csv
import math
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Progress, carried_on
from orchestrator.model.errors import InputError
from orchestrator.model.settings import Settings
from orchestrator.trainer_logs.curves import Curve
from orchestrator.trainer_logs.lines import LONGEST_LINE, regex
from orchestrator.trainer_logs.names import Split, figure_of, split_of, words_of
from orchestrator.trainer_logs.progress import ProgressTracker
from orchestrator.trainer_logs.reports import number, numbers, report_of
from orchestrator.trainer_logs.scores import json_fields
from orchestrator.trainer_logs.tfevents import read_events

if TYPE_CHECKING:
    from orchestrator.trainer_logs.series import Spool

Span = tuple[int, int, int]
"""Where an attempt's text starts and ends in a file, and a checksum that shows a rewrite."""

TENSORBOARD_FLUSH = 120  # Seconds for which its writer keeps events to itself, by default.
_QUICKEST_TRAINING = 2.0  # Seconds. In a shorter attempt, a file's time cannot reveal a copy.
_CLOCK_TICK = 0.02  # Seconds by which a file's time may be behind the clock.
_CHECKED = 1024  # Bytes at each end of what was read.

# Words that may stand beside a split's in the name of its folder or file, as in `Loss_val`.
_PLACE_WORDS = {"loss", "losses", "metrics", "log", "logs", "results", "history", "set"}
_MEGATRON_VALIDATION = "lm loss validation"
# These tags are no metrics: counters, Hugging Face's summary with its mean loss, and copies such as
# `loss vs samples`, whose step counts something else.
_SKIPPED = (
    r"(?:train/)?epoch|hp_metric|train/train_(?!tokens).*|eval/.*(?:runtime|_per_second)"
    r"|.*[ -]vs[ -].*|(?:val|test).*_step|_runtime|_timestamp"
)


def check_glob(pattern: str) -> None:
    """Raises InputError unless the pattern can name files in a run folder."""
    parts = Path(pattern).parts
    outside = not parts or Path(pattern).is_absolute() or ".." in parts
    if outside or parts[-1] == "**" or any("**" in part and part != "**" for part in parts):
        raise InputError(
            f"[logs] files: '{pattern}' names no file in a row's run folder. Write a path from "
            "that folder, with ** for any folders between, such as '**/metrics.csv'."
        )


def _split_of_place(path: Path) -> Split | None:
    """The split after which a file or its folder is named, as in `val.csv` or `test/events…`."""
    for name in (path.stem, path.parent.name):
        if len(words_of(name) - _PLACE_WORDS) == 1 and (split := split_of(name)):
            return split
    return None


class _File:
    """One file, read on from where the last look ended unless it has been rewritten."""

    def __init__(self, path: Path, owner: "MetricFiles", split: Split | None) -> None:
        self.path, self._owner, self._split = path, owner, split
        self.is_events = "tfevents" in path.name
        self.is_own = False  # It is known that this attempt wrote the text.
        self.written = 0.0
        self._stamp: tuple[int, float] | None = None
        self.span: Span = (0, 0, 0)
        self._header: list[str] | None = None  # The CSV header that applies to the next line.
        self._begin()

    def _begin(self) -> None:
        owner = self._owner
        self.curve = curve = Curve(owner.spool)
        self.tracker = ProgressTracker(
            owner.earlier,
            partial(curve.add, owner.attempt) if owner.attempt else None,
            owner.settings.divergence,
            curve.series.add if curve.series else None,
        )
        self.has_loss = self.has_train_loss = False
        self._validated_at: float | None = None

    def skip(self) -> None:
        """Pass over the text that is there now, since this attempt did not write it."""
        stat = self.path.stat()
        self._stamp = stat.st_size, stat.st_mtime
        with self.path.open("rb") as file:
            self.span = stat.st_size, stat.st_size, _checksum(file, stat.st_size)

    def read(self, *, ended: bool) -> None:
        """Until the attempt has ended, a last line without a line end is left for later."""
        with self.path.open("rb") as file:  # Opening it makes NFS show its true size.
            stat, (start, end, checksum) = self.path.stat(), self.span
            stamp = stat.st_size, stat.st_mtime
            if stamp == self._stamp and not ended:
                return
            self.is_own |= bool(self.written) and stamp != self._stamp and stat.st_size != end
            self._stamp = stamp
            if _checksum(file, end) != checksum:  # Lightning rewrites its CSV for a new column.
                start, end, self._header = 0, 0, None
                self._begin()
            end = self._read_between(file, end, stat.st_size, ended)
            self.span = start, end, _checksum(file, end)
            if not self.is_events and end > start:
                self.written = stat.st_mtime

    def read_again(self, span: Span) -> None:
        """Read the text that the runner found to be the attempt's, if it is still there."""
        start, end, checksum = span
        with self.path.open("rb") as file:
            if _checksum(file, end) == checksum:
                self._read_between(file, start, end, ended=True)
                self.is_own, self.span, self.written = True, span, self.path.stat().st_mtime

    def _read_between(self, file: BinaryIO, start: int, end: int, ended: bool) -> int:
        if self.is_events:
            file.seek(start)
            for when, step, scalars in read_events(file, end):
                if scalars and self._owner.since <= when <= self._owner.until:
                    self.written = when
                    self._add(scalars | {"step": float(step)})
            return file.tell()
        is_csv = self.path.suffix == ".csv"
        if is_csv and self._header is None:
            self._header = []
            for line, _ in _lines(file, 0, start, ended=True):
                self._take_header(line)
        position = start
        for line, position in _lines(file, start, end, ended):  # noqa: B007
            if not is_csv:
                self._add(json_fields(line.decode("utf-8-sig", errors="replace")))
            elif not self._take_header(line):
                self._add_row(line)
        return min(position, end)

    def _take_header(self, line: bytes) -> bool:
        """A resumed trainer may append a header of its own, with other columns."""
        if self._header and not regex(r"[^\W\d]{4}").search(line.decode(errors="replace")):
            return False  # Most lines hold only numbers, and need not be parsed twice.
        cells, known = _cells(line), self._header
        names_a_column = not known or any(
            cell in known or figure_of(cell) for cell in cells if cell
        )
        if not names_a_column or (known and any(number(cell) is not None for cell in cells)):
            return False
        self._header = cells
        return True

    def _add_row(self, line: bytes) -> None:
        cells, header = _cells(line), self._header or []
        if len(line) >= LONGEST_LINE:  # Its last cell is cut short, and those after it are missing.
            cells = cells[:-1]
        elif len(cells) != len(header):
            return
        texts = dict(zip(header, cells, strict=False))
        self._add(texts | numbers(texts))

    def _add(self, fields: dict[str, Any]) -> None:
        if _MEGATRON_VALIDATION in fields:  # Its test loss follows, under the same tag and step.
            if self._validated_at == fields.get("step"):
                return
            self._validated_at = fields.get("step")
        skipped = regex(_SKIPPED).fullmatch
        given = {tag: value for tag, value in fields.items() if value != "" and not skipped(tag)}
        report = report_of(given, self._split)
        figures, tracker = report.figures, self.tracker
        trains, step = "train_loss" in figures, figures.get("step")
        has_loss = trains or "val_loss" in figures
        if step is not None:
            behind = step < (tracker.step or 0)
            if trains and behind and step <= (tracker.first_step or 0):
                self._begin()  # What came before was another training.
            elif not trains and (behind or not (has_loss or (step and not self.has_loss))):
                figures["val_step"] = figures.pop("step")  # It may not be a training step.
        self.has_loss |= has_loss
        self.has_train_loss |= trains
        self.tracker.add(report, 0)


def _lines(file: BinaryIO, start: int, end: int, ended: bool) -> Iterator[tuple[bytes, int]]:
    """The first 64 KB of each line, and where it ends. A last line may wait for its line end."""
    position = file.seek(start)
    while position < end and (line := file.readline(min(LONGEST_LINE, end - position))):
        position, piece = position + len(line), line
        while piece and not piece.endswith(b"\n"):
            piece = file.readline(min(LONGEST_LINE, end - position))
            position += len(piece)
        if piece or ended:
            yield line, position


def _cells(line: bytes) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line.decode("utf-8-sig", errors="replace")]), [])
    return []


def _checksum(file: BinaryIO, end: int) -> int:
    """A checksum of the file's first bytes, and of the last ones before `end`."""
    file.seek(0)
    head = file.read(min(end, _CHECKED))
    return zlib.crc32(head + file.read(end - file.seek(max(0, end - _CHECKED))))


class MetricFiles:
    """What the files say of the attempt that began at `since`.

    Given the `attempt`'s number it keeps its curve, and with a `spool` the other metrics too.
    """

    def __init__(
        self,
        run_dir: Path,
        settings: Settings,
        earlier: Progress | None,
        since: float,
        *,
        attempt: int | None = None,
        spool: "Spool | None" = None,
    ) -> None:
        self.settings, self.earlier, self.attempt, self.spool = settings, earlier, attempt, spool
        self.since, self.until = since, math.inf
        self.progress = Progress()
        self.fault: Fault | None = None
        self._run_dir = run_dir
        self._files: dict[str, _File] = {}
        self._own: list[_File] = []
        self._search_at = self._read_at = 0.0

    @property
    def lag(self) -> float:
        """Seconds for which a new step may not show."""
        return TENSORBOARD_FLUSH if any(file.is_events for file in self._files.values()) else 0

    @property
    def spans(self) -> dict[str, Span]:
        own = (item for item in self._files.items() if item[1] in self._own)
        return {name: file.span for name, file in own if not file.is_events}

    def curve(self) -> Curve:
        curve = Curve(self.spool)
        for file in self._own:
            curve.update(file.curve)
        return curve

    def skip_existing(self) -> None:
        """Pass over what the files hold before the script starts."""
        for file in self._search():
            with suppress(OSError):
                file.skip()

    def poll(self) -> bool:
        """Read on, if a look is due. The longer a search or a read takes, the rarer it is."""
        began = time.monotonic()
        if began < self._read_at:
            return False
        pause = min(10, 1 + (time.time() - self.since) / 60)
        if began >= self._search_at:
            self._search()
            took = time.monotonic() - began
            self._search_at = began + max(pause * (6 if self._own else 1), 100 * took)
        began = time.monotonic()
        for file in self._files.values():
            with suppress(OSError):
                file.read(ended=False)
        self._read_at = began + max(pause, min(60, 20 * (time.monotonic() - began)))
        self._add_up()
        return True

    def close(self, until: float, spans: Mapping[str, Span] | None = None) -> None:
        """Read the rest. For an attempt that was not followed, `spans` are its runner's."""
        self.until, lasted = until, until - self.since
        late = self.since + (lasted / 2 if lasted > _QUICKEST_TRAINING else -_CLOCK_TICK)
        self._search()
        for name, file in self._files.items():
            with suppress(OSError):
                written = file.path.stat().st_mtime
                if spans and name in spans:
                    file.read_again(spans[name])
                elif file.is_events and written < self.since - TENSORBOARD_FLUSH:
                    continue
                elif file.is_events or file.written or late <= written <= until + 1:
                    file.read(ended=True)
                    file.is_own |= late <= written
        self._add_up()

    def filling(self, logged: Progress) -> Progress:
        """The log's progress, with what only the files give, and with their unrounded losses."""
        filed = self.progress
        started = filed if logged.first_step is None else logged
        has_train_loss = logged.train_loss is not None or "train_loss" in logged.cleared
        is_exact = _is_unrounded(filed.train_loss, logged.train_loss)
        trained = filed if is_exact or not has_train_loss else logged
        val_loss, val_step = _last_validation(filed, logged)
        metrics = {k: v for k, v in filed.metrics.items() if k not in logged.cleared}
        metrics |= logged.metrics
        known = metrics | {"train_loss": trained.train_loss, "val_loss": val_loss}
        cleared = dict.fromkeys(logged.cleared + filed.cleared)
        return replace(
            logged,
            first_step=started.first_step,
            first_gaps=started.first_gaps,
            step=filed.step if logged.step is None else logged.step,
            total_steps=logged.total_steps or filed.total_steps,
            train_loss=trained.train_loss,
            best_loss=trained.best_loss,
            val_loss=val_loss,
            val_step=val_step,
            metrics=metrics,
            cleared=tuple(name for name in cleared if known.get(name) is None),
        )

    def _search(self) -> list[_File]:
        new: dict[str, Split | None] = {}
        for pattern in self.settings.metric_files:
            # The trainer deletes old checkpoints as it goes. A bad pattern must not end a run.
            with suppress(OSError, InputError):
                check_glob(pattern)
                for path in self._run_dir.glob(pattern):
                    name = str(path.relative_to(self._run_dir))
                    if name not in self._files and path.is_file():
                        new[name] = _split_of_place(Path(name))
        # If the only files lie in `test`, that is the name of an experiment and not of a split.
        has_others = any(_split_of_place(Path(name)) != "test" for name in (*self._files, *new))
        for name, split in new.items():
            self._files[name] = _File(self._run_dir / name, self, split if has_others else None)
        return list(self._files.values())

    def _add_up(self) -> None:
        """Of the files with a training loss the last written wins, and the others add to it."""
        own = (f for f in self._files.values() if f.written and (f.is_events or f.is_own))
        self._own = sorted(own, key=lambda f: (not f.has_train_loss, f.has_loss, f.written))
        main = [file for file in self._own if file.has_train_loss][-1:] or self._own[-1:]
        self.progress, self.fault = Progress(), None
        for tracker in (file.tracker for file in main):
            every = [file.tracker.progress for file in self._own]
            trainings = sum(file.has_train_loss for file in self._own) or 1
            validations = [reduce(carried_on, every[:trainings]), *every[trainings:]]
            validated = max(reversed(validations), key=lambda p: (p.has_validated, p.val_step or 0))
            own_figures = tracker.progress
            self.progress = replace(
                reduce(carried_on, every),
                first_step=own_figures.first_step,
                first_gaps=own_figures.first_gaps,
                step=own_figures.step,
                train_loss=own_figures.train_loss,
                val_loss=validated.val_loss,
                val_step=validated.val_step,
                cleared=tuple(name for progress in every for name in progress.cleared),
            )
            fault = tracker.divergence.fault
            self.fault = fault and replace(fault, offset=None)  # It is at no place in the log.


def _last_validation(filed: Progress, logged: Progress) -> tuple[float | None, int | None]:
    """The validation loss and its step: the log's, unless the files have one of a later step."""
    step = filed.val_step
    if step is not None and step == filed.step and step + 1 == logged.step:
        step += 1  # Lightning's files count steps from 0, and its bar counts from 1.
    if _is_unrounded(filed.val_loss, logged.val_loss):
        return filed.val_loss, max(filter(None, [step, logged.val_step]), default=step)
    is_later = step is not None and logged.val_step is not None and step > logged.val_step
    if is_later or not logged.has_validated:
        return filed.val_loss, step
    return logged.val_loss, logged.val_step


def _is_unrounded(filed: float | None, logged: float | None) -> bool:
    return filed is not None and logged is not None and math.isclose(filed, logged, rel_tol=2e-3)
