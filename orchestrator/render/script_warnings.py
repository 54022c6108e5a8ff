"""What `submit` says of a script that can run, but will probably not do what its author meant."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.config.file import RESOURCE_NAMES
from orchestrator.model.script import split_header
from orchestrator.model.units import name_rows
from orchestrator.render.templates import Recipe

if TYPE_CHECKING:
    from orchestrator.render.study import Row, Study

MOST_SYNTAX_CHECKS = 20  # Each starts a bash, and each cell of a `command` column may be a recipe.

_COMMENT = r"(?<![^\s;&|(])#.*"
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_HERE_DOCUMENT = r"""(?<!<)<<-?[ \t]*(?P<literal>['"\\]?)(?P<end>\w+).*\n(?:.*\n)*?\t*(?P=end)$"""
_FUNCTION = r"(?:\bfunction +[\w:.-]+(?: *\(\))?|(?<![\w:.-])[\w:.-]+ *\(\))\s*[{(]"
_ARGUMENT = r"\$[1-9@*#]|\$\{(?:[1-9]\d*|[@*])[^}\n]*\}|\bgetopts\b"
_TOKEN = re.compile(
    rf"{_COMMENT}|{_HERE_DOCUMENT}|{_QUOTED}|(?P<function>{_FUNCTION})|{_ARGUMENT}"
    r"|(?P<set>\bset +-- )|[{}()]",
    re.MULTILINE,
)
_ONLY_PRINTS = r"(?m)^[ \t]*(?:echo|printf) (?:(?!\$\()[^|;&`\n])*$"
# A value after `key: `, as an item of a list, or on a line that edits a file.
_IN_YAML = r"(?m)(?:: |^[ \t]*- |\b(?:sed|yq) ).*"


class ScriptWarnings:
    """Reads one script for each recipe, so that a thousand rows cost no more than one."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._recipes: dict[Recipe, tuple[str, list[Row]]] = {}

    def note(self, row: Row, script: str) -> None:
        assert isinstance(row.recipe, Recipe)
        self._recipes.setdefault(row.recipe, (script, []))[1].append(row)

    def messages(self) -> list[str]:
        concerned: dict[str, list[int]] = {}
        for number, (recipe, (script, rows)) in enumerate(self._recipes.items()):
            found = [*self._script_warnings(recipe, script), *self._value_warnings(recipe, rows)]
            for message in found:
                concerned.setdefault(message, []).extend(row.idx for row in rows)
            if number < MOST_SYNTAX_CHECKS and (error := _syntax_error(script)):
                shown = f"`sweep show {rows[0].idx} --script` prints it"
                alike = rows[:1] if "command" in recipe.reads else rows
                concerned[f"has a syntax error in {error}. {shown}."] = [row.idx for row in alike]
        return [f"The script of {name_rows(sorted(r))} {text}" for text, r in concerned.items()]

    def _script_warnings(self, recipe: Recipe, script: str) -> Iterator[str]:
        code = re.sub(rf"({_QUOTED})|{_COMMENT}", r"\1", script)
        config = self._study.config_name
        if re.search(r"(?<![\w.-])sbatch(?![\w./-])", re.sub(_ONLY_PRINTS, "", code)):
            yield (
                "calls sbatch. On Slurm:\n"
                "  A call that resubmits it, or comes while it is being stopped, is skipped,\n"
                "  since sweep continues a row itself. Remove that call.\n"
                "  If it only submits another script, the row fails. Make that the `template`.\n"
                "  A job submitted after training, such as an evaluation, is not tracked."
            )
        if recipe.own and not self._study.config.script_args and (read := argument_read(script)):
            example = next(iter(self._study.columns), "idx")
            yield (
                f"reads {read}, but is given no arguments. Give them at the top of {config}: "
                f'script_args = ["{{{{ {example} }}}}"].'
            )
        is_array = re.search(r"(?m)^#SBATCH.*\s(?:--array|-a)", split_header(script)[0])
        variable = re.search(r"SLURM_ARRAY_TASK_(?:ID|COUNT|MIN|MAX|STEP)", code)
        if variable or is_array:
            name = variable[0] if variable else "SLURM_ARRAY_TASK_ID"
            yield (
                f"{'reads ' + name if variable else 'asks for an array'}, but each row is one "
                f"job: --array is dropped, and {name} belongs to sweep's own array and can change "
                "between attempts. Give the sheet a row for each task and a column such as seed, "
                "and write {{ seed }} in the variable's place."
            )

    def _value_warnings(self, recipe: Recipe, rows: list[Row]) -> Iterator[str]:
        study, values = self._study, self._study.values
        reads_one = any(map(values.reads_cell, values.reach(study.reads_of(recipe))))
        unread = [name for name in study.columns if name not in values.reach(RESOURCE_NAMES)]
        if unread and not reads_one and "command" not in rows[0].cells:
            yield (
                "reads no column, so the sheet's values do not reach the job. "
                f"Write {{{{ {unread[0]} }}}} where that column's value belongs."
            )
        source = "\n".join(recipe.theirs.values())
        if re.search(r"(?i)ya?ml\b", source):
            places = "\n".join(re.findall(_IN_YAML, source))
            for name in dict.fromkeys(re.findall(r"\{\{-?\s*(\w+)\s*-?\}\}", places)):
                floats = (x for row in rows if isinstance(x := row.scope.get(name), float))
                if bare := next((x for x in floats if re.fullmatch(r"-?\de-\d+", str(x))), None):
                    yield (
                        f"seems to write {name} into YAML as {bare}, which PyYAML reads as text. "
                        f"Write {{{{ {name} | yaml }}}} there."
                    )


def argument_read(script: str) -> str | None:
    """The first of its arguments that a script reads, such as `$1`, outside any function."""
    depth, brackets = 0, ""
    for token in _TOKEN.finditer(script):
        text = token[0]
        if depth:
            opened = text[-1] if token["function"] else text
            depth += (opened == brackets[0]) - (text == brackets[1])
        elif token["function"]:
            depth, brackets = 1, "{}" if text[-1] == "{" else "()"
        elif token["set"]:  # From here on, the arguments are those that the script has set.
            line = script[token.end() :].partition("\n")[0]
            return found[0] if (found := re.search(_ARGUMENT, line)) else None
        elif text[0] not in "#'\\" and not token["literal"]:
            expanded = re.sub(r"\\.|\$\([^()']*'[^']*'", "", text)  # As in "$(awk '{print $1}')".
            if found := re.search(_ARGUMENT, expanded):
                return found[0]
    return None


def _syntax_error(script: str) -> str | None:
    command = ["bash", "-n", "-O", "extglob"]  # The script may turn extglob on as it runs.
    try:
        checked = subprocess.run(command, input=script.encode(), capture_output=True, check=False)
    except OSError:
        return None
    found = re.search(r"line \d+: .*", checked.stderr.decode(errors="replace"))
    return found[0][:200] if found else None
