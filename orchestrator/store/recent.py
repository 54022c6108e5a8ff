"""Which sheet a command means when it names none."""

from contextlib import suppress
from pathlib import Path

from orchestrator.store.files import names_in, replace_file
from orchestrator.store.paths import STATE_FOLDER, Paths, ignore_in_git
from orchestrator.store.state_file import load_state


def remember(folder: Path, sheet: Path, *, submitted: bool = True) -> None:
    """Note a sheet as used from `folder`: first in the list if it was submitted, or else last."""
    known = _remembered(folder)
    sheets = dict.fromkeys([sheet, *known] if submitted else [*known, sheet])
    # Relative where possible, so that a copy of the folder names its own sheets.
    names = (str(each).removeprefix(f"{folder}/") for each in sheets)
    if list(sheets) != known:
        with suppress(OSError):  # A sweep may be submitted from a folder that is not the user's.
            replace_file(_list_in(folder), "".join(f"{name}\n" for name in names).encode())
    ignore_in_git(folder / STATE_FOLDER)


def sheets_near(start: Path) -> list[Path]:
    """The sheets of the nearest folder that has any, the last submitted first."""
    names_in(start / STATE_FOLDER)  # Raises if unreadable, which must not look like no sweep.
    for folder in (start, *start.parents):
        by_home: dict[Path, Path] = {}
        for sheet in _remembered(folder):
            paths = Paths.of_sheet(sheet)
            if sheet.exists() or paths.home.exists():
                by_home.setdefault(paths.home, sheet)
        for home in _homes_in(folder):  # Sweeps that were submitted from another folder.
            with suppress(PermissionError):  # Its owner keeps that sweep private.
                if home not in by_home and (state := load_state(Paths(home))):
                    sheet = Paths(home).located(state.sheet)
                    if not _is_a_copy(home, sheet):
                        by_home[home] = sheet
        if by_home:
            return list(by_home.values())
    return []


def homes_near(*folders: Path) -> list[Path]:
    """The homes of the sweeps whose sheets lie in these folders, or were submitted from them."""
    homes = [home for folder in folders for home in _homes_in(folder)]
    homes += (Paths.of_sheet(sheet).home for folder in folders for sheet in _remembered(folder))
    return [home for home in dict.fromkeys(homes) if home.is_dir()]


def _homes_in(folder: Path) -> list[Path]:
    try:
        entries = (folder / STATE_FOLDER / name for name in sorted(names_in(folder / STATE_FOLDER)))
        return [entry.resolve() for entry in entries if entry.is_dir()]
    except OSError:  # A parent folder may belong to somebody else.
        return []


def _is_a_copy(home: Path, sheet: Path) -> bool:
    """Whether this folder is a backup that somebody made of the sheet's real one."""
    real = Paths.of_sheet(sheet)
    return real.home != home and real.state.exists()


def _remembered(folder: Path) -> list[Path]:
    try:
        return [folder / line for line in _list_in(folder).read_text().splitlines()]
    except OSError:
        return []


def _list_in(folder: Path) -> Path:
    return folder / STATE_FOLDER / ".recent"
