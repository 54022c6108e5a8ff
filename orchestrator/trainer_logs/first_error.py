"""Finds the first real error among the interleaved output of many ranks."""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.model.attempt import Fault, Reason
from orchestrator.trainer_logs.lines import Line, clean, regex, shortest
from orchestrator.trainer_logs.signatures import (
    CLEAN_UP_FRAME,
    EXCEPTION,
    KILLED_FOR_MEMORY,
    LIBRARY_FRAME,
    MEANINGS,
    NOTICE_TRIGGERS,
    NOTICES,
    SEEN_BY_THE_SHELL,
    SHAPES,
    Weight,
)

TRACEBACK = "Traceback (most recent call last):"
_HARMLESS_TRACEBACKS = ("Exception ignored", "--- Logging error ---", "Error in atexit")
_IN_A_THREAD = "Exception in thread"
ERROR_TRIGGERS = shortest(
    [TRACEBACK, _IN_A_THREAD, *_HARMLESS_TRACEBACKS, *NOTICE_TRIGGERS]
    + [shape.trigger for shape in SHAPES]
)

_ANY_EXCEPTION = r"(?:[\w<>]+\.)*_?[A-Z]\w*[a-z]\w*(?:: |:?$)"
# Times, ranks, source lines and loggers' names.
_PREAMBLE = r"^(?:[EW]\d{4} [^\]]*\] |\[[^\]]*\] ?|what\(\): |ERROR:[\w.]+:)+"
_LONGEST_FRAME_GAP = 1000  # Lines to wait for a traceback's next frame.
_RELAY_LAG = 10  # Steps by which `torchrun --tee` can relay one rank's lines after another's.
_MOST_RANKS = 1 << 14
_LONGEST_MESSAGE = 500


class _Traceback(Enum):
    """How far a rank has come in printing a traceback."""

    BEGUN = auto()
    IN_FRAMES = auto()
    NOISE = auto()  # That of a library's own thread or clean-up, which a run can survive.
    HARMLESS = auto()


_FRAMED = (_Traceback.IN_FRAMES, _Traceback.NOISE)


class _Finding(Struct, frozen=True):
    weight: Weight
    fault: Fault
    rank: str = ""


class FaultFinder:
    """Keeps the best explanation so far, as `signatures.Weight` ranks them."""

    def __init__(self) -> None:
        self._error: _Finding | None = None
        self._standing: _Finding | None = None
        self._notice: _Finding | None = None
        self._steps_since_error = 0
        self._tracebacks: dict[str, _Traceback] = {}
        self._hosts: set[str] = set()
        self._lines_to_wait = 0

    @property
    def fault(self) -> Fault | None:
        error = None if self._steps_since_error else self._error
        best = _heavier(error, self._notice) if self._notice else error
        return best.fault if best else None

    @property
    def standing_error(self) -> Fault | None:
        """An error after the last step that counts even if the script went on to exit 0."""
        return self._standing.fault if self._standing else None

    @property
    def in_traceback(self) -> bool:
        """Whether a traceback is open. Its exception can have any name, so no line is skipped."""
        return self._lines_to_wait > 0

    def training_went_on(self) -> None:
        self._steps_since_error += 1
        self._standing = None
        if self._notice and self._notice.weight is Weight.STEP_ENDED:
            self._notice = None

    def read(self, line: Line) -> None:
        line = self._without_host(line)
        text = line.text
        if text.startswith("sweep: "):
            return
        ended = self._follow_traceback(line)
        if ended is _Traceback.HARMLESS:
            return
        if notice := _notice(line):
            self._notice = _heavier(self._notice, notice)
        elif weight := Weight.CAUSE if ended else _weight(text):
            error = _explain(line, weight)
            self._add(error)
            if not _is_noise(error, in_library=ended is _Traceback.NOISE):
                self._standing = _heavier(self._standing, error)

    def _without_host(self, line: Line) -> Line:
        """Moves pdsh's `host: ` prefix into the rank. A host is recognised by its traceback."""
        host, _, rest = line.text.partition(": ")
        if host not in self._hosts:
            if not rest.endswith(TRACEBACK) or clean(rest).text != TRACEBACK or " " in host:
                return line
            self._hosts.add(host)
        inner = clean(rest, line.offset)
        return replace(inner, rank=f"{line.rank}{host}:{inner.rank}")

    def _add(self, error: _Finding) -> None:
        if self._notice and not regex(KILLED_FOR_MEMORY).search(error.fault.message):
            return
        if self._steps_since_error and not self._is_late_consequence(error):
            self._error = None
        self._error, self._steps_since_error = _heavier(self._error, error), 0

    def _is_late_consequence(self, error: _Finding) -> bool:
        """Whether this error only follows from the last, with just delayed step lines between."""
        relayed = self._error and self._error.rank not in ("", error.rank)
        late_steps = _RELAY_LAG if relayed else 1
        return error.weight <= Weight.LOST_PEER and self._steps_since_error <= late_steps

    def _follow_traceback(self, line: Line) -> _Traceback | None:
        """If this line is the exception that ends a traceback, that traceback's state."""
        text, tracebacks = line.text, self._tracebacks
        if text.startswith(_HARMLESS_TRACEBACKS):
            self._begin(line.rank, _Traceback.HARMLESS)
        elif text.startswith(_IN_A_THREAD):
            self._begin(line.rank, _Traceback.NOISE)
        elif text.endswith(TRACEBACK) and line.rank not in tracebacks:
            self._begin(line.rank, _Traceback.BEGUN)
        elif state := tracebacks.get(line.rank):
            if text.lstrip().startswith('File "'):
                self._begin(line.rank, _after_frame(state, text))
            elif regex(EXCEPTION).match(text) or (
                state in _FRAMED and regex(_ANY_EXCEPTION).match(text) and TRACEBACK not in text
            ):
                return tracebacks.pop(line.rank)
        self._lines_to_wait -= 1
        if self._lines_to_wait <= 0 or not tracebacks:
            self._lines_to_wait = 0
            tracebacks.clear()
        return None

    def _begin(self, rank: str, state: _Traceback) -> None:
        if len(self._tracebacks) < _MOST_RANKS:
            self._tracebacks[rank] = state
            self._lines_to_wait = _LONGEST_FRAME_GAP


def _after_frame(state: _Traceback, frame: str) -> _Traceback:
    """A thread's traceback is noise until it passes through a file of the user's."""
    if state is _Traceback.BEGUN and regex(CLEAN_UP_FRAME).search(frame):
        return _Traceback.NOISE
    if state is _Traceback.NOISE and regex(LIBRARY_FRAME).search(frame):
        return state
    return state if state is _Traceback.HARMLESS else _Traceback.IN_FRAMES


def _is_noise(error: _Finding, *, in_library: bool) -> bool:
    if in_library:
        return error.fault.reason in (Reason.ERROR, Reason.NETWORK)
    return bool(regex(SEEN_BY_THE_SHELL).search(error.fault.message))


def _heavier(first: _Finding | None, second: _Finding) -> _Finding:
    return first if first and first.weight >= second.weight else second


def _notice(line: Line) -> _Finding | None:
    if any(trigger in line.text for trigger in NOTICE_TRIGGERS):
        for notice in NOTICES:
            if match := regex(notice.pattern).search(line.text):
                message = match[0].strip("* ")[:_LONGEST_MESSAGE]
                return _Finding(notice.weight, Fault(notice.reason, message, line.offset))
    return None


def _weight(text: str) -> Weight | None:
    text = text[: 4 * _LONGEST_MESSAGE]
    for shape in SHAPES:
        if shape.trigger in text and regex(shape.pattern).search(text):
            return shape.weight
    return None


def _explain(line: Line, weight: Weight) -> _Finding:
    message = regex(_PREAMBLE).sub("", " ".join(line.text.split())) or line.text
    reason = Reason.ERROR
    for meaning in MEANINGS:
        if regex(meaning.pattern).search(message[: 4 * _LONGEST_MESSAGE]):
            reason, weight = meaning.reason, meaning.weight
            break
    return _Finding(weight, Fault(reason, message[:_LONGEST_MESSAGE], line.offset), line.rank)
