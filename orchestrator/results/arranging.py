"""`results --columns` and `--sort`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from orchestrator.model.errors import InputError, nearest
from orchestrator.model.units import parse_duration
from orchestrator.results.columns import MEAN, OUR_PREFIX, STD
from orchestrator.sheet import column_name

Names = str | Sequence[str]  # A list, or text with commas.


def arranged(records: list[dict[str, Any]], columns: Names, sort: Names) -> list[dict[str, Any]]:
    if not (records and (columns or sort)):
        return records
    names = chosen_columns(columns, records[0])
    return [{name: records[n][name] for name in names} for n in sorted_places(records, sort)]


def chosen_columns(columns: Names, known: Collection[str]) -> list[str]:
    """The named columns in their order, or all the known ones if none is named."""
    names = (each for name in _split(columns) for each in _known(name, known, "--columns"))
    return list(dict.fromkeys(names)) or list(known)


def sorted_places(records: Sequence[Mapping[Any, Any]], sort: Names) -> list[int]:
    """The records' positions in order. `-NAME` sorts downwards. Empty cells come last."""
    places = list(range(len(records)))
    for asked in reversed(_split(sort) if records else []):
        name, *_ = _known(asked.removeprefix("-"), records[0], "--sort")
        keys = {place: _key(name, records[place][name]) for place in places}
        filled = {place: key for place, key in keys.items() if key}
        places = sorted(filled, key=filled.__getitem__, reverse=asked[0] == "-")
        places += [place for place in keys if place not in filled]
    return places


def differing_first(records: Sequence[Mapping[str, Any]]) -> list[str]:
    def is_constant(name: str) -> bool:
        return name != "idx" and all(record[name] == records[0][name] for record in records)

    return sorted(records[0], key=is_constant)


def _key(name: str, value: Any) -> tuple[bool, Any] | None:
    """Numbers come before text, and a time limit is ordered by its length."""
    if value is None or value != value:
        return None
    if name == "time":
        value = parse_duration(str(value)) or value
    return isinstance(value, str), value


def _split(names: Names) -> list[str]:
    listed = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in listed if name.strip()]


def _known(name: str, known: Collection[str], flag: str) -> list[str]:
    """Among curves `lr` may stand for `sweep_lr`, and among means `acc` for `acc_mean,acc_std`."""
    for spelling in (name, column_name(name), OUR_PREFIX + column_name(name)):
        if spelling in known:
            return [spelling]
        if spelling + MEAN in known and spelling + STD in known:
            return [spelling + MEAN, spelling + STD]
    raise InputError(f"{flag}: there is no column {name!r}. {nearest(name, known, 'column')}")
