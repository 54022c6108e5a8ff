"""The words by which people's tables say how a run ended, and what a column is. One list each.

The names of losses are in `trainer_logs/names.py`.
"""

import re
from enum import StrEnum


class Outcome(StrEnum):
    FINISHED = "finished"
    AWAITED = "awaited"
    STALE = "stale"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    ENDED_EARLY = "ended_early"
    VALIDATED_EARLY = "validated_early"
    UNFINISHED = "unfinished"  # It ended in some other way, which says nothing of its settings.


STATUS_COLUMNS = (
    "status",
    "state",
    "run_status",
    "run_state",
    "job_status",
    "job_state",
    "outcome",
)
FLAGS_OF_SUCCESS = ("done", "finished", "completed", "complete", "success", "succeeded")
_WORDS = {
    Outcome.FINISHED: (
        *FLAGS_OF_SUCCESS,
        "successful",
        "ok",
        "passed",
        "true",
        "yes",
        "✓",
        "✔",
        "✅",
    ),
    Outcome.AWAITED: (
        *("new", "waiting", "queued", "pending", "scheduled", "submitted", "planned", "todo"),
        *("to do", "running", "in progress", "preempted", "preempting", "requeued", "unknown"),
    ),
    Outcome.STALE: ("stale",),
    Outcome.DIVERGED: ("diverged", "nan", "inf"),
    Outcome.PRUNED: ("pruned",),
}
_OUTCOMES = {word: outcome for outcome, words in _WORDS.items() for word in words}


def outcome_of(status: object) -> Outcome:
    """Only a known word for success is one. `TrialState.COMPLETE` and `Done ✅` are known."""
    text = re.sub(r"^[a-z]+\.(?=[a-z])", "", str(status).strip().lower())
    words = " ".join(re.findall(r"[a-z]+", text))
    return _OUTCOMES.get(words or text[:1], Outcome.UNFINISHED)


def _any_word(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{'|'.join(words)})s?\d*(?:_|$)")


SEED = re.compile(r"(?:^|_)(?:seed|replicate|replica|repeat|repetition|rep)s?(?:_(?:id|idx))?$")

# Losses on other data, or in other tokens, are not on one scale.
DATA = _any_word("data", "dataset", "corpus", "tokenizer", "vocab", "mix", "mixture", "language")
# Each of these has a scaling law of its own.
RECIPE = _any_word(
    "optimizer", "optim", "opt", "arch", "architecture", "recipe", "variant", "method"
)
# The same, for a column of numbers, in which `data_parallel` or `mix_ratio` would be neither.
NUMBERED_KIND = re.compile(
    r"(?:(?:data|dataset|corpus|tokenizer|mix|recipe|arch|variant)(?:_version|_id)?"
    r"|vocab(?:_size)?|(?:seq|sequence|context)_?len(?:gth)?|block_size|(?:n|num)_experts)"
)
HYPERPARAMETER = _any_word(
    *("lr", "learning_rate", "batch", "bs", "decay", "wd", "warmup", "dropout", "momentum"),
    *("beta", "eps", "epsilon", "clip", "schedule", "scheduler", "init", "cooldown"),
)
SHAPE = _any_word("layer", "depth", "width", "hidden", "head", "d_model", "dim", "embd")
SIZE = _any_word("model", "param", "size", "token", "step", "iter", "epoch", "flop", "gpu", "node")
RATE = _any_word("lr", "learning_rate")
# What a run is called, and where it writes.
LABEL = _any_word("name", "run", "tag", "label", "id", "out", "output", "save", "log", "wandb")
MEASUREMENT = _any_word(
    *("loss", "ppl", "perplexity", "bpb", "acc", "accuracy", "score", "error", "stderr", "norm"),
    *("attempt", "hour", "minute", "second", "time", "runtime", "duration", "cost", "memory"),
    *("tflop", "mfu", "throughput", "speed", "reason"),
)
# Who ran it, where, and how it was spread over the machines.
BOOKKEEPING = _any_word(
    *("note", "comment", "remark", "description", "owner", "user", "author", "who", "priority"),
    *("cluster", "site", "host", "hostname", "machine", "node", "gpu", "hardware", "device", "mem"),
    *("partition", "qos", "account", "queue", "date", "created", "updated", "started", "ended"),
    *(
        "timestamp",
        "url",
        "link",
        "log",
        "wandb",
        "project",
        "sweep",
        "code",
        "commit",
        "id",
        "idx",
    ),
    *("parallel", "tp", "pp", "dp", "zero", "fsdp", "recompute", "checkpoint", "checkpointing"),
    *("compile", "worker", "typed", *STATUS_COLUMNS, *FLAGS_OF_SUCCESS),
)
