"""MaxText's log."""

import re

from msgspec.structs import replace

from orchestrator.trainer_logs.formats import (
    EARLY_STOP,
    NAN,
    STEP,
    TOTAL,
    TRAIN,
    VAL,
    Format,
    interrupted,
)
from orchestrator.trainer_logs.reports import Report, numbers


def _params(match: re.Match[str]) -> Report:
    return Report(numbers({"params": match[1] + "B"}))


FORMATS = {
    "maxtext": [
        Format(
            "step: ",
            rf"completed step: {STEP}, seconds: [\d.]+, "
            r"(?:TFLOP/s(?:/device)?: (?P<tflops_per_gpu>[\d.]+), )?"
            rf"(?:Tokens/s/device: (?P<tokens_per_second_per_gpu>[\d.]+), )?"
            rf".{{0,200}}?\bloss: {TRAIN}",
        ),
        Format(
            "after step",
            rf"(?:eval metrics|average loss) after step[:= ]+(?P<val_step>\d+)"
            rf".{{0,80}}? (?:eval_)?loss=(?:[\w.]+\()?{VAL}",
            ambiguous=True,
        ),
        Format("steps: ", rf"Config param steps: {TOTAL}$", preamble=True),
        Format(
            " parameters",
            r"number parameters: ([\d.]+) billion",
            _params,
            preamble=True,
        ),
        Format(
            "Aborting training", r"Aborting training due to (?:NaN|Inf) loss", NAN, ambiguous=True
        ),
        Format(
            "target_eval_loss=",
            r"Early stop and exit loop|Training stopped: Target loss",
            replace(EARLY_STOP, finished=True),
            ambiguous=True,
        ),
        Format(
            "Job is preempted",
            r"Training stopped: Job is preempted",
            interrupted("a preemption notice to MaxText"),
            ambiguous=True,
        ),
    ],
}
