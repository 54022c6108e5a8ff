"""The log of Megatron and its forks, whose `key: value |` fields nanotron and NeMo print too."""

import math
import re

from orchestrator.trainer_logs.formats import FINISHED, Format, interrupted, unread_numbers
from orchestrator.trainer_logs.names import split_of, standard_names
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, number, numbers

_SPEEDS = {
    "tokens_per_sec": "tokens_per_second",
    "tokens per second": "tokens_per_second",
    "tokens_per_sec_per_gpu": "tokens_per_second_per_gpu",
    "tokens-per-second-per-gpu": "tokens_per_second_per_gpu",
    "tokens per gpu per second (tgs)": "tokens_per_second_per_gpu",
    "tokens/sec/GPU": "tokens_per_second_per_gpu",
    "throughput per GPU (TFLOP/s/GPU)": "tflops_per_gpu",
    "TFLOPS_per_GPU": "tflops_per_gpu",
    "TFLOPs": "tflops_per_gpu",
    "model_tflops_per_gpu": "tflops_per_gpu",
}


def split_fields(text: str) -> dict[str, str]:
    fields = {}
    for field in text.split("|"):
        key, _, value = field.partition(":")
        fields[key.strip()] = value
    return fields


def loss_and_speeds(fields: dict[str, str]) -> dict[str, str]:
    texts = {_SPEEDS[key]: value for key, value in fields.items() if key in _SPEEDS}
    if name := standard_names(fields).get("train_loss"):
        texts["train_loss"] = fields[name]
    return texts


def other_fields(match: re.Match[str]) -> Figures:
    return unread_numbers(split_fields(match["fields"]), _SPEEDS)


def training_line(match: re.Match[str]) -> Report:
    fields = split_fields(match["fields"])
    figures = numbers(loss_and_speeds(fields))
    figures.update(step=float(match["step"]), total_steps=float(match["total_steps"]))
    if flops := number(fields.get("approx flops per GPU", "").replace("FLOPS", "")):
        figures["tflops_per_gpu"] = flops / 1e12
    if not figures.get("train_loss"):
        figures.pop("train_loss", None)
        figures.update(_omitted_nan_loss(numbers(fields)))
    return Report(figures)


def _omitted_nan_loss(fields: Figures) -> Figures:
    """Megatron omits a NaN loss. It also omits the loss while fp16 settles on a loss scale."""
    settling = fields.get("number of skipped iterations") and fields.get("loss scale", 1) > 1
    nan = fields.get("number of nan iterations") or math.isnan(fields.get("grad norm", 0))
    return {"train_loss": math.nan} if nan and not settling else {}


def _evaluation(match: re.Match[str]) -> Report:
    # The loss on the test set is also printed as "validation loss".
    if split_of(f"{match['name']} {match['when']}") == "test":
        return Report()
    return Report(
        numbers({"val_loss": match["loss"], "val_step": match["step"]}),
        finished=match["step"] is None,
        evaluated_last=match["step"] is None or match["split"] is not None,
    )


def _params(match: re.Match[str]) -> Report:
    # Ranks print at the same moment, so one line can hold several counts.
    if any(rank.strip("(0, )") for rank, _ in match.re.findall(match.string)):
        return Report(model_is_split=True)
    return Report(rank_params=number(match[2]))


FORMATS = {
    # Megatron-LM, Megatron-DeepSpeed, BigCode's fork and GPT-NeoX.
    "megatron": [
        Format(
            "iteration",
            r"iteration(?<!\d, iteration)(?<!Validation: iteration)"  # Those are NeMo's.
            r" +(?P<step>\d+)/ *(?P<total_steps>\d+) \|(?P<fields>.*)",
            training_line,
            others=other_fields,
        ),
        Format(
            " value: ",
            r"(?<!\S)(?P<name>\S+) (?:loss|results) at (?P<when>iteration (?P<step>\d+)"
            r"(?P<split> on [^|]* set)?|the end of training[\w ]*) ?\|"
            rf"(?:[^|]*\|){{0,20}}? (?:lm[ _-])?loss value: (?P<loss>{NUMBER})",
            _evaluation,
        ),
        Format("train_iters", r"^ *train_iters \.+ (?P<total_steps>\d+)"),
        Format("iteration", r"setting training iterations to (?P<total_steps>\d+)"),
        Format("training is done", r"\[after training is done\]", FINISHED),
        Format(
            "exiting program",
            r"exiting program after receiving SIG",
            interrupted("a signal to Megatron"),
            ambiguous=True,
        ),
        Format(
            "exiting program",
            r"exiting program after [\d.]+ minutes",
            interrupted("Megatron's --exit-duration-in-mins"),
            ambiguous=True,
        ),
        Format(
            "program at iteration",
            r"exiting (?:the )?program at iteration \d",
            interrupted("Megatron's --exit-interval"),
            ambiguous=True,
        ),
        Format(
            " parameters",
            r"number of parameters on (?:\([\w, ]+\) )?model parallel rank ([(\d, )]+): (\d+)",
            _params,
        ),
        Format(
            "parallel_size ",
            r"^ *(?:(?:tensor_|pipeline_|expert_)?model|pipe|moe_expert)_parallel_size"
            r" \.+ (?![01]\b)\d",
            Report(model_is_split=True),
        ),
    ],
    "deepspeed": [Format("UNIQUE_PARAMS", r"UNIQUE_PARAMS=(?P<params>\d+)")],
}
