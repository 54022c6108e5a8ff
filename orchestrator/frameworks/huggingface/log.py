"""The Trainer's log, less its losses, which bar.py reads together with its progress bar."""

import re

from orchestrator.trainer_logs.formats import Format, interrupted
from orchestrator.trainer_logs.names import split_of
from orchestrator.trainer_logs.reports import NUMBER, Report


def _metrics_heading(match: re.Match[str]) -> Report:
    return Report(heading="test" if match[1] == "predict" else split_of(match[1]) or "val")


FORMATS = {
    "transformers": [
        Format(" steps ", r"Total optimization steps = (?P<total_steps>[\d,]+)"),
        Format(" parameters", r"Number of trainable parameters = (?P<params>[\d,]+)"),
        Format("eval_loss", rf"(?:^|>>) +eval_loss += +(?P<val_loss>{NUMBER})$"),
        Format(" metrics *****", r"\*{5} (\S+) metrics \*{5}$", _metrics_heading),
        Format(
            "JIT checkpoint",
            r"will request JIT checkpoint",
            interrupted("a signal to the Trainer", steps_may_follow=True),
        ),
    ],
}
