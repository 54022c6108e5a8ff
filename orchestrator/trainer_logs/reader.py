"""Reads an attempt's log as it streams, and an excerpt of its error from its file."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Progress
from orchestrator.model.settings import DivergenceRule
from orchestrator.trainer_logs.first_error import ERROR_TRIGGERS, TRACEBACK, FaultFinder
from orchestrator.trainer_logs.formats import FormatReader, Formats
from orchestrator.trainer_logs.lines import LONGEST_LINE, Line, LineScanner, clean, sample_lines
from orchestrator.trainer_logs.progress import OnFigures, OnLoss, ProgressTracker
from orchestrator.trainer_logs.reports import Figures, Report, read_json
from orchestrator.trainer_logs.tail import as_drawn
from orchestrator.trainer_logs.user_patterns import read_patterns, triggers_of

_MESSAGE_PREFIX = 40  # Characters of a fault's message by which its line is found.
_EXCERPT_REACH = 1 << 21  # Bytes. Hundreds of ranks can print between two frames of one rank.


class LineReader:
    """Turns output, in chunks split anywhere, into the attempt's progress and its fault.

    A figure comes from the user's `patterns`, else from a line of JSON or in one of the `formats`,
    else from a progress bar. `LogReader` in frameworks/logs.py gives the formats and reads bars.
    `earlier` is the previous attempt's progress. None of its figures are reported again.
    With `on_figures` it reads every number of a training line, as curves need, and is slower.
    """

    _TRIGGERS: tuple[str, ...] = ("{", *ERROR_TRIGGERS)

    def __init__(
        self,
        formats: Formats,
        patterns: Sequence[str],
        earlier: Progress | None,
        on_loss: OnLoss | None,
        divergence: DivergenceRule,
        on_figures: OnFigures | None = None,
    ) -> None:
        self.formats, self.patterns = formats, patterns
        self.reads_all = on_figures is not None
        triggers = [*self._TRIGGERS]
        triggers += (each.trigger for each in chain(*formats.values()) if not each.ambiguous)
        triggers += (word for pattern in patterns for word in triggers_of(pattern))
        self._scanner = LineScanner(triggers, self._wants_every_line)
        self._format_reader = FormatReader(
            formats, self._scanner.watch_for, reads_all=self.reads_all
        )
        self._tracker = ProgressTracker(earlier, on_loss, divergence, on_figures)
        self._faults = FaultFinder()
        self._by_patterns: set[str] = set()  # The figures that the user's patterns have given.
        self._by_lines: set[str] = set()  # Figures that log lines give, which outrank a bar's.
        self._offset = 0
        self.advanced_at = -1  # The offset of the last line that showed training go on.

    @property
    def progress(self) -> Progress:
        return self._tracker.progress

    @property
    def fault(self) -> Fault | None:
        """The first real error so far. It is withdrawn if training recovers."""
        return self._tracker.divergence.fault or self._faults.fault

    @property
    def standing_error(self) -> Fault | None:
        return self._faults.standing_error

    def feed(self, chunk: bytes) -> None:
        for line in self._scanner.feed(chunk):
            self._offset = line.offset
            own = read_patterns(self.patterns, line.text) if self.patterns else {}
            rest = self._read_bars(line)
            report = self._recognise(rest.text) if rest.text else None
            if own or report:
                self._add(report or Report(), own)
            if rest.text and not report:
                self._faults.read(rest)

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

    def _wants_every_line(self) -> bool:
        return self._faults.in_traceback

    def _read_bars(self, line: Line) -> Line:
        """Takes in what the line says of a progress bar, and returns it without the bar."""
        return line

    def _recognise(self, text: str) -> Report | None:
        if text[-1] == "}" and (report := read_json(text)):
            # JSON that has its step and its loss in quotes may be one of the formats.
            return (self._format_reader.read(text) if report.scores else None) or report
        return self._format_reader.read(text)

    def _add_from_bar(self, reports: Iterable[Report]) -> None:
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

    def _track(self, report: Report) -> None:
        if self._tracker.add(report, self._offset):
            self._faults.training_went_on()
            self.advanced_at = self._offset
        elif self._tracker.step is None and "val_loss" in report.figures:
            self.advanced_at = self._offset


def _without(report: Report, names: set[str]) -> Report:
    if names.isdisjoint(report.figures) and not report.scores:
        return report
    return replace(
        report,
        figures={k: v for k, v in report.figures.items() if k not in names},
        scores={k: v for k, v in report.scores.items() if k not in names},
    )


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
