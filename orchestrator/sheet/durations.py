"""Time limits, back from the time values that spreadsheets turn them into."""

import re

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
    return clock(3600 * hours + 60 * int(time["minutes"]) + int(time["seconds"] or 0))


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
