import random

from orchestrator.trainer_logs import series as module
from orchestrator.trainer_logs.series import MOST_SERIES, Spool


def test_values_come_back_in_the_order_of_steps_and_the_later_of_two_counts(monkeypatch):
    monkeypatch.setattr(module, "_BATCH", 40)
    series, chance, expected, step = Spool().new_series(), random.Random(0), {}, 0
    for _ in range(2000):
        step = chance.randrange(step + 1) if chance.random() < 0.02 else step + chance.randrange(2)
        figures = {name: chance.random() for name in chance.sample("abc", chance.randint(1, 3))}
        series.add(step, figures)
        expected.setdefault(step, {}).update(figures)
    assert list(series) == sorted(expected.items())


def test_a_better_source_replaces_a_metric_only_as_far_as_it_goes():
    spool = Spool()
    logged, saved = spool.new_series(), spool.new_series()
    logged.extend([11, 21], {"lr": [1, 2], "train_loss": [5, 4]})
    logged.add(11, {"acc": 0.5})
    saved.extend([10, 20], {"lr": [1.5, 2.5]})
    logged.correct(saved)
    assert list(logged) == [
        (10, {"lr": 1.5}),
        (11, {"acc": 0.5}),
        (20, {"lr": 2.5}),
        (21, {"lr": 2}),
    ]


def test_names_without_end_are_cut_off():
    series = Spool().new_series()
    for step in range(2 * MOST_SERIES):
        series.add(step, {"lr": 1, f"sample_{step}": 2})
    assert len(series.names) == MOST_SERIES and len(list(series)) == 2 * MOST_SERIES
