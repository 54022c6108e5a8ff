"""How often a command that follows a sweep looks at its scheduler and its files."""

from dataclasses import dataclass

_SHORTEST_GAP = 1.0  # Seconds.
_REST = 4  # The pause after a look is at least this many times the processor time of a look.
_QUIET = 1.25  # While no file changes, a live page waits this many times as long as `watch`.
_MOST_SAVED = 10  # The most looks that can be saved up.
_WHEN_SETTLED = 60.0  # Seconds between looks once no row will change without a person.


def seconds_between_passes(shared: bool, watched_for: float) -> float:
    """For `watch`. `shared` says that others use the scheduler too."""
    most = 20 if shared else 2
    return min(most, most / 10 + watched_for / 60)


@dataclass
class LookBudget:
    """A token bucket, so that a live page never looks more often in all than `watch` would.

    It saves up looks while nothing happens, and spends them as soon as something does.
    """

    began: float
    shared: bool
    last: float  # The end of the last look.
    saved: float = 0
    cpu_seconds: tuple[float, float] = (0, 0)  # Of the last two looks. One may have had a fit.

    def is_due(self, now: float, *, has_news: bool, is_settled: bool) -> bool:
        if now - self.last < max(_SHORTEST_GAP, _REST * min(self.cpu_seconds)):
            return False
        if has_news:
            return self.saved + self._earned(now) >= 1
        return now - self.last >= _WHEN_SETTLED if is_settled else self._earned(now) >= _QUIET

    def spend(self, began: float, ended: float, cpu_seconds: float) -> None:
        self.saved = min(_MOST_SAVED, self.saved + self._earned(began) - 1)
        self.last, self.cpu_seconds = ended, (self.cpu_seconds[1], cpu_seconds)

    def _earned(self, now: float) -> float:
        return (now - self.last) / seconds_between_passes(self.shared, now - self.began)
