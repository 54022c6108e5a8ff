"""Finding the paths that a script names, and pointing some of them at other folders.

`sweep debug` uses it for an output folder that a script does not take from `run_dir`.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from orchestrator.model.errors import RowError

UNKNOWN = "*"  # Stands for what only the shell can fill in.
_EXPANSION = r"\$\{[^{}\n]*\}|\$\w+|\$\([^()\n]*\)"
_PIECE = rf"""(?:{_EXPANSION}|[^\s'"`=,:;|&<>(){{}}\0])"""
_WORD = re.compile(rf"""{_PIECE}(?:["']*{_PIECE})*""")
_QUOTED = re.compile(r"""(?<=')[^'"\n]+(?=')|(?<=")[^'"\n]+(?=")""")  # It may hold a space.
_SHELL_WORD = rf"""(?:'[^']*'|"[^"]*"|{_EXPANSION}|[^\s;&|'"])+"""
_ASSIGNMENT_OR_CD = re.compile(
    rf"(?:^|&&|\b(?:export|local|readonly|then|do)\s)\s*(?:(\w+)=|cd\s+)({_SHELL_WORD})"
)
_SUBSTITUTION = re.compile(r"(?<=\$\()[^()\n]*(?=\))")
_COMMAND = re.compile(r"(?:\\\n|[^\n;])+")


class Shell:
    """What can be told of a script's variables and working folder without running it."""

    def __init__(self, variables: Mapping[str, str], folder: Path) -> None:
        self._variables, self._folder = dict(variables), str(folder)

    def path(self, word: str) -> Path:
        spelt = re.sub(r"^~(?=/|$)", lambda _: self._variables.get("HOME", "~"), self._value(word))
        if spelt.startswith(UNKNOWN):
            return Path(spelt)
        return Path(os.path.realpath(Path(self._folder, spelt)))

    def follow(self, command: str) -> None:
        for name, word in _ASSIGNMENT_OR_CD.findall(command):
            if name:
                self._variables[name] = self._value(word)
            else:
                self._folder = str(self.path(word))

    def _value(self, word: str) -> str:
        known = self._variables | {"PWD": self._folder}

        def expanded(found: re.Match[str]) -> str:
            if found[0] == "$(pwd)":
                return self._folder
            name, has_default, default = found[0].strip("${}").partition(":-")
            return known.get(name) or (default if has_default else UNKNOWN)

        return re.sub(_EXPANSION, expanded, re.sub(r"""["']""", "", word))


def paths_in(text: str, shell: Shell) -> Iterator[tuple[str, Path]]:
    """Each word of the script with the path that it would be, where all of that is known."""
    for command in _COMMAND.findall(text):
        if not command.lstrip().startswith("#"):
            whole = " ".join([command, *_SUBSTITUTION.findall(command)])
            for word in dict.fromkeys((*_QUOTED.findall(command), *_WORD.findall(whole))):
                if UNKNOWN not in str(path := shell.path(word)):
                    yield word, path
            shell.follow(command)


class Redirects:
    """For each of some files and folders, the one that takes its place."""

    def __init__(self, targets: Mapping[Path, Path], run_folders: Mapping[str, Path]) -> None:
        """`run_folders` has a target by a run's key, for a path whose beginning is unknown."""
        self._targets, self._run_folders = targets, run_folders
        self.used: set[Path] = set()

    def script(self, text: str, shell: Shell) -> str:
        """Raises RowError for a path that may or may not be a run folder."""

        def in_words(command: str) -> str:
            replace = partial(self._in_place, shell)
            return _WORD.sub(replace, _QUOTED.sub(replace, command))

        def in_command(found: re.Match[str]) -> str:
            if (command := found[0]).lstrip().startswith("#"):
                return command
            command = in_words(_SUBSTITUTION.sub(lambda inner: in_words(inner[0]), command))
            shell.follow(command)
            return command

        return _COMMAND.sub(in_command, text)

    def value(self, text: str, shell: Shell) -> str:
        """For an environment variable."""
        return self._word(text, shell, str) if "/" in text else text

    def _in_place(self, shell: Shell, found: re.Match[str]) -> str:
        return self._word(found[0], shell, partial(_quoted_after, found.string[: found.start()]))

    def _word(self, word: str, shell: Shell, quote: Callable[[str], str]) -> str:
        """The shortest beginning of the word that has a target is replaced. Its quotes stay."""
        slashes = (m.start() for m in re.finditer(rf"{_EXPANSION}|(?<=.)/", word) if m[0] == "/")
        for end in (*slashes, len(word)):
            if target := self._target(word[:end], shell.path(word[:end])):
                quotes = re.findall(r"""["']""", re.sub(_EXPANSION, "", word[:end]))
                return quote(str(target)) + "".join(quotes) + word[end:]
        return word

    def _target(self, word: str, path: Path) -> Path | None:
        for folder in (path, *path.parents):
            if folder in self._targets and UNKNOWN not in str(path):
                self.used.add(folder)
                return self._targets[folder] / path.relative_to(folder)
        if UNKNOWN not in str(path) or not path.name.startswith("idx_"):
            return None
        if path.name in self._run_folders:
            return self._run_folders[path.name]
        if any(fnmatchcase(key, path.name) for key in self._run_folders):
            raise RowError(
                f"its script names {word}, which may be the run's own folder. "
                'Write "$SWEEP_RUN_DIR" or {{ run_dir }} for that.'
            )
        return None


def _quoted_after(before: str, path: str) -> str:
    """The path as it must be written after this text, which may have left a quote open."""
    left_open = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^'"]""", "", before)[:1]
    return path if shlex.quote(path) == path else f"{left_open}{shlex.quote(path)}{left_open}"
