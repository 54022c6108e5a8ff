"""Fingerprints: the values that define a run. A row whose fingerprint changes is stale.

A run stores every value that its script read, as its `inputs`. The current config decides which of
them count, so adding a name to `tuning` does not make finished rows stale.
"""

import zlib
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import Undefined

from orchestrator.config.expressions import Scope
from orchestrator.config.file import RESOURCE_NAMES
from orchestrator.config.spelling import compared, is_label
from orchestrator.config.values import LOCATION_NAMES, Values
from orchestrator.model.state import Inputs
from orchestrator.sheet import Cell, canonical, column_name

Fingerprint = frozenset[tuple[str, str]]
Differences = dict[str, tuple[str | None, str | None]]
"""For each name, what it was and what it is."""

# Suffixes of input names: a formula's checksum, and a cell that the formula of its name reads.
FORMULA, CELL = " (formula)", " (cell)"
AS_TYPED = " (as typed)"  # A suffix among a run's settings, from `spellings.py`.
FOLLOWED = "what it follows"  # Stands for an edit where only a parent or an earlier stage changed.
# Among a run's settings: a digest of its command or own script, and its sbatch options for GPUs.
TEXT, OPTIONS = "script (text)", "sbatch options"

_canonical = lru_cache(maxsize=1 << 14, typed=True)(canonical)


class Fingerprints:
    def __init__(self, values: Values, reads: Collection[str], tuning: Collection[str]) -> None:
        """`reads` are the names that any of the sweep's templates reads."""
        self._values = values
        self._stored: dict[frozenset[str], tuple[list[str], list[str], Inputs]] = {}
        reached = values.reach([*reads, *RESOURCE_NAMES])
        tuning = set(map(tuning_key, tuning))
        tuned = {name for name in reached if tuning_key(name) in tuning}
        formulas = values.formulas
        aliases = {formulas[name].alias or name for name in RESOURCE_NAMES if name in formulas}
        counted = values.reach(reads, stop=tuned | aliases | set(RESOURCE_NAMES))
        # A value derived from a tuning value or from run_dir may change without making the row
        # stale, so its formula counts in place of its result.
        by_formula = {
            name for name in counted if values.reach(values.needs(name)) & (tuned | LOCATION_NAMES)
        }
        self._ignored = {name + part for name in reached - counted for part in ("", CELL, FORMULA)}
        self._ignored |= by_formula | {name + FORMULA for name in counted - by_formula}

    def inputs(self, reads: frozenset[str], scope: Scope, cells: Mapping[str, Cell]) -> Inputs:
        if reads not in self._stored:
            self._stored[reads] = self._what_to_store(reads)
        names, shadowed, formulas = self._stored[reads]
        inputs = {name: text for name in names if (text := as_text(scope.get(name))) is not None}
        inputs |= {name + CELL: _canonical(cells[name].value) for name in shadowed if name in cells}
        if "branch.parent" in reads and not inputs.get("branch.parent"):
            inputs = {k: v for k, v in inputs.items() if k not in ("branch.parent", "branch.step")}
        return inputs | formulas

    def of(self, inputs: Inputs) -> Fingerprint:
        return frozenset([pair for pair in inputs.items() if pair[0] not in self._ignored])

    def _what_to_store(self, reads: frozenset[str]) -> tuple[list[str], list[str], Inputs]:
        values = self._values
        known = (values.formulas.keys() | values.columns) - set(values.env.values())
        names = sorted(values.reach([*reads, *RESOURCE_NAMES]) & known - {"idx", "run_dir"})
        formulas = {name: values.formulas[name] for name in names if name in values.formulas}
        shadowed = [name for name, formula in formulas.items() if name in formula.reads]
        checksums = {
            name + FORMULA: f"{zlib.crc32(''.join(str(formula.definition).split()).encode()):x}"
            for name, formula in formulas.items()
            if formula.reads and name not in RESOURCE_NAMES and not name.startswith("branch.")
        }
        return names, shadowed, checksums


@lru_cache(maxsize=1 << 10)
def tuning_key(name: str) -> str:
    """The form in which a name of `tuning` is compared with a column, value or variable."""
    return column_name(name.removeprefix("args.").removeprefix("env."))


def as_text(value: Any) -> str | None:
    if type(value) is int:  # The commonest by far.
        return str(value)
    if type(value) is str or type(value) is float:
        return _canonical(value)
    if value is None or isinstance(value, Undefined):
        return None
    value = compared(value)
    if isinstance(value, list | tuple):
        return "[" + ", ".join(as_text(item) or "" for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {as_text(v)}" for k, v in sorted(value.items())) + "}"
    return _canonical(value) if isinstance(value, str | int | float) else str(value)


def differences(old: Inputs, new: Inputs) -> Differences:
    """What changed, from what to what. A formula is named only if no value shows the change."""
    names = [k for k in old | new if old.get(k) != new.get(k) and not k.endswith(AS_TYPED)]
    changed = {
        k: (old.get(k + AS_TYPED, old.get(k)), new.get(k + AS_TYPED, new.get(k)))
        for k in (*names, *relabelled(old, new))
    }
    values = {name: pair for name, pair in changed.items() if not name.endswith(FORMULA)}
    return values or changed


def relabelled(old: Inputs, new: Inputs) -> list[str]:
    """The names whose spelling may mean another thing than it did, as 1.10 after 1.1."""
    return [
        key.removesuffix(AS_TYPED)
        for key, text in new.items()
        if key.endswith(AS_TYPED) and text != old.get(key)
        if is_label(text) or is_label(old.get(key, ""))
    ]


def spell_differences(changed: Mapping[str, tuple[str | None, str | None]]) -> str:
    """`lr 0.001 → 0.003, seed (empty) → 2`."""
    return ", ".join(_spell(name, old, new) for name, (old, new) in changed.items())


def _spell(name: str, old: str | None, new: str | None) -> str:
    if name == FOLLOWED:
        return f"{name} was edited or started afresh"
    if name == TEXT:
        return "the command or script was edited"
    if name.endswith(FORMULA):
        name = name.removesuffix(FORMULA)
        return f"its table {name}" if name.startswith("[") else f"the formula of {name}"
    return f"{name.removesuffix(CELL)} {old or '(empty)'} → {new or '(empty)'}"
