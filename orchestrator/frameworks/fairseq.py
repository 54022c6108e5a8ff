"""fairseq's log, in each of its `--log-format`s."""

import re

from orchestrator.trainer_logs.formats import EARLY_STOP, FINISHED, NAN, Format
from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.names import VALIDATION_WORDS
from orchestrator.trainer_logs.reports import NUMBER, Report, numbers


def _line(match: re.Match[str]) -> Report:
    """Reads `loss=9.1,`, `| loss 9.1 |` and `"valid_loss": "9.1"` alike."""
    prefix = match.groupdict().get("prefix") or ""
    fields = dict(regex(rf'\b(\w+)(?:=| |": ")({NUMBER})').findall(match.string))
    step, loss, speed = (fields.get(prefix + name, "") for name in ("num_updates", "loss", "wps"))
    split = match.groupdict().get("split") or prefix.rstrip("_") or "train"
    if split in VALIDATION_WORDS:
        return Report(numbers({"step": step, "val_loss": loss}))
    if split != "train":
        return Report()
    figures = numbers({"step": step, "train_loss": loss, "tokens_per_second": speed})
    return Report(figures, epoch_mean=bool(prefix) or "| loss " in match.string)


FORMATS = {
    "fairseq": [
        Format("num_updates", r"epoch \d+: +\d+ / \d+ .*\bnum_updates=", _line),
        Format(
            "num_updates",
            r"epoch \d+ \| (?:valid on '(?P<split>[^']+)' subset \| )?loss .*\| num_updates ",
            _line,
        ),
        Format("num_updates", r'\{"epoch": \d.*"(?P<prefix>\w*)num_updates": "', _line),
        Format(
            "model params: ", r"num\. (?:shared )?model params: (?P<params>[\d,]+)", preamble=True
        ),
        Format(
            "FloatingPointError",
            r"FloatingPointError: (?:Minimum loss scale|gradients are Nan)",
            NAN,
            ambiguous=True,
        ),
        # Its time limit counts earlier attempts too, so a resumed run would stop after one step.
        Format(
            "Stopping training",
            r"Stopping training due to cumulative_training_time",
            EARLY_STOP,
            ambiguous=True,
        ),
        Format("early stop", r"early stop since valid performance", EARLY_STOP, ambiguous=True),
        Format("done training", r"done training in [\d.]+ seconds", FINISHED, ambiguous=True),
    ],
}
