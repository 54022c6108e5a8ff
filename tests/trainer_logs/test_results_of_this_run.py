"""Whether a row is done, and with what result, through the real commands."""

import json

from tests.trainer_logs.test_endings import line, nanotron, trained

ONCE = "[retry]\nmax_stalls = 1\n"


def replay(local, *scripts):
    """Runs a row for each script, which is a list of lines to print and shell code to follow."""
    for n, (lines, then) in enumerate(scripts):
        (local.folder / f"{n}.log").write_text("".join(f"{text}\n" for text in lines))
        (local.folder / f"{n}.sh").write_text(f"cat {local.folder}/{n}.log\n{then}\n")
    sheet = "n\n" + "".join(f"{n}\n" for n in range(len(scripts)))
    local.write(sheet, f"command = 'bash {local.folder}/{{{{ n }}}}.sh {{{{ run_dir }}}}'\n{ONCE}")
    local.submit()
    return local.wait_for_sheet()


def statuses(rows):
    return [row["status"] for row in rows]


def test_a_copied_trainer_state_does_not_make_a_fine_tune_done(local):
    base = local.folder / "trainer_state.json"
    history = [{"loss": 1.25, "step": 100}, {"eval_loss": 1.5, "step": 100}]
    base.write_text(json.dumps({"global_step": 100, "max_steps": 100, "log_history": history}))
    lines = trained(1, 40, total_steps=100)
    rows = replay(local, (lines, f'cp {base} "$1"'), (lines, f'cp -p {base} "$1"'))
    local.sweep("results", "--reparse")
    for row in [*rows, *local.cells()]:
        assert (row["status"], row["step"], float(row["train_loss"])) == ("failed", "40", 2)
        assert not row.get("val_loss")


def test_scores_after_the_last_step_are_the_rows_results(local):
    lines = [*trained(1, 100, total_steps=100), line(step=0, hellaswag=0.41), line(arc_easy=0.5)]
    (row,) = replay(local, (lines, ""))
    assert (row["status"], row["step"]) == ("done", "100")
    assert (row["hellaswag"], row["arc_easy"]) == ("0.41", "0.5")


def test_nanotron_is_done_without_a_final_checkpoint_unless_it_stopped_early(local):
    rows = replay(
        local, (nanotron(81, 91), ""), (nanotron(71, 81), ""), (nanotron(81, 91), "exit 1")
    )
    assert statuses(rows) == ["done", "failed", "failed"]
    assert [row["step"] for row in rows] == ["100", "81", "91"]


def test_reparse_makes_a_row_whose_loss_rose_on_purpose_done_if_it_otherwise_is(local):
    def rising(last, **total):
        return [line(step=n, loss=0.8 if n <= 80 else 2.6, **total) for n in range(1, last + 1)]

    whole = rising(100, total_steps=100)
    rows = replay(
        local,
        (whole, ""),
        (whole, "exit 1"),
        (rising(95, total_steps=100), ""),
        (rising(95), ""),
        ([*whole, line(step=100, loss=float("nan"))], ""),
    )
    assert statuses(rows) == ["failed"] * 5
    assert 'divergence = "nan"' in " ".join(local.sweep("show", 0).stdout.split())
    local.sweep("results", "--reparse")
    assert statuses(local.cells()) == ["failed"] * 5

    with (local.folder / "s.toml").open("a") as config:
        config.write('[logs]\ndivergence = "nan"\n')
    for _ in range(2):
        local.sweep("results", "--reparse")
        assert statuses(local.cells()) == ["done"] + ["failed"] * 4
    assert "exited 0 at step 95 of 100" in " ".join(local.sweep("show", 2).stdout.split())


def test_a_silent_run_gets_the_loss_of_a_state_that_it_wrote_late_and_not_of_an_early_copy(local):
    state = {"global_step": 9, "max_steps": 9, "log_history": [{"step": 9, "eval_loss": 2.5}]}
    (local.folder / "trainer_state.json").write_text(json.dumps(state))
    copy = "cp trainer_state.json $SWEEP_RUN_DIR"
    local.write(f"command\nsleep 4; {copy}\n{copy}; sleep 4\n")
    local.submit("--wait")
    assert [row["val_loss"] for row in local.rows()] == [2.5, None]


def test_the_sheet_gives_the_step_of_any_validation_before_the_last_step(local):
    def validated_at(step):
        return [*trained(1, step), line(step=step, val_loss=2.5), *trained(100)], ""

    rows = replay(local, validated_at(99), validated_at(100))
    assert [(row["val_loss"], row["val_step"]) for row in rows] == [("2.5", "99"), ("2.5", "")]
    assert "validation 2.5000 (from step 99)" in local.sweep("show", 0).stdout
