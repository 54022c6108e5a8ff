"""From the texts under a header to lines of cells."""

from itertools import zip_longest

from msgspec.structs import replace

from orchestrator.sheet.grid import Grid, letters
from orchestrator.sheet.numerals import Notation, is_numeral
from orchestrator.sheet.records import Line
from orchestrator.sheet.values import read_column


def read_lines(
    body: Grid, headers: list[str], positions: dict[str, list[int]], notation: Notation
) -> list[Line]:
    by_column = [set(texts[1:]) for texts in zip_longest(headers, *body.values(), fillvalue="")]
    columns = []
    for name, places in positions.items():
        for place in reversed(places):  # Of two with one name, the first filled one is kept.
            cells = read_column(by_column[place], notation)
            if len(places) > 1:
                clash = _clash(name, {other: headers[other] for other in places})
                cells = {text: replace(cell, problem=clash) for text, cell in cells.items()}
            columns.append((name, place, cells))
    lines = []
    for number, texts in body.items():
        padded = texts + [""] * (len(headers) - len(texts))
        if filled := {name: cells[text] for name, at, cells in columns if (text := padded[at])}:
            lines.append(Line(number, filled))
    return lines


def doubt_overflows(lines: list[Line], body: Grid, width: int, last_name: str) -> None:
    """Marks the cells that an unquoted separator may have cut short or pushed aside."""
    regular = next((texts for texts in body.values() if len(texts) <= width), [])
    for line in lines:
        texts = body[line.number]
        if len(texts) <= width:
            continue
        problem = (
            f"This line has {len(texts)} cells and the header {width}. Put quotes around"
            " a cell that holds the separator, or give the extra column a name."
        )
        shifted = is_numeral(texts[-1]) or not _look_alike(texts, regular)
        for name, cell in line.cells.items():
            if shifted or (name == last_name and isinstance(cell.value, str)):
                line.cells[name] = replace(cell, problem=problem)


def _look_alike(texts: list[str], others: list[str]) -> bool:
    pairs = zip(texts, others, strict=False)
    return all(is_numeral(one) == is_numeral(other) for one, other in pairs if one and other)


def _clash(name: str, headers: dict[int, str]) -> str:
    both = " and ".join(f'{letters(place)} ("{header}")' for place, header in headers.items())
    return f"Columns {both} have the same name, {name}. Rename one of them."
