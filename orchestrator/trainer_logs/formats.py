"""The lines that frameworks print. To add a framework, add its entries to `FORMATS`."""

import math
import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.trainer_logs.figures import NUMBER, Figures, Report, number, numbers
from orchestrator.trainer_logs.lines import regex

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


def _groups(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()))


def _end(match: re.Match[str]) -> Report:
    return Report(finished=True)


def _cut_short(match: re.Match[str]) -> Report:
    return Report(cut_short=True)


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
        figures.update(_absent_loss(numbers(fields)))
    return Report(figures)


def _nanotron_line(match: re.Match[str]) -> Report:
    report = _training_line(match)
    return replace(report, interval_from=int(match["step"]))


def _nanotron_start(match: re.Match[str]) -> Report:
    return Report({"total_steps": float(match["total"])}, interval_from=int(match["start"]))


def _log_interval(match: re.Match[str]) -> Report:
    return Report(log_interval=int(match[1]))


def _model_is_split(match: re.Match[str]) -> Report:
    return Report(model_is_split=True)


def _absent_loss(fields: Figures) -> Figures:
    """Megatron leaves out a NaN loss, but also that of steps skipped while fp16 finds its scale."""
    settling = fields.get("number of skipped iterations") and fields.get("loss scale", 1) > 1
    nan = fields.get("number of nan iterations") or math.isnan(fields.get("grad norm", 0))
    return {"train_loss": math.nan} if nan and not settling else {}


def _evaluation(match: re.Match[str]) -> Report:
    # The loss on the test set is also printed as "validation loss".
    if regex(r"(?i)(?<![a-z])test").search(f"{match['name']} {match['when']}"):
        return Report()
    return Report(
        numbers({"val_loss": match["loss"], "val_step": match["step"]}),
        finished=match["step"] is None,
        evaluated_last=match["step"] is None or match["split"] is not None,
    )


def _rank_params(match: re.Match[str]) -> Report:
    # Ranks print at the same moment, so one line can hold several counts.
    if any(rank.strip("(0, )") for rank, _ in match.re.findall(match.string)):
        return Report(model_is_split=True)
    return Report(rank_params=number(match[2]))


class Format(Struct, frozen=True):
    """One kind of line. By default the pattern's named groups are its figures."""

    framework: str
    trigger: str  # Text that every such line holds, unbroken by colour codes.
    pattern: str
    read: Callable[[re.Match[str]], Report] = _groups
    ambiguous: bool = False  # Anyone might print it: it counts after another of its framework's.


FORMATS = (
    # Megatron-LM, Megatron-DeepSpeed, BigCode's fork and GPT-NeoX.
    Format(
        "megatron",
        "iteration",
        r"iteration +(?P<step>\d+)/ *(?P<total_steps>\d+) \|(?P<fields>.*)",
        _training_line,
    ),
    Format(
        "megatron",
        " value: ",
        r"(?<!\S)(?P<name>\S+) (?:loss|results) at "
        r"(?P<when>iteration (?P<step>\d+)(?P<split> on [^|]* set)?|the end of training[\w ]*) ?\|"
        rf"(?:[^|]*\|){{0,20}}? (?:lm[ _-])?loss value: (?P<loss>{NUMBER})",
        _evaluation,
    ),
    Format("megatron", "train_iters", r"^ *train_iters \.+ (?P<total_steps>\d+)"),
    Format("megatron", "iteration", r"setting training iterations to (?P<total_steps>\d+)"),
    Format("megatron", "training is done", r"\[after training is done\]", _end),
    Format(
        "megatron",
        " parameters",
        r"number of parameters on (?:\([\w, ]+\) )?model parallel rank ([(\d, )]+): (\d+)",
        _rank_params,
    ),
    Format(
        "megatron",
        "parallel_size ",
        r"^ *(?:(?:tensor_|pipeline_|expert_)?model|pipe|moe_expert)_parallel_size"
        r" \.+ (?![01]\b)\d",
        _model_is_split,
    ),
    Format("deepspeed", "UNIQUE_PARAMS", r"UNIQUE_PARAMS=(?P<params>\d+)"),
    Format(
        "nanotron",
        "iteration",
        r"iteration: (?P<step>\d{1,15}) / (?P<total_steps>\d+) \|(?P<fields>.*)",
        _nanotron_line,
    ),
    Format(
        "nanotron",
        "iteration",
        r"train_steps: (?P<total>\d+) \| start_iteration_step: (?P<start>\d{1,15})",
        _nanotron_start,
    ),
    Format("nanotron", "iteration", r"iteration_step_info_interval=(\d{1,15})", _log_interval),
    Format("nanotron", "kill switch", r"Detected kill switch", _cut_short, ambiguous=True),
    Format("nanotron", " parameters", r"Total number of parameters: (?P<params>[\d.]+[KMGBT]?) \("),
    Format(
        "nanotron",
        "Saving checkpoint at",
        r"Saving checkpoint at \S*/(?P<step>\d+)$",
        ambiguous=True,
    ),
    Format(
        "torchtitan",
        "step: ",
        rf"validate step: +(?P<val_step>\d+) +loss: +(?P<val_loss>{NUMBER})",
    ),
    # Pipeline stages other than the last print a loss of -1.
    Format(
        "torchtitan",
        "step: ",
        rf"step: +(?P<step>\d+) +loss: +(?:-1\.0+|(?P<train_loss>{NUMBER})) .{{0,80}}?memory: "
        r".{0,80}?[tw]ps: (?P<tokens_per_second_per_gpu>[\d,]+)"
        r"(?: +tflops: (?P<tflops_per_gpu>[\d,.]+))?",
    ),
    Format("torchtitan", " steps ", r"total steps (?P<total_steps>\d+) \(warmup"),
    Format("torchtitan", " parameters", r"size: (?P<params>[\d,]+) total parameters"),
    Format("torchtitan", "Ran out of data", r"Ran out of data; last step", _cut_short),
    Format("torchtitan", "Training completed", r"Training completed$", _end, ambiguous=True),
    # The Trainer's own log lines and its progress bar are read together, in huggingface.py.
    Format("transformers", " steps ", r"Total optimization steps = (?P<total_steps>[\d,]+)"),
    Format("transformers", " parameters", r"Number of trainable parameters = (?P<params>[\d,]+)"),
    Format("transformers", "eval_loss", rf"(?:^|>>) +eval_loss += +(?P<val_loss>{NUMBER})$"),
)


class Formats:
    """Reads lines by `FORMATS`, and remembers which frameworks have spoken."""

    def __init__(self) -> None:
        self.seen: set[str] = set()

    def read(self, text: str) -> Report | None:
        for entry in FORMATS:
            if entry.trigger not in text or (entry.ambiguous and entry.framework not in self.seen):
                continue
            if match := regex(entry.pattern).search(text):
                self.seen.add(entry.framework)
                return entry.read(match)
        return None
