import pytest

from orchestrator import Sweep


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Writes `s.csv` and its config, for the local backend."""
    monkeypatch.chdir(tmp_path)

    def make(sheet, config):
        (tmp_path / "s.csv").write_text(sheet)
        (tmp_path / "s.toml").write_text(config)
        return Sweep("s.csv")

    (tmp_path / "sweep.toml").write_text('backend = "local"')
    return make
