"""`init`: a sheet's first config."""

from pathlib import Path

from orchestrator.plan.config import config_path
from orchestrator.plan.starter.config import starter_config
from orchestrator.records.errors import InputError
from orchestrator.sheet import read_sheet
from orchestrator.store.recent import remember


def write_config(sheet: Path, template: str | None) -> Path:
    """Write the config beside the sheet, and return its path. One that exists is left alone."""
    path, text = config_path(sheet), starter_config(read_sheet(sheet), template)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path.name} exists. Edit it, or move it away first.") from None
    remember(Path.cwd(), sheet, submitted=False)
    return path
