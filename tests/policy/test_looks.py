import random

import pytest

from orchestrator.policy.looks import LookBudget, seconds_between_passes

HOUR = 3600


def looks(has_news, shared=True, cpu_seconds=0.1):
    """The seconds at which a page that asks every second gets a look."""
    budget, last = LookBudget(0, shared, 0), 0
    for now in range(1, HOUR):
        if budget.is_due(now, has_news=has_news(last, now), is_settled=False):
            budget.spend(now, last := now, cpu_seconds)
            yield now


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("busy", [0, 0.02, 1])
def test_a_live_page_has_never_looked_more_often_than_watch(shared, busy):
    passes, chance = [0], random.Random(0)
    while passes[-1] < 2 * HOUR:
        passes.append(passes[-1] + seconds_between_passes(shared, passes[-1]))
    ours = list(looks(lambda *_: chance.random() < busy, shared))
    assert len(ours) > HOUR / 25
    assert all(look >= made for look, made in zip(ours, passes[1:], strict=False))


def test_a_huge_sweep_takes_at_most_a_quarter_of_a_processor():
    assert 10 * len(list(looks(lambda *_: True, False, cpu_seconds=10))) < HOUR / 3.9


def test_after_a_quiet_spell_news_is_looked_at_within_a_second():
    news = [2000, 2003, 2005, 3001]
    ours = set(looks(lambda last, now: any(last < each <= now for each in news)))
    assert ours >= set(news)
