"""How trainers name their checkpoints, and what in one shows that its save has ended."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.model.script import LAST_STEP, BranchPoint
from orchestrator.store.files import names_in, replace_file
from orchestrator.store.paths import Paths

TRACKER = "latest_checkpointed_iteration.txt"  # Megatron's.
TRAINER_STATE = "trainer_state.json"
_INCOMPLETE = "checkpoint-is-incomplete.txt"
_TRAINERS_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


def _megatron_is_whole(path: Path, step: int) -> bool | None:
    """The folder exists long before an asynchronous save has ended, and the tracker only then."""
    tracker = path.with_name(TRACKER)
    if not tracker.exists():
        return False if any(path.glob("*.distcp")) or any(path.glob("mp_rank_*")) else None
    saved = tracker.read_text().strip()
    return saved.isdecimal() and int(saved) >= step


def _trainer_is_whole(path: Path, step: int) -> bool | None:
    """Hugging Face's Trainer writes its state last."""
    if (path / _INCOMPLETE).exists():
        return False
    try:
        state = json.loads((path / TRAINER_STATE).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return False
    saved_step = state.get("global_step", step) if isinstance(state, dict) else step
    return bool(state and saved_step == step)


def _reference_is_whole(path: Path, step: int) -> bool | None:
    """The reference trainers rename a checkpoint into place."""
    return (path / "progress.json").exists() or None


class Layout(NamedTuple):
    name: str  # A regex whose group is the step.
    is_whole: Callable[[Path, int], bool | None]  # None if nothing shows that it has this layout.


MEGATRON = Layout(r"iter_(\d{7,})", _megatron_is_whole)
TRAINER = Layout(r"checkpoint-(\d+)", _trainer_is_whole)
REFERENCE = Layout(r"step-(\d{9})", _reference_is_whole)
LAYOUTS = (MEGATRON, TRAINER, REFERENCE)


def layout_of(name: str) -> Layout | None:
    return next((layout for layout in LAYOUTS if re.fullmatch(layout.name, name)), None)


def whole_by_layout(path: Path, step: int) -> bool | None:
    """Whether the checkpoint is whole, or None if it has no layout that we know."""
    layout = layout_of(path.name)
    try:
        return layout.is_whole(path, step) if layout else None
    except NotADirectoryError:
        return None
    except OSError:  # The trainer is deleting it.
        return False


def is_marked_unfinished(files: Iterable[str]) -> bool:
    """Whether the files of a checkpoint, of any name, show that its save has not ended.

    The Trainer keeps a marker there while it saves on a signal. torch.distributed.checkpoint
    writes `.metadata` beside its shards once every rank has finished.
    """
    paths = set(map(Path, files))
    return Path(_INCOMPLETE) in paths or any(
        path.suffix == ".distcp" and path.with_name(".metadata") not in paths for path in paths
    )


def find_checkpoints(folder: Path, name: str, number: int) -> dict[int, list[Path]]:
    """By step, what is named as `name` is for the step `number`, or else in a known layout."""
    if not name:
        found = (re.fullmatch(layout.name, each) for each in names_in(folder) for layout in LAYOUTS)
        return {int(match[1]): [folder / match[0]] for match in found if match}
    parts = re.split(LAST_STEP if LAST_STEP in name else _digits_of(number), name)
    wildcards = "*".join(glob.escape(part).replace("[*]", "*") for part in parts)
    numbered = r"(\d+)".join(re.escape(part).replace(r"\*", ".*?") for part in parts)
    saved: dict[int, list[Path]] = {}
    for path in sorted(folder.glob(re.sub(r"\*+", "*", wildcards))):
        if match := re.fullmatch(numbered, str(path.relative_to(folder))):
            steps = set(map(int, match.groups())) or {number}
            if len(steps) == 1:
                saved.setdefault(steps.pop(), []).append(path)
    # A name such as `ckpt-*` matches every save, of which one may be named for the step.
    alike = saved.get(number, [])
    if exact := [path for path in alike if re.search(_digits_of(number), path.name)]:
        saved[number] = exact
    return saved


def whole_checkpoints(folder: Path, name: str = "", number: int = 0) -> dict[int, Path]:
    """By rising step, those of a finished run, or those whose layout shows them to be whole."""
    whole = {}
    for step, (path, *others) in sorted(find_checkpoints(folder, name, number).items()):
        known = whole_by_layout(path, step)
        if not others and (bool(name) if known is None else known):
            whole[step] = path
    return whole


def forget_best_model(checkpoint: Path) -> None:
    """The Trainer would end by loading the best checkpoint in its state, which is the parent's."""
    file = checkpoint / TRAINER_STATE
    try:
        state, before = json.loads(file.read_bytes()), file.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return
    if isinstance(state, dict) and any(state.get(key) is not None for key in _TRAINERS_BEST):
        state |= {key: None for key in _TRAINERS_BEST if key in state}
        replace_file(file, f"{json.dumps(state, indent=2)}\n".encode())
        # The old time keeps the file from being taken for one that the branch wrote.
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def earlier_checkpoints(paths: Paths, folder: str, named: Iterable[BranchPoint]) -> list[Path]:
    """A finished run's whole checkpoints, less the last and the best of each series.

    A series has a known layout and lies in the run folder or just below, or a branch names it.
    """
    top = paths.located(folder)
    below = [top / name for name in sorted(names_in(top)) if not layout_of(name)]
    places = [top, *(place for place in below if os.access(place, os.R_OK))]
    series = [whole_checkpoints(place) for place in places if place.is_dir()]
    series += [whole_checkpoints(top, each.name, each.step or each.pinned or 0) for each in named]
    earlier, kept = list[Path](), set[Path]()
    for whole in map(dict.values, series):
        for layout in dict.fromkeys(layout_of(path.name) for path in whole):
            *others, last = (path for path in whole if layout_of(path.name) is layout)
            earlier += others
            kept |= {last, *(last.with_name(_best_in(each)) for each in (last, last.parent))}
    return [path for path in dict.fromkeys(earlier) if path not in kept]


def _best_in(folder: Path) -> str:
    """The name of the checkpoint that the Trainer's state in this folder calls the best."""
    with suppress(OSError, ValueError):
        state = json.loads((folder / TRAINER_STATE).read_bytes())
        best = state.get("best_model_checkpoint") or f"checkpoint-{state.get('best_global_step')}"
        return Path(best).name
    return "none"


def _digits_of(step: int) -> str:
    return rf"(?<!\d)0*{step}(?!\d)"
