import pytest

from orchestrator.sheet import write_back


@pytest.fixture
def saved(tmp_path):
    """Saves text or bytes as a sheet, exactly."""

    def save(content, name="runs.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save


@pytest.fixture
def backup(tmp_path):
    return tmp_path / ".sweep" / "backup"


@pytest.fixture
def edit(backup):
    """Writes fixed edits back."""
    return lambda path, edits: write_back(path, lambda sheet: edits, backup)
