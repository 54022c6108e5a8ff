"""From a cell's text to the value that a script gets, and the form that values are compared in."""

import math
import re
from decimal import Decimal

from orchestrator.sheet.cells import Cell, Value
from orchestrator.sheet.numerals import Ambiguous, Notation, read_numeral

_TRUTH = {"true": True, "yes": True, "false": False, "no": False}

# What Excel saves in place of TRUE and FALSE in other languages.
_LOCAL_BOOLEANS = {
    **dict.fromkeys(["WAHR", "VRAI", "VERDADERO", "VERDADEIRO", "VERO", "WAAR", "PRAWDA"], "TRUE"),
    **dict.fromkeys(["FALSCH", "FAUX", "FALSO", "ONWAAR", "FAŁSZ"], "FALSE"),
}

# Placeholders for a number. A column that holds them still counts as numeric.
_PLACEHOLDERS = {"tbd", "tba", "todo", "?", "??", "???", "-", "–", "—", "n/a", "na"}
_PLACEHOLDERS |= {"nan", "inf", "-inf", "none", "null", "auto", "default"}

# Errors are translated too (#BEZUG!, #¡REF!), so most are known by their shape.
_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-Þ][A-ZÀ-Þ/_0]+[!?]|#N/[ABD]|#NV|#{3,}|Err:\d{3}")
_FORMULA = re.compile(r"=[-+]?[\w($'…].*", re.DOTALL)
_PROTECTED_TEXT = re.compile(r'="([^"]*)"')  # Exporters write ="007" so that Excel keeps the zeros.
_PLAIN_NUMBER = re.compile(r"(?:0|[1-9][0-9]{0,14})(\.[0-9]{0,20}[1-9])?")

# No-break and zero-width spaces, which break a command that was pasted from a web page.
_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\u200b\ufeff")

_TIME = re.compile(
    r"""
    (?: (?P<days>\d{1,3})\ days?,?\ +                # pandas
      # Excel counts days from 0 January 1900, and shows 24 hours and more as such a date.
      | (?: 1900[-/]0?1[-/](?P<iso>\d\d?)
          | 0?1[-/.](?P<american>\d\d?)[-/.]1900
          | (?P<european>\d\d?)[-/.]0?1[-/.]1900 ) [ T]+
    )?
    (?P<hours>\d{1,4}) : (?P<minutes>[0-5]\d) (?: : (?P<seconds>[0-5]\d) )?
    (?: \s? (?P<half>[AP])M )?
    """,
    re.VERBOSE | re.IGNORECASE,
)

_POINT = Notation()


class Spelt:
    """Marks a number that counts in arithmetic but is shown as it was typed."""

    text: str

    def __str__(self) -> str:
        return self.text


class SpeltInt(Spelt, int):
    pass


class SpeltFloat(Spelt, float):
    pass


class Boolean(str):
    """A word such as FALSE or no, which prints as typed but is false in `{% if %}`."""

    def __bool__(self) -> bool:
        return _TRUTH[self.lower()]


def is_placeholder(text: str) -> bool:
    return text.lower() in _PLACEHOLDERS


def parse_value(text: str) -> Value:
    """The value of a text that comes from no sheet, read with a decimal point."""
    return read_cell(text.strip(), _POINT).value


def canonical(value: Value) -> str:
    """One text for all the spellings of a value.

    Stored fingerprints are hashes of this. Any change to it makes finished rows stale.
    """
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        value = parse_value(value.replace("\r\n", "\n"))
    if isinstance(value, Boolean):
        return canonical(bool(value))
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return str(int(value))
    if not math.isfinite(value):
        return str(value)
    if 1e-4 <= abs(value) < 1e14 and "." in (digits := f"{value:.15g}"):
        return digits  # A fast path for ordinary fractions, which need no Decimal.
    # A spreadsheet keeps 15 digits of a fraction when it saves.
    amount = Decimal(repr(float(value)) if value.is_integer() else f"{value:.15g}")
    return str(int(amount)) if amount == int(amount) else f"{amount:f}"


def read_column(texts: set[str], notation: Notation) -> dict[str, Cell]:
    """The cell for each different text of one column."""
    cells = {text: read_cell(text, notation) for text in texts if text}
    if all(map(_fits_among_numbers, cells.values())):
        return cells
    # Among words, 1.10 is a version and 12e34 a hash, so they stay as typed. They are still
    # numbers underneath, or a word typed in one row would change the others' fingerprints.
    return {
        text: cell if isinstance(cell.value, str) else Cell(text, _spelt(cell.value, text))
        for text, cell in cells.items()
    }


def read_cell(text: str, notation: Notation) -> Cell:
    # A fast path: most cells are plain numbers, and `sweep status` reads them all.
    if not notation.ambiguous_marks and (plain := _PLAIN_NUMBER.fullmatch(text)):
        if not plain[1]:
            return Cell(text, int(text))
        if notation.decimal == ".":
            return Cell(text, float(text))
    try:
        numeral = read_numeral(text, notation)
    except Ambiguous as error:
        return Cell(text, text, str(error))
    if not numeral:
        return Cell(text, _read_words(text), _problem(text))
    whole = int(numeral.amount)
    number = whole if whole == numeral.amount else float(numeral.amount)
    return Cell(text, _spelt(number, text) if numeral.spelt else number)


def _read_words(text: str) -> str:
    word = _LOCAL_BOOLEANS.get(text, text)
    if word.lower() in _TRUTH:
        return Boolean(word)
    if protected := _PROTECTED_TEXT.fullmatch(text):
        return protected[1]
    return read_duration(text) or text.translate(_INVISIBLE)


def _problem(text: str) -> str | None:
    if _ERROR.fullmatch(text):
        return f"{text} is a spreadsheet's error, not a value. Mend the formula or type the value."
    if _FORMULA.fullmatch(text):
        return (
            f"The formula {text} has no computed value."
            " Open the sheet in a spreadsheet program, recalculate and save it, or type the value."
        )
    return None


def _fits_among_numbers(cell: Cell) -> bool:
    return not isinstance(cell.value, str) or bool(cell.problem) or is_placeholder(cell.text)


def _spelt(number: int | float, text: str) -> SpeltInt | SpeltFloat:
    spelt = SpeltInt(number) if isinstance(number, int) else SpeltFloat(number)
    spelt.text = text
    return spelt


def read_duration(text: str) -> str | None:
    """This time as HH:MM:SS, or None if it is not one."""
    time = _TIME.fullmatch(text)
    if not time:
        return None
    days = time["days"] or time["iso"] or time["american"] or time["european"]
    if not (days or time["seconds"] or time["half"]):
        return None  # 30:00 is minutes to Slurm and hours to Excel, and 1:10 may be a ratio.
    hours = int(time["hours"])
    if time["half"]:
        hours = hours % 12 + (12 if time["half"] in "Pp" else 0)
    hours += 24 * int(days or 0)
    return format_duration(3600 * hours + 60 * int(time["minutes"]) + int(time["seconds"] or 0))


def format_duration(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
