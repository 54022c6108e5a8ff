"""Reads tqdm's progress bars."""

from msgspec import Struct

from orchestrator.logs.lines import Line, clean, regex

_BAR = (
    r"%\|[^|]*\| *(?P<n>[\w.]{1,18})/(?P<total>[\w.]{1,18}) "
    r"\[(?P<elapsed>[\d:]+)<[^,\]]*, *(?P<rate>[\d.?]{1,18}) ?(?P<unit>[^,\]]*)[^\]]*\]"
)
_TRAINING_LABEL = r"(?i)(?:train(?:ing)?[ _]?)?(?:steps?|iterations?)?"
_TRAINING_UNIT = r"(?:it|steps?)/s|s/(?:it|steps?)"
_DRAWINGS_A_SECOND = 10  # tqdm's default mininterval.


class Drawing(Struct, frozen=True, gc=False):
    """One state of a bar that could be training's."""

    step: int
    total: int
    lasting: bool  # It has run for a minute or more.
    lagging: bool  # Steps come faster than it is drawn, so it may be behind.


def split_bar(line: Line) -> tuple[Drawing | None, Line]:
    """The bar that opens the line if it could be training's, and what was written after it."""
    match = regex(_BAR).search(line.text)
    if not match:
        return None, line
    rest = clean(line.text[match.end() :], line.offset)
    label = line.text[: match.start()].rstrip("0123456789").strip(": ")
    if (
        line.moves_up
        or not (match["n"] + match["total"]).isdecimal()
        or not regex(_TRAINING_LABEL).fullmatch(label)
        or not regex(_TRAINING_UNIT).fullmatch(match["unit"])
    ):
        return None, rest
    rate = match["rate"].partition(".")[0]
    fast = not rate.isdecimal() or int(rate) >= _DRAWINGS_A_SECOND
    return Drawing(
        step=int(match["n"]),
        total=int(match["total"]),
        lasting=bool(match["elapsed"][:-2].strip("0:")),
        lagging=fast and match["unit"].endswith("/s"),
    ), rest
