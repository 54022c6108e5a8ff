"""nanotron's log, which has no end marker."""

import re

from msgspec.structs import replace

from orchestrator.frameworks.megatron.log import other_fields, training_line
from orchestrator.trainer_logs.formats import Format, interrupted
from orchestrator.trainer_logs.reports import Report


def _training_line(match: re.Match[str]) -> Report:
    report = training_line(match)
    return replace(report, interval_from=int(match["step"]))


def _start(match: re.Match[str]) -> Report:
    return Report({"total_steps": float(match["total"])}, interval_from=int(match["start"]))


def _log_interval(match: re.Match[str]) -> Report:
    return Report(log_interval=int(match[1]))


FORMATS = {
    "nanotron": [
        Format(
            "iteration",
            r"iteration: (?P<step>\d{1,15}) / (?P<total_steps>\d+) \|(?P<fields>.*)",
            _training_line,
            others=other_fields,
        ),
        Format(
            "iteration",
            r"train_steps: (?P<total>\d+) \| start_iteration_step: (?P<start>\d{1,15})",
            _start,
        ),
        Format("iteration", r"iteration_step_info_interval=(\d{1,15})", _log_interval),
        Format(
            "kill switch",
            r"Detected kill switch",
            interrupted("nanotron's kill switch"),
            ambiguous=True,
        ),
        Format(" parameters", r"Total number of parameters: (?P<params>[\d.]+[KMGBT]?) \("),
        Format("Saving checkpoint at", r"Saving checkpoint at \S*/(?P<step>\d+)$", ambiguous=True),
    ],
}
