"""Composer's console log, and the figures in its progress bar."""

import re

from orchestrator.trainer_logs.formats import (
    STEP,
    TOTAL,
    TRAIN,
    Format,
    metric_line,
    unless_test_set,
)
from orchestrator.trainer_logs.reports import NUMBER, Report


def _batch(match: re.Match[str]) -> Report:
    """Composer logs its count of batches before it trains on the next one."""
    return Report({"step": float(match[1]) + 1})


FORMATS = {
    "composer": [
        Format("[batch=", rf"(?<!\])\[batch={STEP}/{TOTAL}\]:?$"),
        Format("Train time/batch", r"Train time/batch: (\d+)$", _batch),
        Format("loss/train/total", rf"Train loss/train/total: {TRAIN}"),
        Format(
            "loss/train/total",
            rf"^train +(?:\d+%\|[^|]*\| *{STEP}/{TOTAL} \[(?=.*(?:ba/s|s/ba)))?"
            rf".*loss/train/total={TRAIN}",
        ),
        Format(
            "Eval metrics/",
            r"Eval metrics/(?P<set>(?:eval|val)[\w/.-]*)/(?:Language)?CrossEntropy: "
            rf"(?P<loss>{NUMBER})",
            unless_test_set,
            ambiguous=True,
        ),
        Format(
            "tokens_per_sec",
            rf"Train throughput/tokens_per_sec: (?P<tokens_per_second>{NUMBER})",
            ambiguous=True,
        ),
        metric_line(": ", r"^\s*(?:Train|Eval) (?P<name>[\w.-]+/\S{1,90}): "),
    ],
}
