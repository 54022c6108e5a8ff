"""Stages that follow a row, through the real command."""

import json

import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from tests.project import on_every_backend, until

STAGES = """
[after.convert]
command = "cp {{ run_dir }}/step {{ stage_dir }}/model"

[after.eval]
needs = "convert"
where = "n < 2"
command = '''test ! -e broken
steps=$(cat {{ stages.convert.dir }}/model)
echo '{"acc": 0.{{ n + 1 }}, "steps": '$steps'}' >{{ stage_dir }}/r.json'''
results = "*.json"
"""


def edit(project, old, new):
    config = project.folder / "s.toml"
    config.write_text(config.read_text().replace(old, new))


def stages(project, field, idx=0):
    return [stage[field] for stage in project.row(idx)["stages"].values()]


@on_every_backend
def test_stages_follow_their_rows_unattended_and_their_scores_become_columns(backend, request):
    project = request.getfixturevalue(backend)
    project.trains(3, config=f"slurm.max_queued = 4\n{STAGES}")
    assert "the stage eval for rows 0-1" in project.submit().stdout.replace("0, 1", "0-1")
    until(lambda: [c["eval_status"] for c in project.cells()] == ["done", "done", ""])
    assert [(c["eval_acc"], c["eval_steps"]) for c in project.cells()][:2] == [
        ("0.1", "3"),
        ("0.2", "3"),
    ]
    scored = project.row(1)["stages"]["eval"]
    assert (scored["attempts"], scored["metrics"]["acc"], scored["reason"]) == (1, 0.2, None)
    assert scored["job_id"] != project.row(1)["job_id"]
    assert list(Sweep(project.sheet).results(where="eval_acc > 0.15").idx) == [1]
    assert "stage eval, attempt 1" in project.sweep("tail", 1, "--stage", "eval").stdout
    assert "eval done" in project.sweep("status").stdout


def test_a_failed_stage_fails_only_itself_and_is_retried_alone(local):
    local.trains(7, config=STAGES.replace("n < 2", "n < 9"))
    (local.folder / "broken").touch()
    local.submit("--wait", code=1)
    assert {(c["status"], c["eval_status"]) for c in local.cells()} == {("done", "failed")}
    assert "failed in eval" in local.sweep("status").stdout
    (local.folder / "broken").unlink()
    local.sweep("retry", "--stage", "eval", "--status", "failed")
    local.submit("--wait")
    assert (len(local.starts()), stages(local, "attempts")) == (1, [1, 2])


def test_a_stage_that_leaves_none_of_its_results_has_failed(local):
    local.trains(
        config='[after.eval]\ncommand = "echo {} >{{ stage_dir }}/r.json"\nresults = "*.json"'
    )
    local.submit("--wait", code=1)
    assert "left no numbers in *.json" in local.sweep("show", 0, "--stage", "eval").stdout


def test_a_stages_bars_and_losses_are_scores_and_no_training(local):
    lines = [" 50%|##  | 5/10 [00:01<00:01, 5it/s]", '{"step": 1, "total_steps": 9, "loss": 1.5}']
    (local.folder / "said").write_text("\n".join(lines) + "\n")
    local.trains(config='[after.test]\ncommand = "cat said"')
    local.submit("--wait")
    [line] = local.cells()
    assert (line["test_status"], line["test_loss"], line["val_loss"]) == ("done", "1.5", "2.0")


def test_a_stage_is_added_edited_and_removed_and_nothing_trains_again(local):
    local.trains()
    local.submit("--wait")
    local.trains(config=STAGES)
    local.submit("--wait")
    edit(local, "cp ", "cp -p ")
    assert (local.row()["stale"], stages(local, "stale")) == (False, [True, True])
    assert "stage convert" in local.submit().stdout
    assert (local.cells()[0]["eval_status"], local.cells()[0]["eval_acc"]) == ("stale", "")
    local.submit("--stale", "--wait")
    assert all(path.endswith("run2") for path in stages(local, "run_dir"))
    edit(local, "test ! -e broken", "true")
    assert stages(local, "stale") == [False, True]
    local.submit("--keep")
    edit(local, 'results = "*.json"', 'results = "*.json"\nresources.time = "1h"')
    assert stages(local, "stale") == [False, False]
    local.write(
        local.sheet.read_text(), (local.folder / "s.toml").read_text().partition("[after")[0]
    )
    local.submit("--wait")
    assert (len(local.starts()), local.cells()[0]["eval_acc"]) == (1, "0.1")


def test_a_stage_that_still_waits_takes_an_edit_at_the_next_submit(local):
    local.trains(1, "--hold-at 1", STAGES)
    local.submit()
    edit(local, '"acc"', '"score"')
    local.submit()
    (local.folder / "go").touch()
    local.submit("--wait")
    assert local.cells()[0]["eval_score"] == "0.1"


def test_a_row_is_cancelled_retried_and_started_afresh_with_its_stages(local):
    local.trains(1, "--hold-at 1", STAGES)
    local.submit()
    local.sweep("cancel", 0, "--stage", "eval")
    assert stages(local, "status") == ["waiting", "cancelled"]
    local.sweep("cancel", "all")
    assert stages(local, "status") == ["cancelled", "cancelled"]
    (local.folder / "go").touch()
    local.sweep("retry", 0)
    local.submit("--wait")
    local.sweep("retry", 0, "--fresh")
    until(lambda: stages(local, "status") == ["done", "done"])
    assert all(path.endswith("run2") for path in stages(local, "run_dir"))


def test_a_stage_of_a_failed_row_waits_and_keeps_no_keeper(local):
    local.write("n\n0\n", "command = 'false {{ n }}'\nnotify = 'cat >>told'" + STAGES)
    local.submit("--wait", code=1)
    assert stages(local, "status") == ["waiting", "waiting"]
    assert not local.processes("keeper")
    assert "1 row ended: 1 failed" in (local.folder / "told").read_text()


def test_a_stage_has_its_own_size_and_its_rows_place_and_is_preempted_like_any_run(slurm, cluster):
    stage = (
        'command = "echo {{ gpus }} GPUs; [ $SWEEP_ATTEMPT = 2 ] || sleep 600"\nresources.gpus = 1'
    )
    slurm.write("gpus,partition\n4,cancel\n", f"command = 'true'\n[after.eval]\n{stage}")
    slurm.submit()
    until(lambda: "1 GPUs" in slurm.log())
    shown = json.loads(slurm.sweep("show", 0, "--stage", "eval", "--json").stdout)
    assert shown["options"] == ["--partition=cancel", "--gres=gpu:1"]
    cluster.preempt(shown["job_id"])
    until(lambda: slurm.cells()[0]["eval_status"] == "done")
    assert (slurm.row()["attempts"], stages(slurm, "attempts")) == (1, [2])


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('a = { command = "x", needs = "b" }', "needs 'b', which is no stage"),
        ('a = { command = "x", needs = "b" }\nb = { command = "x", needs = "a" }', "each other"),
        ('a = { command = "x {{ stages.b.dir }}" }\nb = { command = "x" }', 'Add needs = "b"'),
        ('a = { command = "x {{ m }}" }', "in the stage a, 'm' is not a column"),
        ('a = { command = "x", where = "val_loss < 2" }', "there is no 'val_loss'"),
        ('a = { command = "x", result = "y" }', "Did you mean 'results'"),
        ('a = { command = "x", results = "../y" }', "under stage_dir"),
        ('a = { command = "x", resources = { gpu = 1 } }', "Did you mean 'gpus'"),
        ('"../a" = { command = "x" }', "small letters"),
    ],
)
def test_a_stage_that_cannot_run_is_refused_before_anything_is_submitted(sweep, table, said):
    with pytest.raises(InputError, match=said):
        sweep("n\n1\n", f"command = 'x {{{{ n }}}}'\n[after]\n{table}").submit()
