"""OLMo and OLMo-core, which print the step on one line and each figure on a line below it."""

import re

from orchestrator.trainer_logs.formats import (
    FINISHED,
    NAN,
    STEP,
    TOTAL,
    TRAIN,
    Format,
    interrupted,
    metric_line,
    unless_test_set,
)
from orchestrator.trainer_logs.reports import NUMBER, Report, Stop, numbers

_LOSS = r"(?:CrossEntropyLoss|CE loss)"


def _evaluation(match: re.Match[str]) -> Report:
    """Each set gives a column of its own."""
    return Report(unless_test_set(match).figures | numbers({f"{match['set']}_loss": match["loss"]}))


FORMATS = {
    "olmo": [
        Format(
            "[step=",
            rf"\[step={STEP}/(?:{TOTAL}|\?+)(?:,(?:epoch|eta)=[^\]]*)?\]$",
        ),
        Format("train/C", rf"\btrain/{_LOSS}={TRAIN}$", ambiguous=True),
        Format(
            "/C",
            rf"(?:^|\s)(?:eval/(?:lm/)?)?(?P<set>[\w.-]+)/{_LOSS}=(?P<loss>{NUMBER})$",
            _evaluation,
            ambiguous=True,
        ),
        Format(
            "throughput/device/",
            rf"/(?:tokens_per_second|TPS)=(?P<tokens_per_second_per_gpu>{NUMBER})$",
            ambiguous=True,
        ),
        Format(" parameters", r"Total number of parameters: (?P<params>[\d,]+)$", preamble=True),
        Format("nan loss", r"ValueError: nan loss encountered", NAN, ambiguous=True),
        Format(
            " loss encountered", r"RuntimeError: (?:nan|inf) loss encountered", NAN, ambiguous=True
        ),
        Format(
            "Run canceled",
            r"Run canceled.*time limit",
            interrupted("OLMo's time_limit", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Run canceled",
            r"Run canceled.*\bSIG[A-Z]",
            interrupted("a signal to OLMo", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Run canceled",
            r"Run canceled",
            Report(stop=Stop(steps_may_follow=True)),
            ambiguous=True,
        ),
        Format("Training complete", r"Training complete$", FINISHED, ambiguous=True),
        metric_line("/", r"^\s+(?P<name>[\w.-]+/[^=]{1,90})="),
    ],
}
