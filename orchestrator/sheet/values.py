"""From a cell's text to the value that a script gets, and the form that values are compared in.

Numbers are read as spreadsheets write them, with a decimal point or a decimal comma. The
patterns that few sheets need are left uncompiled, since every command would pay for compiling them.
"""

import math
import re
from collections.abc import Collection
from decimal import Decimal

from msgspec import Struct

from orchestrator.model.units import clock_time
from orchestrator.sheet.cells import Cell, Spelling, Value

# An exponent without a sign stays short, so that a commit hash such as 1234e567 is not a number.
_EXPONENT = r"(?:[eE](?:[-+][0-9]{1,3}|[0-9]{1,2}))"
_NUMERAL = re.compile(
    r"(?P<sign>[-+]?)(?P<digits>[.,]?[0-9][0-9.,_']{0,60})"
    rf"(?:(?P<exponent>{_EXPONENT})|\s?(?P<suffix>[%kKmMbBGT]))?"
)
# Full-width characters, the minus sign, and the marks that some locales put between thousands.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII |= str.maketrans("−’\u00a0\u202f", "-'''")
_POWERS = {"%": -2, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}

_GROUPED = r"[1-9][0-9]{{0,2}}(?:[{0}_'][0-9]{{3}})+"
_DIGITS = {
    ".": re.compile(rf"(?P<whole>{_GROUPED.format(',')}|[0-9]*)(?:\.(?P<fraction>[0-9]*))?"),
    ",": re.compile(rf"(?P<whole>{_GROUPED.format('.')}|[0-9]*)(?:,(?P<fraction>[0-9]+))?"),
}
_OTHER_MARK = {".": ",", ",": "."}

# "0,1" and "2,4" are as often lists as numbers. These shapes are only ever numbers.
_SURELY_A_DECIMAL_COMMA = (
    rf"[-+−]?(?:0,[0-9]{{3,}}|[0-9]+,0[0-9]+|[0-9]+,[0-9]+{_EXPONENT}"
    rf"|[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+,[0-9]+)"
)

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
_ERROR = r"#[¡¿]?[A-ZÀ-Þ][A-ZÀ-Þ/_0]+[!?]|#N/[ABD]|#NV|#{3,}|Err:\d{3}"
_FORMULA = r"=[-+]?[\w($'…]"
_PROTECTED_TEXT = r'="([^"]*)"'  # Exporters write ="007" so that Excel keeps the zeros.
_PLAIN_NUMBER = re.compile(r"(?:0|[1-9][0-9]{0,14})(\.[0-9]{0,20}[1-9])?")
_SMALL_NUMBER = re.compile(r"[1-9](?:\.[0-9]{1,20})?[eE]-0?[1-9][0-9]?")  # Such as 3e-4.
_PADDED = re.compile(r"-?(?:0|[1-9][0-9]*)\.[0-9]*0")
_NUMBER_OR_LIST = re.compile(r"[1-9][0-9]{0,2}(?:[,_][1-9][0-9]{2})+|[1-9][0-9]+,[1-9][0-9]+")
_HIGHEST_VERSION = 99  # A larger whole number with .0 is a count, as pandas writes one.

# No-break and zero-width spaces, which break a command that was pasted from a web page.
_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\u200b\ufeff")

_TIME = r"""
    (?: (?P<days>\d{1,3})\ days?,?\ +                # pandas
      # Excel counts days from 0 January 1900, and shows 24 hours and more as such a date.
      | (?: 1900[-/]0?1[-/](?P<iso>\d\d?)
          | 0?1[-/.](?P<american>\d\d?)[-/.]1900
          | (?P<european>\d\d?)[-/.]0?1[-/.]1900 ) [ T]+
    )?
    (?P<hours>\d{1,4}) : (?P<minutes>[0-5]\d) (?: : (?P<seconds>[0-5]\d) )?
    (?: \s? (?P<half>[AP])M )?
"""


class Notation(Struct, frozen=True):
    """How one sheet writes its numbers."""

    decimal: str = "."
    ambiguous_marks: str = ""  # The marks that make a number such as 1,024 or 1.024 ambiguous.


_WITH_POINT = Notation()


class Numeral(Struct, frozen=True):
    amount: Decimal
    keeps_text: bool  # Its spelling matters, as in 007 or 16G, so a script gets it as typed.


class Ambiguous(ValueError):
    """A number such as 1,024, in a sheet that does not show which decimal mark it uses."""


def read_numeral(text: str, notation: Notation) -> Numeral | None:
    """The number that this text is, if any. Raises Ambiguous."""
    usual = _read_with_mark(text, notation.decimal)
    if usual and not any(mark in text for mark in notation.ambiguous_marks):
        return usual
    other = _read_with_mark(text, _OTHER_MARK[notation.decimal])
    if usual and other and usual != other:
        low, high = sorted([usual.amount, other.amount], key=abs)
        raise Ambiguous(
            f"{text} could be {low:f} or {high:f}, as the sheet does not keep to one decimal mark."
            " Write it without a thousands separator, or with a fourth decimal."
            " If it is a text, read it with `| text`."
        )
    if other and notation.decimal == "." and not _has_decimal_comma(text):
        return None
    return usual or other


def is_numeral(text: str) -> bool:
    """Whether this is a number with either decimal mark."""
    return bool(_read_with_mark(text, ".") or _read_with_mark(text, ","))


def find_notation(texts: Collection[str], separator: str) -> Notation:
    """The sheet's decimal mark, by a vote of the cells that are numbers with only one mark."""
    commas = [text for text in texts if "," in text and _is_number_only_with(text, ",")]
    # Spreadsheets separate with semicolons in the locales that have a decimal comma.
    if separator != ";" and not any(map(_has_decimal_comma, commas)):
        return Notation()
    if not separator:  # A workbook stores numbers with a point, so these were typed as text.
        return Notation(ambiguous_marks=".,")
    points = [text for text in texts if "." in text and _is_number_only_with(text, ".")]
    if not commas and not points:
        return Notation(",", ambiguous_marks=".,")
    decimal = "," if len(commas) > len(points) else "."
    return Notation(decimal, ambiguous_marks=_OTHER_MARK[decimal] if commas and points else "")


def _has_decimal_comma(text: str) -> bool:
    return bool(re.fullmatch(_SURELY_A_DECIMAL_COMMA, text))


def _is_number_only_with(text: str, decimal: str) -> bool:
    return bool(_read_with_mark(text, decimal)) and not _read_with_mark(text, _OTHER_MARK[decimal])


def _read_with_mark(text: str, decimal: str) -> Numeral | None:
    numeral = _NUMERAL.fullmatch(text if text.isascii() else text.translate(_TO_ASCII))
    digits = numeral and _DIGITS[decimal].fullmatch(numeral["digits"])
    if not numeral or not digits:
        return None
    sign, _, exponent, suffix = numeral.groups("")
    whole, fraction = digits.groups("")
    if exponent and whole and not whole.isdigit():
        return None  # Scientific notation has no thousands, so 1,250E+05 has a decimal comma.
    if suffix:
        exponent = f"e{_POWERS[suffix.upper()]}"
    whole = "".join(filter(str.isdigit, whole))
    amount = Decimal(f"{sign}{whole}.{fraction}{exponent}")
    return Numeral(amount, keeps_text=bool(suffix) or (len(whole) > 1 and whole[0] == "0"))


class AsTyped:
    """Marks a number that counts in arithmetic but is shown as it was typed."""

    text: str

    def __str__(self) -> str:
        return self.text


class AsTypedInt(AsTyped, int):
    pass


class AsTypedFloat(AsTyped, float):
    pass


class Boolean(str):
    """A word such as FALSE or no, which prints as typed but is false in `{% if %}`.

    It equals the Python boolean, and the same word in any case, since Excel saves true as TRUE.
    """

    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return _TRUTH[self.lower()]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bool):
            return bool(self) is other
        return self.lower() == other.lower() if isinstance(other, str) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other


def as_boolean(value: object) -> object:
    """A word for true or false as a Boolean. Any other value is returned as it is."""
    return Boolean(value) if type(value) is str and value.lower() in _TRUTH else value


def is_placeholder(text: str) -> bool:
    return text.lower() in _PLACEHOLDERS


class Text(str):
    """What `| text` gives, or a cell such as `="007"`. It is never a number or a switch."""


def parse_value(text: str) -> Value:
    """The value of a text that comes from no sheet, read with a decimal point."""
    return read_cell(text.strip(), Notation()).value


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
        return cells | _with_spellings(cells.values())
    # Among words, 1.10 is a version and 12e34 a hash, so they stay as typed. They are still
    # numbers underneath, or a word typed in one row would change the others' fingerprints.
    return {
        text: cell if isinstance(cell.value, str) else Cell(text, _spelt(cell.value, text))
        for text, cell in cells.items()
    }


def _with_spellings(column: Collection[Cell]) -> dict[str, Cell]:
    """The cells of a column of numbers that a script must not simply get as their values."""
    numbers = {c.text: c.value for c in column if not isinstance(c.value, (str, AsTyped))}
    spellings = _spellings_of_padded(numbers) | _spellings_of_grouped(numbers)
    return {text: Cell(text, numbers[text], spelling=each) for text, each in spellings.items()}


def _spellings_of_padded(numbers: dict[str, int | float]) -> dict[str, Spelling]:
    """A number that ends in a needless zero, as 1.10 and 2.0 do, may be a version."""
    # In a sheet with a decimal comma 1.100 means 1100, so a trainer must not get that text.
    padded = [t for t, n in numbers.items() if "." in t and _PADDED.fullmatch(t) and float(t) == n]
    if not padded:
        return {}
    if all(isinstance(number, int) for number in numbers.values()):
        may_be_versions = max(numbers.values()) <= _HIGHEST_VERSION
        return dict.fromkeys(padded if may_be_versions else (), Spelling.KEPT_IN_NAMES)
    return {
        text: Spelling.LABEL if numbers[text] > 1 and text.rstrip("0") in numbers else Spelling.KEPT
        for text in padded
    }


def _spellings_of_grouped(numbers: dict[str, int | float]) -> dict[str, Spelling]:
    """128,256 may be a list, and so may 64,64 where the comma is the decimal mark.

    One cell that is surely a number, such as 1,024 or a power of two, makes them all numbers.
    """
    grouped = {text: number for text, number in numbers.items() if "," in text or "_" in text}
    for text, number in grouped.items():
        if not _NUMBER_OR_LIST.fullmatch(text) or (type(number) is int and number.bit_count() == 1):
            return {}
    return dict.fromkeys(grouped, Spelling.UNSURE)


def read_cell(text: str, notation: Notation) -> Cell:
    # A fast path: most cells are plain numbers, and `sweep status` reads them all.
    if not notation.ambiguous_marks and (plain := _PLAIN_NUMBER.fullmatch(text)):
        if not plain[1]:
            return Cell(text, int(text))
        if notation.decimal == ".":
            return Cell(text, float(text))
    if notation == _WITH_POINT and _SMALL_NUMBER.fullmatch(text):
        return Cell(text, float(text))
    try:
        numeral = read_numeral(text, notation)
    except Ambiguous as error:
        return Cell(text, text, str(error), Spelling.UNSURE)
    if not numeral:
        return Cell(text, _read_words(text), _problem(text))
    whole = int(numeral.amount)
    number = whole if whole == numeral.amount else float(numeral.amount)
    return Cell(text, _spelt(number, text) if numeral.keeps_text else number)


def _read_words(text: str) -> str:
    word = _LOCAL_BOOLEANS.get(text, text)
    if word.lower() in _TRUTH:
        return Boolean(word)
    if text.startswith("=") and (protected := re.fullmatch(_PROTECTED_TEXT, text)):
        return protected[1]
    return _read_duration(text) or text.translate(_INVISIBLE)


def _problem(text: str) -> str | None:
    if text.startswith(("#", "Err:")) and re.fullmatch(_ERROR, text):
        return f"{text} is a spreadsheet's error, not a value. Mend the formula or type the value."
    if text.startswith("=") and re.match(_FORMULA, text):
        return (
            f"The formula {text} has no computed value."
            " Open the sheet in a spreadsheet program, recalculate and save it, or type the value."
        )
    return None


def _fits_among_numbers(cell: Cell) -> bool:
    return not isinstance(cell.value, str) or bool(cell.problem) or is_placeholder(cell.text)


def _spelt(number: int | float, text: str) -> AsTypedInt | AsTypedFloat:
    spelt = AsTypedInt(number) if isinstance(number, int) else AsTypedFloat(number)
    spelt.text = text
    return spelt


def _read_duration(text: str) -> str | None:
    """This time as HH:MM:SS, or None if it is not one."""
    time = ":" in text and re.fullmatch(_TIME, text, re.VERBOSE | re.IGNORECASE)
    if not time:
        return None
    days = time["days"] or time["iso"] or time["american"] or time["european"]
    if not (days or time["seconds"] or time["half"]):
        return None  # 30:00 is minutes to Slurm and hours to Excel, and 1:10 may be a ratio.
    hours = int(time["hours"])
    if time["half"]:
        hours = hours % 12 + (12 if time["half"] in "Pp" else 0)
    hours += 24 * int(days or 0)
    return clock_time(3600 * hours + 60 * int(time["minutes"]) + int(time["seconds"] or 0))
