"""The reference trainers' checkpoints, which they rename into place once they are whole."""

from orchestrator.store.checkpoint_layouts import Layout

LAYOUT = Layout(r"step-(\d{9})", lambda path, _: (path / "progress.json").exists() or None)
