import json
import os
import subprocess

import pytest

from orchestrator.model.errors import InputError
from orchestrator.render import snapshot as code_files
from orchestrator.render.snapshot import CodeFinder, git_commit, ignored_folders

CONFIG = "snapshot = true\ncommand = '{{ python }} train.py'\nlocal.jobs = 1\n"


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "all")
    return git(folder, "rev-parse", "HEAD")


def copies(project):
    return sorted((project.folder / ".sweep/s/snapshots").iterdir())


def code_in(folder, left_out=frozenset(), globs=()):
    found = CodeFinder(folder, left_out, globs).find()
    return {str(path.relative_to(folder)) for path in found}


def test_a_queued_row_runs_the_code_as_it_was_submitted_and_sees_live_data(local):
    trainer = """import os, time, lib.model
while not os.path.exists("data/go"): time.sleep(0.1)
print("said", lib.model.NAME, open("conf/a.yaml").read(), open("data/words.txt").read())
"""
    files = {"train.py": trainer, "lib/model.py": "NAME = 'old'", "conf/a.yaml": "old"}
    lay_out(local.folder, files | {"data/words.txt": "old"})
    local.write("n\n0\n1\n", CONFIG)
    local.submit()
    edits = {"train.py": "half(", "lib/model.py": "NAME =", "conf/a.yaml": "new"}
    lay_out(local.folder, edits | {"data/words.txt": "new", "data/go": ""})
    local.wait_for(1, status="done")
    assert "said old old new" in local.log(1)


def test_retry_freezes_anew_and_equal_code_is_kept_once(local):
    lay_out(local.folder, {"train.py": "raise SystemExit(1)"})
    local.write("n\n0\n1\n", CONFIG)
    local.submit("--rows", 0, "--wait", code=1)
    local.write(local.sheet.read_text(), CONFIG + "# An edit to the config.")
    local.submit("--rows", 1, "--wait", code=1)
    assert len(copies(local)) == 1
    lay_out(local.folder, {"train.py": ""})
    local.sweep("retry", 0)
    local.wait_for(status="done")
    assert len(copies(local)) == 2


def test_a_sweep_in_a_subfolder_freezes_its_repository_and_reaches_data_beside_it(local):
    project = local.folder / "project"
    lay_out(local.folder, {"corpus/words.txt": "words", "project/pyproject.toml": ""})
    trainer = "import model; print(model.__file__, open('../../corpus/words.txt').read())"
    config = 'backend = "local"\n' + CONFIG.replace("train.py", "../train.py")
    lay_out(project, {"train.py": trainer, "src/model.py": ""})
    lay_out(project, {"sweeps/s.csv": "n\n0\n", "sweeps/s.toml": config})
    commit_all(project)
    local.sweep("submit", "s.csv", "--wait", cwd=project / "sweeps")
    [copy] = (project / "sweeps/.sweep/s/snapshots").iterdir()
    log = (project / "sweeps/logs/s/idx_0-latest").read_text()
    assert f"{copy}/{local.folder.name}/project/src/model.py words" in log


def test_looking_writes_nothing(local):
    lay_out(local.folder, {"train.py": ""})
    local.write("n\n0\n", CONFIG)
    before = sorted(local.folder.rglob("*"))
    local.submit("--dry-run")
    assert "/snapshots/" in local.sweep("show", 0, "--script", "--sheet", "s.csv").stdout
    assert sorted(local.folder.rglob("*")) == before


def test_only_code_is_copied(tmp_path):
    code = ["train.py", "ds.json", "conf/data/c4.yaml", "lib/data/load.py", "lib/logs/__init__.py"]
    rest = ["data/a.json", "a.bin", "s.csv", "logs/a.py", "wandb/run/a.yaml", ".git/hook.sh"]
    rest += ["env/pyvenv.cfg", "env/a.py", "conda/conda-meta/a", "conda/a.py", "old/a.py"]
    rest += ["model/config.json", "model/a.safetensors", "lib/__pycache__/a.py", "mine/a.py"]
    lay_out(tmp_path, dict.fromkeys([*code, *rest, "launch"], "") | {"vocab.json": "x" * 200_000})
    (tmp_path / "launch").chmod(0o755)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.py").symlink_to("nowhere")
    assert code_in(tmp_path, {tmp_path / "mine"}, ["ol*"]) == {*code, "launch"}


def test_a_folder_that_git_ignores_is_left_out_unless_it_is_a_clone(tmp_path):
    lay_out(
        tmp_path, {".gitignore": "out/\nclone/\n", "a.py": "", "out/b.py": "", "clone/c.py": ""}
    )
    commit_all(tmp_path / "clone")
    commit_all(tmp_path)
    assert code_in(tmp_path, ignored_folders(tmp_path)) == {"a.py", "clone/c.py"}


def test_a_crowded_folder_of_data_does_not_count_against_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(code_files, "CROWDED", 10)
    monkeypatch.setattr(code_files, "MOST_NAMES", 15)
    lay_out(tmp_path, {"a.py": ""} | {f"shards/{n}.json": "" for n in range(20)})
    assert code_in(tmp_path) == {"a.py"}
    lay_out(tmp_path, {f"vendor/{n}.py": "" for n in range(20)})
    with pytest.raises(InputError, match="more than 15 files, mostly in vendor"):
        code_in(tmp_path)


def test_too_much_code_is_refused_with_a_cure_that_works(local):
    lay_out(local.folder, {"train.py": "", "vendor/huge.py": ""})
    os.truncate(local.folder / "vendor/huge.py", 10**11)
    local.write("n\n0\n", CONFIG)
    cure = 'snapshot_exclude = ["vendor"]'
    said = local.submit(code=2).stderr
    assert "more than 50 MB" in said
    assert cure in said
    local.write("n\n0\n", CONFIG + cure)
    local.submit("--wait")


def test_the_commit_is_recorded_without_a_snapshot(local):
    local.write("n\n0\n", "command = 'true'")
    head = commit_all(local.folder)
    local.submit("--wait")
    assert json.loads(local.sweep("show", 0, "--json").stdout)["commit"] == head


def test_edited_code_is_dirty_but_a_sheet_with_results_is_not(tmp_path):
    sheet = tmp_path / "s.csv"
    lay_out(tmp_path, {"s.csv": "", "train.py": ""})
    assert git_commit(tmp_path, sheet) is None
    head = commit_all(tmp_path)
    sheet.write_text("results")
    assert git_commit(tmp_path, sheet) == head
    lay_out(tmp_path, {"train.py": "edited"})
    assert git_commit(tmp_path, sheet) == f"{head}-dirty"
