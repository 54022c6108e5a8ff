"""Megatron's checkpoints, beside which a tracker file names the latest step."""

from pathlib import Path

from orchestrator.store.checkpoint_layouts import Layout
from orchestrator.store.files import replace_file

TRACKER = "latest_checkpointed_iteration.txt"


def _is_whole(path: Path, step: int) -> bool | None:
    """An asynchronous save makes the folder at once, but updates the tracker only at its end."""
    tracker = path.with_name(TRACKER)
    if not tracker.exists():
        return False if any(path.glob("*.distcp")) or any(path.glob("mp_rank_*")) else None
    saved = tracker.read_text().strip()
    return saved.isdecimal() and int(saved) >= step


def _write_tracker(checkpoint: Path, step: int) -> None:
    if not (tracker := checkpoint.with_name(TRACKER)).exists():
        replace_file(tracker, str(step).encode())


LAYOUT = Layout(r"iter_(\d{7,})", _is_whole, mark_as_latest=_write_tracker)
