import pytest

from orchestrator.backends.local.scheduler import LocalScheduler


@pytest.fixture
def no_keeper(monkeypatch):
    """Submitted rows stay queued."""
    monkeypatch.setattr(LocalScheduler, "start_keeper", lambda *_: "0")
