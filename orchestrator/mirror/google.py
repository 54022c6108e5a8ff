"""A Google Sheet, whose mirror is a CSV file on this machine."""

import hashlib
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from orchestrator.mirror.access import Access
from orchestrator.mirror.google_tab import Tab
from orchestrator.mirror.link import Link, Record, listed
from orchestrator.mirror.merge import Merged, Offer, merge
from orchestrator.mirror.sheets_api import Forbidden, Spreadsheet
from orchestrator.model.errors import InputError
from orchestrator.sheet import column_name, read_sheet
from orchestrator.store.files import names_in
from orchestrator.store.paths import STATE_FOLDER, Paths

PATIENCE = 60.0  # Seconds. Google counts its quotas by the minute.


class GoogleRecord(Record, kw_only=True):
    key: str
    gid: int | None  # None for the first tab, while only a link was read and its id is unknown.
    has_results_tab: bool = False  # Whether a tab of results that names no owner is this sweep's.
    owner: str = ""  # The token with which this folder marks that tab.
    home: str = ""  # Where this record lay, to notice a copied folder.
    published: str = ""  # A digest of the mirror whose results Google has.


class GoogleSheet(Link[GoogleRecord]):
    def __init__(
        self, mirror: Path, record: GoogleRecord | None = None, patience: float = PATIENCE
    ) -> None:
        file = Paths.of_sheet(mirror).google
        record = record or GoogleRecord.load(file)
        assert record
        super().__init__(mirror, file, record)
        self.api = Spreadsheet(record.key, patience)
        self.tab = Tab(self.api, record.gid)

    @classmethod
    def at(cls, url: str, folder: Path) -> Self:
        """The link of this folder or a parent to the URL's tab, or else a new one."""
        found = re.search(r"/spreadsheets/(?:u/\d+/)?d/([\w-]{2,})", url, re.ASCII)
        if not found:
            raise InputError(
                "That is not the address of a Google Sheet. Open the tab, and copy the one in the "
                "browser's address bar, which has /spreadsheets/d/ID/edit in it."
            )
        key, gids = found[1], re.findall(r"[#?&]gid=(\d+)", url)
        gid = int(gids[-1]) if gids else None
        linked = {record.gid: mirror for mirror, record in _links(folder) if record.key == key}
        if gid in linked or (gid is None and len(linked) == 1):
            return cls(linked.get(gid) or next(iter(linked.values())))
        tab = Tab(Spreadsheet(key, PATIENCE), gid)
        content = tab.read()
        if tab.gid in linked:
            return cls(linked[tab.gid])
        if None in linked and (first := cls(linked[None])).tab.read() == content:
            return first
        link = cls(_free_name(folder, tab), GoogleRecord(key=key, gid=tab.gid))
        link._save()
        return link

    @property
    def is_behind(self) -> bool:
        return not self.sheet.exists() or self.record.published != _digest(self.sheet.read_bytes())

    @property
    def is_taken(self) -> bool:
        """Whether a sweep in another folder writes the results of this tab."""
        if self.tab.owner is not None:
            return self.tab.owner != self.record.owner
        return self.tab.results is not None and not self.record.has_results_tab

    def _places(self) -> tuple[str, str]:
        return "Google Sheets", str(self.sheet)

    def _read_original(self) -> bytes:
        content = self.tab.read()
        record = self.record
        if not record.owner or self._is_a_copy():
            if record.owner:  # The tab of results stays with the folder that this was copied from.
                record.has_results_tab = False
            record.owner = os.urandom(6).hex()
        record.gid, record.home = self.tab.gid, str(self.paths.home)
        if self.is_taken:
            record.has_results_tab = False
        return content

    def _is_a_copy(self) -> bool:
        """A folder that was moved keeps its tab, and one that was copied leaves it to the first."""
        first = Paths(Path(self.record.home)).google
        return os.path.exists(first) and not first.samefile(self.paths.google)  # noqa: PTH110

    def _merge(self, offer: Offer) -> Merged:
        if onward := Record.load(self.paths.remote):  # The state, with the columns, is elsewhere.
            offer = replace(offer, columns=onward.columns)
        # A sheet that needed credentials gets a private mirror, since its readers are unknown.
        access = Access() if self.tab.is_shared_by_link else None
        return merge(self.sheet, replace(offer, access=access))

    def _write_original(self, content: bytes, merged: Merged) -> bool:
        edits, appended = merged.mirror_edits, False
        try:
            if not (self.tab.why_read_only or self.is_taken):
                appended = self._append(merged)
                self._publish(merged)
        except Forbidden as refusal:
            self.tab.why_read_only = str(refusal)
            self.warnings.append(f"Results stay in {self.sheet.name}: {refusal}")
        if self.is_taken and self.record.published:
            self.warnings.append(
                f"Results stay in {self.sheet.name}: a sweep in another folder now writes the "
                "results of this tab. To take it back, delete the tab of results."
            )
        if edits and not appended:
            title = f"Google Sheets lacks these edits of {self.sheet.name}. Make them there too:"
            self.warnings.append("\n".join(listed(title, edits)).lstrip())
        return appended

    def _append(self, merged: Merged) -> bool:
        """Rows that were added to the mirror, as by `best --extend`, can go to Google safely."""
        added = {edit.added_line for edit in merged.mirror_edits}
        if not added or None in added:
            return False
        lines = read_sheet(self.sheet, content=merged.content).lines
        try:
            self.tab.append((line for line in lines if line.number in added), merged.columns)
        except Forbidden as refusal:  # The owner's tab may be protected, and ours still be open.
            self.warnings.append(f"No rows were added to the tab {self.tab.title}. {refusal}")
            return False
        self.record.base = merged.content
        return True

    def _publish(self, merged: Merged) -> None:
        mirror = read_sheet(self.sheet, content=merged.content)
        if not any(name in line.cells for line in mirror.lines for name in merged.columns):
            return  # Write-back has not yet filled it.
        if self.tab.owner is None or self.record.published != _digest(merged.content):
            self.record.has_results_tab = True
            self._save()
            self.tab.write_results(mirror, merged.columns, self.record.owner)
        try:
            self.tab.write_indexes(mirror, merged.columns)
        except Forbidden as refusal:
            self.warnings.append(f"The tab {self.tab.title} lacks its idx values. {refusal}")
        self.record.published = _digest(merged.content)


def _links(folder: Path) -> Iterator[tuple[Path, GoogleRecord]]:
    """Each mirror in this folder and its parents, the nearest last."""
    for each in reversed([folder, *folder.parents]):
        names = names_in(each / STATE_FOLDER) if os.access(each / STATE_FOLDER, os.R_OK) else []
        for mirror in (each / f"{name}.csv" for name in names):
            file = Paths.of_sheet(mirror).google
            if os.access(file, os.R_OK) and (record := GoogleRecord.load(file)):
                yield mirror, record


def _free_name(folder: Path, tab: Tab) -> Path:
    """Name the mirror after the spreadsheet, and if that name is taken, after the tab too."""
    first, both = (
        column_name(title)[:60].strip("_") or "sheet"
        for title in (tab.spreadsheet_title, f"{tab.spreadsheet_title} {tab.title}")
    )
    names = (first if n == 0 else both if n == 1 else f"{both}_{n}" for n in count())
    return next(
        mirror
        for mirror in (folder / f"{name}.csv" for name in names)
        if mirror.stem != "sweep"  # Its config would be the one that the whole folder shares.
        and not any(mirror.with_suffix(s).exists() for s in (".csv", ".tsv", ".xlsx"))
        and not Paths.of_sheet(mirror).home.exists()
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
