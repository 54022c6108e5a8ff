"""A table as Markdown or LaTeX, in which no cell is taken for markup."""

import re
from collections.abc import Callable, Sequence

from orchestrator.results.rounding import Rounded

Cells = Sequence[Sequence[object]]

# An underscore inside a word is no emphasis, so that `val_loss` can stay as it is.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@:!]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_LATEX = {char: rf"\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "[": "{[}",  # At the start of a line, these two would be read as part of the \\ before them.
    "*": "{*}",
}


def markdown(header: Sequence[str], rows: Cells) -> str:
    lines = _spelt(header, rows, lambda text: _MARKDOWN.sub(r"\\\g<0>", text), "±")
    lines.insert(1, ["--:" if numeric else "---" for numeric in _numeric(header, rows)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex(header: Sequence[str], rows: Cells) -> str:
    """A `tabular` that needs no package."""

    def escaped(text: str) -> str:  # Two hyphens would make a dash.
        return re.sub(r"-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    top, *body = (" & ".join(line) + r" \\" for line in _spelt(header, rows, escaped, r"$\pm$"))
    sides = "".join("r" if numeric else "l" for numeric in _numeric(header, rows))
    lines = [rf"\begin{{tabular}}{{{sides or 'l'}}}", r"\hline", top, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _spelt(
    header: Sequence[str], rows: Cells, escaped: Callable[[str], str], plus_minus: str
) -> list[list[str]]:
    """The header and rows as escaped text. A line break in a cell becomes a space."""

    def spell(cell: object) -> str:
        if isinstance(cell, Rounded):
            return f"{cell.value} {plus_minus} {cell.deviation}" if cell.deviation else cell.value
        return "" if cell is None else escaped(re.sub(r"[\x00-\x1f\x7f]+", " ", str(cell)))

    return [list(map(spell, row)) for row in [header, *rows]]


def _numeric(header: Sequence[str], rows: Cells) -> list[bool]:
    return [not any(isinstance(row[n], str) for row in rows) for n in range(len(header))]
