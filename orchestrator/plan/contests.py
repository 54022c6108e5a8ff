"""`[prune]`: which runs compete. It is stored with them, since a pass does not read the sheet."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.config.values import defined
from orchestrator.model.errors import InputError, nearest, refusal
from orchestrator.model.state import Contest, State
from orchestrator.model.units import name_rows
from orchestrator.plan.fingerprint import CELL, FORMULA
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import matches
from orchestrator.render.study import Row
from orchestrator.sheet import canonical, column_name


def with_contests(state: State, plan: Plan) -> State:
    """A run takes part only while it is its row's current run, and the row is not stale."""
    contests = {}
    if of_rows := _contests(plan):
        for (idx, stage), match in matches(plan, state).items():
            if match.run and idx in of_rows and not (stage or match.stale):
                contests[match.run.key] = replace(of_rows[idx], trunk=idx in plan.branches)
    changed = (run for key, run in state.runs.items() if run.contest != contests.get(key))
    return state.with_runs(replace(run, contest=contests.get(run.key)) for run in changed)


def contest_warnings(plan: Plan) -> list[str]:
    """What the user may not have meant: that no rows compete, or that unlike rows do."""
    contests, over = _contests(plan), plan.config.prune.over
    if not over:
        return []
    groups: dict[str, list[Row]] = {}
    for row in plan.rows:
        if row.idx in contests:
            groups.setdefault(contests[row.idx].group, []).append(row)
    rivals = [rows for rows in groups.values() if len({contests[r.idx].value for r in rows}) > 1]
    if not rivals:
        return [f"[prune] will stop nothing: no rows that are alike in `by` differ in {over}."]
    unlike = [(rows, names) for rows in rivals if (names := _other_differences(plan, rows, over))]
    if not unlike:
        return []
    idxs = [row.idx for rows, _ in unlike for row in rows]
    listed = ", ".join(sorted({name for _, names in unlike for name in names}))
    return [
        f"[prune] compares {name_rows(idxs, 3)}, which differ in {listed} as well as in {over}. "
        "To keep such rows apart, add that to `by`."
    ]


def _other_differences(plan: Plan, rows: Sequence[Row], over: str) -> set[str]:
    """The columns that a script reads and in which the rows differ, apart from `over`."""
    prints = [row.fingerprint for row in rows]
    differing = frozenset.union(*prints) - frozenset.intersection(*prints)
    names = {name.removesuffix(CELL) for name, _ in differing if not name.endswith(FORMULA)}
    return names.intersection(plan.columns) - plan.values.reach([_known(plan, "over", over)])


def _contests(plan: Plan) -> dict[int, Contest]:
    """By row. A row whose `over` is empty takes no part."""
    table = plan.config.prune
    if not table.over:
        if table.by:
            raise InputError(
                f'{plan.config_name}: [prune] needs a learning rate, as in over = "lr".'
            )
        return {}
    over, by = _known(plan, "over", table.over), [_known(plan, "by", name) for name in table.by]
    if over in by:
        raise InputError(
            f"{plan.config_name}: [prune] has {over} in both `by` and `over`, so no rows would "
            "compete. Take it out of `by`."
        )
    contests, faults = {}, {}
    for row in plan.rows:
        values = defined(row.scope)
        if (value := values.get(over)) is None:
            continue
        if not (isinstance(value, int | float) and abs(value) < 1e300):
            faults[row.idx] = [f"[prune] needs a number in {over}, not {str(value)!r}."]
            continue
        group = [_spelt(values.get(name, "")) for name in by]
        group += [] if row.parent is None else [f"from {row.inputs.get('branch.step', 'the end')}"]
        contests[row.idx] = Contest("\t".join(group), float(value))
    if faults:
        raise refusal(plan.sheet.path.name, faults, "Nothing was submitted.")
    return contests


def _spelt(value: object) -> str:
    return canonical(value) if isinstance(value, str | int | float) else str(value)


def _known(plan: Plan, key: str, name: str) -> str:
    known = {*plan.columns, *plan.values.formulas}
    for spelling in (name, column_name(name)):
        if spelling in known:
            return spelling
    raise InputError(
        f"{plan.config_name}: [prune] {key} names {name!r}, which is no column and no value. "
        + nearest(name, known, "name")
    )
