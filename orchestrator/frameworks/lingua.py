"""Meta Lingua's log. The line with its parameter count is read by torchtitan's format."""

from orchestrator.trainer_logs.formats import STEP, TOTAL, TRAIN, Format, at_interval
from orchestrator.trainer_logs.reports import NUMBER

FORMATS = {
    "lingua": [
        Format(
            "step: ",
            rf"step: {STEP} +acc: \d+ +loss: +{TRAIN} +grad: "
            rf"(?:.*? wps: (?P<tokens_per_second_per_gpu>{NUMBER}))?",
            at_interval,
        ),
        Format("steps: ", rf"^ *steps: {TOTAL}$", preamble=True),
    ],
}
