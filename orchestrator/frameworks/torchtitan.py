"""torchtitan's log."""

from orchestrator.trainer_logs.formats import FINISHED, Format
from orchestrator.trainer_logs.reports import NUMBER, Report, Stop

FORMATS = {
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
        Format("Training completed", r"Training completed$", FINISHED, ambiguous=True),
    ],
}
