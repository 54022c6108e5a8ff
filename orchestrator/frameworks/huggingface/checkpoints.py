"""The Trainer's checkpoints, whose state shows that they are whole and which is the best."""

import json
import os
from contextlib import suppress
from pathlib import Path

from orchestrator.frameworks.huggingface import INCOMPLETE, STATE
from orchestrator.store.checkpoint_layouts import Layout
from orchestrator.store.files import replace_file

_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


def _is_whole(path: Path, step: int) -> bool | None:
    if (path / INCOMPLETE).exists():
        return False
    try:
        state = json.loads((path / STATE).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return False
    saved_step = state.get("global_step", step) if isinstance(state, dict) else step
    return bool(state and saved_step == step)


def _best_in(folder: Path) -> str | None:
    """The name of the checkpoint that the Trainer's state in this folder calls the best."""
    with suppress(OSError, ValueError):
        state = json.loads((folder / STATE).read_bytes())
        best = state.get("best_model_checkpoint") or f"checkpoint-{state.get('best_global_step')}"
        return Path(best).name
    return None


def _forget_best_model(checkpoint: Path) -> None:
    """The Trainer would end by loading the best checkpoint in its state, which is the parent's."""
    file = checkpoint / STATE
    try:
        state, before = json.loads(file.read_bytes()), file.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return
    if isinstance(state, dict) and any(state.get(key) is not None for key in _BEST):
        state |= {key: None for key in _BEST if key in state}
        replace_file(file, f"{json.dumps(state, indent=2)}\n".encode())
        # The old time keeps the file from being taken for one that the branch wrote.
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


LAYOUT = Layout(
    r"checkpoint-(\d+)",
    _is_whole,
    unfinished_marker=INCOMPLETE,
    rewritten_last=STATE,  # On a signal, the Trainer saves the same step once more.
    best_in=_best_in,
    forget_best=_forget_best_model,
)
