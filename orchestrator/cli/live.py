"""A status screen that keeps itself up to date."""

import shutil

from orchestrator.api.overview import Overview
from orchestrator.cli.output import on_terminal, print_lines, say
from orchestrator.cli.screens.status import status_screen

_UP_AND_CLEAR = "\x1b[{}F\x1b[J"


class Live:
    """Redraws in place on a terminal. Elsewhere it says each change of the counts on stderr."""

    def __init__(self, quiet: bool = False) -> None:
        self._redraws = on_terminal() and not quiet
        self._shown: list[str] = []

    def __call__(self, overview: Overview) -> None:
        width, height = shutil.get_terminal_size()
        lines = status_screen(overview, width, height - 1, bars=self._redraws)
        if self._redraws:
            if self._shown:
                print(_UP_AND_CLEAR.format(len(self._shown)), end="")
            print_lines(lines)
        elif lines[1:2] != self._shown[1:2]:
            say(f"{overview.sweep}: {lines[1]}")
        self._shown = lines

    def finish(self) -> None:
        if not self._redraws:
            say("", *self._shown)
