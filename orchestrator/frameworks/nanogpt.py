"""The logs of nanoGPT and its descendants: modded-nanogpt, nanochat and llm.c."""

import re

from orchestrator.trainer_logs.formats import (
    FINISHED,
    STEP,
    TOTAL,
    TRAIN,
    VAL,
    Format,
    at_interval,
    with_nan_from_validation,
)
from orchestrator.trainer_logs.reports import NUMBER, Report, numbers

_NANOCHAT = rf"\([\d.]+%\) \| loss: {TRAIN} \|(?:.*? tok/sec: (?P<tokens_per_second>[\d,]+))?"
_LLMC_STEP = rf"step +{STEP}/{TOTAL}"
_LLMC_SPEED = r"(?:.*? (?P<tokens_per_second>\d+) tok/s)?"


def _validated_only(match: re.Match[str]) -> Report:
    return Report(with_nan_from_validation(numbers(match.groupdict())))


def _without_target(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()), open_ended=True)


FORMATS = {
    "nanogpt": [
        Format(", time", rf"\biter {STEP}: loss {TRAIN}, time:? \d", at_interval),
        Format(": train loss ", rf"\bstep {STEP}: train loss {TRAIN}, val loss {VAL}$"),
        Format(
            "max_iters = ",
            r"(?:^|Overriding: )max_iters = (?P<total_steps>[\d_]+) *(?:#|$)",
            preamble=True,
        ),
        Format(" parameters", r"^number of parameters: (?P<params>[\d.]+M)$", preamble=True),
    ],
    "modded-nanogpt": [
        Format(
            "train_time:",
            rf"\bstep:{STEP}/{TOTAL} (?:train_loss:{TRAIN} )?(?:val_loss:{VAL} )?"
            rf"(?:val_bpb:(?P<val_bpb>{NUMBER}) )?.{{0,200}}?train_time:",
            _validated_only,
        ),
        Format("stopping_early: ", r"^stopping_early: ", FINISHED, ambiguous=True),
    ],
    "nanochat": [
        Format("%) | loss: ", rf"\bstep {STEP}/{TOTAL} {_NANOCHAT}"),
        Format("%) | loss: ", rf"\bstep {STEP} {_NANOCHAT}", _without_target),
        Format("| Training loss: ", rf"Step {STEP}/{TOTAL} \| Training loss: {TRAIN} ?\| lrm"),
        Format("| Validation", rf"Step {STEP} \| Validation loss: {VAL}", ambiguous=True),
        Format(
            "| Validation", rf"Step \d+ \| Validation bpb: (?P<val_bpb>{NUMBER})", ambiguous=True
        ),
        Format("| CORE", rf"Step \d+ \| CORE metric: (?P<core_metric>{NUMBER})", ambiguous=True),
        Format(" parameters", r"^Number of parameters: (?P<params>[\d,]+)", preamble=True),
    ],
    "llm.c": [
        Format("z)| norm ", rf"{_LLMC_STEP} \| loss +{TRAIN} \(\S+z\)\| norm {_LLMC_SPEED}"),
        Format("| train loss ", rf"{_LLMC_STEP} \| train loss +{TRAIN} \| norm {_LLMC_SPEED}"),
        Format(
            ": train loss ",
            rf"{_LLMC_STEP}: train loss {TRAIN} (?=norm |\(acc |\([\d.]+ ms){_LLMC_SPEED}",
        ),
        Format(": train loss ", rf"step {STEP}: train loss {TRAIN} \(took "),
        Format("val loss ", rf"^val loss {VAL}$", ambiguous=True),
        Format("HellaSwag: ", r"^HellaSwag: \d+/\d+ = (?P<hellaswag>[\d.]+)", ambiguous=True),
        Format("parameters", r"^(?:\| )?num_parameters[ :|]+(?P<params>\d+)", preamble=True),
        # The lines of its main.log.
        Format(" trl:", rf"^s:{STEP} trl:{TRAIN}"),
        Format(" tel:", rf"^s:(?P<val_step>\d+) tel:{VAL}"),
    ],
}
