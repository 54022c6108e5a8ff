"""One tab of a Google Sheet: reading it as a CSV file, and the only writes that it gets.

Google has no compare-and-swap, and the owner may sort the tab between any two requests. So no write
here names a cell of the owner's: rows are appended, and `idx` is a column with a name of its own.
"""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from orchestrator.mirror.merge import Typed, typed_cells
from orchestrator.mirror.sheets_api import Forbidden, Spreadsheet, tab_range
from orchestrator.model.errors import InputError, SweepError
from orchestrator.plan.rows import typed_index
from orchestrator.sheet import Cell, Line, Sheet, column_name, read_sheet
from orchestrator.sheet.cells import Unreadable, check_size
from orchestrator.sheet.delimited import quote_if_needed

_FIELDS = "properties.title,sheets.properties,namedRanges"
_OWNER = "sweep_owner"  # A named range on our tab says which folder writes it: NAME_GID_TOKEN.
_TRIES = 6  # Rounds for making, naming and filling the idx column, and mending it after a sort.
_CELLS_A_REQUEST = 50_000  # Google advises requests under 2 MB.
# The API follows an error with its explanation, as in `#N/A (Did not find value 'x' …)`.
_EXPLAINED_ERROR = re.compile(r"(#N/A|#[A-Z][A-Z/0]+[!?]) \(.*\)", re.DOTALL)


class Tab:
    """The user's tab and its tab of results. The attributes are empty until `read` is called."""

    def __init__(self, api: Spreadsheet, gid: int | None) -> None:
        """Without a `gid` it is the first tab."""
        self._api, self.gid = api, gid
        self.title = self.spreadsheet_title = ""
        self.why_read_only: str | None = None
        self.is_shared_by_link = False  # True only once a read by link has worked.
        self.results: dict[str, Any] | None = None  # The properties of our tab, if there is one.
        self.owner: str | None = None  # The token of the folder that writes it, if it has one.

    def read(self) -> bytes:
        self.why_read_only = None
        if self._api.credentials is None:
            self.why_read_only = "there are no Google credentials here"
            return self._read_by_link()
        try:
            return self._read()
        except Forbidden as refusal:
            self.why_read_only = str(refusal)
            try:
                return self._read_by_link()
            except Forbidden:
                raise refusal from None

    def append(self, lines: Iterable[Line], results: Collection[str]) -> None:
        names = [name if name not in results else "" for name in self._names()]
        rows = [{"values": [_entered(line.cells.get(name)) for name in names]} for line in lines]
        request = {"sheetId": self.gid, "rows": rows, "fields": "userEnteredValue"}
        self._api.change([{"appendCells": request}])
        self._read()

    def write_results(self, mirror: Sheet, columns: Sequence[str], owner: str) -> None:
        names = ["idx", *columns]
        lines = (line for line in mirror.lines if typed_index(line) is not None)
        rows = [names, *([_value(line.cells.get(name)) for name in names] for line in lines)]
        title, height, width = self._make_room(len(rows), len(names), owner)
        # Empty text clears what an earlier, larger table left.
        rows = [row + [""] * (width - len(row)) for row in rows + [[]] * (height - len(rows))]
        step = max(1, _CELLS_A_REQUEST // width)
        for top in range(0, height, step):
            self._api.update(f"{tab_range(title)}!A{top + 1}", rows[top : top + step])

    def write_indexes(self, mirror: Sheet, results: Collection[str]) -> None:
        """Give each line the idx that it has in the mirror, and read back until all are right."""
        name = f"sweep_idx_{self.gid}"
        for _ in range(_TRIES):
            sheet, names = self._sheet(), self._names()
            place = names.index("idx") if "idx" in names else None
            if not (wrong := _wrong_indexes(sheet, mirror, results)) or place in self._computed:
                return
            if place is None or self._named_column(name) != place:
                self._api.change(self._idx_column(name, place, sheet.header_line))
            else:
                self._api.update(name, [[wrong.get(n)] for n in range(1, max(wrong) + 1)])
            self._read()
        raise SweepError(f"The tab {self.title} keeps changing while its idx column is written.")

    def _read(self) -> bytes:
        found = self._api.get(_FIELDS)
        tabs = {
            each["properties"].get("sheetId", 0): each["properties"] for each in found["sheets"]
        }
        self.gid = next(iter(tabs)) if self.gid is None else self.gid
        if self.gid not in tabs:
            raise InputError(f"The Google Sheet has no tab with gid={self.gid}. Was it deleted?")
        if self.gid in map(_results_id, tabs):
            raise InputError("That is the tab of results. Give the URL of the tab with your rows.")
        self.title, self.spreadsheet_title = tabs[self.gid]["title"], found["properties"]["title"]
        self.results = tabs.get(_results_id(self.gid))
        self._titles = {tab["title"].lower() for tab in tabs.values()}
        self._ranges = {each["name"]: each for each in found.get("namedRanges", [])}
        marks = self._owner_marks() if self.results else []
        self.owner = marks[0].rpartition("_")[2] if marks else None
        formulas, typed = defaultdict(set), self._api.values(self.title, "FORMULA")
        # A formula above the header, such as a count of finished rows, is no part of a column.
        header = next((number for number, row in enumerate(typed) if "idx" in row), 0)
        for row in typed[header:]:
            for place, cell in enumerate(row):
                if str(cell).startswith("="):
                    formulas[place].add(cell)
        self._computed = set(formulas)
        # A column that looks results up would otherwise come back as results that were typed in.
        ours = _references(self.results["title"]) if self.results else ()
        echoes = {p for p, cells in formulas.items() if any(r in c for c in cells for r in ours)}
        rows = self._api.values(self.title, "UNFORMATTED_VALUE")
        self._width = max(map(len, rows), default=0)
        self._rows = [["" if p in echoes else _text(v) for p, v in enumerate(row)] for row in rows]
        return _as_csv(self._rows)

    def _read_by_link(self) -> bytes:
        """From the workbook, because a CSV export has numbers as they are displayed, rounded."""
        from orchestrator.sheet.xlsx import Workbook

        name, _ = self._api.download("csv", self.gid)  # "SPREADSHEET - TAB"
        self.spreadsheet_title, data = self._api.download("xlsx", self.gid)
        self.is_shared_by_link = True
        self.title = name.removeprefix(f"{self.spreadsheet_title} - ")
        try:
            tabs = Workbook(data, None).tabs
            # A workbook's titles are cut to 31 characters, and lack some punctuation.
            cut = [t for t in tabs if len(t) > 30 and _letters(self.title).startswith(_letters(t))]
            same = [t for t in tabs if _letters(t) == _letters(self.title)] or cut
            if len(chosen := tabs if len(tabs) == 1 else same) != 1:
                raise Unreadable("the export does not show which tab is meant. Rename the tab.")
            grid = Workbook(data, chosen[0]).grid
        except Unreadable as error:
            raise InputError(f"{self.title}: {error}") from None
        return _as_csv([grid.get(number, []) for number in range(1, max(grid, default=0) + 1)])

    def _sheet(self) -> Sheet:
        return read_sheet(Path(f"{self.title}.csv"), content=_as_csv(self._rows))

    def _names(self) -> list[str]:
        return [text and column_name(text) for text in self._rows[self._sheet().header_line - 1]]

    def _named_column(self, name: str) -> int | None:
        area = self._ranges.get(name, {}).get("range", {})
        is_from_the_top = area.get("sheetId", 0) == self.gid and not area.get("startRowIndex")
        is_long_enough = area.get("endRowIndex", len(self._rows)) >= len(self._rows)
        is_whole_column = area and is_from_the_top and is_long_enough
        return area.get("startColumnIndex", 0) if is_whole_column else None

    def _idx_column(self, name: str, place: int | None, header: int) -> list[dict[str, Any]]:
        """The changes that name the column, after inserting it if it has no `place` yet.

        A named range follows its column when the owner inserts or moves another.
        """
        at = self._width if place is None else place
        area = {"sheetId": self.gid, "startColumnIndex": at, "endColumnIndex": at + 1}
        changes: list[dict[str, Any]] = []
        if place is None:
            span = {
                "sheetId": self.gid,
                "dimension": "COLUMNS",
                "startIndex": at,
                "endIndex": at + 1,
            }
            rows = [{"values": [_entered(None)]}] * (header - 1)
            rows.append({"values": [_entered(Cell("idx", "idx"))]})
            fields = "userEnteredValue,userEnteredFormat,dataValidation"
            changes.append({"insertDimension": {"range": span, "inheritFromBefore": True}})
            changes.append({"updateCells": {"range": area, "rows": rows, "fields": fields}})
        if name in self._ranges:
            changes.append(
                {"deleteNamedRange": {"namedRangeId": self._ranges[name]["namedRangeId"]}}
            )
        return [*changes, {"addNamedRange": {"namedRange": {"name": name, "range": area}}}]

    def _owner_marks(self) -> list[str]:
        return [name for name in self._ranges if name.startswith(f"{_OWNER}_{self.gid}_")]

    def _marking(self, owner: str) -> list[dict[str, Any]]:
        """The changes that make our tab this owner's. A deleted tab may have left its mark."""
        assert self.gid is not None
        old = (self._ranges[name]["namedRangeId"] for name in self._owner_marks())
        area = {"sheetId": _results_id(self.gid), "startColumnIndex": 0, "endColumnIndex": 1}
        mark = {"name": f"{_OWNER}_{self.gid}_{owner}", "range": area}
        removals = [{"deleteNamedRange": {"namedRangeId": each}} for each in old]
        return [*removals, {"addNamedRange": {"namedRange": mark}}]

    def _make_room(self, height: int, width: int, owner: str) -> tuple[str, int, int]:
        """Our tab's title and size, once it is at least this large."""
        assert self.gid is not None
        old = self.results["gridProperties"] if self.results else {"rowCount": 2, "columnCount": 1}
        size = {
            "rowCount": max(height, old["rowCount"]),
            "columnCount": max(width, old["columnCount"]),
        }
        tab = {"sheetId": _results_id(self.gid), "gridProperties": size}
        is_too_small = self.results is not None and any(size[key] != old[key] for key in size)
        if self.results is None:
            first = f"{self.title[:80]} results"
            titles = (first, *(f"{first} {n}" for n in range(2, 999)))
            title = next(each for each in titles if each.lower() not in self._titles)
            added = {"addSheet": {"properties": tab | {"title": title}}}
            self._api.change([added, *self._marking(owner)])
            self.results = tab | {"title": title}
        elif self.owner is None:
            self._api.change(self._marking(owner))
        self.owner = owner
        if is_too_small:
            fields = "gridProperties.rowCount,gridProperties.columnCount"
            self._api.change([{"updateSheetProperties": {"properties": tab, "fields": fields}}])
        return str(self.results["title"]), size["rowCount"], size["columnCount"]


def _results_id(gid: int) -> int:
    """Our tab is known by this id, so its owner may rename it, and no other is taken for it."""
    return zlib.crc32(f"sweep results {gid}".encode()) >> 1


def _wrong_indexes(sheet: Sheet, mirror: Sheet, results: Collection[str]) -> dict[int, int | str]:
    """By line number, what the idx cell should hold. Lines are matched by their values."""
    free: dict[Typed, list[int | None]] = defaultdict(list)
    for line in mirror.lines:
        free[typed_cells(line, results)].append(typed_index(line))
    unmatched = []
    for line in sheet.lines:
        indexes = free[typed_cells(line, results)]
        if typed_index(line) in indexes:
            indexes.remove(typed_index(line))
        else:
            unmatched.append((line.number, indexes))
    wanted = {number: indexes.pop(0) for number, indexes in unmatched if indexes}
    return {number: "" if idx is None else idx for number, idx in wanted.items()}


def _references(title: str) -> tuple[str, ...]:
    return f"{tab_range(title)}!", f"{title}!"


def _letters(title: str) -> str:
    return "".join(filter(str.isalnum, title))


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str) and (error := _EXPLAINED_ERROR.fullmatch(value)):
        return error[1]
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()


def _as_csv(rows: list[list[str]]) -> bytes:
    width = max((place + 1 for row in rows for place, text in enumerate(row) if text), default=0)
    try:
        check_size(len(rows), width)
    except Unreadable as error:
        raise InputError(f"The Google Sheet cannot be read: {error}") from None
    height = max((number for number, row in enumerate(rows, 1) if any(row)), default=0)
    padded = ((row + [""] * width)[:width] for row in rows[:height])
    return "".join(",".join(quote_if_needed(t, ",") for t in row) + "\n" for row in padded).encode()


def _value(cell: Cell | None) -> Any:
    """A number as a number, unless it is spelt in a way that a number would lose, as `1.3B` is."""
    if cell is None:
        return ""
    is_plain = type(cell.value) in (int, float) and math.isfinite(float(cell.value))
    return cell.value if is_plain else cell.text


def _entered(cell: Cell | None) -> dict[str, Any]:
    kind = "stringValue" if isinstance(value := _value(cell), str) else "numberValue"
    return {"userEnteredValue": {kind: value}} if cell else {}
