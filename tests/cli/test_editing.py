"""The sheet is the user's, also in the middle of a sweep."""

import json
import shutil
from pathlib import Path

import openpyxl

from tests.project import STAND_IN, until

CONFIG = f"""command = '{STAND_IN} --loss {{{{ lr }}}} --hold-at 1 --times {{{{ times }}}}'
tuning = ["micro"]
[values]
times = "{{{{ 64 // micro }}}}"
[local]
jobs = 4
"""
SHEET = "lr,micro,time,notes\n3.00E-04,8,1:00:00,\n0.5,8,1:00:00,\n2,8,1:00:00,\n"


def edit(project, old, new):
    """As a spreadsheet program saves: the new file takes the old one's place."""
    draft = project.folder / "draft"
    draft.write_text(project.sheet.read_text().replace(old, new, 1))
    draft.replace(project.sheet)


def finished(project):
    (project.folder / "go").touch()
    project.write(SHEET, CONFIG)
    project.submit("--wait")
    until(lambda: not project.processes())


def test_yesterdays_copy_resorted_and_reformatted_gets_its_results_and_nothing_runs_twice(local):
    local.write(SHEET, CONFIG)
    local.submit()
    local.wait_for(2, step=1)
    local.write("Notes,Micro,LR,idx\nkeep me,8.0,2.0,0\nhalf-typed,,,\n,8,0.0003,\n")
    assert "row 1: removed from the sheet" in local.sweep("status").stdout
    (local.folder / "go").touch()
    until(lambda: not local.processes())
    assert [(c["Notes"], c["LR"], c["idx"], c["status"], c["val_loss"]) for c in local.cells()] == [
        ("keep me", "2.0", "2", "done", "2.0"),
        ("half-typed", "", "", "new", ""),
        ("", "0.0003", "0", "done", "0.0003"),
    ]
    assert (local.row(1)["status"], local.row(1)["removed"]) == ("done", True)
    assert [len(local.starts(idx)) for idx in range(3)] == [1, 1, 1]


def test_a_new_learning_rate_is_stale_until_asked_for_and_undoing_it_brings_the_results_back(local):
    finished(local)
    edit(local, "0.5,", "0.7,")
    said = local.submit().stdout
    assert "row 1: lr 0.5 → 0.7" in said
    assert "nothing to start" in said
    assert (local.cells()[1]["status"], local.cells()[1]["val_loss"]) == ("stale", "")
    local.submit("--stale", "--wait")
    assert (local.cells()[1]["val_loss"], len(local.starts(1, run=2))) == ("0.7", 1)
    edit(local, "0.7,", "0.5,")
    local.sweep("results")
    assert local.cells()[1]["val_loss"] == "0.5"


def test_a_stale_row_starts_only_once_its_old_job_has_ended(local):
    local.write("lr,micro\n1,8\n", CONFIG)
    local.submit()
    local.wait_for(step=1)
    edit(local, "\n1,", "\n3,")
    assert "the row's earlier job has not ended" in local.submit("--stale").stdout
    assert local.starts(run=2) == []
    (local.folder / "go").touch()
    local.wait_for(status="done", val_loss=3)


def test_a_new_time_limit_note_or_tuning_value_carries_the_checkpoint_on(local):
    local.write(SHEET, CONFIG)
    local.submit("--rows", "0")
    folder = local.wait_for(step=1)["run_dir"]
    local.sweep("cancel", "0")
    until(lambda: not local.processes())
    edit(local, "8,1:00:00,", "4,2:00:00,slow")
    [change] = json.loads(local.submit("--rows", "0", "--json").stdout)["changed"]
    assert (change["cells"]["micro"], change["effect"]) == (["8", "4"], "on_retry")
    local.sweep("retry", "0")
    assert local.wait_for(status="done")["run_dir"] == folder
    assert local.history()[1]["first_step"] == 2
    assert "--times 16" in local.sweep("show", "0", "--script").stdout


def test_adding_a_name_to_tuning_makes_no_row_stale(local):
    finished(local)
    (local.folder / "s.toml").write_text(CONFIG.replace('["micro"]', '["micro", "lr"]'))
    assert not any(row["stale"] for row in local.rows())


def test_retry_asks_before_it_resumes_a_changed_run(local):
    local.write("lr\n1\n", f"command = '{STAND_IN} --quit-after 1 --loss {{{{ lr }}}}; false'")
    local.submit("--wait", code=1)
    (local.folder / "s.toml").write_text(f"command = '{STAND_IN} --loss {{{{ lr }}}}'")
    edit(local, "\n1,", "\n4,")
    asked = local.sweep("retry", "0", code=2).stderr
    assert "lr 1 → 4" in asked
    assert "--quit-after 1" in asked
    local.sweep("retry", "0", "--resume")
    assert local.wait_for(status="done", stale=False)["attempts"] == 2
    assert "Left row 0: done" in local.sweep("retry", "0").stdout
    local.sweep("retry", "0", "--fresh")
    assert local.wait_for(status="done", attempts=1)["run_dir"].endswith("run2")


def test_results_go_beside_the_users_own_columns_and_into_empty_ones(local):
    local.write(
        "status,Val Loss,step\nmine,,\n", f"command = '{STAND_IN} {{{{ step | default(1) }}}}'"
    )
    local.submit("--wait")
    [line] = local.cells()
    assert (line["status"], line["sweep_status"], line["Val Loss"]) == ("mine", "done", "2.0")
    assert (line["step"], line["sweep_step"]) == ("", "3")


def test_a_locked_or_missing_sheet_or_a_broken_config_only_delays_the_results(local):
    local.write(SHEET, CONFIG)
    local.submit()
    lock = local.folder / ".~lock.s.csv#"
    lock.touch()
    (local.folder / "s.toml").write_text("command = ")
    (local.folder / "go").touch()
    local.wait_for(2, status="done")
    assert "s.toml is not valid TOML" in local.sweep("status").stdout
    (local.folder / "s.toml").write_text(CONFIG)
    local.sheet.rename(local.folder / "away")
    assert local.row(2)["status"] == "done"
    (local.folder / "away").rename(local.sheet)
    assert local.cells()[2]["status"] != "done"
    lock.unlink()
    assert {line["status"] for line in local.wait_for_sheet()} == {"done"}


def test_a_renamed_sheet_is_refused_until_the_user_says_what_it_is(local):
    finished(local)
    for name in ("renamed", "copy"):
        (local.folder / f"{name}.csv").write_bytes(local.sheet.read_bytes())
        (local.folder / f"{name}.toml").write_text(CONFIG)
    assert "--continues" in local.sweep("submit", "renamed.csv", code=2).stderr
    (local.folder / "trimmed.csv").write_text(local.sheet.read_text().replace("attempts", "mine"))
    assert "--continues" in local.sweep("submit", "trimmed.csv", code=2).stderr
    assert "nothing to start" in local.sweep("submit", "renamed.csv", "--continues", "s.csv").stdout
    assert "belongs to" in local.submit(code=2).stderr
    assert "submitted 3 rows" in local.sweep("submit", "copy.csv", "--new", "--wait").stdout
    assert (local.folder / "copy.csv").read_text() == local.sheet.read_text()


def test_a_workbook_runs_and_gets_its_results(local):
    book = openpyxl.Workbook()
    for line in (["My study"], [], ["LR", "Micro"], [0.25, 8]):
        book.active.append(line)
    book.save(local.folder / "s.xlsx")
    (local.folder / "s.toml").write_text(CONFIG)
    (local.folder / "go").touch()
    local.sweep("submit", "s.xlsx", "--wait")
    *_, header, line = openpyxl.load_workbook(local.folder / "s.xlsx").active.values
    assert dict(zip(header, line, strict=True))["val_loss"] == 0.25


def test_a_row_that_has_not_started_gets_the_mended_command_and_a_live_one_is_named(slurm):
    slurm.trains(2, "--hold-at 1 --loss 1", "[slurm]\nmax_queued = 1")
    slurm.submit()
    slurm.trains(2, "--hold-at 1 --loss 5", "[slurm]\nmax_queued = 1")
    changed = json.loads(slurm.submit("--json").stdout)["changed"]
    assert [each["idx"] for each in changed if each["effect"] == "stale"] == [0]
    (slurm.folder / "go").touch()
    assert slurm.wait_for(1, status="done")["val_loss"] == 5
    assert [(row["stale"], row["val_loss"]) for row in slurm.rows()] == [(True, 1), (False, 5)]


def test_waiting_and_queued_rows_take_new_sbatch_options(slurm):
    slurm.trains(2, "--hold-at 1", "[slurm]\nmax_queued = 1")
    slurm.submit()
    slurm.trains(2, "--hold-at 1", "[slurm]\nmax_queued = 1\noptions = ['--nice=5']")
    assert json.loads(slurm.submit("--json").stdout)["renewed"] == [0, 1]
    assert json.loads(slurm.sweep("show", 1, "--json").stdout)["options"] == ["--nice=5"]


def test_earlier_failures_do_not_pause_rows_that_are_submitted_after_the_mend(local):
    local.write("n\n" + "1\n" * 9, "command = 'trian'\n[local]\njobs = 1")
    local.submit("--rows", "0-4", "--wait", code=1)
    (local.folder / "s.toml").write_text("command = 'true'\n[local]\njobs = 1")
    local.submit("--rows", "5-8", "--wait")
    assert [row["status"] for row in local.rows()] == ["failed"] * 5 + ["done"] * 4


def test_a_copied_folder_is_another_sweep_or_is_refused(local, tmp_path_factory):
    def copy():
        until(lambda: not local.processes())
        return shutil.copytree(local.folder, tmp_path_factory.mktemp("copy") / "s", symlinks=True)

    def sweep_id(folder):
        return json.loads((folder / ".sweep/s/state.json").read_text())["id"]

    finished(local)
    local.sweep("submit", "s.csv", cwd=(separate := copy()))
    assert sweep_id(separate) != sweep_id(local.folder)
    (local.folder / "s.toml").write_text(
        f"run_root = '{tmp_path_factory.mktemp('runs')}'\n{CONFIG}"
    )
    local.sweep("retry", "0", "--fresh")
    assert "This is a copy" in local.sweep("submit", "s.csv", cwd=copy(), code=2).stderr


def test_a_row_edited_in_a_copy_without_idx_is_stale_and_does_not_start_beside_its_job(local):
    local.write(SHEET, CONFIG)
    local.submit()
    local.write(SHEET.replace("0.5,", "0.7,"))
    report = json.loads(local.submit("--json").stdout)
    assert (report["started"], report["removed"], report["changed"][0]["idx"]) == ([], [], 1)


def test_rows_that_waited_through_a_move_run_in_the_new_folder(local, tmp_path_factory):
    local.env["CUDA_VISIBLE_DEVICES"] = "GPU-moved"
    command = "command = 'touch {{ run_dir }}/trained'\n"
    local.write("gpus,time\n1,1h\n", f"{command}budget_gpu_hours = 0")
    local.submit()
    until(lambda: not local.processes())
    moved = Path(shutil.move(local.folder, tmp_path_factory.mktemp("elsewhere")))
    (moved / "s.toml").write_text(command)
    local.sweep("submit", "s.csv", "--wait", cwd=moved)
    assert (moved / "runs/s/idx_0-run1/trained").exists()
    assert not local.folder.exists()


def test_a_sweep_that_was_moved_with_jobs_can_be_cancelled_and_retried(slurm, tmp_path_factory):
    slurm.trains(1, config="[slurm]\noptions = ['--hold']")
    slurm.submit()
    slurm.folder = Path(shutil.move(slurm.folder, tmp_path_factory.mktemp("elsewhere")))
    assert "Move it back, or run `sweep cancel all`" in slurm.submit(code=2).stderr
    slurm.sweep("cancel", "all")
    (slurm.folder / "s.toml").write_text(f"command = '{STAND_IN} --n {{{{ n }}}}'")
    slurm.sweep("retry", "all")
    slurm.wait_for(status="done")


def test_keep_carries_finished_rows_over_a_renamed_column(local):
    finished(local)
    edit(local, "lr,", "rate,")
    (local.folder / "s.toml").write_text(CONFIG.replace("{{ lr }}", "{{ rate }}"))
    assert "nothing to start (3 stale)" in local.submit().stdout
    assert "nothing to start (3 done)" in local.submit("--keep").stdout
    assert [line["val_loss"] for line in local.cells()] == ["0.0003", "0.5", "2.0"]
    assert not any(row["stale"] for row in local.rows())


def test_an_upload_that_stalls_in_mid_line_is_left_to_finish(local):
    finished(local)
    with local.sheet.open("w") as upload:
        upload.write(SHEET[:46])
        upload.flush()
        assert "may be half-saved" in local.sweep("results").stderr
        upload.write(SHEET[46:])
    local.sweep("results")
    assert [line["val_loss"] for line in local.cells()] == ["0.0003", "0.5", "2.0"]


def test_a_kept_edit_of_the_gpus_reaches_the_next_attempt(local, tmp_path):
    local.env["CUDA_VISIBLE_DEVICES"] = f"{tmp_path.name}0,{tmp_path.name}1"
    command = f"echo $SWEEP_GPUS_PER_NODE >>seen; {STAND_IN} --hold-at 1 --quit-after 2"
    local.write("gpus\n1\n", f"command = '{command}'")
    local.submit()
    local.wait_for(step=1)
    edit(local, "\n1,", "\n2,")
    [change] = json.loads(local.submit("--keep", "--json").stdout)["changed"]
    assert change["effect"] == "kept"
    (tmp_path / "go").touch()
    local.wait_for(status="done", stale=False)
    assert (tmp_path / "seen").read_text().split() == ["1", "2"]
