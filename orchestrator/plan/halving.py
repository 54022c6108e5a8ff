"""`halve_on_oom`: the smaller values that a row may go on with, and whether they train the same."""

import math
import re
from collections.abc import Iterator

from orchestrator.config.values import defined
from orchestrator.model.errors import RowError
from orchestrator.plan.rows import Plan
from orchestrator.plan.settings import holds_global_batch
from orchestrator.render.study import Row
from orchestrator.render.templates import Recipe

GLOBAL_BATCH = r"(?i)(?:global|total|effective)[-_]?(?:batch|bs)|\bgbs\b|tokens[-_]per[-_]step"


def smaller_values(plan: Plan, row: Row) -> list[int]:
    """The row's own value, and then each smaller one. Raises RowError if it cannot be halved."""
    name = plan.values.halved
    assert name
    value, bare = row.scope.get(name), name.removeprefix("args.")
    if not isinstance(value, int) or not 0 < value < 1 << 24:
        raise RowError(f"halve_on_oom needs a whole number, 1 or more, for {bare}. Give it one.")
    values = list(_divided(int(value)))
    if len(values) > 1 and not _keeps_global_batch(plan, row, name, values[1]):
        raise RowError(
            f"halving {bare} would change the global batch, and so the result. Pass the trainer an "
            f'accumulation such as "{{{{ 64 // {bare} }}}}", or a global batch of its own.'
        )
    return values


def _divided(value: int) -> Iterator[int]:
    """Only divisors keep the global batch whole, so 12 gives 6, 3 and 1, and 5 gives 1."""
    yield value
    while value > 1:
        value //= next((n for n in range(2, math.isqrt(value) + 1) if value % n == 0), value)
        yield value


def _keeps_global_batch(plan: Plan, row: Row, name: str, smaller: int) -> bool:
    """No other value may shrink with it, and something has to make up for it."""
    before = defined(row.scope)
    after = defined(plan.values.placed(row.scope, row.cells, {name: smaller}))
    changed = {
        key: (old, new)
        for key, old in before.items()
        if isinstance(old, int | float) and isinstance(new := after.get(key), int | float)
        if old != new and (old, new) != (before[name], smaller)
    }
    if any(new < old for old, new in changed.values()):
        return False
    read = plan.values.reach(plan.reads_of(row.recipe))
    if holds_global_batch(row) or read & changed.keys():
        return True
    texts = row.recipe.theirs.values() if isinstance(row.recipe, Recipe) else ()
    divides_by_it = rf"/\s*\(?[\w\s*]*\b{re.escape(name)}\b"
    return bool(re.search(f"{GLOBAL_BATCH}|{divides_by_it}", " ".join([*before, *texts])))
