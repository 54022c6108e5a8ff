"""Nodes: each row and each of its stages, with the nodes that it follows.

Branches and stages differ only in how their nodes are made here.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from orchestrator.config.expressions import where
from orchestrator.config.values import defined
from orchestrator.model.errors import InputError
from orchestrator.model.secrets import masked_values
from orchestrator.model.state import Inputs
from orchestrator.plan.fingerprint import FORMULA, Fingerprints
from orchestrator.plan.rows import Plan
from orchestrator.plan.spellings import read_as_text, spellings
from orchestrator.render.study import Row, Stage
from orchestrator.render.templates import Recipe

NodeId = tuple[int, str]
"""A row's index, and a stage's name or the empty text for its training."""


class Node(Struct, frozen=True, gc=False):
    row: Row
    stage: str
    inputs: Inputs
    settings: Inputs
    digest: str  # Of its recipe.
    fingerprints: Fingerprints
    follows: tuple[NodeId, ...]  # A branch's parent; or a stage's training and the stages it needs.

    @property
    def id(self) -> NodeId:
        return self.row.idx, self.stage


@lru_cache(maxsize=1)  # A submit matches them before, while and after it plans.
def nodes_of(plan: Plan) -> Sequence[Node]:
    """Each after all those that it follows."""
    return list(_nodes(plan))


def _nodes(plan: Plan) -> Iterator[Node]:
    stages = [_StageNodes(plan, stage) for stage in plan.stages.values()]
    as_text = read_as_text(plan.values, plan.library.read_as_text)
    for row in plan.parents_first:
        digest = row.recipe.digest if isinstance(row.recipe, Recipe) else ""
        follows = () if row.parent is None else ((row.parent, ""),)
        settings = plan.settings.of_training(row) | spellings(row.fingerprint, row.scope, as_text)
        yield Node(row, "", row.inputs, settings, digest, plan.fingerprints, follows)
        made = set[str]()
        for each in stages:
            if made.issuperset(each.stage.needs) and each.is_for(row):
                made.add(each.stage.name)
                yield each.node(row)


class _StageNodes:
    def __init__(self, plan: Plan, stage: Stage) -> None:
        self.stage, self._plan, table = stage, plan, stage.table
        self._fingerprints = Fingerprints(plan.values, stage.reads, plan.config.tuning)
        self._as_text = read_as_text(plan.values, stage.library.read_as_text)
        definition = repr([table.command.split(), table.setup, table.results])
        self._definition = {
            f"[after.{stage.name}]{FORMULA}": f"{zlib.crc32(definition.encode()):x}"
        }
        self._idxs = None if table.where is None else self._rows_that_pass(table.where)

    def is_for(self, row: Row) -> bool:
        return self._idxs is None or row.idx in self._idxs

    def node(self, row: Row) -> Node:
        stage, fingerprints = self.stage, self._fingerprints
        inputs = masked_values(fingerprints.inputs(stage.reads, row.scope, row.cells))
        inputs |= self._definition
        follows = tuple((row.idx, name) for name in ("", *stage.needs))
        settings = self._plan.settings.of_stage(row)
        settings |= spellings(fingerprints.of(inputs), row.scope, self._as_text)
        return Node(row, stage.name, inputs, settings, stage.recipe.digest, fingerprints, follows)

    def _rows_that_pass(self, expression: str) -> set[int]:
        """`where` sees the rows' values, and not their results."""
        plan = self._plan
        try:
            passes = where(expression, {"idx", *plan.columns, *plan.values.formulas})
            return {row.idx for row in plan.rows if passes(defined(row.scope) | {"idx": row.idx})}
        except InputError as error:
            raise InputError(f"{self.stage.place} {str(error).removeprefix('--')}") from None
