"""The log formats of training frameworks.

To add a framework, add one entry to `FORMATS`. Most lines need only a trigger and a regex whose
groups are named `step`, `total_steps`, `train_loss`, `val_loss`, `val_step`, or after a metric.
"""

import math
import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.trainer_logs import fields
from orchestrator.trainer_logs.lines import regex
from orchestrator.trainer_logs.reports import NUMBER, Figures, Report, Stop, numbers


class Format(Struct, frozen=True):
    """One kind of line that a framework prints."""

    trigger: str  # Text that every such line holds, unbroken by colour codes.
    pattern: str
    # What a match reports: by default its named groups, else a fixed report or a function's.
    report: Report | Callable[[re.Match[str]], Report] | None = None
    # Any program might print this line, so it counts only after another line of its framework.
    ambiguous: bool = False
    # A setting printed before training, whose figures wait for another line of its framework.
    preamble: bool = False


_FINISHED = Report(finished=True)
_EARLY_STOP = Report(stop=Stop(early_stopping=True, steps_may_follow=True))
_MODEL_IS_SPLIT = Report(model_is_split=True)
_NAN = Report({"train_loss": math.nan})  # The trainer stops on a NaN without printing it.


def _interrupted(by: str, *, steps_may_follow: bool = False) -> Report:
    return Report(stop=Stop(by, steps_may_follow=steps_may_follow))


_STEP, _TOTAL = r"(?P<step>\d{1,15})", r"(?P<total_steps>\d+)"
_TRAIN, _VAL = rf"(?P<train_loss>{NUMBER})", rf"(?P<val_loss>{NUMBER})"
_NANOCHAT = rf"\([\d.]+%\) \| loss: {_TRAIN} \|(?:.*? tok/sec: (?P<tokens_per_second>[\d,]+))?"
_LLMC_STEP = rf"step +{_STEP}/{_TOTAL}"
_LLMC_SPEED = r"(?:.*? (?P<tokens_per_second>\d+) tok/s)?"
_OLMO_LOSS = r"(?:CrossEntropyLoss|CE loss)"

# Of a framework's formats, the first that matches a line reads it.
FORMATS: dict[str, list[Format]] = {
    # Megatron-LM, Megatron-DeepSpeed, BigCode's fork and GPT-NeoX.
    "megatron": [
        Format(
            "iteration",
            r"iteration(?<!\d, iteration)(?<!Validation: iteration)"  # Those are NeMo's.
            r" +(?P<step>\d+)/ *(?P<total_steps>\d+) \|(?P<fields>.*)",
            fields.training_line,
        ),
        Format(
            " value: ",
            r"(?<!\S)(?P<name>\S+) (?:loss|results) at (?P<when>iteration (?P<step>\d+)"
            r"(?P<split> on [^|]* set)?|the end of training[\w ]*) ?\|"
            rf"(?:[^|]*\|){{0,20}}? (?:lm[ _-])?loss value: (?P<loss>{NUMBER})",
            fields.megatron_evaluation,
        ),
        Format("train_iters", r"^ *train_iters \.+ (?P<total_steps>\d+)"),
        Format("iteration", r"setting training iterations to (?P<total_steps>\d+)"),
        Format("training is done", r"\[after training is done\]", _FINISHED),
        Format(
            "exiting program",
            r"exiting program after receiving SIG",
            _interrupted("a signal to Megatron"),
            ambiguous=True,
        ),
        Format(
            "exiting program",
            r"exiting program after [\d.]+ minutes",
            _interrupted("Megatron's --exit-duration-in-mins"),
            ambiguous=True,
        ),
        Format(
            "program at iteration",
            r"exiting (?:the )?program at iteration \d",
            _interrupted("Megatron's --exit-interval"),
            ambiguous=True,
        ),
        Format(
            " parameters",
            r"number of parameters on (?:\([\w, ]+\) )?model parallel rank ([(\d, )]+): (\d+)",
            fields.megatron_params,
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
            fields.nanotron_line,
        ),
        Format(
            "iteration",
            r"train_steps: (?P<total>\d+) \| start_iteration_step: (?P<start>\d{1,15})",
            fields.nanotron_start,
        ),
        Format("iteration", r"iteration_step_info_interval=(\d{1,15})", fields.log_interval),
        Format(
            "kill switch",
            r"Detected kill switch",
            _interrupted("nanotron's kill switch"),
            ambiguous=True,
        ),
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
        Format("Ran out of data", r"Ran out of data; last step", Report(stop=Stop())),
        Format("Training completed", r"Training completed$", _FINISHED, ambiguous=True),
    ],
    # The Trainer's loss lines are read together with its progress bar, in huggingface.py.
    "transformers": [
        Format(" steps ", r"Total optimization steps = (?P<total_steps>[\d,]+)"),
        Format(" parameters", r"Number of trainable parameters = (?P<params>[\d,]+)"),
        Format("eval_loss", rf"(?:^|>>) +eval_loss += +(?P<val_loss>{NUMBER})$"),
        Format(" metrics *****", r"\*{5} (\S+) metrics \*{5}$", fields.metrics_heading),
        Format(
            "JIT checkpoint",
            r"will request JIT checkpoint",
            _interrupted("a signal to the Trainer", steps_may_follow=True),
        ),
    ],
    "nanogpt": [
        Format(", time", rf"\biter {_STEP}: loss {_TRAIN}, time:? \d", fields.at_interval),
        Format(": train loss ", rf"\bstep {_STEP}: train loss {_TRAIN}, val loss {_VAL}$"),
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
            rf"\bstep:{_STEP}/{_TOTAL} (?:train_loss:{_TRAIN} )?(?:val_loss:{_VAL} )?"
            rf"(?:val_bpb:(?P<val_bpb>{NUMBER}) )?.{{0,200}}?train_time:",
            fields.validated_only,
        ),
        Format("stopping_early: ", r"^stopping_early: ", _FINISHED, ambiguous=True),
    ],
    "nanochat": [
        Format("%) | loss: ", rf"\bstep {_STEP}/{_TOTAL} {_NANOCHAT}"),
        Format("%) | loss: ", rf"\bstep {_STEP} {_NANOCHAT}", fields.without_target),
        Format("| Training loss: ", rf"Step {_STEP}/{_TOTAL} \| Training loss: {_TRAIN} ?\| lrm"),
        Format("| Validation", rf"Step {_STEP} \| Validation loss: {_VAL}", ambiguous=True),
        Format(
            "| Validation", rf"Step \d+ \| Validation bpb: (?P<val_bpb>{NUMBER})", ambiguous=True
        ),
        Format("| CORE", rf"Step \d+ \| CORE metric: (?P<core_metric>{NUMBER})", ambiguous=True),
        Format(" parameters", r"^Number of parameters: (?P<params>[\d,]+)", preamble=True),
    ],
    "llm.c": [
        Format("z)| norm ", rf"{_LLMC_STEP} \| loss +{_TRAIN} \(\S+z\)\| norm {_LLMC_SPEED}"),
        Format("| train loss ", rf"{_LLMC_STEP} \| train loss +{_TRAIN} \| norm {_LLMC_SPEED}"),
        Format(
            ": train loss ",
            rf"{_LLMC_STEP}: train loss {_TRAIN} (?=norm |\(acc |\([\d.]+ ms){_LLMC_SPEED}",
        ),
        Format(": train loss ", rf"step {_STEP}: train loss {_TRAIN} \(took "),
        Format("val loss ", rf"^val loss {_VAL}$", ambiguous=True),
        Format("HellaSwag: ", r"^HellaSwag: \d+/\d+ = (?P<hellaswag>[\d.]+)", ambiguous=True),
        Format("parameters", r"^(?:\| )?num_parameters[ :|]+(?P<params>\d+)", preamble=True),
        # The lines of its main.log.
        Format(" trl:", rf"^s:{_STEP} trl:{_TRAIN}"),
        Format(" tel:", rf"^s:(?P<val_step>\d+) tel:{_VAL}"),
    ],
    # NeMo 1 prints Lightning's progress bar instead.
    "nemo": [
        Format(
            "iteration",
            rf"Training epoch (?P<epoch>\d+), iteration {_STEP}/"
            r"(?:(?P<total>\d+)|-\d+) \|(?P<fields>.*)",
            fields.nemo_line,
        ),
    ],
    # Its progress bar is read in lightning.py. The bar is drawn again after any line about a stop.
    "lightning": [
        # Versions before 1.7 do not name the kind of GPU, and print no end marker.
        Format("GPU available: ", r"GPU available: True, used: ", Report()),
        Format("GPU available: ", r"GPU available: \w+.*, used: ", Report(marks_its_end=True)),
        Format(
            "Trainable params",
            r"^Trainable params: [\d.]+(?: [KMBT])?$|^[\d.]+ [ KMBT] +Trainable params$",
            Report(begins=True),
            ambiguous=True,
        ),
        Format(
            "Trainer.fit`",
            r"`Trainer.fit` stopped: `max_\w+=\d+` reached",
            Report(finished=True, overrules_stop=True),
        ),
        Format(
            "Trainer to stop",
            r"Time limit reached\. Elapsed time is .*Signaling Trainer to stop",
            _interrupted("Lightning's max_time", steps_may_follow=True),
        ),
        Format("Trainer to stop", r"\. Signaling Trainer to stop\.", _EARLY_STOP),
        Format(
            "Received SIGTERM",
            r"Received SIGTERM(?:: \d+|, saving checkpoint and exiting)",
            _interrupted("a signal to Lightning", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Detected KeyboardInterrupt",
            r"Detected KeyboardInterrupt, attempting graceful shutdown",
            _interrupted("a signal to Lightning", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Preemption detected",
            r"Preemption detected, saving checkpoint and exiting",
            _interrupted("a signal to NeMo", steps_may_follow=True),
            ambiguous=True,
        ),
    ],
    "litgpt": [
        Format(
            "| loss train: ",
            rf"iter +\d+ step {_STEP} \| loss train: +{_TRAIN}(?:, val: {_VAL})?",
            fields.repeating_val,
        ),
        Format(", iter time", rf"iter \d+ (?:\| )?step {_STEP}: loss {_TRAIN}, iter time"),
        Format(": val loss ", rf"(?:iter|step) \d+: val loss {_VAL}, val time", ambiguous=True),
        Format("| val loss: ", rf"Final evaluation \| val loss: {_VAL} \| val ppl", fields.at_end),
        Format(" parameters", r"^Total parameters:? (?P<params>[\d,]+)$", preamble=True),
    ],
    "fairseq": [
        Format("num_updates", r"epoch \d+: +\d+ / \d+ .*\bnum_updates=", fields.fairseq_line),
        Format(
            "num_updates",
            r"epoch \d+ \| (?:valid on '(?P<split>[^']+)' subset \| )?loss .*\| num_updates ",
            fields.fairseq_line,
        ),
        Format(
            "num_updates", r'\{"epoch": \d.*"(?P<prefix>\w*)num_updates": "', fields.fairseq_line
        ),
        Format(
            "model params: ", r"num\. (?:shared )?model params: (?P<params>[\d,]+)", preamble=True
        ),
        Format(
            "FloatingPointError",
            r"FloatingPointError: (?:Minimum loss scale|gradients are Nan)",
            _NAN,
            ambiguous=True,
        ),
        # Its time limit counts earlier attempts too, so a resumed run would stop after one step.
        Format(
            "Stopping training",
            r"Stopping training due to cumulative_training_time",
            _EARLY_STOP,
            ambiguous=True,
        ),
        Format("early stop", r"early stop since valid performance", _EARLY_STOP, ambiguous=True),
        Format("done training", r"done training in [\d.]+ seconds", _FINISHED, ambiguous=True),
    ],
    # OLMo and OLMo-core print the step on one line, and each figure on a line below it.
    "olmo": [
        Format(
            "[step=",
            rf"\[step={_STEP}/(?:{_TOTAL}|\?+)(?:,(?:epoch|eta)=[^\]]*)?\]$",
        ),
        Format("train/C", rf"\btrain/{_OLMO_LOSS}={_TRAIN}$", ambiguous=True),
        Format(
            "/C",
            rf"(?:^|\s)(?:eval/(?:lm/)?)?(?P<set>[\w.-]+)/{_OLMO_LOSS}=(?P<loss>{NUMBER})$",
            fields.olmo_evaluation,
            ambiguous=True,
        ),
        Format(
            "throughput/device/",
            rf"/(?:tokens_per_second|TPS)=(?P<tokens_per_second_per_gpu>{NUMBER})$",
            ambiguous=True,
        ),
        Format(" parameters", r"Total number of parameters: (?P<params>[\d,]+)$", preamble=True),
        Format("nan loss", r"ValueError: nan loss encountered", _NAN, ambiguous=True),
        Format(
            " loss encountered", r"RuntimeError: (?:nan|inf) loss encountered", _NAN, ambiguous=True
        ),
        Format(
            "Run canceled",
            r"Run canceled.*time limit",
            _interrupted("OLMo's time_limit", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Run canceled",
            r"Run canceled.*\bSIG[A-Z]",
            _interrupted("a signal to OLMo", steps_may_follow=True),
            ambiguous=True,
        ),
        Format(
            "Run canceled",
            r"Run canceled",
            Report(stop=Stop(steps_may_follow=True)),
            ambiguous=True,
        ),
        Format("Training complete", r"Training complete$", _FINISHED, ambiguous=True),
    ],
    "composer": [
        Format("[batch=", rf"(?<!\])\[batch={_STEP}/{_TOTAL}\]:?$"),
        Format("Train time/batch", r"Train time/batch: (\d+)$", fields.composer_batch),
        Format("loss/train/total", rf"Train loss/train/total: {_TRAIN}"),
        Format(
            "loss/train/total",
            rf"^train +(?:\d+%\|[^|]*\| *{_STEP}/{_TOTAL} \[(?=.*(?:ba/s|s/ba)))?"
            rf".*loss/train/total={_TRAIN}",
        ),
        Format(
            "Eval metrics/",
            r"Eval metrics/(?P<set>(?:eval|val)[\w/.-]*)/(?:Language)?CrossEntropy: "
            rf"(?P<loss>{NUMBER})",
            fields.unless_test_set,
            ambiguous=True,
        ),
        Format(
            "tokens_per_sec",
            rf"Train throughput/tokens_per_sec: (?P<tokens_per_second>{NUMBER})",
            ambiguous=True,
        ),
    ],
    "maxtext": [
        Format(
            "step: ",
            rf"completed step: {_STEP}, seconds: [\d.]+, "
            r"(?:TFLOP/s(?:/device)?: (?P<tflops_per_gpu>[\d.]+), )?"
            rf"(?:Tokens/s/device: (?P<tokens_per_second_per_gpu>[\d.]+), )?"
            rf".{{0,200}}?\bloss: {_TRAIN}",
        ),
        Format(
            "after step",
            rf"(?:eval metrics|average loss) after step[:= ]+(?P<val_step>\d+)"
            rf".{{0,80}}? (?:eval_)?loss=(?:[\w.]+\()?{_VAL}",
            ambiguous=True,
        ),
        Format("steps: ", rf"Config param steps: {_TOTAL}$", preamble=True),
        Format(
            " parameters",
            r"number parameters: ([\d.]+) billion",
            fields.maxtext_params,
            preamble=True,
        ),
        Format(
            "Aborting training", r"Aborting training due to (?:NaN|Inf) loss", _NAN, ambiguous=True
        ),
        Format(
            "target_eval_loss=",
            r"Early stop and exit loop|Training stopped: Target loss",
            replace(_EARLY_STOP, finished=True),
            ambiguous=True,
        ),
        Format(
            "Job is preempted",
            r"Training stopped: Job is preempted",
            _interrupted("a preemption notice to MaxText"),
            ambiguous=True,
        ),
    ],
    # The line with its parameter count is torchtitan's.
    "lingua": [
        Format(
            "step: ",
            rf"step: {_STEP} +acc: \d+ +loss: +{_TRAIN} +grad: "
            rf"(?:.*? wps: (?P<tokens_per_second_per_gpu>{NUMBER}))?",
            fields.at_interval,
        ),
        Format("steps: ", rf"^ *steps: {_TOTAL}$", preamble=True),
    ],
    "open_lm": [
        Format(
            "Train Epoch: ",
            rf"Train Epoch: (?P<epoch>\d+) \[ *(?P<samples>\d+)/(?P<size>\d+) \(\d+%\)\] "
            rf"Loss: {_TRAIN} "
            rf".*?Batch \(t\): [\d.]+, (?P<tokens_per_second>{NUMBER})/s",
            fields.open_lm_line,
        ),
        Format("evaluation loss: ", rf"^evaluation loss: {_VAL}$", ambiguous=True),
        Format(" parameters", r"Model \(has (?P<params>\d+) parameters\)", preamble=True),
        Format("Training exiting", r"Training exiting due to NaN value", _NAN),
        Format(
            "Ending training",
            r"desired number of tokens\. Ending training",
            _FINISHED,
            ambiguous=True,
        ),
    ],
}

FORMAT_TRIGGERS = [e.trigger for entries in FORMATS.values() for e in entries if not e.ambiguous]


class FormatReader:
    """Reads the lines of one log. `watch_for` is told the triggers of a framework that appears."""

    def __init__(self, watch_for: Callable[[list[str]], None] = lambda _: None) -> None:
        self.seen: set[str] = set()
        self._watch_for = watch_for
        self._preambles: dict[str, Figures] = {}
        self._entries = self._usable_entries()

    def read(self, text: str) -> Report | None:
        """What the line reports in the first format that matches."""
        for trigger, framework, entry in self._entries:
            if trigger not in text or not (match := regex(entry.pattern).search(text)):
                continue
            report = entry.report(match) if callable(entry.report) else entry.report
            report = report or Report(numbers(match.groupdict()))
            if entry.preamble:
                self._preambles.setdefault(framework, {}).update(report.figures)
                continue
            if framework not in self.seen:
                self.seen.add(framework)
                self._entries = self._usable_entries()
                self._watch_for([each.trigger for each in FORMATS[framework]])
            if preamble := self._preambles.pop(framework, None):
                return replace(report, figures=preamble | report.figures)
            return report
        return None

    def _usable_entries(self) -> list[tuple[str, str, Format]]:
        """Those of the frameworks seen come first, since most lines are theirs."""
        return [
            (entry.trigger, framework, entry)
            for framework in sorted(FORMATS, key=lambda name: name not in self.seen)
            for entry in FORMATS[framework]
            if framework in self.seen or not entry.ambiguous
        ]
