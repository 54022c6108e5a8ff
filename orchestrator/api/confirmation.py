"""Holding a submit to the preview that the user confirmed, whatever changed in between."""

from collections.abc import Callable, Iterator

from orchestrator.api.submission import Submission
from orchestrator.plan.config import load_config
from orchestrator.plan.faults import RowError
from orchestrator.plan.rows import Plan
from orchestrator.plan.scripts.templates import Recipe
from orchestrator.records.errors import SweepError
from orchestrator.records.state import Inputs, State
from orchestrator.sheet import Cell, Sheet, read_sheet


class Confirmed:
    """`plan` holds the sheet, the config and the compiled templates as they were previewed."""

    def __init__(self, plan: Plan, state: State, preview: Submission) -> None:
        self.plan, self.preview, self._state = plan, preview, state

    def check_indexes(self, state: State) -> None:
        """Refuse if another command has given rows other indexes or values than were shown."""
        before, shown = _indexed(self._state), {row.idx: row.inputs for row in self.plan.rows}
        for idx, versions in _indexed(state).items():
            if any(each != shown.get(idx) and each not in before.get(idx, []) for each in versions):
                raise self.overtaken()

    def overtaken(self) -> SweepError:
        return SweepError(
            f"{self.preview.sweep} was changed by another command while the question was open. "
            "Nothing was submitted. Submit again to see what would start now."
        )

    def unconfirmed(self, report: Submission) -> set[int]:
        """The rows that `report` starts or renews, though the preview did not."""
        started = set(self.preview.started)
        renewed = set(report.renewed) - started - set(self.preview.renewed)
        return renewed | (set(report.started) - started)

    def edited(self, state: State) -> list[str]:
        """What the user has saved since the preview. Results that a keeper wrote do not count."""
        plan, path = self.plan, self.plan.sheet.path
        ours = {"idx", *state.columns.values()} - plan.inputs
        typed = _typed(plan.sheet, ours)
        is_same = {
            path.name: lambda: _typed(read_sheet(path), ours) == typed,
            "the config": lambda: load_config(path) == plan.config,
        }
        return [
            *(name for name, check in is_same.items() if not _holds(check)),
            *_edited_templates(plan),
        ]


def _indexed(state: State) -> dict[int, list[Inputs]]:
    known = {idx: [inputs] for idx, inputs in state.unstarted.items()}
    for run in state.runs.values():
        known.setdefault(run.idx, []).append(run.inputs)
    return known


def _typed(sheet: Sheet, ours: set[str]) -> list[dict[str, Cell]]:
    return [{k: cell for k, cell in line.cells.items() if k not in ours} for line in sheet.lines]


def _holds(check: Callable[[], bool]) -> bool:
    """A file that can no longer be read has changed."""
    try:
        return check()
    except (SweepError, OSError):
        return False


def _edited_templates(plan: Plan) -> Iterator[str]:
    recipes = {row.recipe for row in plan.rows if isinstance(row.recipe, Recipe)}
    sources = {name: text for recipe in recipes for name, text in recipe.sources.items()}
    for name, text in sources.items():
        try:
            if plan.library.source(name) != text:
                yield name
        except (RowError, OSError):
            yield name
