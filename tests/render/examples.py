"""The sweeps under `sweeps/`, as a test's own project."""

import shutil
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "sweeps"


def copy_example(project, name, *edits, more=""):
    """Each edit is a text of the config and what replaces it. `more` goes at its end."""
    shutil.copytree(EXAMPLES / "scripts", project.folder / "sweeps/scripts", dirs_exist_ok=True)
    config = (EXAMPLES / f"{name}.toml").read_text()
    for old, new in edits:
        assert old in config
        config = config.replace(old, new)
    project.write((EXAMPLES / f"{name}.csv").read_text(), config + more)
    project.env["OMP_NUM_THREADS"] = "1"
