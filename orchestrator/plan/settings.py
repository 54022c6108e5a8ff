"""The settings of a run that are not its row's values: constants, variables and the GPUs.

`fingerprint.py` has the values. An edit of either makes a row stale. `setup`, what `tuning` names
and the text of the built-in templates are not settings.
"""

import re
from functools import cache

from orchestrator.config.file import RESOURCE_NAMES
from orchestrator.config.values import LOCATION_NAMES
from orchestrator.frameworks.templates import takes_global_batch
from orchestrator.model.secrets import masked_values
from orchestrator.model.state import Inputs
from orchestrator.plan.fingerprint import AS_TYPED, OPTIONS, TEXT, as_text, relabelled, tuning_key
from orchestrator.plan.wording import Wording, digest_of
from orchestrator.render.study import Row, Study
from orchestrator.render.templates import Recipe
from orchestrator.store.environment import is_secret

# The sbatch options by which the number of GPUs can change.
_SIZE_OPTION = r"(?:--(?:gres|gpus[\w-]*|nodes|ntasks[\w-]*)[= ]+|(?<!\S)-[NGn] *)[^\s#]+"
_GPU_TYPE = r"(?<=gpu):[^:,]+(?=:)"
_PART_OF_A_GPU = re.compile(r"0\.\d+|1/\d+")


class Settings:
    def __init__(self, study: Study) -> None:
        self._study, values = study, study.values
        self._tuning = set(map(tuning_key, study.config.tuning))
        # A variable that is made from a tuning value or from run_dir counts by its formula.
        self._by_formula = {
            name: digest_of([str(values.formulas[name].definition)])
            for name in values.env.values()
            if any(
                each in LOCATION_NAMES or tuning_key(each) in self._tuning
                for each in values.reach(values.needs(name))
            )
        }
        self._wording, self._options = cache(self._find_wording), cache(self._find_options)

    def of_training(self, row: Row) -> Inputs:
        if not isinstance(row.recipe, Recipe):
            return {}
        settings = self._options(row.recipe) | self.of_stage(row)
        is_a_cell = "command" in row.inputs and "command" not in row.recipe.reads
        if not is_a_cell and (words := self._wording(row.recipe).digest(row.scope)):
            settings[TEXT] = words
        if not holds_global_batch(row):
            name = "gpus" if as_text(row.scope.get("gpus")) else "nodes"
            size = as_text(row.scope.get(name))
            is_a_part = size is not None and _PART_OF_A_GPU.fullmatch(size)  # It sees one GPU.
            settings |= {name: "1" if is_a_part else size} if size else {}
        return settings

    def of_stage(self, row: Row) -> Inputs:
        """Its command is among its inputs, and its own GPUs change no result."""
        variables = {}
        for key, name in self._study.values.env.items():
            if (text := self._by_formula.get(name) or as_text(row.scope.get(name))) is not None:
                variables[name] = f"(digest {digest_of([text])})" if is_secret(key, text) else text
        return masked_values(variables) if variables else {}

    def are_alike(self, one: Inputs, other: Inputs) -> bool:
        """Today's `tuning` decides which count, so adding a name to it makes no row stale."""
        if one == other:
            return True
        return self.counted(one) == self.counted(other) and not relabelled(one, other)

    def counted(self, settings: Inputs) -> Inputs:
        """Those that can make a run stale. An earlier release may have stored them unmasked."""
        ignored = {"gpus", "nodes", OPTIONS} if self._tuning & {"gpus", "nodes"} else set()
        return {
            name: text
            for name, text in masked_values(settings).items()
            if name not in ignored and tuning_key(name) not in self._tuning
            if not name.endswith(AS_TYPED)
        }

    def _find_wording(self, recipe: Recipe) -> Wording:
        values = self._study.values
        # A condition on a tuning value or a resource may change with no edit that counts.
        free = {*LOCATION_NAMES, *RESOURCE_NAMES, "sweep"}
        decided = {
            name
            for name in (*values.columns, *values.formulas, "parent")
            if not any(n in free or tuning_key(n) in self._tuning for n in values.reach([name]))
        }
        return Wording(self._study.library.environment, _own_sources(recipe), decided)

    def _find_options(self, recipe: Recipe) -> Inputs:
        lines = (line.strip() for source in _own_sources(recipe) for line in source.splitlines())
        options = [line for line in lines if line.startswith("#SBATCH")]
        options += self._study.config.slurm.options
        sizes = re.findall(_SIZE_OPTION, re.sub(_GPU_TYPE, "", " ".join(options)))
        counts = sizes and not takes_global_batch(recipe.sources)
        return {OPTIONS: " ".join(sorted(sizes))} if counts else {}


def _own_sources(recipe: Recipe) -> list[str]:
    return [text for name, text in recipe.theirs.items() if name != "_setup"]


def holds_global_batch(row: Row) -> bool:
    """Whether the row's global batch is the same for any number of GPUs and any micro-batch."""
    sources = row.recipe.sources if isinstance(row.recipe, Recipe) else {}
    return takes_global_batch(sources, as_text(row.scope.get("module")))
