"""fairseq's log, in each of its `--log-format`s."""

import re

from orchestrator.trainer_logs.formats import EARLY_STOP, FINISHED, NAN, Format, unread_numbers
from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.names import VALIDATION_WORDS
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, numbers


def _fields(match: re.Match[str]) -> dict[str, str]:
    """Reads `loss=9.1,`, `| loss 9.1 |` and `"valid_loss": "9.1"` alike."""
    return dict(regex(rf'\b([a-z]\w*)(?:=| |": ")({NUMBER})').findall(match.string))


def _others(match: re.Match[str]) -> Figures:
    """A line's other metrics. An epoch's summary, whose keys have a prefix, holds only means."""
    if match.groupdict().get("prefix"):
        return {}
    return unread_numbers(_fields(match), ("num_updates", "wps"))


def _line(match: re.Match[str]) -> Report:
    prefix = match.groupdict().get("prefix") or ""
    fields = _fields(match)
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
        Format("num_updates", r"epoch \d+: +\d+ / \d+ .*\bnum_updates=", _line, others=_others),
        Format(
            "num_updates",
            r"epoch \d+ \| (?:valid on '(?P<split>[^']+)' subset \| )?loss .*\| num_updates ",
            _line,
            others=_others,
        ),
        Format(
            "num_updates", r'\{"epoch": \d.*"(?P<prefix>\w*)num_updates": "', _line, others=_others
        ),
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
