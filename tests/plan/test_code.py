import json
import os
import subprocess

import pytest

from orchestrator.model.errors import InputError
from orchestrator.plan import code_files
from orchestrator.plan.code_files import CodeFinder
from orchestrator.store.git import described_head, ignored_folders
from tests.project import until

CONFIG = "command = '{{ python }} train.py {{ n }}'\nlocal.jobs = 1\n"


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


def hold(project, config=CONFIG, rows=2):
    """Row 0 is done, and the others are submitted but wait for `go`."""
    project.write("n\n" + "".join(f"{n}\n" for n in range(rows)), config)
    project.submit("--rows", 0, "--wait")
    project.sweep("pause")
    project.submit()


def go(project):
    project.sweep("resume")
    project.submit("--wait")


def codes(project):
    return [row["code"] for row in project.rows()]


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
    config = 'backend = "local"\nsnapshot = true\n' + CONFIG.replace("train.py", "../train.py")
    lay_out(project, {"train.py": trainer, "src/model.py": ""})
    lay_out(project, {"sweeps/s.csv": "n\n0\n", "sweeps/s.toml": config})
    commit_all(project)
    local.sweep("submit", "s.csv", "--wait", cwd=project / "sweeps")
    copy = project / "sweeps/.sweep/s/copies/idx_0-run1/tree"
    log = (project / "sweeps/logs/s/idx_0-latest").read_text()
    assert f"{copy}/{local.folder.name}/project/src/model.py words" in log


def test_looking_writes_nothing(local):
    lay_out(local.folder, {"train.py": ""})
    local.write("n\n0\n", CONFIG)
    before = sorted(local.folder.rglob("*"))
    local.submit("--dry-run")
    assert "train.py 0" in local.sweep("show", 0, "--script", "--sheet", "s.csv").stdout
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


def test_too_much_code_gets_one_line_with_a_cure_that_works(local):
    lay_out(local.folder, {"train.py": "", "vendor/huge.py": ""})
    os.truncate(local.folder / "vendor/huge.py", 10**11)
    cure = 'snapshot_exclude = ["vendor"]'
    local.write("n\n0\n1\n", "snapshot = true\n" + CONFIG)
    assert cure in " ".join(local.submit(code=2).stderr.split())
    local.write("n\n0\n1\n", CONFIG)
    said = " ".join(local.submit("--rows", 0, "--wait").stderr.split())
    assert "more than 50 MB" in said and cure in said
    local.write(local.sheet.read_text(), CONFIG + cure)
    assert "frozen" not in local.submit("--wait").stderr
    assert [bool(code) for code in codes(local)] == [False, True]


def test_code_is_the_commit_with_a_digest_if_files_differ(local):
    lay_out(local.folder, {"train.py": "import sys; open(f'{sys.argv[1]}.json', 'w')"})
    head = commit_all(local.folder)
    local.write("n\n0\n1\n2\n", CONFIG)
    local.submit("--rows", 0, "--wait")
    local.submit("--rows", 1, "--wait")  # What row 0 wrote is not code.
    lay_out(local.folder, {"train.py": "# edited"})
    local.submit("--wait")
    *same, edited = codes(local)
    assert same == [head, head] and edited.startswith(f"{head}+")
    assert json.loads(local.sweep("show", 2, "--json").stdout)["commit"] == f"{head}-dirty"
    chosen = local.sweep("results", "--json", "--where", f"'{edited[-6:]}' in code").stdout
    assert [row["idx"] for row in json.loads(chosen)["rows"]] == [2]


def test_without_a_snapshot_a_run_records_the_commit_that_it_found(local):
    lay_out(local.folder, {"train.py": ""})
    first = commit_all(local.folder)
    hold(local, "snapshot = false\n" + CONFIG)
    lay_out(local.folder, {"train.py": "print('mended')"})
    git(local.folder, "commit", "-qm", "mend", "train.py")
    go(local)
    assert codes(local) == [first, git(local.folder, "rev-parse", "HEAD")]
    assert "mended" in local.log(1)


def test_what_a_row_writes_in_its_copy_lands_in_the_working_folder(local):
    trainer = """import os, sys
n = sys.argv[1]
os.makedirs(f"new/{n}/deep"), os.makedirs("lib/cache", exist_ok=True)
for name in (f"new/{n}/deep/model", f"lib/cache/{n}", f"top{n}.txt", "old/log", "both.yaml"):
    open(name, "a").write(n)
open("draft", "w").write(n), os.replace("draft", "latest.txt")
os.symlink(f"new/{n}", f"link{n}")
"""
    lay_out(local.folder, {"train.py": trainer, "lib/a.py": "", "old/log": "", "both.yaml": ""})
    hold(local)
    lay_out(local.folder, {"train.py": "half(", "both.yaml": "mine"})
    go(local)
    names = "new/1/deep/model", "lib/cache/1", "top1.txt", "old/log", "latest.txt", "both.yaml"
    assert [(local.folder / name).read_text() for name in names] == [*"111", "01", "1", "mine"]
    assert (local.folder / "both.yaml.idx_1-run1").read_text() == "01"
    assert (local.folder / "link1/deep/model").exists()
    assert (local.folder / "train.py").read_text() == "half("
    assert not list((local.folder / ".sweep/s/copies").iterdir())


def test_the_outputs_of_a_killed_attempt_are_moved_out_too(local):
    trainer = """import os, sys, time
if sys.argv[1] == "1" and not os.path.exists("saved"):
    open("saved", "w").write("half")
    print("asleep"), time.sleep(100)
"""
    lay_out(local.folder, {"train.py": trainer})
    hold(local)
    lay_out(local.folder, {"train.py": "half("})
    local.sweep("resume")
    until(lambda: "asleep" in local.log(1), 60)
    [runner] = (p for p in local.processes("runner") if "orchestrator.runner" in p.cmdline())
    runner.kill()
    assert local.wait_for(1, status="done")["attempts"] == 2
    assert (local.folder / "saved").read_text() == "half"


@pytest.mark.parametrize(
    "way", ["cd {0}; python train.py", "python {0}/train.py", "python -m train"]
)
def test_an_own_script_on_slurm_runs_the_frozen_code_however_it_names_it(slurm, way):
    script = f"""#!/bin/bash
#SBATCH --nodes=2
cd $SLURM_SUBMIT_DIR
{way.format(slurm.folder).replace("python", "srun python")} {{{{ n }}}}
"""
    lay_out(slurm.folder, {"train.py": "print('as submitted')", "job.sh": script})
    slurm.write("n\n0\n", "template = 'job.sh'\nslurm.options = ['--begin=now+4']")
    slurm.submit()
    lay_out(slurm.folder, {"train.py": "half("})
    slurm.wait_for(status="done")
    assert slurm.log().count("as submitted\n") == 2


def test_new_code_reaches_unfinished_rows_and_their_stages_and_a_run_lists_all_it_had(local):
    trainer = """import os, sys
mark = os.environ["SWEEP_RUN_DIR"] + "/half"
step = 2 if os.path.exists(mark) or sys.argv[1] != "1" else 1
open(mark, "w"), print('{"step": %d, "total_steps": 2, "loss": 2}' % step)
sys.exit(step == 1)
"""
    lay_out(local.folder, {"train.py": trainer, "score.sh": "echo old"})
    local.write("n\n0\n1\n2\n", CONFIG + "[after.score]\ncommand = 'bash score.sh'")
    local.submit("--rows", "0-1", "--wait", code=1)
    local.sweep("pause")
    local.submit()
    lay_out(local.folder, {"score.sh": "echo new"})
    local.sweep("retry", 1)
    assert "older code is held by 2 unfinished rows" in local.submit().stdout
    assert json.loads(local.submit("--new-code", "--json").stdout)["new_code"] == [1, 2]
    assert "older code" not in local.submit().stdout
    go(local)
    old, both, new = codes(local)
    assert both == f"{old},{new}" and old != new
    assert ["new\n" in local.log(idx) for idx in range(3)] == [False, True, True]


def test_times_and_paths_are_columns_and_the_sheet_gets_only_those_that_it_asks_for(local):
    trainer = "mkdir $1/step-00000000{5,7,9}; touch $1/step-00000000{5,7}/progress.json"
    lay_out(local.folder, {"train.sh": trainer})
    local.write("n,log,sweep_run_id\n0,mine,\n", "command = 'bash train.sh {{ run_dir }} {{ n }}'")
    local.submit("--wait")
    [row] = json.loads(local.sweep("results", "--json").stdout)["rows"]
    assert row["checkpoint"] == f"{row['run_dir']}/step-000000007"
    assert (row["log"], row["sweep_log"]) == ("mine", local.row()["log"])
    [line] = local.cells()
    assert line["sweep_run_id"] == local.row()["run_id"] and not {"code", "started"} & {*line}
    day = row["started"][:10]
    for where, rows in {f"ended >= '{day}T00:00'": 1, f"started < '{day}'": 0}.items():
        found = local.sweep("status", "--json", "--where", where).stdout
        assert len(json.loads(found)["rows"]) == rows
    assert "is no time" in local.sweep("status", "--where", "ended > 'March'", code=2).stderr


def test_a_snapshot_is_no_more_readable_than_what_is_in_it(local):
    lay_out(local.folder, {"train.py": "", "private/keys.yaml": ""})
    (local.folder / "private").chmod(0o700)
    local.write("n\n0\n", CONFIG)
    local.submit("--wait")
    assert [copy.stat().st_mode & 0o077 for copy in copies(local)] == [0]


def test_edited_code_is_dirty_but_a_sheet_with_results_is_not(tmp_path):
    sheet = tmp_path / "s.csv"
    lay_out(tmp_path, {"s.csv": "", "train.py": ""})
    assert described_head(tmp_path, "s") is None
    head = commit_all(tmp_path)
    sheet.write_text("results")
    assert described_head(tmp_path, "s") == head
    lay_out(tmp_path, {"train.py": "edited"})
    assert described_head(tmp_path, "s") == f"{head}-dirty"
