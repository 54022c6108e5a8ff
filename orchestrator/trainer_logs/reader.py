"""Reads an attempt's log: as it streams, or from its file for results and excerpts."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Progress
from orchestrator.model.settings import DivergenceRule
from orchestrator.trainer_logs.first_error import ERROR_TRIGGERS, TRACEBACK, FaultFinder
from orchestrator.trainer_logs.formats import FORMAT_TRIGGERS, FormatReader
from orchestrator.trainer_logs.huggingface import CLEARED_BAR, Redrawings, Trainer, split_bar
from orchestrator.trainer_logs.lightning import EPOCH, EpochBar
from orchestrator.trainer_logs.lines import LONGEST_LINE, Line, LineScanner, clean, sample_lines
from orchestrator.trainer_logs.progress import OnLoss, ProgressTracker
from orchestrator.trainer_logs.reports import Figures, Report, read_json
from orchestrator.trainer_logs.tail import as_drawn
from orchestrator.trainer_logs.user_patterns import read_patterns, triggers_of

BAR = "%|"
_TRIGGERS = ("{", BAR, CLEARED_BAR, EPOCH, *ERROR_TRIGGERS, *FORMAT_TRIGGERS)

_CURVE = {"step", "train_loss", "val_loss"}

CHUNK = 1 << 18
_MESSAGE_PREFIX = 40  # Characters of a fault's message by which its line is found.
_EXCERPT_REACH = 1 << 21  # Bytes. Hundreds of ranks can print between two frames of one rank.


class LogReader:
    """Turns output, in chunks split anywhere, into the attempt's progress and its fault.

    `earlier` is the previous attempt's progress. None of its figures are reported again.
    `on_redrawn_loss` gets the Trainer's losses once more, for use if `redrawn_exactly` holds.
    """

    def __init__(
        self,
        patterns: Sequence[str] = (),
        earlier: Progress | None = None,
        on_loss: OnLoss | None = None,
        divergence: DivergenceRule = "rise",
        on_redrawn_loss: OnLoss | None = None,
    ) -> None:
        self._patterns = patterns
        self._earlier_target = earlier.total_steps if earlier else None
        triggers = [*_TRIGGERS, *(word for pattern in patterns for word in triggers_of(pattern))]
        self._scanner = LineScanner(triggers, self._wants_every_line)
        self._formats = FormatReader(self._scanner.watch_for)
        self._epoch_bar = EpochBar()
        self._trainer = Trainer()
        self._redrawings = Redrawings(on_redrawn_loss)
        self._tracker = ProgressTracker(earlier, on_loss, divergence)
        self._faults = FaultFinder()
        self._by_patterns: set[str] = set()  # The figures that the user's patterns have given.
        self._by_lines: set[str] = set()  # Figures that log lines give, which outrank a bar's.
        self._offset = 0
        self._closed = False
        self.advanced_at = -1  # The offset of the last line that showed training go on.

    @property
    def progress(self) -> Progress:
        progress = self._tracker.progress
        if (validation := self._redrawings.last_validation) and self.redrawn_exactly:
            step, loss = validation
            if loss == progress.val_loss and step > (progress.val_step or 0):
                progress = replace(progress, val_step=step)
        if progress.step is not None or progress.total_steps:
            return progress
        unsettled = not self._closed or bool(self.fault)
        bar = self._trainer.unconfirmed_progress(unsettled, self._earlier_target)
        if bar is None:
            return progress
        return replace(
            progress,
            first_step=bar.first_step,
            first_gaps=bar.first_gaps,
            step=bar.step,
            total_steps=bar.total_steps,
        )

    @property
    def redrawn_exactly(self) -> bool:
        """Whether the steps come from the Trainer's bar, which was redrawn for each line."""
        has_other_source = self._by_lines or self._by_patterns & _CURVE
        return self._redrawings.is_exact and not has_other_source

    @property
    def fault(self) -> Fault | None:
        """The first real error so far. It is withdrawn if training recovers."""
        return self._tracker.divergence.fault or self._faults.fault

    @property
    def standing_error(self) -> Fault | None:
        return self._faults.standing_error

    def feed(self, chunk: bytes) -> None:
        for line in self._scanner.feed(chunk):
            self._read(line)

    def feed_sample(self, chunk: bytes) -> None:
        """Like `feed`, but reads only a sample of a flood of progress lines."""
        for skipped, lines in sample_lines(chunk):
            self._scanner.skip(skipped)
            self.feed(lines)

    def skip_to(self, step: int) -> None:
        """Notes that training reached this step, in lines that will not be fed."""
        self._tracker.step = step

    def close(self) -> None:
        """Reads a last line that has no line end."""
        self.feed(b"\n")
        self._add_from_trainer(self._trainer.flush())
        self._closed = True

    def exited_cleanly(self) -> None:
        """Notes that the script exited 0 unasked, the only sign that some trainers ended."""
        if not self._faults.fault:
            self._tracker.exited_cleanly(
                drew_epochs=self._epoch_bar.was_drawn,
                ran_out_of_epochs=self._trainer.ran_out_of_epochs,
            )

    def _wants_every_line(self) -> bool:
        return self._faults.in_traceback or bool(self._epoch_bar.wrapping or self._redrawings.cut)

    def _read(self, line: Line) -> None:
        self._offset = line.offset
        if not self._by_lines:
            self._redrawings.read(line)
        own = read_patterns(self._patterns, line.text) if self._patterns else {}
        if EPOCH in line.text or self._epoch_bar.wrapping:
            self._read_epoch_bar(line.text)
        if BAR in line.text:
            line = self._read_bar(line)
        report = self._recognise(line.text) if line.text else None
        if own or report:
            self._add(report or Report(), own)
        if line.text and not report:
            self._faults.read(line)

    def _read_epoch_bar(self, text: str) -> None:
        report = self._epoch_bar.read(text, "lightning" in self._formats.seen)
        if report and "step" not in self._by_lines:
            self._add_from_trainer([report])

    def _read_bar(self, line: Line) -> Line:
        self._epoch_bar.note_other_bar(line.text)
        drawing, rest = split_bar(line)
        if not rest.text and "=" in line.text and (report := self._formats.read(line.text)):
            self._add_from_trainer([report])  # The figures stand inside the bar, as Composer's do.
        if drawing:
            is_trainer = "transformers" in self._formats.seen
            announced = self._tracker.total_steps if is_trainer else None
            self._add_from_trainer(self._trainer.draw(drawing, announced))
        return rest

    def _recognise(self, text: str) -> Report | None:
        if text[-1] == "}":
            if report := read_json(text):
                # fairseq's JSON has its numbers in quotes, and is one of the formats.
                return (self._formats.read(text) if report.scores else None) or report
            if "{'" in text:
                self._add_from_trainer(self._trainer.log(text[text.index("{'") :]))
        return self._formats.read(text)

    def _add_from_trainer(self, reports: Iterable[Report]) -> None:
        for report in reports:
            self._track(_without(report, self._by_patterns | self._by_lines))

    def _add(self, report: Report, own: Figures) -> None:
        if "step" in own and "step" not in self._by_patterns:
            self._tracker.forget_steps()
        self._by_patterns.update(own)
        if self._by_patterns:
            report = _without(report, self._by_patterns)
            report = replace(report, figures=report.figures | own)
        self._track(report)
        evaluation = self._tracker.evaluation
        if "step" in report.figures and (evaluation.shortfall or not evaluation.running):
            self._by_lines.update(("step", "total_steps"))
            self._redrawings.cut = ""

    def _track(self, report: Report) -> None:
        if self._tracker.add(report, self._offset):
            self._faults.training_went_on()
            self.advanced_at = self._offset
        elif self._tracker.step is None and "val_loss" in report.figures:
            self.advanced_at = self._offset


class ErrorReader(LogReader):
    """For a stage, whose bars and losses are no training: only its errors count."""

    @property
    def progress(self) -> Progress:
        return Progress()

    @property
    def fault(self) -> Fault | None:
        return self._faults.fault


def _without(report: Report, names: set[str]) -> Report:
    if names.isdisjoint(report.figures) and not report.scores:
        return report
    return replace(
        report,
        figures={k: v for k, v in report.figures.items() if k not in names},
        scores={k: v for k, v in report.scores.items() if k not in names},
    )


def read_log(
    path: Path,
    patterns: Sequence[str] = (),
    earlier: Progress | None = None,
    divergence: DivergenceRule = "rise",
) -> LogReader:
    """A reader that has read the whole file."""
    reader = LogReader(patterns, earlier, divergence=divergence)
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            reader.feed(chunk)
    reader.close()
    return reader


def error_excerpt(path: Path, fault: Fault, lines: int = 15) -> list[str]:
    """The failing rank's last lines up to its fault, going no further back than its traceback."""
    through = _lines_through(path, fault)
    if not through:
        return [fault.message] if fault.message else []
    *before, last = through
    excerpt = [last.text]
    for line in reversed(before):
        if len(excerpt) >= lines:
            break
        if line.rank == last.rank and line.text.strip(" ^~"):
            excerpt.append(TRACEBACK if line.text.endswith(TRACEBACK) else line.text)
            if excerpt[-1] == TRACEBACK:
                break
    return excerpt[::-1]


def _lines_through(path: Path, fault: Fault) -> list[Line]:
    """The lines up to the fault's own, which ends the list."""
    if fault.offset is None:
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, fault.offset - _EXCERPT_REACH))
        before, after = file.read(fault.offset - start), file.read(2 * LONGEST_LINE)
    # The log may hold lines that the reader was not fed, such as the runner's own.
    shift = max(0, after.find(fault.message[:_MESSAGE_PREFIX].encode()))
    last = after[shift:].replace(b"\r", b"\n").partition(b"\n")[0]
    raw = (before + after[:shift] + last).split(b"\n") if after else []
    return [clean(as_drawn(line)) for line in raw]
