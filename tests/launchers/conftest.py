import pytest

from orchestrator import Sweep
from tests.launchers.rendering import FILES


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    """Renders row 0 of a sheet, for a cluster of 8-GPU nodes that is not there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "/nonexistent")
    (tmp_path / "sweep.toml").write_text('backend = "slurm"\n[slurm]\ngpus_per_node = 8\n')
    for name in FILES:
        (tmp_path / name).touch()

    def render(config, sheet="n\n1\n", idx=0):
        (tmp_path / "s.csv").write_text(sheet)
        if config is not None:
            (tmp_path / "s.toml").write_text(config)
        return Sweep(tmp_path / "s.csv").script(idx)

    return render
