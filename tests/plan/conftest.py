import pytest

from orchestrator.backends.local.backend import LocalBackend


@pytest.fixture
def no_keeper(monkeypatch):
    """Submitted rows stay queued."""
    monkeypatch.setattr(LocalBackend, "start_keeper", lambda *_: "0")
