"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Collection
from decimal import Decimal

from msgspec import Struct

# An exponent without a sign stays short, so that a commit hash such as 1234e567 is not a number.
_EXPONENT = r"(?:[eE](?:[-+][0-9]{1,3}|[0-9]{1,2}))"
_NUMERAL = re.compile(
    rf"(?P<sign>[-+−]?)(?P<digits>[.,]?[0-9][0-9.,_'’\u00a0\u202f]{{0,60}})"
    rf"(?:(?P<exponent>{_EXPONENT})|\s?(?P<suffix>[%kKmMbBGT]))?"
)
_FROM_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_POWERS = {"%": -2, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}

_GROUPED = r"[1-9][0-9]{{0,2}}(?:[{0}_'’\u00a0\u202f][0-9]{{3}})+"
_DIGITS = {
    ".": re.compile(rf"(?P<whole>{_GROUPED.format(',')}|[0-9]*)(?:\.(?P<fraction>[0-9]*))?"),
    ",": re.compile(rf"(?P<whole>{_GROUPED.format('.')}|[0-9]*)(?:,(?P<fraction>[0-9]+))?"),
}
_OTHER_MARK = {".": ",", ",": "."}

# "0,1" and "2,4" are as often lists as numbers. These shapes are only ever numbers.
_SURELY_A_DECIMAL_COMMA = re.compile(
    rf"[-+−]?(?:0,[0-9]{{3,}}|[0-9]+,0[0-9]+|[0-9]+,[0-9]+{_EXPONENT}"
    rf"|[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+,[0-9]+)"
)


class Notation(Struct, frozen=True):
    """How one sheet writes its numbers."""

    decimal: str = "."
    ambiguous_marks: str = ""  # The marks that make a number such as 1,024 or 1.024 ambiguous.


class Numeral(Struct, frozen=True):
    amount: Decimal
    spelt: bool  # Its spelling matters, as in 007 or 16G, so a script gets it as typed.


class Ambiguous(ValueError):
    """A number such as 1,024, in a sheet that does not show which decimal mark it uses."""


def read_numeral(text: str, notation: Notation) -> Numeral | None:
    """The number that this text is, if any. Raises Ambiguous."""
    usual = _read(text, notation.decimal)
    if usual and not any(mark in text for mark in notation.ambiguous_marks):
        return usual
    other = _read(text, _OTHER_MARK[notation.decimal])
    if usual and other and usual != other:
        low, high = sorted([usual.amount, other.amount], key=abs)
        raise Ambiguous(
            f"{text} could be {low:f} or {high:f}, as the sheet does not keep to one decimal mark."
            " Write it without a thousands separator, or with a fourth decimal."
        )
    if other and notation.decimal == "." and not _SURELY_A_DECIMAL_COMMA.fullmatch(text):
        return None
    return usual or other


def is_numeral(text: str) -> bool:
    """Whether this is a number with either decimal mark."""
    return bool(_read(text, ".") or _read(text, ","))


def find_notation(texts: Collection[str], separator: str) -> Notation:
    """The sheet's decimal mark, by a vote of the cells that are numbers with only one mark."""
    commas = [text for text in texts if "," in text and _is_number_only_with(text, ",")]
    # Spreadsheets separate with semicolons in the locales that have a decimal comma.
    if separator != ";" and not any(map(_SURELY_A_DECIMAL_COMMA.fullmatch, commas)):
        return Notation()
    if not separator:  # A workbook stores numbers with a point, so these were typed as text.
        return Notation(ambiguous_marks=".,")
    points = [text for text in texts if "." in text and _is_number_only_with(text, ".")]
    if not commas and not points:
        return Notation(",", ambiguous_marks=".,")
    decimal = "," if len(commas) > len(points) else "."
    return Notation(decimal, ambiguous_marks=_OTHER_MARK[decimal] if commas and points else "")


def _is_number_only_with(text: str, decimal: str) -> bool:
    return bool(_read(text, decimal)) and not _read(text, _OTHER_MARK[decimal])


def _read(text: str, decimal: str) -> Numeral | None:
    numeral = _NUMERAL.fullmatch(text if text.isascii() else text.translate(_FROM_FULL_WIDTH))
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
    amount = Decimal(f"{sign.replace('−', '-')}{whole}.{fraction}{exponent}")
    return Numeral(amount, spelt=bool(suffix) or (len(whole) > 1 and whole[0] == "0"))
