"""Reading the events of a script's shells, and what it left running, out of an attempt's marks."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from orchestrator.policy.failed_commands import (
    Background,
    Event,
    Failed,
    Foreground,
    Forgiven,
    Leftover,
)
from orchestrator.runner import marks

# A line is the event's name and then its fields, in order, as `watch.bash` writes them.
_EVENTS = {kind.__name__.lower(): kind for kind in (Failed, Forgiven, Background, Foreground)}


def events_in(lines: Iterable[str]) -> Iterator[Event]:
    for name, _, rest in (line.partition(" ") for line in lines):
        if kind := _EVENTS.get(name):
            fields = kind.__struct_fields__
            with suppress(msgspec.ValidationError):  # Two nodes wrote at the same moment.
                values = dict(zip(fields, rest.split(" ", len(fields) - 1), strict=False))
                yield msgspec.convert(values, kind, strict=False)


def leftovers_in(lines: Iterable[str]) -> list[Leftover]:
    found = (line.split(" ", 2) for line in lines if line.startswith(f"{marks.LEFTOVER} "))
    return [Leftover(int(words[1]), words[-1]) for words in found if words[1].isdecimal()]
