"""How a framework declares the lines of its log, and how a line is read by those formats.

Most lines need only a trigger and a regex whose groups are named `step`, `total_steps`,
`train_loss`, `val_loss`, `val_step`, or after a metric. The formats themselves are in frameworks/.
"""

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.names import figure_of, split_of
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, Stop, number, numbers

# `lr: 3e-4`, `lr=3e-4` or `lr 3e-4`. Between bars, a name may have several words.
_LABELLED = (
    r"(?P<name>(?<=\| )[A-Za-z][\w/ ]{0,40}?|(?<![\w/.-])[A-Za-z][\w/]{0,60})(?:[:=] *| +)"
    rf"(?P<value>(?>{NUMBER})(?:[KMB]\b)?)(?P<percent>%)?"
    # It is no time, date, fraction or progress bar, and no word such as `info`.
    r"(?![:/-]\d|%?\|\S)(?<![nf](?=\w))"
)


def labelled_numbers(match: re.Match[str]) -> Figures:
    """The numbers in a training line that its pattern passes over, each under its label."""
    taken = [range(*match.span(name)) for name in match.re.groupindex]
    figures = {}
    for field in regex(_LABELLED).finditer(match.string, match.start()):
        name, value = field["name"], number(field["value"])
        is_read = any(field.start("value") in span for span in taken) or figure_of(name)
        if value is not None and not is_read:
            figures[name] = round(value / 100, 12) if field["percent"] else value
    return figures


def unread_numbers(fields: Mapping[str, str], read: Container[str] = ()) -> Figures:
    """The numbers among a line's fields, less its step, its losses and those that were `read`."""
    return numbers({k: v for k, v in fields.items() if k not in read and not figure_of(k)})


class Format(Struct, frozen=True):
    """One kind of line that a framework prints."""

    trigger: str  # Text that every such line holds, unbroken by colour codes.
    pattern: str
    # What a match reports: by default its named groups, else a fixed report or a function's.
    report: Report | Callable[[re.Match[str]], Report] | None = None
    # Any program might print this line, so it counts only after another line of its framework.
    ambiguous: bool = False
    # A setting printed before training, whose figures wait for another line of its framework.
    preamble: bool = False
    # The other numbers of a line that has a training loss, which are read only for curves.
    others: Callable[[re.Match[str]], Figures] = labelled_numbers
    # The whole line is read only for curves.
    only_for_curves: bool = False


Formats = Mapping[str, Sequence[Format]]
"""By framework. The first format that matches a line reads it."""

STEP, TOTAL = r"(?P<step>\d{1,15})", r"(?P<total_steps>\d+)"
TRAIN, VAL = rf"(?P<train_loss>{NUMBER})", rf"(?P<val_loss>{NUMBER})"

FINISHED = Report(finished=True)
EARLY_STOP = Report(stop=Stop(early_stopping=True, steps_may_follow=True))
NAN = Report({"train_loss": math.nan})  # The trainer stops on a NaN without printing it.


def interrupted(by: str, *, steps_may_follow: bool = False) -> Report:
    return Report(stop=Stop(by, steps_may_follow=steps_may_follow))


def at_interval(match: re.Match[str]) -> Report:
    """A line of a trainer that logs every few steps, and prints nothing when it ends."""
    return Report(numbers(match.groupdict()), interval_from=int(match["step"]))


def unless_test_set(match: re.Match[str]) -> Report:
    """A loss on one of several evaluation sets, which the line names."""
    is_test = split_of(match["set"]) == "test"
    return Report({} if is_test else numbers({"val_loss": match["loss"]}))


def metric_line(trigger: str, label: str) -> Format:
    """For a trainer that gives each metric a line. `label` has the group `name`."""
    return Format(
        trigger,
        rf"{label}(?P<value>{NUMBER})$",
        lambda match: Report(unread_numbers({match["name"]: match["value"]})),
        ambiguous=True,
        only_for_curves=True,
    )


def with_nan_from_validation(figures: Figures) -> Figures:
    """Where no training loss is printed, a NaN shows only in the validation loss."""
    val_loss = figures.get("val_loss", 0)
    return figures if math.isfinite(val_loss) else {"train_loss": val_loss} | figures


class FormatReader:
    """Reads the lines of one log. `watch_for` is told the triggers of a framework that appears."""

    def __init__(
        self,
        formats: Formats,
        watch_for: Callable[[list[str]], None] = lambda _: None,
        *,
        reads_all: bool = False,
    ) -> None:
        self._reads_all = reads_all
        self.seen: set[str] = set()
        self._formats, self._watch_for = formats, watch_for
        self._preambles: dict[str, Figures] = {}
        self._entries = self._usable_entries()

    def read(self, text: str) -> Report | None:
        """What the line reports in the first format that matches."""
        for trigger, framework, entry in self._entries:
            if trigger not in text or not (match := regex(entry.pattern).search(text)):
                continue
            report = entry.report(match) if callable(entry.report) else entry.report
            report = report or Report(numbers(match.groupdict()))
            if entry.preamble:
                self._preambles.setdefault(framework, {}).update(report.figures)
                continue
            if self._reads_all and "train_loss" in report.figures:
                report = replace(report, figures=entry.others(match) | report.figures)
            if framework not in self.seen:
                self.seen.add(framework)
                self._entries = self._usable_entries()
                self._watch_for([t for t, name, _ in self._entries if name == framework])
            if preamble := self._preambles.pop(framework, None):
                return replace(report, figures=preamble | report.figures)
            return report
        return None

    def _usable_entries(self) -> list[tuple[str, str, Format]]:
        """Those of the frameworks seen come first, since most lines are theirs."""
        return [
            (entry.trigger, framework, entry)
            for framework in sorted(self._formats, key=lambda name: name not in self.seen)
            for entry in self._formats[framework]
            if (framework in self.seen or not entry.ambiguous)
            and (self._reads_all or not entry.only_for_curves)
        ]
