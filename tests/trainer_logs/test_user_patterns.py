import random
import re
import warnings

import pytest

from orchestrator.trainer_logs.user_patterns import triggers_of
from tests.trainer_logs.reading import read


@pytest.mark.parametrize(
    ("pattern", "triggers"),
    [
        (r"step (?P<step>\d+): my_loss (?P<train_loss>\S+)", ["my_loss"]),
        (r"losses? (?P<x>\S+)", ["losse"]),
        (r"(?:validation )?loss (?P<x>\S+)", ["loss"]),
        (r"train (?P<x>\S+)|dev (?P<y>\S+)", ["train", "dev"]),
        (r"\bacc[|(abcdef]{10,20000}(?P<x>\S+)", ["acc"]),
        ("(?x) lo ss \\s (?P<x>\\S+)  # the smoothed (mean | value", ["loss"]),
        (r"(?i)loss (?P<x>\S+)", [""]),
        (r"(?P<step>\d+)/(?P<total_steps>\d+)", [""]),
    ],
)
def test_a_pattern_is_triggered_by_the_words_that_it_requires(pattern, triggers):
    assert triggers_of(pattern) == triggers


def test_every_match_of_any_pattern_holds_one_of_its_triggers():
    pieces = [*"aaabbb1 ()|?*+.^[]{}#\n", "(?:", "(?#", "(?x:", "(?!", "(?i:", "{0}", "{,2}"]
    pieces += [r"\b", r"\x61", r"\141", r"\(", r"\]", r"\|", "[^]]", "[ab]"]
    rng, matches = random.Random(0), 0
    texts = ["".join(rng.choices("aabbA1 (|{", k=rng.randrange(6))) for _ in range(100)]
    for _ in range(10_000):
        pattern = rng.choice(["", "(?x)"]) + "".join(rng.choices(pieces, k=rng.randrange(1, 8)))
        with warnings.catch_warnings(action="ignore"):
            try:
                compiled = re.compile(pattern)
            except re.error:
                continue
            triggers = triggers_of(pattern)
        for text in filter(compiled.search, texts):
            matches += all(triggers)
            assert any(trigger in text for trigger in triggers), (pattern, text)
    assert matches > 1000


def test_each_alternative_of_a_pattern_is_read():
    pattern = r"train (?P<train_loss>\S+)|dev (?P<val_loss>\S+)"
    progress = read("train 2.5", "dev 2.75", patterns=[pattern]).progress
    assert (progress.train_loss, progress.val_loss) == (2.5, 2.75)


@pytest.mark.parametrize(
    ("text", "loss"),
    [("2.5,", 2.5), ("1,024", 1024), ("1,024.5,", 1024.5), ("2,5", None), ("0,531", None)],
)
def test_only_a_comma_between_thousands_is_part_of_a_number(text, loss):
    reader = read(f"loss {text} lr 1", patterns=[r"loss (?P<train_loss>\S+)"])
    assert reader.progress.train_loss == loss
