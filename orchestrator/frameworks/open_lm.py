"""open_lm's log."""

import re

from orchestrator.trainer_logs.formats import FINISHED, NAN, TRAIN, VAL, Format
from orchestrator.trainer_logs.reports import NUMBER, Report, numbers


def _training_line(match: re.Match[str]) -> Report:
    """open_lm prints no step, so its count of samples stands for one."""
    figures = numbers(match.groupdict())
    epoch, samples, size = (figures.pop(name) for name in ("epoch", "samples", "size"))
    return Report(figures | {"step": epoch * size + samples})


FORMATS = {
    "open_lm": [
        Format(
            "Train Epoch: ",
            rf"Train Epoch: (?P<epoch>\d+) \[ *(?P<samples>\d+)/(?P<size>\d+) \(\d+%\)\] "
            rf"Loss: {TRAIN} "
            rf".*?Batch \(t\): [\d.]+, (?P<tokens_per_second>{NUMBER})/s",
            _training_line,
        ),
        Format("evaluation loss: ", rf"^evaluation loss: {VAL}$", ambiguous=True),
        Format(" parameters", r"Model \(has (?P<params>\d+) parameters\)", preamble=True),
        Format("Training exiting", r"Training exiting due to NaN value", NAN),
        Format(
            "Ending training",
            r"desired number of tokens\. Ending training",
            FINISHED,
            ambiguous=True,
        ),
    ],
}
