import json
import shutil

import pytest

from orchestrator import InputError, Sweep
from tests.project import STAND_IN, until
from tests.public_data import public


def test_a_second_submit_starts_nothing_from_anywhere_and_new_rows_start_alone(local, tmp_path):
    local.trains(3)
    local.submit("--wait")
    header, *lines = local.sheet.read_text().splitlines()
    local.sheet.write_text("\n".join([header, *reversed(lines)]) + "\n")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/link.csv").symlink_to(local.sheet)
    assert "nothing to start" in local.sweep("submit", "link.csv", cwd=tmp_path / "other").stdout
    local.sheet.write_text(local.sheet.read_text() + "7\n")
    assert "added    row 3" in local.submit("--wait").stdout
    assert [(line["n"], line["idx"]) for line in local.cells()] == list(
        zip("2107", "2103", strict=True)
    )
    assert [len(local.starts(idx)) for idx in range(4)] == [1, 1, 1, 1]


def test_a_failure_behind_a_pipe_fails_its_row_and_no_other(local):
    local.write("command\nfalse | cat\ntrue\n")
    local.submit("--wait", code=1)
    assert [(line["status"], line["reason"]) for line in local.cells()] == [
        ("failed", "error"),
        ("done", ""),
    ]


def test_cells_reach_the_program_as_text(local):
    command = 'printf %s {{ a }} >out-$SWEEP_IDX; printf %s "$A" >env-$SWEEP_IDX'
    config = f"command = '{command}'\n[env]\nA = '{{{{ a }}}}'"
    local.write('a\n$(touch x)\n"it\'s ""so"""\n"one\ntouch x"\n', config)
    local.submit("--wait")
    for idx, cell in enumerate(["$(touch x)", 'it\'s "so"', "one\ntouch x"]):
        assert [(local.folder / f"{name}-{idx}").read_text() for name in ("out", "env")] == [
            cell
        ] * 2
    assert not (local.folder / "x").exists()


def test_a_dry_run_changes_nothing_and_shows_the_script_that_will_run(local):
    local.write("n\n1\n", "command = 'echo {{ n }} {{ run_dir }}'")
    before = sorted(local.folder.rglob("*")), local.sheet.read_bytes()
    assert "would submit 1 row" in local.submit("--dry-run").stdout
    script = local.sweep("show", "0", "--script", "--sheet", "s.csv").stdout
    assert (sorted(local.folder.rglob("*")), local.sheet.read_bytes()) == before
    local.submit("--wait")
    assert local.sweep("show", "0", "--script").stdout == script


def test_only_the_chosen_rows_start_but_all_get_their_index(local):
    local.trains(4)
    local.submit("--rows", "1-2", "--where", "n != 2", "--wait")
    assert [(line["idx"], line["status"]) for line in local.cells()] == [
        ("0", "new"),
        ("1", "done"),
        ("2", "new"),
        ("3", "new"),
    ]
    assert "There is no row 9" in local.submit("--rows", "9", code=2).stderr


def test_local_jobs_get_gpus_of_their_own_and_wait_for_them(local, tmp_path):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(f"{tmp_path.name}{n}" for n in range(3))
    command = f"echo $CUDA_VISIBLE_DEVICES >gpus-$SWEEP_IDX; {STAND_IN} --hold-at 1"
    local.write("gpus\n2\n1\n1\n", f"command = '{command}'")
    local.submit()
    local.wait_for(0, step=1)
    local.wait_for(1, step=1)
    given = [(tmp_path / f"gpus-{idx}").read_text().strip().split(",") for idx in (0, 1)]
    assert (len(given[0]), len({*given[0], *given[1]})) == (2, 3)
    assert local.row(2)["status"] == "queued"
    (tmp_path / "go").touch()
    local.wait_for(2, status="done")


def test_local_rows_share_a_gpu_by_quarters_and_one_that_names_none_gets_one(local, tmp_path):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(f"{tmp_path.name}{n}" for n in range(2))
    command = f"echo $CUDA_VISIBLE_DEVICES >gpus-{{{{ n }}}}; {STAND_IN} --hold-at 1"
    lines = (f"{n},{gpus}\n" for n, gpus in enumerate(["", *[0.25] * 5]))
    local.write("n,gpus\n" + "".join(lines), f"command = '{command}'")
    local.submit()
    until(lambda: [row["step"] for row in local.rows()] == [1] * 5 + [None])
    alone, *shared = [(tmp_path / f"gpus-{idx}").read_text().strip() for idx in range(5)]
    assert (alone, shared) == (f"{tmp_path.name}0", [f"{tmp_path.name}1"] * 4)
    (tmp_path / "go").touch()
    local.wait_for(5, status="done")


def test_a_job_knows_who_and_where_it_is(local):
    local.write("command\nenv >env\n")
    local.submit("--wait")
    env = dict(line.partition("=")[::2] for line in (local.folder / "env").read_text().splitlines())
    names = ["IDX", "ATTEMPT", "NODES", "NODE_RANK", "GPUS_PER_NODE"]
    assert [env[f"SWEEP_{name}"] for name in names] == ["0", "1", "1", "0", "0"]
    assert (env["SWEEP_RUN_DIR"], env["MASTER_ADDR"]) == (local.row()["run_dir"], "127.0.0.1")


def test_two_sweeps_of_one_name_share_no_folder_and_cancel_does_not_guess(local):
    for folder in "ab":
        (local.folder / folder).mkdir()
        (local.folder / folder / "s.csv").write_text("command\ntrue\n")
        local.sweep("submit", f"{folder}/s.csv", "--backend", "local", "--wait")
    assert local.row()["run_dir"].endswith("runs/s-2/idx_0-run1")
    assert "several sweeps" in local.sweep("cancel", "0", code=2).stderr


def test_rows_are_grouped_by_cause_and_the_first_real_error_is_shown(local):
    oom, ecc = public("logs/titan_oom.log"), public("logs/excerpt_megds_ecc.log")
    local.write(
        f"command\ncat {oom}; exit 1\ncat {oom}; exit 1\ncat {ecc}; exit 1\n",
        "[retry]\nmax_stalls = 1",
    )
    local.submit("--wait", code=1)
    status = local.sweep("status").stdout
    assert "rows 0-1 failed: out_of_memory" in status
    assert "row 2 failed: gpu_fault" in status
    assert "CUDA out of memory" in local.sweep("show", "0").stdout


def test_a_diverged_run_is_flagged_or_if_asked_stopped(local):
    nan = "for i in $(seq 99); do echo '{\"step\": '$i', \"train_loss\": NaN}'; done; sleep 600"
    local.write("n\n1\n", f"command = '''{nan}'''\n[retry]\nstop_diverged = true")
    local.submit("--wait", code=1)
    assert local.row()["reason"] == "diverged"


def test_the_python_api_does_what_the_commands_do(local, monkeypatch):
    local.write("lr,seed\n1,0\n1,1\n2,0\n", f"command = '{STAND_IN} --loss {{{{ lr + seed }}}}'")
    monkeypatch.chdir(local.folder)
    sweep = Sweep("s.csv")
    assert sweep.submit().started == [0, 1, 2]
    assert [row.status for row in sweep.wait().rows] == ["done"] * 3
    assert sweep.results()[["idx", "lr", "val_loss"]].to_numpy().tolist() == [
        [0, 1, 1],
        [1, 1, 2],
        [2, 2, 2],
    ]
    assert sweep.results(by="lr")[["val_loss_mean", "count"]].to_numpy().tolist() == [
        [1.5, 2],
        [2, 1],
    ]
    assert sweep.curves(0)["step"].tolist() == [1, 2, 3]
    assert sweep.attempts()["step"].tolist() == [3, 3, 3]
    assert sweep.tail(0, 1) == "sweep: done\n"


def test_results_are_exported_aggregated_and_reparsed(local):
    local.write(
        "seed\n1\n3\n",
        "command = 'echo at 7 of 7 got {{ seed }}.5'\n[values]\nkind = \"{{ seed * 0 }}\"",
    )
    local.submit("--wait")
    assert local.cells()[0]["val_loss"] == ""
    with (local.folder / "s.toml").open("a") as config:
        config.write("\n[logs]\npatterns = ['at (?P<step>\\d+) of \\d+ got (?P<val_loss>\\S+)']")
    assert "3.5000" in local.sweep("results", "--reparse").stdout
    assert [line["val_loss"] for line in local.cells()] == ["1.5", "3.5"]
    [group] = json.loads(local.sweep("results", "--by", "kind", "--json").stdout)["rows"]
    assert (group["val_loss_mean"], group["val_loss_std"], group["count"]) == (
        2.5,
        pytest.approx(2**0.5),
        2,
    )
    local.sweep("results", "--curves", "-o", "curves.csv")
    assert (local.folder / "curves.csv").read_text().splitlines()[1:] == [
        "0,1,7,,1.5",
        "1,1,7,,3.5",
    ]
    assert "the sheet itself" in local.sweep("results", "-o", "s.csv", code=2).stderr


def test_results_gain_tflops_and_mfu_when_the_gpu_is_known(local, tmp_path):
    local.env["CUDA_VISIBLE_DEVICES"] = tmp_path.name
    local.shim("nvidia-smi", "echo 'GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-a)'")
    line = '{"step": 1, "params": 1e9, "tokens_per_second": 26000}'
    local.write("gpus\n1\n", f"command = '''sleep 2; echo '{line}' '''")
    local.submit("--wait")
    assert (local.cells()[0]["tflops_per_gpu"], local.cells()[0]["mfu"]) == ("156", "0.5")


def test_a_moved_folder_keeps_its_results(local, tmp_path_factory):
    local.trains(1)
    local.submit("--wait")
    until(lambda: not local.processes())
    moved = shutil.move(local.folder, tmp_path_factory.mktemp("elsewhere"))
    assert "sweep: done" in local.sweep("tail", "0", cwd=moved).stdout
    assert "nothing to start" in local.sweep("submit", "s.csv", cwd=moved).stdout


def test_an_export_never_replaces_a_sheet_and_a_config_is_not_taken_for_one(local):
    local.trains(1)
    assert json.loads(local.submit("--wait", "--json").stdout)["rows"][0]["status"] == "done"
    for name in ("two.csv", "two.toml"):
        (local.folder / name).write_text("mine")
    assert "sheet of a sweep" in local.sweep("results", "-o", "two.csv", code=2).stderr
    assert "is a config" in local.sweep("submit", "s.toml", code=2).stderr
    local.sheet.unlink()
    assert "2.0000" in local.sweep("results").stdout


def test_where_reaches_our_status_beside_the_users_own(local):
    local.write("command,status\ntrue,todo\nfalse,todo\n")
    local.submit("--wait", code=1)
    assert "retrying row 1" in local.sweep("retry", "--where", "sweep_status == 'failed'").stdout


def test_a_submit_that_starts_nothing_leaves_a_sweep_on_its_backend(slurm):
    slurm.write("command\ntrue\n")
    slurm.submit("--backend", "local", "--wait")
    until(lambda: not slurm.processes())
    slurm.submit()
    assert "(local)" in slurm.sweep("status").stdout


def test_a_sheet_and_a_folder_may_have_any_name(slurm):
    folder = slurm.folder / "my 10%a études"
    folder.mkdir()
    (folder / "top 10%accuracy.v2.csv").write_text("command\ntouch {{ run_dir }}/ran\n")
    slurm.sweep("submit", "top 10%accuracy.v2.csv", "--wait", cwd=folder)
    assert (folder / "runs/top 10%accuracy.v2/idx_0-run1/ran").exists()
    assert "sweep: done" in slurm.sweep("tail", "0", cwd=folder).stdout


def test_a_verdict_from_a_wrong_pattern_is_taken_back_with_the_pattern(local):
    command = "command = 'echo batch 5 of 10'\n"
    local.write("n\n1\n", command)
    local.submit("--wait")
    pattern = r"logs.patterns = ['batch (?P<step>\d+) of (?P<total_steps>\d+)']"
    for config, status in [(command + pattern, "failed"), (command, "done")]:
        (local.folder / "s.toml").write_text(config)
        local.sweep("results", "--reparse")
        assert local.cells()[0]["status"] == status


def test_the_api_takes_pandas_numbers_gives_numeric_columns_and_refuses_a_typo(local, monkeypatch):
    monkeypatch.chdir(local.folder)
    local.write("compute\n3e19\n", "command = 'true'")
    sweep = Sweep("s.csv")
    with pytest.raises(InputError, match="Did you mean 'slurm'"):
        sweep.submit(backend="Slurm")
    frame = sweep.results()
    assert frame["compute"].dtype == float
    assert sweep.show(frame["idx"][0]).row.idx == 0
    assert repr(sweep.status()) == "<Overview of s: 1 new>"
