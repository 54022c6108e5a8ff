"""The `output_dir` of a row with `args_style = "huggingface"`, which no other run may have."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Undefined
from msgspec import Struct

from orchestrator.frameworks.args import Args, as_table
from orchestrator.frameworks.huggingface.ownership import CURE, OutputFolder
from orchestrator.model.errors import RowError

_SPELLINGS = ("output_dir", "output-dir")


class OutputDir(Struct, frozen=True):
    path: Any  # As the script is to be given it.
    args: Args  # The row's arguments, less an `output_dir` that `path` replaces.
    is_in_args: bool = True
    is_outside: bool = False  # Of the run folder.
    fault: str | None = None


class OutputDirs:
    """A folder that several rows name is taken as a root, in which each run gets its own."""

    def __init__(self, args_of_rows: Iterable[Any], workdir: Path, raw: type[str]) -> None:
        """`raw` is the type of a text that is shell code."""
        self._args_of_rows, self._workdir, self._raw = args_of_rows, workdir, raw

    def of(self, args: Args, run_dir: str) -> OutputDir:
        asked = _asked_in(args)
        if asked is None:
            return OutputDir(run_dir, args, is_in_args=False)
        run = self._located(run_dir)
        if isinstance(asked, Undefined) or self._located(asked).is_relative_to(run):
            return OutputDir(asked, args)
        folder = OutputFolder(self._located(asked))
        owner = folder.owner()
        if owner.endswith(f"-{run.name}"):  # The job makes sure that it is this sweep's run.
            return OutputDir(asked, args, is_outside=True)
        if self._rows_naming[self._located(asked)] > 1:
            path = f"{str(asked).rstrip('/')}/{run.parent.name}/{run.name}"
            own = self._raw(path) if isinstance(asked, self._raw) else path
            return OutputDir(own, _without_output_dir(args), is_in_args=False, is_outside=True)
        fault = None
        if owner and folder.checkpoints():
            fault = f"output_dir {asked} has the checkpoints of the run {owner}. {CURE}"
        return OutputDir(asked, args, is_outside=True, fault=fault)

    @cached_property
    def _rows_naming(self) -> Counter[Path]:
        """A folder that is made of `idx` or `run_dir` is undefined here, and is not shared."""
        counts = Counter[Path]()
        for args in self._args_of_rows:
            with suppress(RowError, ValueError):  # That row is refused when it is rendered.
                asked = _asked_in(args) if isinstance(args, str | dict) else None
                if not (asked is None or isinstance(asked, Undefined)):
                    counts[self._located(asked)] += 1
        return counts

    def _located(self, folder: object) -> Path:
        return Path(os.path.normpath(self._workdir / str(folder)))


def _asked_in(args: Args) -> Any:
    table = as_table(args)
    return next((table[name] for name in _SPELLINGS if table.get(name) is not None), None)


def _without_output_dir(args: Args) -> Args:
    if not isinstance(args, str):
        return {name: value for name, value in args.items() if name.lstrip("-") not in _SPELLINGS}
    kept, is_dropped = [], False
    for word in shlex.split(args):
        if word.startswith("--"):
            is_dropped = word[2:].partition("=")[0] in _SPELLINGS
        if not is_dropped:
            kept.append(word)
    return shlex.join(kept)
