"""When to run the user's `notify` command: once for each piece of news."""

from collections import Counter

from orchestrator.decide.actions import Notify
from orchestrator.records.ranges import count, name_rows
from orchestrator.records.state import ENDED, State, Status


def notices(state: State) -> dict[str, Notify]:
    """All that is worth telling now, by a key that stays the same while the news does."""
    if state.settings.notify is None or not state.runs:
        return {}
    latest = [runs[-1] for runs in state.runs_by_row().values()]
    if all(run.status in ENDED for run in state.runs.values()):
        tally = Counter(run.status for run in latest)
        summary = ", ".join(f"{n} {status}" for status, n in tally.most_common())
        return {"ended": Notify("ended", f"{count(len(latest), 'row')} ended: {summary}")}
    if state.pause:
        rows, fault = name_rows(state.pause.rows), state.pause.fault
        return {"paused": Notify("paused", f"paused, since {rows} failed alike: {fault.message}")}
    news: dict[str, tuple[str, list[int]]] = {}
    for run in latest:
        if run.status is Status.FAILED and run.fault:
            text = f"failed ({run.fault.reason}): {run.fault.message}"
            news.setdefault(f"failed: {run.fault.cause()}", (text, []))[1].append(run.idx)
        elif run.blocked:
            text = f"cannot start: {run.note}"
            # The backend's own word, in brackets, can change while the cause stays.
            news.setdefault(text.partition(" (")[0], (text, []))[1].append(run.idx)
    return {
        key: Notify("attention", f"{name_rows(rows)} {text}") for key, (text, rows) in news.items()
    }
