"""Finding the template that a row's script is made from, and what it reads."""

import hashlib
import os
import re
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import (
    FunctionLoader,
    StrictUndefined,
    Template,
    TemplateSyntaxError,
    meta,
    pass_context,
)
from jinja2.runtime import Context

from orchestrator.config.expressions import Blank, names_read, new_environment, why_undefined
from orchestrator.config.file import Config
from orchestrator.config.limits import MOST_CHARACTERS, active_budget
from orchestrator.config.sandbox import Function
from orchestrator.config.spelling import names_read_as_text
from orchestrator.frameworks import templates as frameworks
from orchestrator.frameworks.args import Args, as_table
from orchestrator.model.errors import RowError, explain, nearest
from orchestrator.render import arguments, quoting

if TYPE_CHECKING:
    from orchestrator.render.switches import TrainerOptions, Trainers

BUILT_IN = Path(__file__).parents[1] / "templates"
SUFFIX = ".sh.j2"


@cache
def _built_in_files() -> dict[str, Path]:
    return {path.name.removesuffix(SUFFIX): path for path in BUILT_IN.glob(f"*{SUFFIX}")}


def built_in_names() -> list[str]:
    return sorted(name for name in _built_in_files() if not name.startswith("_"))


class Unset(StrictUndefined):
    """A name that is neither a column nor a value."""

    __slots__ = ()


def otherwise(value: Any, default: Any = None) -> Any:
    """Like Jinja's `default`, except that the error of a failed formula is not hidden."""
    if value is None or isinstance(value, Unset | Blank):
        return default
    if isinstance(value, StrictUndefined):
        raise RowError(why_undefined(value))
    return value


FILTERS: dict[str, Function] = {
    "raw": quoting.raw,
    "quote": quoting.quote,
    "one_command": quoting.one_command,
    quoting.AS_ARGUMENT: quoting.as_argument,
    "overrides": arguments.overrides,
    "as_table": as_table,
    "otherwise": otherwise,
    **frameworks.FILTERS,
}


class Analysis(NamedTuple):
    """What one template reads, without the templates that it extends or includes."""

    reads: set[str]
    reads_as_text: set[str]
    parts: list[str]  # The templates that it refers to.


# Each stage has a library of its own, so the libraries share their analyses of the built-ins.
_BUILT_IN_ANALYSES: dict[str, Analysis] = {}


class TemplateLibrary:
    """The built-in templates and the user's, which lie relative to the config."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._folder = folder
        self._generated = {"_setup": "".join(f"{line}\n" for line in config.setup)}
        self.files: dict[str, str] = {}  # The user's templates that were read, by name.
        self.read_as_text: set[str] = set()  # The names that any template so far reads as text.
        self._recipes: dict[str, Recipe] = {}
        self._analysed: dict[str, Analysis] = {}
        self.digested_config = repr(
            [sorted(config.env.items()), config.container.image, config.container.wrapper]
        )
        self._commands: dict[str, str] = {}  # The name of the template for each command's text.
        self.environment = new_environment(
            {**FILTERS, "flags": self._flags},
            [quoting.mark_arguments],
            loader=FunctionLoader(self.source),
            finalize=quoting.word,
            # What super() or a macro returns is script already, and must not be quoted as one word.
            text_type=quoting.Raw,
            keep_trailing_newline=True,
        )
        self.environment.undefined = Unset
        self.environment.globals.update(frameworks.GLOBALS)

    def named(self, name: str) -> "Recipe":
        if name not in self._recipes:
            self._recipes[name] = Recipe(self, name)
        return self._recipes[name]

    @cached_property
    def setup_reads(self) -> set[str]:
        """The names that `setup` reads, also through the templates that it includes."""
        return Recipe(self, "_setup").reads_without_preamble

    def for_command(self, command: str) -> "Recipe":
        # Jinja pastes a template's name into the Python that it generates. So the name is a
        # number, and not the command's text.
        name = self._commands.setdefault(command, f"command {len(self._commands) + 1}")
        self._generated[name] = (
            '{% extends "base" %}{% block launch %}' + command.strip() + "{% endblock %}"
        )
        return self.named(name)

    def source(self, name: str) -> str:
        text = self._read(name)
        if re.search(r"\{%[-+]?\s*do\b", text):  # Jinja's extensions are slow to import.
            self.environment.add_extension("jinja2.ext.do")
        # Bash's ${#list[@]} would open a Jinja comment.
        return text.replace("${#", '${{ "{" | raw }}#')

    def analyse(self, name: str, source: str) -> Analysis:
        known = _BUILT_IN_ANALYSES if name in _built_in_files() else self._analysed
        if name not in known:
            try:
                tree = self.environment.parse(source)
                parts = [part for part in meta.find_referenced_templates(tree) if part]
                known[name] = Analysis(names_read(tree), names_read_as_text(tree), parts)
            except TemplateSyntaxError as error:
                raise RowError(
                    f"{_name_in_messages(name)}, line {error.lineno}: {error.message} "
                    "(Shell code that looks like Jinja goes between {% raw %} and {% endraw %}.)"
                ) from None
            except Exception as error:
                raise RowError(f"{_name_in_messages(name)}: {explain(error)}.") from None
        self.read_as_text |= known[name].reads_as_text
        return known[name]

    @cached_property
    def _trainers(self) -> "Trainers":
        from orchestrator.render.switches import Trainers

        return Trainers()

    @pass_context
    def _flags(self, context: Context, args: Args, switches: bool | None = None) -> quoting.Raw:
        """The filter `| flags`. The trainer is a Python file that the template or a value names."""

        def trainer() -> "TrainerOptions":
            recipe = self.named(str(context.name))
            values = {n: v for n in recipe.reads if isinstance(v := context.get(n), str)}
            texts = [text for name, text in recipe.theirs.items() if name != "_setup"]
            texts += [f" -m {text}" if name == "module" else text for name, text in values.items()]
            with active_budget().paused():
                return self._trainers.named_in(
                    texts, getattr(context.get("sweep"), "workdir", self._folder)
                )

        return arguments.flags(args, switches, trainer)

    def _read(self, name: str) -> str:
        if name in self._generated:
            return self._generated[name]
        # Unlike Path's methods, os.path does not raise on an unknown ~user or an overlong name.
        path = _built_in_files().get(name) or self._folder / os.path.expanduser(name)  # noqa: PTH111
        if not os.path.isfile(path):  # noqa: PTH113
            raise RowError(
                f"there is no template {name!r}, built in or in {self._folder}. "
                + nearest(name, built_in_names(), "built-in template")
            )
        try:
            if path.stat().st_size > MOST_CHARACTERS:
                raise RowError(f"the template {name} is larger than {MOST_CHARACTERS:,} bytes.")
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise RowError(f"the template {name} cannot be read: {error.strerror}.") from None
        if name not in _built_in_files():
            self.files.setdefault(name, text)
        return text


class Recipe:
    """A template with all that it extends and includes."""

    def __init__(self, library: TemplateLibrary, name: str) -> None:
        self._library, self._name = library, name
        self.file_name = name.rpartition("/")[2]
        self.sources: dict[str, str] = {}
        self.reads_without_preamble = self._gather(name)
        self.own = "base" not in self.sources  # Whether it is the user's own sbatch script.
        self.reads = frozenset(self.reads_without_preamble | self._gather("_preamble"))

    @cached_property
    def template(self) -> Template | RowError:
        """The compiled template. An error is returned, not raised, so that it is cached too."""
        try:
            return self._library.environment.get_template(self._name)
        except Exception as error:
            return RowError(f"the template cannot be compiled: {explain(error)}.")

    @cached_property
    def theirs(self) -> dict[str, str]:
        """The sources that the user wrote."""
        return {name: text for name, text in self.sources.items() if name not in _built_in_files()}

    @cached_property
    def digest(self) -> str:
        """A hash of the user's templates and config, which an upgrade of sweep leaves unchanged."""
        sources = [_without_directives(source) for source in self.theirs.values()]
        built_in = self.sources.keys() - self.theirs.keys() & set(built_in_names())
        text = repr([sorted(built_in), sources, self._library.digested_config])
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def _gather(self, name: str) -> set[str]:
        if name in self.sources:
            return set()
        source = self.sources[name] = self._library.source(name)
        reads, _, parts = self._library.analyse(name, source)
        return reads.union(*map(self._gather, parts))


def _name_in_messages(name: str) -> str:
    return "command" if name.startswith("command ") else name.lstrip("_")


def _without_directives(source: str) -> list[str]:
    return [line for line in source.splitlines() if not line.startswith("#SBATCH")]
