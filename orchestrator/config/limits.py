"""Limits on what templates may make and on how long they may run.

Python can interrupt neither one huge operation nor another thread. So the sandbox asks here
before each operation that can make something huge from something small, and reports here after
each step that it takes.
"""

import math
import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from time import thread_time
from types import GeneratorType
from typing import Any

from orchestrator.model.errors import InputError, RowError

MOST_DIGITS = 4000  # Python refuses to print a number of more than 4,300.
MOST_CHARACTERS = 1_000_000  # In one value or script.
ITEM_SIZE = 8  # An item of a list counts as this many characters, besides its own.

# Each row adds an allowance, far above what an ordinary row uses. A reserve covers the rare row
# that needs more. A runaway template empties the reserve, and the whole sheet is then refused.
SECONDS_A_ROW, RESERVE_SECONDS = 0.02, 2.0
SECONDS_A_CHARACTER = 1e-6  # A long script, as with a blend of 1,000 files, earns more time.
# The allowance after a failed row is small, so that a slow failure cannot repeat 1,000 times.
SECONDS_A_FAILED_ROW = 0.001
CHARACTERS_A_ROW, RESERVE_CHARACTERS = 200_000, 5_000_000  # For results kept in memory.
MOST_SCRATCH = 50_000_000  # Characters of intermediate values, for one row.
_STEPS_BETWEEN_CLOCK_READS = 100

# Filters and methods that repeat an argument many times, as `join` does with its separator.
_INSERTING = {"join", "replace", "translate", "urlize", "wordwrap"}
# Filters and methods that take a number as a width or a count.
_PADDING = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice"}
_PADDING |= {"to_bytes", "tojson", "zfill"}
AMPLIFYING = frozenset({*_INSERTING, *_PADDING, "format", "round"})

_SEQUENCES = (str, bytes, list, tuple)
_COLLECTIONS = (list, tuple, set, ValuesView, ItemsView)
_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?([-+ #\d.*]*)(.?)")
_TOO_MUCH = "it makes too much text. Look for a loop or a value that runs away"


class OverBudget(InputError):
    """Refuses the whole sheet, since every other row would run away just as this one did."""


class TemplateBudget:
    """The time and memory left for one sheet's templates. Work on a row goes in `with budget:`.

    Time is the thread's own CPU time, so a busy machine or a slow disk uses none of it.
    """

    def __init__(self) -> None:
        self._seconds, self._characters = RESERVE_SECONDS, RESERVE_CHARACTERS
        self._steps = self._scratch = 0
        self._share = SECONDS_A_ROW

    def __enter__(self) -> None:
        self._characters = min(self._characters + CHARACTERS_A_ROW, RESERVE_CHARACTERS)
        self._scratch = 0
        self._deadline = thread_time() + min(self._seconds + self._share, RESERVE_SECONDS)
        self._share = SECONDS_A_ROW
        self._token = _ACTIVE.set(self)

    def __exit__(self, error_type: object, *_: object) -> None:
        _ACTIVE.reset(self._token)
        self._seconds = self._deadline - thread_time()
        if error_type:
            self.note_failure()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock while sweep does work for a template that has limits of its own."""
        began = thread_time()
        yield
        self._deadline += thread_time() - began

    def note_failure(self) -> None:
        self._share = SECONDS_A_FAILED_ROW

    def spend(self, characters: int) -> None:
        """Count one step, which made this many characters."""
        self._scratch += characters
        self._steps += 1 + characters // 100
        if self._steps < _STEPS_BETWEEN_CLOCK_READS:
            return
        self._steps = 0
        if self._scratch > MOST_SCRATCH:
            raise OverBudget(_TOO_MUCH)
        if thread_time() > self._deadline:
            raise OverBudget("it takes too long. Look for a loop or a macro that runs away")

    def keep(self, result: Any) -> Any:
        """Charge for a result that stays in memory, and return it."""
        if not _is_small(result):
            size = size_of(result)
            self._characters -= size
            self._deadline += size * SECONDS_A_CHARACTER
            if self._characters < 0:
                raise OverBudget(_TOO_MUCH)
        return result


_ACTIVE: ContextVar[TemplateBudget] = ContextVar("budget")
active_budget = _ACTIVE.get
"""The budget of the row that this thread works on. Raises LookupError outside of one."""


def charged(value: Any) -> Any:
    """Charge the active budget for a value and return it. Raises if it is past a limit."""
    if _is_small(value):
        return value
    if type(value) is GeneratorType:
        return _as_list(value)
    size = len(value) if isinstance(value, str) else size_of(value)
    active_budget().spend(size)
    if isinstance(value, int):
        _check_digits(size)
    check_size(size)
    return value


def _is_small(value: Any) -> bool:
    """Whether the value is too small to be worth charging for, as nearly all are."""
    if isinstance(value, str):
        return len(value) < 100
    if isinstance(value, int):
        return value.bit_length() < 64
    return value is None or isinstance(value, float)


def _as_list(items: Iterable[Any]) -> list[Any]:
    """A filter such as `map` is lazy, and would otherwise do its work where nothing counts it."""
    made, total = [], 0
    for item in items:
        size = ITEM_SIZE + size_of(item)
        active_budget().spend(size)
        check_size(total := total + size)
        made.append(item)
    return made


def size_of(value: Any) -> int:
    """Roughly the length of the value as text. Counting stops past MOST_CHARACTERS."""
    if isinstance(value, str):
        return len(value)
    size, pending = 0, [value]
    while pending and size <= MOST_CHARACTERS:
        item = pending.pop()
        if isinstance(item, int):
            size += item.bit_length() * 3 // 10
        elif isinstance(item, (str, bytes)):
            size += len(item)
        elif isinstance(item, dict):
            size += ITEM_SIZE * len(item)
            pending += item
            pending += item.values()
        elif isinstance(item, _COLLECTIONS):
            size += ITEM_SIZE * len(item)
            pending += item
        elif isinstance(item, range):
            size += len(item)
    return size


def check_size(characters: float, most: int = MOST_CHARACTERS) -> None:
    if characters > most:
        raise RowError(f"the result would be longer than {MOST_CHARACTERS:,} characters")


def _check_digits(digits: float) -> None:
    if digits > MOST_DIGITS:
        raise RowError(f"the result would have more than {MOST_DIGITS:,} digits")


def check_operator(operator: str, left: Any, right: Any) -> None:
    """Refuse `2 ** 7000000000` and its like before Python starts on it."""
    if operator == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, _SEQUENCES) and isinstance(times, int):
                check_size(size_of(repeated) * times)
    elif operator == "**":
        if isinstance(left, int) and isinstance(right, int) and abs(left) > 1 and right > 0:
            _check_digits(math.log10(abs(left)) * min(right, MOST_CHARACTERS))
    elif operator == "%" and isinstance(left, str | bytes):
        _check_percent(str(left), right if isinstance(right, tuple) else (right,))


def check_call(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuse `subject | name(*arguments)` before it runs, if its result would be too large."""
    numbers = [abs(each) for each in arguments if isinstance(each, int)]
    if name == "format":
        _check_percent(str(subject), arguments)
    elif name == "round":
        _check_digits(max(numbers, default=0))
    else:
        widths = numbers if name in _PADDING else []
        added = max([*map(size_of, arguments), *widths], default=0)
        check_size(added)
        # The product is an upper bound, and usually far too high, so it gets more room.
        check_size(size_of(subject) * added, most=MOST_SCRATCH)


def _check_percent(pattern: str, arguments: Sequence[Any]) -> None:
    """`%8d` has its width in the pattern, and `%*d` takes it from the arguments."""
    remaining, size = iter(arguments), 0
    by_name = max((size_of(each) for each in arguments if isinstance(each, Mapping)), default=0)
    for spec, conversion in _PERCENT_FIELD.findall(pattern):
        for written in re.findall(r"\d+|\*", spec):
            width = next(remaining, 0) if written == "*" else int(written)
            size += abs(width) if isinstance(width, int) else 0
        size += 0 if conversion == "%" else size_of(next(remaining, "")) or by_name
        check_size(size)
