"""Shorthands for feeding a reader."""

import json

from orchestrator.frameworks.logs import LogReader


def read(*lines, patterns=(), earlier=None, divergence="rise"):
    reader = LogReader(patterns, earlier, divergence=divergence)
    reader.feed("\n".join(lines).encode())
    reader.close()
    return reader


def read_log(path, patterns=()):
    reader = LogReader(patterns)
    reader.feed(path.read_bytes())
    reader.close()
    return reader


def steps(losses, first=1, every=1):
    return [
        json.dumps({"step": first + every * i, "train_loss": loss}) for i, loss in enumerate(losses)
    ]


def traceback(exception, rank=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in main', "    go()"]
    return [rank + line for line in [*lines, exception]]
