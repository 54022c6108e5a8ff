"""Turns a line's fields into a report, for the formats whose named groups do not say it all."""

import math
import re

from msgspec.structs import replace

from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.names import VALIDATION_WORDS, split_of, standard_names
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, number, numbers

# The speeds among the `key: value |` fields of Megatron, its forks, nanotron and NeMo.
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


def _split(text: str) -> dict[str, str]:
    fields = {}
    for field in text.split("|"):
        key, _, value = field.partition(":")
        fields[key.strip()] = value
    return fields


def _loss_and_speeds(fields: dict[str, str]) -> dict[str, str]:
    texts = {_SPEEDS[key]: value for key, value in fields.items() if key in _SPEEDS}
    if name := standard_names(fields).get("train_loss"):
        texts["train_loss"] = fields[name]
    return texts


def training_line(match: re.Match[str]) -> Report:
    fields = _split(match["fields"])
    figures = numbers(_loss_and_speeds(fields))
    figures.update(step=float(match["step"]), total_steps=float(match["total_steps"]))
    if flops := number(fields.get("approx flops per GPU", "").replace("FLOPS", "")):
        figures["tflops_per_gpu"] = flops / 1e12
    if not figures.get("train_loss"):
        figures.pop("train_loss", None)
        figures.update(_omitted_nan_loss(numbers(fields)))
    return Report(figures)


def nanotron_line(match: re.Match[str]) -> Report:
    report = training_line(match)
    return replace(report, interval_from=int(match["step"]))


def nanotron_start(match: re.Match[str]) -> Report:
    return Report({"total_steps": float(match["total"])}, interval_from=int(match["start"]))


def log_interval(match: re.Match[str]) -> Report:
    return Report(log_interval=int(match[1]))


def _omitted_nan_loss(fields: Figures) -> Figures:
    """Megatron omits a NaN loss. It also omits the loss while fp16 settles on a loss scale."""
    settling = fields.get("number of skipped iterations") and fields.get("loss scale", 1) > 1
    nan = fields.get("number of nan iterations") or math.isnan(fields.get("grad norm", 0))
    return {"train_loss": math.nan} if nan and not settling else {}


def megatron_evaluation(match: re.Match[str]) -> Report:
    # The loss on the test set is also printed as "validation loss".
    if split_of(f"{match['name']} {match['when']}") == "test":
        return Report()
    return Report(
        numbers({"val_loss": match["loss"], "val_step": match["step"]}),
        finished=match["step"] is None,
        evaluated_last=match["step"] is None or match["split"] is not None,
    )


def megatron_params(match: re.Match[str]) -> Report:
    # Ranks print at the same moment, so one line can hold several counts.
    if any(rank.strip("(0, )") for rank, _ in match.re.findall(match.string)):
        return Report(model_is_split=True)
    return Report(rank_params=number(match[2]))


def nemo_line(match: re.Match[str]) -> Report:
    """NeMo's `iteration` restarts with each epoch, so the step is its `global_step`."""
    fields = _split(match["fields"])
    texts = _loss_and_speeds(fields)
    texts["step"] = fields.get("global_step", match["step"] if match["epoch"] == "0" else "")
    figures = numbers(
        texts | {"total_steps": match["total"], "val_loss": fields.get("val_loss", "")}
    )
    if figures.get("train_loss") == 0:  # Pipeline stages other than the last have no loss.
        del figures["train_loss"]
    return Report(figures, repeats_val=True)


def repeating_val(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()), repeats_val=True)


def at_interval(match: re.Match[str]) -> Report:
    """A line of a trainer that logs every few steps, and prints nothing when it ends."""
    return Report(numbers(match.groupdict()), interval_from=int(match["step"]))


def at_end(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()), finished=True)


def without_target(match: re.Match[str]) -> Report:
    return Report(numbers(match.groupdict()), open_ended=True)


def validated_only(match: re.Match[str]) -> Report:
    return Report(with_nan_from_validation(numbers(match.groupdict())))


def with_nan_from_validation(figures: Figures) -> Figures:
    """Where no training loss is printed, a NaN shows only in the validation loss."""
    val_loss = figures.get("val_loss", 0)
    return figures if math.isfinite(val_loss) else {"train_loss": val_loss} | figures


def fairseq_line(match: re.Match[str]) -> Report:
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


def olmo_evaluation(match: re.Match[str]) -> Report:
    """Each set gives a column of its own."""
    return Report(unless_test_set(match).figures | numbers({f"{match['set']}_loss": match["loss"]}))


def unless_test_set(match: re.Match[str]) -> Report:
    """A loss on one of several evaluation sets, which the line names."""
    is_test = split_of(match["set"]) == "test"
    return Report({} if is_test else numbers({"val_loss": match["loss"]}))


def metrics_heading(match: re.Match[str]) -> Report:
    return Report(heading="test" if match[1] == "predict" else split_of(match[1]) or "val")


def composer_batch(match: re.Match[str]) -> Report:
    """Composer logs its count of batches before it trains on the next one."""
    return Report({"step": float(match[1]) + 1})


def maxtext_params(match: re.Match[str]) -> Report:
    return Report(numbers({"params": match[1] + "B"}))


def open_lm_line(match: re.Match[str]) -> Report:
    """open_lm prints no step, so its count of samples stands for one."""
    figures = numbers(match.groupdict())
    epoch, samples, size = (figures.pop(name) for name in ("epoch", "samples", "size"))
    return Report(figures | {"step": epoch * size + samples})
