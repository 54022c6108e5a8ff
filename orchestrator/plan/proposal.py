"""The state that a command would leave. `submit`, `retry` and their dry runs all ask here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from jinja2 import Undefined
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.config.expressions import Blank, why_undefined
from orchestrator.config.values import ORDER
from orchestrator.model.attempt import Progress
from orchestrator.model.errors import RowError
from orchestrator.model.script import Request, Script, ScriptRef
from orchestrator.model.state import ENDED, Halving, Run, State, Status
from orchestrator.plan.actions import APPLIED_EFFECTS, Action, effect_on
from orchestrator.plan.fingerprint import differences
from orchestrator.plan.freezing import Freezer
from orchestrator.plan.nodes import NodeId
from orchestrator.plan.rows import Plan
from orchestrator.plan.staleness import Match, Matcher, with_settings_recorded
from orchestrator.policy.admit import out_of_turn
from orchestrator.policy.edits import (
    NOT_WANTED,
    SUPERSEDED,
    given_another_try,
    needs_new_job,
    withdrawn,
)
from orchestrator.render.script import RenderedRow
from orchestrator.render.study import Row

_NO_SCRIPT = ScriptRef("", 0)


class Step(Struct, frozen=True):
    """What becomes of one node."""

    before: Match
    action: Action  # LEAVE, if the action that was asked for turned out to change nothing.
    run: Run | None = None  # As the action leaves it.
    rendered: RenderedRow | None = None
    faults: tuple[str, ...] = ()

    @property
    def needs_a_job(self) -> bool:
        return self.action in (Action.START, Action.RESUME, Action.REFRESH) and bool(self.run)


class Proposal(Struct, frozen=True):
    state: State
    steps: dict[NodeId, Step]
    faults: dict[int, list[str]]  # By row. If there are any, the state must not be saved.
    dropped: list[Run]  # Stages that had not begun, and that the config no longer has.
    given_new_code: Sequence[Run] = ()

    def with_older_code(self, rows: Collection[int], freezer: Freezer) -> list[Run]:
        """The unfinished runs of these rows that would not go on with today's code."""
        live = [r for r in self.state.runs.values() if r.idx in rows and r.status not in ENDED]
        today = freezer.project.code if live else None
        return [run for run in live if (run.code and run.code.digest) != (today and today.digest)]

    def with_new_code(self, rows: Collection[int], freezer: Freezer) -> "Proposal":
        older = self.with_older_code(rows, freezer)
        renewed = [replace(run, code=freezer.project.code) for run in older]
        return replace(self, state=self.state.with_runs(renewed), given_new_code=renewed)

    @property
    def accepted(self) -> list[Run]:
        return [self.state.runs[s.run.key] for s in self.steps.values() if s.run and s.needs_a_job]


def propose(
    plan: Plan,
    state: State,
    freezer: Freezer,
    rules: Callable[[Match], Action],
    *,
    adopted: Mapping[int, Progress] = {},
    tidied: frozenset[int] = frozenset(),
) -> Proposal:
    """Each node is matched after those that it follows have been given their new runs.

    `adopted` has the results for the action ADOPT. The `tidied` rows lose stages that are unwanted.
    """
    state = with_settings_recorded(state, plan)
    matcher, current = Matcher(plan, state), dict[NodeId, Match]()
    steps: dict[NodeId, Step] = {}
    faults: dict[int, list[str]] = {}
    for match in matcher.each(current):
        node = match.node
        # The fault of what a node follows is the one to mend, so it gets none of its own.
        is_spoilt = any(idx in faults for idx, _ in node.follows)
        action = Action.LEAVE if is_spoilt else rules(match)
        step = steps[node.id] = _Actor(plan, freezer, match, matcher).step(action, adopted)
        if step.faults or is_spoilt:
            faults.setdefault(node.row.idx, []).extend(step.faults)
        taken = step.run and replace(match, run=step.run, edited=False, stale=False, taken=True)
        current[node.id] = taken or match
    state = state.with_runs(run for step in steps.values() for run in _runs_after(step))
    dropped = list(_unwanted_stages(matcher, steps, tidied))
    runs = state.with_runs(run.dismiss(Status.CANCELLED, NOT_WANTED) for run in dropped).runs
    unsent = {run.key for run in dropped if not run.jobs_sent}
    state = replace(state, runs={key: run for key, run in runs.items() if key not in unsent})
    state = _in_order(state, plan, faults)
    return Proposal(state, steps, {idx: said for idx, said in faults.items() if said}, dropped)


class _Actor:
    """Carries out an action on one node."""

    def __init__(self, plan: Plan, freezer: Freezer, match: Match, matcher: Matcher) -> None:
        self._plan, self._freezer, self._match, self._node = plan, freezer, match, match.node
        self._histories = matcher.histories

    def step(self, action: Action, adopted: Mapping[int, Progress]) -> Step:
        match, node, run = self._match, self._node, self._match.run
        if action is Action.START:
            return self._frozen(action, None)
        if action is Action.ADOPT:
            return self._adopted(adopted[node.row.idx])
        if run and action is Action.RESUME:
            return self._frozen(action, given_another_try(run))
        if run and action is Action.REFRESH:
            return self._refreshed(run)
        if run and action is Action.KEEP:
            return self._kept(run.kept_as(node.inputs, node.settings))
        return Step(match, action)

    def _kept(self, run: Run) -> Step:
        """A live run still takes a new request, such as for more GPUs."""
        is_applied = effect_on(replace(self._match, run=run)) in APPLIED_EFFECTS
        if is_applied and not self._node.stage:
            step = self._refreshed(run)
            if step.action is not Action.LEAVE:
                return step
        return Step(self._match, Action.KEEP, run)

    def _new_run(self, number: int | None = None) -> Run:
        """With no script yet. A pause of the row holds it too."""
        (idx, stage), match = self._node.id, self._match
        number = number or (match.history[-1].number + 1 if match.history else 1)
        of_row = (self._histories.get((idx, name), ()) for name in ("", *self._plan.stages))
        pause = next(
            (run.pause for runs in of_row for run in runs if run.active and run.pause), None
        )
        # A row that was pruned is not pruned again, also under `retry --fresh`.
        beaten_by = match.run.beaten_by if match.run and not match.stale else None
        folder = self._freezer.folder(idx, number, stage)
        blank = Run(idx, number, folder, self._node.inputs, _NO_SCRIPT, "", Request(), stage=stage)
        return replace(blank, pause=pause, beaten_by=beaten_by)

    def _adopted(self, results: Progress) -> Step:
        match, old = self._match, self._match.run
        if old and old.imported == results and not match.stale:
            return Step(match, Action.LEAVE)
        run = self._new_run(old.number if old and old.imported else None)
        script = self._freezer.freeze(Script(""))
        run = replace(run, script=script, status=Status.DONE, imported=results, pause=None)
        return Step(match, Action.ADOPT, run)

    def _frozen(self, action: Action, old: Run | None, rendered: RenderedRow | None = None) -> Step:
        """The run, or a new one, with today's script."""
        match, node, run = self._match, self._node, old or self._new_run()
        rendered = rendered or self._freezer.render(match, run.folder, old)
        if rendered.faults or rendered.script is None:
            return Step(match, action, None, rendered, tuple(rendered.faults))
        branch = rendered.branch
        if run.progressed and run.branch and run.branch.as_asked == branch:
            branch = run.branch  # It has no more need of the pin, which may be gone.
        run = replace(
            run,
            inputs=node.inputs,
            settings=node.settings,
            script=self._freezer.freeze(rendered.script),
            recipe=node.digest,
            resources=rendered.resources,
            awaits=match.awaits,
            branch=branch,
            halving=None,
        )
        # A live run keeps its code. A stage's new command may need today's, and it has not begun.
        if action is not Action.REFRESH or (node.stage and old and old.inputs != node.inputs):
            run = replace(run, code=self._freezer.project.code)
        try:
            run = self._with_halving(run, old) if self._halves else run
        except RowError as error:
            return Step(match, action, None, rendered, (str(error),))
        return Step(match, action, run, rendered)

    def _refreshed(self, run: Run) -> Step:
        match, node = self._match, self._node
        rendered = self._freezer.render(match, run.folder, run)
        if not (needs_new_job(run) or self._would_change(run, rendered)):
            return Step(match, Action.LEAVE)
        if run.job is None or run.job.dismissed or run.blocked:
            return self._frozen(Action.REFRESH, withdrawn(run), rendered)
        run = replace(run, job=replace(run.job, outdated=True))  # A pass sees to its job.
        if not self._needs_only_the_request(run, rendered):
            return self._frozen(Action.REFRESH, run, rendered)
        # It keeps its frozen script, and with that the variables of its submit.
        run = replace(run, inputs=node.inputs, settings=node.settings, resources=rendered.resources)
        return Step(match, Action.REFRESH, run)

    def _would_change(self, run: Run, rendered: RenderedRow) -> bool:
        node = self._node
        if (run.inputs, run.recipe, run.awaits) != (node.inputs, node.digest, self._match.awaits):
            return True
        if rendered.faults or rendered.script is None:
            return False
        if self._plan.config.branch.is_used and (
            rendered.branch != (run.branch and run.branch.as_asked)
            or rendered.script.branch_steps != self._freezer.script_of(run).branch_steps
        ):
            return True
        # [slurm] and #SBATCH lines show in the request alone.
        return rendered.resources != run.resources or bool(run.halving) != self._halves

    def _needs_only_the_request(self, run: Run, rendered: RenderedRow) -> bool:
        node, old, new = self._node, run.resources, rendered.resources
        read = self._plan.values.reach(self._plan.reads_of(node.row.recipe))
        edited = {name.partition(" (")[0] for name in differences(run.inputs, node.inputs)}
        is_same_script = (old.gpus, old.nodes) == (new.gpus, new.nodes) and edited.isdisjoint(read)
        return is_same_script and old != new and not (rendered.faults or node.stage)

    @property
    def _halves(self) -> bool:
        return bool(self._plan.values.halved) and not self._node.stage

    def _with_halving(self, run: Run, old: Run | None) -> Run:
        from orchestrator.plan.halving import smaller_values

        name = self._plan.values.halved or ""
        own, *smaller = smaller_values(self._plan, self._node.row)
        scripts = {own: run.script}
        for value in smaller:
            rendered = self._freezer.render(self._match, run.folder, old, {name: value})
            if rendered.script and not rendered.faults:
                scripts[value] = self._freezer.freeze(rendered.script)
        run = replace(run, halving=Halving(name.removeprefix("args."), scripts))
        is_same_size = old and old.resources.gpus == run.resources.gpus
        if old and old.halving and is_same_size and old.halving.scripts.keys() == scripts.keys():
            return replace(run, script=scripts[old.halving.value_of(old.script)])
        return run


def _runs_after(step: Step) -> Iterator[Run]:
    """The node's run, and those that it takes the place of. A run that has a job is left to end."""
    if step.run is None:
        return
    for other in step.before.history if step.action is not Action.KEEP else ():
        is_in_the_way = other.status is Status.WAITING or (
            step.action is Action.ADOPT and other.status not in ENDED
        )
        if is_in_the_way and other.key != step.run.key and step.action is not Action.REFRESH:
            yield other.dismiss(Status.CANCELLED, SUPERSEDED)
    yield step.run


def _unwanted_stages(
    matcher: Matcher, steps: Mapping[NodeId, Step], tidied: frozenset[int]
) -> Iterator[Run]:
    """Live runs of stages that have no node, unless they have begun on the row's current run."""
    for (idx, stage), runs in matcher.histories.items():
        if stage and (idx, stage) not in steps and (training := steps.get((idx, ""))):
            is_replaced = training.action in (Action.START, Action.ADOPT)
            for run in (run for run in runs if run.status not in ENDED):
                is_waiting = run.status is Status.WAITING
                if (idx in tidied and not run.attempts) or (is_replaced and is_waiting):
                    yield run


def _in_order(state: State, plan: Plan, faults: dict[int, list[str]]) -> State:
    """Each run that has not started takes its row's `order`, and the queue follows suit."""
    rows, changed = {row.idx: row for row in plan.rows}, []
    for run in state.runs.values():
        if run.active and not run.attempts and run.idx in rows:
            try:
                if (order := _order_of(rows[run.idx])) != run.order:
                    changed.append(replace(run, order=order))
            except RowError as error:
                faults.setdefault(run.idx, []).append(str(error))
    state = state.with_runs(changed)
    return state.with_runs(out_of_turn(state)) if changed else state


def _order_of(row: Row) -> float | None:
    order = row.scope.get(ORDER)
    if order is None or isinstance(order, Blank):
        return None
    if isinstance(order, int | float) and abs(order) < 1e300:
        return float(order)
    why = why_undefined(order) if isinstance(order, Undefined) else f"order is {order!r}."
    raise RowError(f"{why} `order` must be a number, or empty.")
