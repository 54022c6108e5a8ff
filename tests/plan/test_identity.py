from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.plan.identity import Candidate, MatchKey, identify


def mark(values):
    """Capital letters stand for tuning values."""
    inputs = dict(enumerate(values))
    return MatchKey(frozenset(pair for pair in inputs.items() if pair[1].islower()), inputs)


def indexes(lines, known="abc", next_idx=3):
    known = {idx: [mark(values)] for idx, values in enumerate(known)}
    return identify([Candidate(idx, mark(values)) for idx, values in lines], known, next_idx)


def test_at_first_the_index_is_the_position():
    assert indexes([(None, "a"), (None, "a"), (None, "b")], known="", next_idx=0) == [0, 1, 2]


def test_an_idx_that_the_user_made_is_respected():
    assert indexes([(40, "a"), (None, "b"), (7, "c")], known="", next_idx=0) == [40, 41, 7]


def test_rows_that_differ_only_in_tuning_are_told_apart_without_an_idx():
    assert indexes([(None, "aY"), (None, "aX")], known=["aX", "aY"]) == [1, 0]


def test_in_a_sheet_without_idx_a_change_to_every_row_does_not_make_them_new():
    assert indexes([(None, "az"), (None, "bz"), (None, "cz"), (None, "dz")]) == [0, 1, 2, 3]


def test_in_a_sheet_without_idx_an_edited_row_is_not_new_and_an_inserted_one_is():
    assert indexes([(None, "a"), (None, "z"), (None, "c")]) == [0, 1, 2]
    lines = [(None, "xyz"), (None, "abc"), (None, "dez")]
    assert indexes(lines, known=["abc", "def"], next_idx=2) == [2, 0, 1]


def test_an_index_is_never_reused():
    assert indexes([(0, "a"), (None, "z")]) == [0, 3]


def test_an_edited_row_keeps_its_index():
    assert indexes([(0, "a"), (1, "z"), (2, "c")]) == [0, 1, 2]


def test_a_copy_gets_a_new_index_whether_it_is_edited_or_not():
    assert indexes([(1, "z"), (1, "b"), (1, "b")]) == [3, 1, 4]


def test_of_two_edited_copies_the_nearer_keeps_the_index():
    assert indexes([(0, "xyz"), (0, "abz")], known=["abc"], next_idx=1) == [1, 0]


@settings(derandomize=True, max_examples=100, database=None)
@given(st.permutations(range(6)), st.lists(st.none() | st.integers(0, 5), min_size=6, max_size=6))
def test_the_values_outrank_whatever_a_sort_or_an_old_copy_left_in_idx(order, typed):
    lines = [(idx, "abcdef"[row]) for idx, row in zip(typed, order, strict=True)]
    assert indexes(lines, known="abcdef", next_idx=6) == order
