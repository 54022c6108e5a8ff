"""The settings of a run that are not its row's values: constants, variables and the GPUs.

`fingerprint.py` has the values. An edit of either makes a row stale. `setup`, what `tuning` names
and the text of the built-in templates are not settings.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import cache

from orchestrator.config.values import LOCATION_NAMES
from orchestrator.model.secrets import masked_values
from orchestrator.model.state import Inputs
from orchestrator.plan.fingerprint import OPTIONS, TEXT, as_text, tuning_key
from orchestrator.render.study import Row, Study
from orchestrator.render.templates import Recipe
from orchestrator.store.environment import is_secret

# The sbatch options by which the number of GPUs can change.
_SIZE_OPTION = r"(?:--(?:gres|gpus[\w-]*|nodes|ntasks[\w-]*)[= ]+|(?<!\S)-[NGn] *)[^\s#]+"
_GPU_TYPE = r"(?<=gpu):[^:,]+(?=:)"
# These take the batch of all GPUs together, and divide it among however many there are.
_TEMPLATES_WITH_A_GLOBAL_BATCH = ("megatron",)
_MODULES_WITH_A_GLOBAL_BATCH = ("orchestrator.trainers.gpt", "orchestrator.trainers.megatron_gpt")


class Settings:
    def __init__(self, study: Study) -> None:
        self._study, values = study, study.values
        self._tuning = set(map(tuning_key, study.config.tuning))
        # A variable that is made from a tuning value or from run_dir counts by its formula.
        self._by_formula = {
            name: _digest([str(values.formulas[name].definition)])
            for name in values.env.values()
            if any(
                each in LOCATION_NAMES or tuning_key(each) in self._tuning
                for each in values.reach(values.needs(name))
            )
        }
        self._of_recipe = cache(self._find_those_of)

    def of_training(self, row: Row) -> Inputs:
        if not isinstance(row.recipe, Recipe):
            return {}
        settings = self._of_recipe(row.recipe) | self.of_stage(row)
        if "command" in row.inputs and "command" not in row.recipe.reads:
            settings.pop(TEXT, None)  # The cell is the text, and is among the row's values.
        if not holds_global_batch(row):
            name = "gpus" if as_text(row.scope.get("gpus")) else "nodes"
            settings |= {name: size} if (size := as_text(row.scope.get(name))) else {}
        return settings

    def of_stage(self, row: Row) -> Inputs:
        """Its command is among its inputs, and its own GPUs change no result."""
        variables = {}
        for key, name in self._study.values.env.items():
            if (text := self._by_formula.get(name) or as_text(row.scope.get(name))) is not None:
                variables[name] = f"(digest {_digest([text])})" if is_secret(key, text) else text
        return masked_values(variables)

    def are_alike(self, one: Inputs, other: Inputs) -> bool:
        """Today's `tuning` decides which count, so adding a name to it makes no row stale."""
        return one == other or self._counted(masked_values(one)) == self._counted(other)

    def _counted(self, settings: Inputs) -> Inputs:
        ignored = {"gpus", "nodes", OPTIONS} if self._tuning & {"gpus", "nodes"} else set()
        return {
            name: text
            for name, text in settings.items()
            if name not in ignored and tuning_key(name) not in self._tuning
        }

    def _find_those_of(self, recipe: Recipe) -> Inputs:
        sources = [text for name, text in recipe.theirs.items() if name != "_setup"]
        lines = [line.strip() for source in sources for line in source.splitlines()]
        settings = {}
        if code := [line.removesuffix("\\") for line in lines if not line.startswith("#")]:
            settings[TEXT] = _digest(code)
        options = [*(line for line in lines if line.startswith("#SBATCH"))]
        options += self._study.config.slurm.options
        sizes = re.findall(_SIZE_OPTION, re.sub(_GPU_TYPE, "", " ".join(options)))
        if sizes and not set(_TEMPLATES_WITH_A_GLOBAL_BATCH) & recipe.sources.keys():
            settings[OPTIONS] = " ".join(sorted(sizes))
        return settings


def holds_global_batch(row: Row) -> bool:
    """Whether the row's global batch is the same for any number of GPUs and any micro-batch."""
    sources = row.recipe.sources if isinstance(row.recipe, Recipe) else {}
    if any(name in sources for name in _TEMPLATES_WITH_A_GLOBAL_BATCH):
        return True
    return as_text(row.scope.get("module")) in _MODULES_WITH_A_GLOBAL_BATCH


def _digest(lines: Iterable[str]) -> str:
    """Of the words alone, so that a change of layout is no edit."""
    words = " ".join(word for line in lines for word in line.split())
    words = re.sub(r"(?<=\{[{%]) | (?=[%}]\})", "", words)
    return hashlib.sha256(words.encode(errors="replace")).hexdigest()[:12]
