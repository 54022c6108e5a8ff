"""Which run a node has, and whether an edit has made it stale. Nothing else decides that."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.secrets import masked_values
from orchestrator.model.state import Run, State
from orchestrator.plan.fingerprint import FOLLOWED, TEXT, Differences, differences
from orchestrator.plan.nodes import Node, NodeId, nodes_of
from orchestrator.plan.rows import Plan

_NO_RUN = "none"  # In place of the key of a run that has yet to be submitted.


class Match(Struct, frozen=True, gc=False):
    node: Node
    run: Run | None  # The latest that has the node's settings and lineage, or else the nearest.
    history: Sequence[Run]  # Every run that the node has had, oldest first.
    followed: Sequence["Match"]
    awaits: tuple[str, ...]  # The keys of the runs that a new run would follow.
    edited: bool = False  # Its run has other settings, or follows other runs.
    stale: bool = False  # It is edited, or what it follows is stale.
    taken: bool = False  # The command that is being planned has just changed its run.

    @property
    def is_ready(self) -> bool:
        """Whether all that it follows has a run that is current."""
        return all(each.run and not each.stale for each in self.followed)

    @property
    def follows_another(self) -> bool:
        """Whether what its run followed has been given a new run."""
        return self.run is not None and self.run.awaits != self.awaits

    @property
    def changes(self) -> Differences:
        """What differs from its run, also where that does not make it stale."""
        if self.run is None:
            return {}
        node, run = self.node, self.run
        settings = node.settings if run.settings is not None else {}
        if found := differences(run.given, node.inputs | settings):
            return found
        is_by_lineage = self.follows_another or not self.is_ready
        return {FOLLOWED if is_by_lineage else TEXT: (None, None)} if self.stale else {}


class Matcher:
    def __init__(self, plan: Plan, state: State | None) -> None:
        self._plan, self._upgraded_at = plan, state.upgraded_at if state else None
        self.histories: dict[NodeId, list[Run]] = {}
        runs = state.runs.values() if state else ()
        for run in runs:
            self.histories.setdefault((run.idx, run.stage), []).append(run)
        self._unrecorded = {run.recipe for run in runs if run.settings is None}

    def each(self, known: dict[NodeId, Match]) -> Iterator[Match]:
        """Each node's match, given the `known` ones. The caller adds each before it asks again."""
        for node in nodes_of(self._plan):
            followed = [known.get(each) for each in node.follows]
            if not node.stage or (
                all(followed) and not (followed[0] and _is_imported(followed[0].run))
            ):  # The parent of a row in a circle comes after it.
                yield self._match(node, [each for each in followed if each])

    def _match(self, node: Node, followed: Sequence[Match]) -> Match:
        history = self.histories.get(node.id, ())
        awaits = tuple(each.run.key if each.run else _NO_RUN for each in followed)
        if history and not followed and "branch.parent" in node.inputs:
            awaits = history[-1].awaits  # Its parent has left the sheet, which changes no result.
        runs = [run for run in history if not run.cleaned]
        if node.stage:  # A stage belongs to one training. Under another, it is new and not stale.
            runs = [run for run in runs if run.awaits[0] == awaits[0]]
        if runs and _is_imported(runs[-1]):
            awaits, followed, runs = (), (), runs[-1:]
        for run in reversed(runs):
            if run.awaits == awaits and self._has_settings_of(node, run):
                is_stale = any(each.stale for each in followed)
                return Match(node, run, history, followed, awaits, stale=is_stale)
        nearest = self._nearest(node, awaits, runs) if runs else None
        return Match(node, nearest, history, followed, awaits, edited=bool(runs), stale=bool(runs))

    def _nearest(self, node: Node, awaits: tuple[str, ...], runs: Sequence[Run]) -> Run:
        """The last run, unless an earlier one differs from the node in only some of the same ways.

        That is so when an edit was undone before the next was made. The earlier run was then the
        row's, so it is the one that the edit is compared with, and that `--keep` keeps.
        """

        def differing(run: Run) -> set[str]:
            fingerprint, counted = node.fingerprints.of, self._plan.settings.counted
            values = fingerprint(masked_values(run.inputs)) ^ fingerprint(node.inputs)
            settings = counted(run.settings or {}).items() ^ counted(node.settings).items()
            names = {name for name, _ in values | settings}
            return names if run.awaits == awaits else names | {FOLLOWED}

        *earlier, nearest = runs
        for run in reversed(earlier):
            if not _is_imported(run) and differing(run) < differing(nearest):
                nearest = run
        return nearest

    def _has_settings_of(self, node: Node, run: Run) -> bool:
        fingerprint = node.fingerprints.of
        stored = run.inputs if run.inputs == node.inputs else masked_values(run.inputs)
        if stored != node.inputs and fingerprint(stored) != fingerprint(node.inputs):
            return False
        if run.settings is not None:
            return self._plan.settings.are_alike(run.settings, node.settings)
        # An imported run had no script. One from before settings were recorded stands for as long
        # as the config is one that the sweep had at that time.
        was_seen = node.digest in self._unrecorded or self._plan.edited_at <= (
            self._upgraded_at or 0
        )
        return _is_imported(run) or was_seen


def matches(plan: Plan, state: State | None) -> dict[NodeId, Match]:
    found: dict[NodeId, Match] = {}
    for match in Matcher(plan, state).each(found):
        found[match.node.id] = match
    return found


def with_settings_recorded(state: State, plan: Plan) -> State:
    """Current runs that have no recorded settings take today's, so that a later edit shows."""
    if state.upgraded_at is None:
        return state
    return state.with_runs(
        replace(
            run,
            settings=m.node.settings,
            trained_on=run.trained_on and run.trained_on | m.node.settings,
        )
        for m in matches(plan, state).values()
        if (run := m.run) and run.settings is None and not (m.edited or _is_imported(run))
    )


def _is_imported(run: Run | None) -> bool:
    return run is not None and run.imported is not None
