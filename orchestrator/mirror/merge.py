"""Taking the original's edits into the mirror, on the machine that holds the mirror."""

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from orchestrator.config.file import load_config
from orchestrator.mirror.access import Access
from orchestrator.model.errors import InputError, SweepError
from orchestrator.plan.identity import Candidate, MatchKey, identify
from orchestrator.plan.rows import typed_index
from orchestrator.results.write_back import write_results
from orchestrator.sheet import Line, Sheet, canonical, read_sheet, replace_sheet, results_beside
from orchestrator.store.files import replace_file
from orchestrator.store.lock import locked
from orchestrator.store.paths import STATE_FOLDER, Paths
from orchestrator.store.readers import OWNER, restrict
from orchestrator.store.state_file import load_state, save_state

Typed = frozenset[tuple[str, str]]  # A line's own cells, as names and canonical values.

_MOST_RECEIPTS = 64
_HAS_RESULTS = ("attempts", "imported")
_LOSSES = {"train_loss", "val_loss", "sweep_train_loss", "sweep_val_loss"}


class Offer(Struct, frozen=True):
    """The original as it is now, and the versions of it that the mirror may descend from."""

    content: bytes
    base: bytes | None  # The last version that the mirror surely took.
    sent: list[bytes]  # Those that it was sent since, without a reply.
    columns: list[str]  # The result columns, for a mirror that has no state beside it.
    synced: float | None = None  # When `base` was taken. It makes these sends' receipts unique.
    access: Access | None = None  # Who may read the original, if that is known.


class Edit(Struct, frozen=True):
    text: str
    added_line: int | None = None


class Merged(Struct, frozen=True):
    content: bytes  # The mirror, with its results.
    columns: list[str]
    mirror_edits: list[Edit] = []  # Those that the original lacks.
    conflict: list[Edit] | None = None  # If both copies were changed, the original's edits.
    beside: bytes | None = None  # The results of a workbook that must not be written.


def merge(mirror: Path, offer: Offer) -> Merged:
    """The original replaces the mirror, and write-back fills it, unless that would lose an edit."""
    paths = Paths.of_sheet(mirror)
    if offer.access and not offer.access.everyone:
        for copy in (mirror, results_beside(mirror), _replaced(mirror), paths.backup(mirror)):
            restrict(copy, offer.access.readers)
    merged = _merge(paths, mirror, offer)
    note_conflict(paths, merged.conflict is not None)
    return merged


def note_conflict(paths: Paths, stands: bool) -> None:
    """Record whether there is a conflict, for a `clean` that is run beside the mirror."""
    with suppress(OSError):  # A colleague without write access can sync too.
        if not stands:
            paths.conflict.unlink()
        elif not paths.conflict.exists():
            replace_file(paths.conflict, b"")


def _merge(paths: Paths, mirror: Path, offer: Offer) -> Merged:
    if offer.content == offer.base and not offer.sent and mirror.exists():
        # Nothing is to be taken, so a colleague without write access can sync too.
        return _compare(paths, mirror, offer)
    with locked(paths.lock) as lease:
        if not mirror.exists():
            replace_file(mirror, offer.content, offer.access.readers if offer.access else OWNER)
        elif (found := _compare(paths, mirror, offer)).mirror_edits:
            return found
        else:
            lease.confirm()
            replace_sheet(mirror, found.content, offer.content, _replaced(mirror))
        receipts = [*_receipts(paths), _receipt(offer, offer.content)][-_MOST_RECEIPTS:]
        replace_file(paths.taken, " ".join(receipts).encode())
        if state := load_state(paths):
            with suppress(SweepError):  # A pass tries again, and tells the user what is wrong.
                write_results(paths, state, partial(save_state, paths, lease))
        return _as_it_is(paths, mirror, offer)


def _replaced(mirror: Path) -> Path:
    """The mirror's backup. It is not in the sweep's folder, which `--continues` needs empty."""
    return mirror.parent / STATE_FOLDER / ".replaced" / mirror.name


def _receipts(paths: Paths) -> list[str]:
    """The receipts for the versions that the mirror took, the oldest first."""
    return paths.taken.read_text().split() if paths.taken.exists() else []


def _receipt(offer: Offer, content: bytes) -> str:
    return hashlib.sha256(f"{offer.synced} ".encode() + content).hexdigest()[:16]


def _possible_bases(paths: Paths, offer: Offer) -> list[bytes]:
    """The versions that the mirror may descend from. A receipt makes up for a lost reply."""
    versions = [each for each in (offer.base, *offer.sent) if each is not None]
    by_receipt = {_receipt(offer, each): each for each in versions} if offer.sent else {}
    taken = [by_receipt[each] for each in _receipts(paths) if each in by_receipt]
    return taken[-1:] or versions


def typed_cells(line: Line, results: Collection[str]) -> Typed:
    """A line without what write-back puts on it."""
    return frozenset(
        (name, canonical(cell.value))
        for name, cell in line.cells.items()
        if name != "idx" and name not in results and not _was_moved_aside(name, results)
    )


def _was_moved_aside(name: str, results: Collection[str]) -> bool:
    """Whether write-back made this column, for what the user had typed into a result column."""
    bare = name.removeprefix("typed_")
    return bare != name and (
        bare in results or f"sweep_{bare}" in results or _was_moved_aside(bare, results)
    )


def _as_it_is(paths: Paths, mirror: Path, offer: Offer) -> Merged:
    content, beside = mirror.read_bytes(), results_beside(mirror)
    state = load_state(paths)  # After the mirror, since a column is stored before it is written.
    columns = list(state.columns.values()) if state else offer.columns
    return Merged(content, columns, beside=beside.read_bytes() if beside.exists() else None)


def _compare(paths: Paths, mirror: Path, offer: Offer) -> Merged:
    found = _as_it_is(paths, mirror, offer)
    versions = _possible_bases(paths, offer)
    if found.content in (offer.content, *versions):
        return found
    config = load_config(mirror)
    tab, encoding = config.tab, config.encoding

    def read(content: bytes) -> Sheet:
        try:
            return read_sheet(mirror, tab, content, encoding)
        except InputError:  # The tab may have had another name in this version.
            return read_sheet(mirror, None, content, encoding)

    original, mirrored = read_sheet(mirror, tab, offer.content, encoding), read(found.content)
    bases: dict[bytes, Sheet] = {}
    for content in versions:
        with suppress(InputError):  # The mirror never took a version that cannot be read.
            bases[content] = read(content)
    bases = bases or {offer.content: original}
    differences = {c: _edits(base, mirrored, found.columns) for c, base in bases.items()}
    base = min(differences, key=lambda content: len(differences[content]))
    if not (theirs := differences[base]) or not _edits(original, mirrored, found.columns):
        return found
    ours = _edits(bases[base], original, found.columns)
    lacking = [edit for key, edit in theirs.items() if key not in ours]
    # The original may take the mirror only if it has no change of its own. Going back to
    # `offer.base` after a send is such a change, since the mirror may have taken that send.
    was_taken = versions == [offer.content] or (offer.content == offer.base and not offer.sent)
    is_unchanged = was_taken and {offer.content}.issuperset(offer.sent)
    conflict = list(ours.values()) if lacking and not is_unchanged else None
    return Merged(found.content, found.columns, lacking, conflict, found.beside)


def _edits(base: Sheet, copy: Sheet, results: Collection[str]) -> dict[Hashable, Edit]:
    """What was typed into `copy`. An edit has the same key in whichever copy it was made."""
    # Write-back drops the values of formulas that read results, which is no edit of the user's.
    lines = copy.lines if copy.tab else ()
    dropped = {name for line in lines for name in line.cells if _is_uncomputed(line, name)}
    results = set(results) | dropped
    before, after = (
        [(line, cells) for line in sheet.lines if (cells := typed_cells(line, results))]
        for sheet in (base, copy)
    )
    place_of = {typed_index(line): place for place, (line, _) in enumerate(before)} | {None: None}
    places = identify(
        [Candidate(place_of.get(typed_index(line)), _key(cells)) for line, cells in after],
        {place: [_key(cells)] for place, (_, cells) in enumerate(before)},
        len(before),
    )
    edits: dict[Hashable, Edit] = {}
    twins = Counter[Typed]()
    for place, (line, cells) in zip(places, after, strict=True):
        if place >= len(before):
            twins[cells] += 1
            edits[cells, twins[cells]] = Edit(f"line {line.number} was added", line.number)
            continue
        old, old_cells = before[place]
        changed = {name for name, _ in cells ^ old_cells} | set(_typed_losses(old, line, results))
        changed |= {name for name in dropped if _was_retyped(old, line, name)}
        for name in sorted(changed):
            text = f"{_row(line)}: {name} {_text(old, name)} → {_text(line, name)}"
            edits[place, name, canonical(_text(line, name))] = Edit(text)
    for place in sorted(set(range(len(before))).difference(places)):
        edits[place] = Edit(f"{_row(before[place][0])} was deleted")
    return edits


def _is_uncomputed(line: Line, name: str) -> bool:
    """In a workbook, a formula that has no value is read as its own text."""
    return _text(line, name).startswith("=")


def _was_retyped(old: Line, line: Line, name: str) -> bool:
    if name in old.cells and _is_uncomputed(line, name) and not _is_uncomputed(old, name):
        return False
    return canonical(_text(old, name)) != canonical(_text(line, name))


def _typed_losses(old: Line, line: Line, results: Collection[str]) -> Iterator[str]:
    """Write-back gives a loss only to a row that ran or was imported, so any other was typed."""
    marks = (line.cells.get(n) for n in results if n.removeprefix("sweep_") in _HAS_RESULTS)
    if not any(cell.value for cell in marks if cell):
        for name in _LOSSES.intersection(results, line.cells):
            if canonical(_text(old, name)) != canonical(_text(line, name)):
                yield name


def _key(cells: Typed) -> MatchKey:
    return MatchKey(cells, dict(cells))


def _row(line: Line) -> str:
    idx = typed_index(line)
    return f"line {line.number}" if idx is None else f"row {idx}"


def _text(line: Line, name: str) -> str:
    return line.cells[name].text if name in line.cells else "(empty)"
