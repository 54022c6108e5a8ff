import os

import pytest

from orchestrator.model.attempt import Attempt
from orchestrator.store.attempts import NOBODY, AttemptFiles
from orchestrator.store.files import read_file
from orchestrator.store.paths import Paths


@pytest.fixture
def files(tmp_path):
    return AttemptFiles(Paths(tmp_path), "idx_0-run1")


@pytest.mark.parametrize("numbers", [[], [1], [1, 2, 3], [3]])
@pytest.mark.parametrize("start", [1, 2, 4])
def test_a_cheap_read_finds_what_listing_the_folder_finds(files, numbers, start):
    for number in numbers:
        files.claim(Attempt(number, "token", "1_1", 0.0, 0.0, ("node",), 0))
    assert [each.number for each in files.read_cheaply(start)] == [n for n in numbers if n >= start]


def test_an_attempt_is_quiet_only_while_its_own_flag_is_there(files):
    files.claim(Attempt(1, "token", "1_1", 0.0, 0.0))
    assert not files.directions(1).is_quiet
    files.flag_as_quiet(1)
    assert (files.directions(1).is_quiet, files.directions(2).is_quiet) == (True, False)
    assert files.last_number() == 1


@pytest.mark.parametrize("size", [0, 1, 2**16 - 1, 2**16, 2**17 + 1])
def test_a_file_of_any_size_is_read_whole(tmp_path, size):
    (tmp_path / "file").write_bytes(content := os.urandom(size))
    assert read_file(tmp_path / "file") == content


def test_a_token_is_synced_to_the_disk_and_a_cancel_marker_is_not(files, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    files.permit("token")
    assert (len(synced), files.permits("token")) == (1, True)
    files.permit(NOBODY)
    assert (len(synced), files.permits("token")) == (1, False)


def test_a_cancel_marker_that_a_power_cut_emptied_permits_no_job(files):
    files.permit(NOBODY)
    (files.folder / "permit").write_bytes(b"")
    assert not files.permits("token")
