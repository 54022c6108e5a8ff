import os

import pytest

from orchestrator.model.event import Event
from orchestrator.store.journal import append_events, read_events
from orchestrator.store.paths import Paths


@pytest.fixture
def paths(tmp_path):
    paths = Paths(tmp_path)
    paths.state.touch(0o644)
    return paths


def edit(idx):
    return Event(float(idx), idx, None, "edited", "me", f"lr 1 → {idx}")


def test_rows_to_which_the_same_happened_share_a_line(paths):
    events = [Event(1.0, idx, None, "submitted", "me") for idx in range(1000)]
    append_events(paths, events)
    assert paths.history.read_bytes().count(b"\n") == 1 and read_events(paths) == events


@pytest.mark.parametrize("rest", [b"", b"\0" * 100, "→".encode()[:1]])
def test_a_torn_line_costs_only_itself(paths, rest):
    append_events(paths, [edit(1), edit(2)])
    paths.history.write_bytes(paths.history.read_bytes()[:-9] + rest)
    assert read_events(paths) == [edit(1)]
    append_events(paths, [edit(3)])
    assert read_events(paths) == [edit(1), edit(3)]


@pytest.mark.parametrize("last", [1, 3000, 9000])
def test_the_newest_events_are_read_from_the_end_of_the_file(paths, last):
    events = [edit(idx) for idx in range(5000)]
    append_events(paths, events)
    found = read_events(paths, last)
    assert found[-last:] == events[-last:] and (last > 1 or len(found) < 1000)


def test_the_journal_has_the_readers_of_the_state(paths):
    for idx, mode in enumerate((0o600, 0o640, 0o600)):
        paths.state.chmod(mode)
        append_events(paths, [edit(idx)])
        assert paths.history.stat().st_mode & 0o777 == mode
    assert len(read_events(paths)) == 3


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_new_owner_continues_the_journal_in_a_file_of_their_own(paths):
    append_events(paths, [edit(1)])
    os.chown(paths.history, 12345, -1)
    append_events(paths, [edit(2)])
    assert paths.history.stat().st_uid == 0 and read_events(paths) == [edit(1), edit(2)]
