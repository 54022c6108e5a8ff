"""Shorthands for feeding a reader."""

import json

from orchestrator.trainer_logs.reader import LogReader


def read(*lines, patterns=(), earlier=None, divergence="rise"):
    reader = LogReader(patterns, earlier, divergence=divergence)
    reader.feed("\n".join(lines).encode())
    reader.close()
    return reader


def steps(losses, first=1, every=1):
    return [
        json.dumps({"step": first + every * i, "train_loss": loss}) for i, loss in enumerate(losses)
    ]


def traceback(exception, rank=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in main', "    go()"]
    return [rank + line for line in [*lines, exception]]
