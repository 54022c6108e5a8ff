"""The log formats of training frameworks.

To add a framework, add one entry to `FORMATS`. Most lines need only a trigger and a regex whose
groups are named `step`, `total_steps`, `train_loss`, `val_loss`, `val_step`, or after a metric.
"""

import math
import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, number, numbers


class Format(Struct, frozen=True):
    """One kind of line that a framework prints."""

    trigger: str  # Text that every such line holds, unbroken by colour codes.
    pattern: str
    # What a match reports: by default its named groups, else a fixed report or a function's.
    report: Report | Callable[[re.Match[str]], Report] | None = None
    # Any program might print this line, so it counts only after another line of its framework.
    ambiguous: bool = False


_FINISHED = Report(finished=True)
_CUT_SHORT = Report(cut_short=True)
_MODEL_IS_SPLIT = Report(model_is_split=True)

# The `key: value |` fields of a training line in Megatron, its forks and nanotron.
_FIELDS = {
    "lm loss": "train_loss",
    "lm-loss": "train_loss",
    "lm_loss": "train_loss",
    "loss": "train_loss",
    "tokens_per_sec": "tokens_per_second",
    "tokens per second": "tokens_per_second",
    "tokens_per_sec_per_gpu": "tokens_per_second_per_gpu",
    "tokens-per-second-per-gpu": "tokens_per_second_per_gpu",
    "tokens per gpu per second (tgs)": "tokens_per_second_per_gpu",
    "tokens/sec/GPU": "tokens_per_second_per_gpu",
    "throughput per GPU (TFLOP/s/GPU)": "tflops_per_gpu",
    "TFLOPs": "tflops_per_gpu",
    "model_tflops_per_gpu": "tflops_per_gpu",
}


def _training_line(match: re.Match[str]) -> Report:
    fields = {}
    for field in match["fields"].split("|"):
        key, _, value = field.partition(":")
        fields[key.strip()] = value
    figures = numbers({_FIELDS[key]: value for key, value in fields.items() if key in _FIELDS})
    figures.update(step=float(match["step"]), total_steps=float(match["total_steps"]))
    if flops := number(fields.get("approx flops per GPU", "").replace("FLOPS", "")):
        figures["tflops_per_gpu"] = flops / 1e12
    if not figures.get("train_loss"):
        figures.pop("train_loss", None)
        figures.update(_omitted_nan_loss(numbers(fields)))
    return Report(figures)


def _nanotron_line(match: re.Match[str]) -> Report:
    report = _training_line(match)
    return replace(report, interval_from=int(match["step"]))


def _nanotron_start(match: re.Match[str]) -> Report:
    return Report({"total_steps": float(match["total"])}, interval_from=int(match["start"]))


def _log_interval(match: re.Match[str]) -> Report:
    return Report(log_interval=int(match[1]))


def _omitted_nan_loss(fields: Figures) -> Figures:
    """Megatron omits a NaN loss. It also omits the loss while fp16 settles on a loss scale."""
    settling = fields.get("number of skipped iterations") and fields.get("loss scale", 1) > 1
    nan = fields.get("number of nan iterations") or math.isnan(fields.get("grad norm", 0))
    return {"train_loss": math.nan} if nan and not settling else {}


def _megatron_evaluation(match: re.Match[str]) -> Report:
    # The loss on the test set is also printed as "validation loss".
    if regex(r"(?i)(?<![a-z])test").search(f"{match['name']} {match['when']}"):
        return Report()
    return Report(
        numbers({"val_loss": match["loss"], "val_step": match["step"]}),
        finished=match["step"] is None,
        evaluated_last=match["step"] is None or match["split"] is not None,
    )


def _megatron_params(match: re.Match[str]) -> Report:
    # Ranks print at the same moment, so one line can hold several counts.
    if any(rank.strip("(0, )") for rank, _ in match.re.findall(match.string)):
        return _MODEL_IS_SPLIT
    return Report(rank_params=number(match[2]))


# In this order, the first format that matches a line reads it.
FORMATS: dict[str, list[Format]] = {
    # Megatron-LM, Megatron-DeepSpeed, BigCode's fork and GPT-NeoX.
    "megatron": [
        Format(
            "iteration",
            r"iteration +(?P<step>\d+)/ *(?P<total_steps>\d+) \|(?P<fields>.*)",
            _training_line,
        ),
        Format(
            " value: ",
            r"(?<!\S)(?P<name>\S+) (?:loss|results) at (?P<when>iteration (?P<step>\d+)"
            r"(?P<split> on [^|]* set)?|the end of training[\w ]*) ?\|"
            rf"(?:[^|]*\|){{0,20}}? (?:lm[ _-])?loss value: (?P<loss>{NUMBER})",
            _megatron_evaluation,
        ),
        Format("train_iters", r"^ *train_iters \.+ (?P<total_steps>\d+)"),
        Format("iteration", r"setting training iterations to (?P<total_steps>\d+)"),
        Format("training is done", r"\[after training is done\]", _FINISHED),
        Format(
            " parameters",
            r"number of parameters on (?:\([\w, ]+\) )?model parallel rank ([(\d, )]+): (\d+)",
            _megatron_params,
        ),
        Format(
            "parallel_size ",
            r"^ *(?:(?:tensor_|pipeline_|expert_)?model|pipe|moe_expert)_parallel_size"
            r" \.+ (?![01]\b)\d",
            _MODEL_IS_SPLIT,
        ),
    ],
    "deepspeed": [Format("UNIQUE_PARAMS", r"UNIQUE_PARAMS=(?P<params>\d+)")],
    "nanotron": [
        Format(
            "iteration",
            r"iteration: (?P<step>\d{1,15}) / (?P<total_steps>\d+) \|(?P<fields>.*)",
            _nanotron_line,
        ),
        Format(
            "iteration",
            r"train_steps: (?P<total>\d+) \| start_iteration_step: (?P<start>\d{1,15})",
            _nanotron_start,
        ),
        Format("iteration", r"iteration_step_info_interval=(\d{1,15})", _log_interval),
        Format("kill switch", r"Detected kill switch", _CUT_SHORT, ambiguous=True),
        Format(" parameters", r"Total number of parameters: (?P<params>[\d.]+[KMGBT]?) \("),
        Format("Saving checkpoint at", r"Saving checkpoint at \S*/(?P<step>\d+)$", ambiguous=True),
    ],
    "torchtitan": [
        Format("step: ", rf"validate step: +(?P<val_step>\d+) +loss: +(?P<val_loss>{NUMBER})"),
        # Pipeline stages other than the last print a loss of -1.
        Format(
            "step: ",
            rf"step: +(?P<step>\d+) +loss: +(?:-1\.0+|(?P<train_loss>{NUMBER})) .{{0,80}}?memory: "
            r".{0,80}?[tw]ps: (?P<tokens_per_second_per_gpu>[\d,]+)"
            r"(?: +tflops: (?P<tflops_per_gpu>[\d,.]+))?",
        ),
        Format(" steps ", r"total steps (?P<total_steps>\d+) \(warmup"),
        Format(" parameters", r"size: (?P<params>[\d,]+) total parameters"),
        Format("Ran out of data", r"Ran out of data; last step", _CUT_SHORT),
        Format("Training completed", r"Training completed$", _FINISHED, ambiguous=True),
    ],
    # The Trainer's loss lines are read together with its progress bar, in huggingface.py.
    "transformers": [
        Format(" steps ", r"Total optimization steps = (?P<total_steps>[\d,]+)"),
        Format(" parameters", r"Number of trainable parameters = (?P<params>[\d,]+)"),
        Format("eval_loss", rf"(?:^|>>) +eval_loss += +(?P<val_loss>{NUMBER})$"),
    ],
}

_ENTRIES = [(framework, entry) for framework, entries in FORMATS.items() for entry in entries]
FORMAT_TRIGGERS = [entry.trigger for _, entry in _ENTRIES]


def read_format(text: str, frameworks_seen: set[str]) -> Report | None:
    """What the line reports in the first format that matches. Adds its framework to the set."""
    for framework, entry in _ENTRIES:
        if entry.trigger not in text or (entry.ambiguous and framework not in frameworks_seen):
            continue
        if match := regex(entry.pattern).search(text):
            frameworks_seen.add(framework)
            if callable(entry.report):
                return entry.report(match)
            return entry.report or Report(numbers(match.groupdict()))
    return None
