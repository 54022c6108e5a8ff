"""How a trainer is told true or false, going by the source of its argument parser.

Leaving a flag out means false only to a trainer whose default is false. The source is parsed and
never run, since importing a trainer takes long and may need a GPU.
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from msgspec import Struct

MOST_FILES = 100  # The most that are read of a trainer and the project files that it imports.
MOST_BYTES = 1_000_000

_PROGRAM = re.compile(r"(?<![\w./~-])([\w./~-]+\.py)\b|\s-m\s+([\w.]+)")
_IMPORT = re.compile(
    r"^\s*?(?:from +(\.*)([\w.]*) +import +\(?\s*([\w, ]+)|import +([\w.]+))", re.M
)
_DECLARES = re.compile(r"add_argument|option\(|DEFINE_bool|set_defaults")
# These libraries make their options from annotations, and spell every boolean in one way.
_TAKES_VALUES = re.compile(r"\b(?:HfArgumentParser|TrlParser|LightningCLI|jsonargparse)\b")
_TAKES_NO = re.compile(r"\b(?:tyro\.cli|typer\.(?:run|Typer))\(")
_COMPUTED = object()  # It stands for an argument that is not a literal.


class Switch(Struct, frozen=True):
    """The words that turn an option on and off. Either is None if it is not known."""

    on: tuple[str, ...] | None
    off: tuple[str, ...] | None
    on_by_default: bool = False


class _Option(Struct, frozen=True):
    flags: tuple[str, ...]
    dest: str
    action: str  # As argparse names it.
    default: object = None
    type: str = ""
    may_be_bare: bool = False  # Its value is optional.
    off: str | None = None  # The flag for false, where the option has one.


class TrainerOptions:
    """The options that some Python programs declare with argparse, click or absl."""

    def __init__(self, programs: Iterable[Path]) -> None:
        self._programs = sorted(programs)
        self._sources = _with_imports(self._programs)
        self._options: list[_Option] = []
        self._defaults: dict[str, object] = {}
        for call in (call for source in self._sources.values() for call in _calls(source)):
            keywords = {each.arg: each.value for each in call.keywords if each.arg}
            if _last_name(call.func) == "set_defaults":
                self._defaults |= {name: _literal(value) for name, value in keywords.items()}
            elif option := _option(call, keywords):
                self._options.append(option)
        self.switch = cache(self._find_switch)

    def flag_for(self, name: str) -> str | None:
        """The trainer's spelling of a column's name: `--batch-size` for `batch_size`."""
        flags = [flag for option in self._options for flag in option.flags]
        alike = [flag for flag in flags if flag.startswith("--") and _dest(flag).lower() == name]
        return f"--{name}" if f"--{name}" in alike else next(iter(alike), None)

    def takes_any_text_for_true(self, flag: str) -> bool:
        return {each.type for each in self._options if flag in each.flags} == {"bool"}

    def _find_switch(self, flag: str, typed: str) -> Switch | None:
        """None if the flag's declaration was not found. An option with a value gets `typed`."""
        options, name = self._options, _dest(flag)
        found = {self._switch(each, flag, typed) for each in options if flag in each.flags}
        found = found or {
            Switch((), (other,), on_by_default=True)
            for each in options
            for other in each.flags
            if _dest(other) == f"no_{name}" and each.action in ("store_true", "store_false")
        }
        if found:
            return found.pop() if len(found) == 1 else None
        return self._by_library(flag, typed)

    def _switch(self, option: _Option, flag: str, typed: str) -> Switch:
        default = self._defaults.get(option.dest, option.default)
        is_on = str(default).lower() == "true"
        if option.off:
            return Switch((flag,), (option.off,), is_on)
        match option.action:
            case "BooleanOptionalAction":
                return Switch((flag,), (f"--no-{flag.lstrip('-')}",), bool(default))
            case "store" if option.type == "bool":  # Any other text is true to bool().
                return Switch((flag, "True"), (flag, ""), is_on)
            case "store":
                is_python = option.type in ("eval", "literal_eval")
                valued = flag, typed.capitalize() if is_python else typed
                return Switch((flag,) if option.may_be_bare else valued, valued, is_on)
            case "store_false" | "store_const" | "append_const" | "count":
                return Switch((flag,), ())
            case "store_true":
                for other in self._options:
                    if (other.dest, other.action) == (option.dest, "store_false"):
                        return Switch((flag,), other.flags[:1], on_by_default=True)
                return Switch((flag,), None if default else ())
        return Switch(None, None)

    def _by_library(self, flag: str, typed: str) -> Switch | None:
        source = "\n".join(self._sources.get(program, "") for program in self._programs)
        if _TAKES_VALUES.search(source):
            return Switch((flag, typed), (flag, typed), on_by_default=True)
        if _TAKES_NO.search(source) and typed.lower() in ("true", "false"):
            return Switch((flag,), (re.sub(r"(?<=^--)(.*\.)?", r"\1no-", flag, count=1),))
        return None


class Trainers:
    """Finds the programs that commands name, and reads each once."""

    def __init__(self) -> None:
        self._located, self._options = cache(_located), cache(TrainerOptions)

    def named_in(self, texts: Iterable[str], workdir: Path) -> TrainerOptions:
        """The options of the programs that the texts name, as `train.py` or `-m package.train`."""
        named = (found for text in texts for found in _PROGRAM.findall(text))
        paths = (self._located(script, module, workdir) for script, module in named)
        return self._options(frozenset(filter(None, paths)))


def _located(script: str, module: str, workdir: Path) -> Path | None:
    if script:
        paths = [workdir / os.path.expanduser(script)]  # noqa: PTH111 (it never raises)
    else:
        homes = (Path(root, *module.split(".")) for root in (str(workdir), *sys.path))
        paths = [path for home in homes for path in (Path(f"{home}.py"), home / "__main__.py")]
    return next(map(Path.resolve, filter(os.path.isfile, paths)), None)


def _with_imports(programs: list[Path]) -> dict[Path, str]:
    """The source of each program, and of the nearest files that they import."""
    sources: dict[Path, str] = {}
    pending = [(program, program.parent) for program in programs]
    for path, root in pending:
        if path not in sources and len(sources) < MOST_FILES:
            sources[path] = _read(path)
            pending += [(each, root) for each in _imported(sources[path], path.parent, root)]
    return sources


def _imported(source: str, folder: Path, root: Path) -> Iterator[Path]:
    """The files of the project that a file in `folder` imports. `root` is the program's folder."""
    for dots, package, names, module in _IMPORT.findall(source):
        homes = [folder.joinpath(*[".."] * (len(dots) - 1))] if dots else [root, *root.parents[:2]]
        for home in homes:
            base = home.joinpath(*(package or module).split("."))
            inside = (base / f"{name}.py" for name in re.findall(r"\w+", names))
            paths = [Path(f"{base}.py"), base / "__init__.py", *inside]
            if found := [path.resolve() for path in paths if os.path.isfile(path)]:  # noqa: PTH113
                yield from found
                break


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MOST_BYTES)
    except OSError:
        return ""


def _calls(source: str) -> list[ast.Call]:
    if not _DECLARES.search(source):
        return []
    try:
        # Parsing can warn about the user's code, as it does of an invalid escape in a string.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _option(call: ast.Call, keywords: dict[str, ast.expr]) -> _Option | None:
    function = _last_name(call.func)
    names = [name for name in map(_literal, call.args) if isinstance(name, str)]
    if function in ("DEFINE_bool", "DEFINE_boolean") and names:
        return _Option((f"--{names[0]}",), names[0], "store_true", off=f"--no{names[0]}")
    pairs = [name.partition("/") for name in names if name.startswith("-")]
    if function not in ("add_argument", "option") or not pairs:
        return None
    flags = tuple(sorted((on.strip() for on, _, _ in pairs), key=lambda flag: flag[:2] != "--"))
    off = next((off.strip() for _, _, off in pairs if off), None)
    dest, kind = _literal(keywords.get("dest")) or _dest(flags[0]), _last_name(keywords.get("type"))
    action = _last_name(keywords["action"]) if "action" in keywords else "store"
    if function == "option":  # click reads `false` itself, and has other words for an action.
        action, kind = "store_true" if keywords.keys() & {"is_flag", "flag_value"} else "store", ""
    if any(each.arg is None for each in call.keywords):  # `**options` may hold anything.
        action = ""
    default, may_be_bare = _literal(keywords.get("default")), "const" in keywords
    return _Option(flags, str(dest), action, default, kind, may_be_bare, off)


def _dest(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _literal(node: ast.expr | None) -> object:
    if node is None:
        return None
    return node.value if isinstance(node, ast.Constant) else _COMPUTED


def _last_name(node: ast.expr | None) -> str:
    """`BooleanOptionalAction` for `argparse.BooleanOptionalAction`, or a literal's text."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else str(_literal(node))
