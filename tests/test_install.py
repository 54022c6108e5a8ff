"""The package as a user gets it: installed, and away from the checkout."""

import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("orchestrator", "templates"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = "git -c user.name=test -c user.email=test@example.org"
    subprocess.run(
        f"git init -q && git add . && {git} commit -qm all", shell=True, cwd=folder, check=True
    )
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    build = [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run(build, cwd=repository, check=True, capture_output=True)
    return next(repository.glob("dist/*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_sweep_runs_a_sheet_and_has_its_templates(
    local, tmp_path_factory, repository, wheel, source
):
    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The dependencies are borrowed. A folder named in a .pth file brings no editable install along.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    wanted = wheel if source == "wheel" else f"git+file://{repository}"
    subprocess.run(
        [*PIP, "--python", venv, "install", "--ignore-installed", *OFFLINE, wanted], check=True
    )

    def sweep(*arguments):
        return subprocess.check_output(
            [venv / "bin/sweep", *arguments], cwd=local.folder, text=True
        )

    local.write("lr\n0.5\n", "command = '{{ python }} -c \"import orchestrator as o; print(o)\"'")
    sweep("submit", "s.csv", "--wait")
    assert str(venv) in sweep("tail", "0")
    (local.folder / "other.csv").write_text(
        "num_layers,hidden_size,num_heads,train_iters\n2,64,2,9\n"
    )
    sweep("init", "other.csv", "--template", "torchrun")
    assert "torch" in sweep("show", "0", "--script", "--sheet", "other.csv")


def test_the_base_install_has_no_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [metadata] = (
            archive.read(n).decode() for n in archive.namelist() if n.endswith("METADATA")
        )
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert all("extra ==" in line for line in required if "torch" in line or "accelerate" in line)
    assert any("torch" in line for line in required)
