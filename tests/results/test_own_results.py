"""Results that the user typed, the names of results, and exports."""

import csv
import json
import subprocess

import openpyxl
import pytest
from click.testing import CliRunner

from orchestrator import Sweep
from orchestrator.cli import main
from tests.project import STAND_IN, until
from tests.scaling.synthetic import TRUTH, isoflop_table


@pytest.fixture
def run(local, monkeypatch):
    """Runs a command in this process, and waits for the keeper of a submit to leave."""
    monkeypatch.chdir(local.folder)

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if "--wait" in arguments:
            until(lambda: not local.processes())
        return result

    return run


def printing(figures):
    return f"command = '''echo '{{\"step\": 1, {figures} }}' '''\n"


LOSS_IS_N = printing('"val_loss": {{ n }}')


def save(project, lines):
    with project.sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)


def type_in(project, place, **cells):
    lines = project.cells()
    lines[place] |= cells
    save(project, lines)


def words(result):
    return " ".join(result.output.split())


@pytest.fixture
def half_run(local, run):
    local.write("n\n1\n2\n", LOSS_IS_N)
    run("submit", "s.csv", "--rows", "0", "--wait")
    return local


def test_whatever_is_typed_on_a_row_that_never_ran_stays(half_run, run):
    blank = half_run.cells()[1] | {"status": ""}
    for typed in [
        {"status": "done", "val_loss": "3.25"},
        {"status": "done"},
        {"status": "done", "val_loss": "1.0"},  # As the row that ran has.
        {"status": "failed", "reason": "out_of_memory"},
        {"status": "running", "step": "500"},
        {"status": "failed", "attempts": "0"},
        {"status": "stale"},
        {"status": "done", "attempts": "1", "gpu_hours": "0", "step": "1", "val_loss": "3.25"},
    ]:
        type_in(half_run, 1, **blank | typed)
        run("results")
        run("results")
        assert half_run.cells()[1] == blank | typed


def test_a_typed_result_is_shown_exported_and_matched(half_run, run):
    type_in(half_run, 1, status="done", val_loss="3.25")
    assert "3.2500" in run("results").stdout
    [row] = json.loads(run("results", "--where", "val_loss > 3", "--json").stdout)["rows"]
    assert (row["idx"], row["status"], row["val_loss"], row["attempts"]) == (1, "done", 3.25, 0)


@pytest.mark.parametrize("also", [{}, {"attempts": "4"}])
def test_what_was_typed_moves_aside_when_the_row_runs_after_all(half_run, run, also):
    type_in(half_run, 1, status="failed", val_loss="3.25", **also)
    run("submit", "s.csv", "--wait")
    ran, line = half_run.cells()
    assert (line["status"], line["val_loss"]) == ("done", "2.0")
    assert (line["typed_status"], line["typed_val_loss"]) == ("failed", "3.25")
    assert ran["typed_val_loss"] == ""


def test_a_loss_typed_on_a_row_that_was_cancelled_before_it_ran_stays(local, run):
    local.trains(2, "--hold-at 1", "[local]\njobs = 1")
    run("submit", "s.csv")
    run("cancel", "all")
    until(lambda: not local.processes())
    type_in(local, 1, val_loss="3.25")
    run("results")
    assert (local.cells()[1]["status"], local.cells()[1]["val_loss"]) == ("cancelled", "3.25")


def test_a_copy_loses_its_results_unless_one_was_typed_over(half_run, run):
    ran, new = half_run.cells()
    save(half_run, [ran, new, ran | {"n": "3"}, ran | {"n": "4", "val_loss": "3.25"}])
    run("results")
    assert [line["val_loss"] for line in half_run.cells()] == ["1.0", "", "", "3.25"]


def test_a_copy_that_is_submitted_at_once_leaves_nothing_behind(half_run, run):
    ran, new = half_run.cells()
    save(half_run, [ran, new, ran | {"n": "3"}])
    run("submit", "s.csv", "--wait")
    assert list(half_run.cells()[2]) == list(ran)
    assert half_run.cells()[2]["val_loss"] == "3.0"


def test_a_result_typed_into_a_workbook_stays(local, run):
    book, path = openpyxl.Workbook(), local.folder / "s.xlsx"
    for line in (["n"], [1], [2]):
        book.active.append(line)
    book.save(path)
    (local.folder / "s.toml").write_text(LOSS_IS_N)
    run("submit", "s.xlsx", "--rows", "0", "--wait")
    book = openpyxl.load_workbook(path)
    header = [cell.value for cell in book.active[1]]
    for name, value in {"status": "done", "val_loss": 3.25}.items():
        book.active.cell(3, header.index(name) + 1, value)
    book.save(path)

    def last_line():
        header, *_, line = openpyxl.load_workbook(path).active.values
        return dict(zip(header, line, strict=True))

    run("results")
    assert (last_line()["status"], last_line()["val_loss"]) == ("done", 3.25)
    run("submit", "s.xlsx", "--wait")
    assert (last_line()["val_loss"], last_line()["typed_val_loss"]) == (2, 3.25)


def test_an_export_gives_cells_as_typed_and_the_rest_compute_with_them(local, run):
    typed = {"time": "20m", "mem": "16G", "tag": "007", "v": "1.10", "p": "5%", "size": "1.3B"}
    other = {"v": "main", "size": "1300M", "lr": "1"}
    save(local, [typed | {"lr": "3.00E-04"}, typed | other])
    (local.folder / "s.toml").write_text("command = 'true'")
    for name in ("out.csv", "out.json", "out.xlsx"):
        run("results", "--sheet", "s.csv", "--where", "size > 1e9 and p < 0.1", "-o", name)
    header, line, _ = openpyxl.load_workbook(local.folder / "out.xlsx").active.values
    exported = [
        next(csv.DictReader((local.folder / "out.csv").read_text().splitlines())),
        json.loads((local.folder / "out.json").read_text())[0],
        dict(zip(header, line, strict=True)),
    ]
    assert all(typed.items() <= record.items() for record in exported)
    assert [record["lr"] for record in exported] == ["0.0003", 0.0003, 0.0003]
    sweep = Sweep("s.csv")
    assert sweep.results(by="size")["size"].tolist() == [1.3e9]
    assert (typed | {"size": 1.3e9, "p": 0.05}).items() <= sweep.records()[0].items()


def test_a_metric_has_one_name_everywhere_and_json_keeps_the_trainers_spelling(local, run):
    figures = '"eval/acc": 0.{{ n }}, "a/b": 1, "a_b": 2, "Status": 3, "error": 4, "N": 5'
    local.write("n\n4\n6\n", printing(figures))
    run("submit", "s.csv", "--wait")
    run("results", "-o", "out.csv")
    exported = list(csv.DictReader((local.folder / "out.csv").read_text().splitlines()))
    sweep = Sweep("s.csv")
    named = {"eval_acc": 0.6, "a_b": 2, "trainer_a_b": 1, "trainer_status": 3, "error": 4}
    for name, value in (named | {"sweep_n": 5}).items():
        assert float(local.cells()[1][name]) == float(exported[1][name]) == value
        assert sweep.results(where=f"{name} == {value}")[name].tolist()[-1] == value
        assert name in run("results").stdout.split()
    assert "eval/acc" not in exported[0]
    assert "eval_acc 0.6" in words(run("show", 1))
    assert sweep.results(by="eval/acc")["eval_acc"].tolist() == [0.4, 0.6]
    [row] = json.loads(run("results", "--where", "eval_acc > 0.5", "--json").stdout)["rows"]
    assert (row["eval_acc"], row["eval/acc"], row["status"]) == (0.6, 0.6, "done")


def test_where_says_why_nothing_matches(half_run, run):
    save(half_run, [line | {"score": ""} for line in half_run.cells()])
    assert "no row has a value for 'score'" in run("status", "--where", "score > 1", code=2).stderr
    assert "there is no 'acc'" in run("status", "--where", "acc > 1", code=2).stderr
    assert "No row matches" in run("results", "--where", "train_loss > 1").stderr
    assert len(Sweep("s.csv").records(where="not score")) == 2


def test_results_name_the_columns_that_they_leave_out(local, run, monkeypatch):
    figures = printing(", ".join(f'"metric_{n}": 1' for n in range(12)))
    local.write("n,notes\n1,a\n2,b\n", figures + "labels = ['n']")
    run("submit", "s.csv", "--wait")
    monkeypatch.setattr("orchestrator.cli.results.on_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    shown = run("results")
    hidden = " ".join(shown.stderr.split()).partition("them all): ")[2].split(", ")
    assert {"metric_11", "notes"} <= set(hidden)
    assert sorted([*hidden, *shown.stdout.splitlines()[0].split()]) == sorted(
        ["idx", "n", "notes", "status", "step", *(f"metric_{n}" for n in range(12))]
    )


def test_a_row_that_runs_again_has_no_old_reason(local, run):
    local.write("n\n1\n", f"command = '[ $SWEEP_ATTEMPT = 2 ] && {STAND_IN} --steps 9999'")
    run("submit", "s.csv", "--wait", code=1)
    assert "error" in run("results").stdout
    run("retry", "0")
    local.wait_for(status="running", attempts=2)
    assert "error" not in run("results").stdout
    assert (local.cells()[0]["reason"], Sweep("s.csv").records()[0]["reason"]) == ("", None)


@pytest.fixture
def study(local):
    """Eight rows whose trainer reports the loss of a known law."""
    table = isoflop_table([1e18, 1e20], sizes=4).rename(columns={"val_loss": "reaches"})
    config = printing('"val_loss": {{ reaches }}, "saw": {{ tokens }}')
    local.write(table.round({"tokens": 0}).to_csv(index=False), config)
    return local


@pytest.mark.parametrize("typed_first", [True, False])
def test_a_fit_uses_typed_and_measured_losses_and_counts_the_typed(study, run, typed_first):
    def type_losses():
        lines = study.cells()
        rest = [line | {"val_loss": line["reaches"]} for line in lines[4:]]
        save(study, [*({"val_loss": ""} | line for line in lines[:4]), *rest])

    if typed_first:
        type_losses()
    run("submit", "s.csv", "--rows", "0-3", "--wait")
    if not typed_first:
        type_losses()
    run("results", "-o", "out.csv")
    for source in ([], ["s.csv"], ["out.csv"], ["--loss", "val_loss", "--where", "val_loss > 0"]):
        fitted = json.loads(run("fit", *source, "--json").stdout)
        assert (fitted["n"], fitted["typed"]) == (8, [4, 5, 6, 7])
        assert fitted["alpha"] == pytest.approx(TRUTH.alpha, abs=0.01)
    assert "4 losses were typed" in words(run("fit"))
    type_in(study, 7, status="failed")
    [left_out] = json.loads(run("fit", "--json").stdout)["excluded"]
    assert (left_out["idx"], left_out["detail"]) == (7, "failed")


def test_show_and_fit_say_what_a_kept_row_trained_on(study, run):
    run("submit", "s.csv", "--wait")
    before = str(int(float(study.cells()[0]["tokens"])))
    type_in(study, 0, tokens="4000000000")
    type_in(study, 1, reaches="9")
    run("submit", "s.csv", "--keep")
    assert f"trained on tokens {before} (kept as 4000000000)" in words(run("show", 0))
    assert json.loads(run("show", 0, "--json").stdout)["kept"] == {"tokens": [before, "4000000000"]}
    for source in ([], ["s.csv"]):
        said = words(run("fit", *source))
        assert f"Row 0 trained with `tokens` {before}" in said
        assert "Row 1 trained" not in said
    assert "--keep" not in words(run("fit", "--where", "idx > 0"))


def test_a_fit_does_not_warn_of_a_kept_column_that_was_only_renamed(study, run):
    run("submit", "s.csv", "--wait")
    for path in (study.sheet, study.folder / "s.toml"):
        path.write_text(path.read_text().replace("tokens", "n_tokens"))
    run("submit", "s.csv", "--keep")
    assert "--keep" not in words(run("fit"))


def test_a_fit_warns_of_runs_from_different_commits(study, run):
    def git(*arguments):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *who, *arguments], cwd=study.folder, text=True)

    git("init", "-q")
    commits = []
    for rows in ("0-6", "7"):
        git("commit", "--allow-empty", "-qm", rows)
        commits.append(git("rev-parse", "HEAD")[:10])
        run("submit", "s.csv", "--rows", rows, "--wait")
    assert f"{commits[0]} (rows 0-6), {commits[1]} (row 7)" in words(run("fit"))
    assert "versions" not in words(run("fit", "--where", "idx < 7"))


def test_what_is_typed_on_a_row_that_has_run_stays_or_moves_aside(local, run):
    local.write("n\n1\n", printing('"train_loss": {{ n }}.2345'))
    run("submit", "s.csv", "--wait")
    type_in(local, 0, val_loss="2.7183", reason="checked", train_loss="9.5")
    run("results")
    [line] = local.cells()
    assert (line["val_loss"], line["reason"]) == ("2.7183", "checked")
    assert (line["train_loss"], line["typed_train_loss"]) == ("1.2345", "9.5")
    assert Sweep("s.csv").records()[0]["val_loss"] == 2.7183
    type_in(local, 0, n="2")
    run("submit", "s.csv", "--stale", "--wait")
    assert [local.cells()[0][name] for name in ("val_loss", "typed_val_loss")] == ["", "2.7183"]


def test_what_was_typed_for_one_run_moves_aside_as_the_next_is_queued(local, run):
    config = "local.jobs = 1\n" + printing('"train_loss": 3').replace("echo", "sleep {{ n }}; echo")
    local.write("n\n0\n60\n", config)
    run("submit", "s.csv", "--rows", "0", "--wait")
    run("submit", "s.csv")  # Row 1 now holds the only slot.
    until(lambda: local.cells()[1]["status"] == "running")
    type_in(local, 0, val_loss="2.7183", n="1")
    run("submit", "s.csv", "--stale")
    assert (Sweep("s.csv").records()[0]["attempts"], local.cells()[0]["val_loss"]) == (0, "")
    assert local.cells()[0]["typed_val_loss"] == "2.7183"


def test_what_was_typed_does_not_count_for_a_run_that_ended_while_the_sheet_was_open(local, run):
    local.write("n\n1\n", printing('"train_loss": {{ n }}.2345'))
    run("submit", "s.csv", "--wait")
    type_in(local, 0, val_loss="2.7183", n="2")
    (lock := local.folder / ".~lock.s.csv#").touch()
    run("submit", "s.csv", "--stale")
    until(lambda: Sweep("s.csv").records()[0]["status"] == "done")
    assert Sweep("s.csv").records()[0]["val_loss"] is None
    lock.unlink()
    run("results")
    assert [local.cells()[0][name] for name in ("val_loss", "typed_val_loss")] == ["", "2.7183"]


def test_an_old_copy_a_rounded_number_and_a_half_cleared_copy_are_not_taken_for_typed(local, run):
    local.write("n\n1\n", printing('"val_loss": {{ n }}.23456'))
    run("submit", "s.csv", "--wait")
    [old] = local.cells()
    type_in(local, 0, n="2")
    run("submit", "s.csv", "--stale", "--wait")
    [new] = local.cells()
    only_the_loss = dict.fromkeys(new, "") | {"n": "4", "val_loss": new["val_loss"]}
    rounded = new | {"val_loss": "2.23"}
    for lines in (
        [old | {"n": "2"}],
        [rounded, rounded | {"n": "3", "idx": ""}],
        [new, only_the_loss],
    ):
        save(local, lines)
        assert [each["val_loss"] for each in Sweep("s.csv").records()][1:] in ([], [None])
        run("results")
        assert local.cells()[0] == new and not any(each["val_loss"] for each in local.cells()[1:])


def test_of_very_many_scores_the_sheet_gets_a_few_or_those_that_are_named(local, run):
    scores = {f"task_{n}": {"acc,none": 0.5, "acc_stderr,none": 0.01} for n in range(600)}
    (local.folder / "r.txt").write_text(
        json.dumps({"results": scores | {"mean": {"acc,none": 0.4}}})
    )
    stage = "[after.e]\ncommand = 'cp r.txt {{ stage_dir }}/r.json'\nresults = 'r.json'"
    local.write("n\n1\n", LOSS_IS_N + stage)
    run("submit", "s.csv", "--wait")
    written = [name for name in local.cells()[0] if name.endswith("acc")]
    assert len(written) == 8 and "e_mean_acc" in written
    assert sum(name.startswith("e_task") for name in Sweep("s.csv").records()[0]) == 1200
    local.write(local.sheet.read_text(), "write_back = ['e_task_59?_acc']\n" + LOSS_IS_N + stage)
    run("results")
    assert local.cells()[0]["e_task_599_acc"] == "0.5"
    local.write(local.sheet.read_text(), "write_back = ['*']\n" + LOSS_IS_N + stage)
    run("results")
    width = len(local.cells()[0])
    run("submit", "s.csv")
    assert 800 < len(local.cells()[0]) == width < 1000
    local.sheet.write_text("n\n1\n")  # An older copy of the sheet is put back.
    run("results")
    assert len(local.cells()[0]) == width


def test_a_copied_sheet_is_adopted_but_for_rows_that_were_edited_or_copied(local, run):
    local.write("n\n1\n2\n", printing('"val_loss": {{ n }}.5'))
    run("submit", "s.csv", "--wait")
    first, second = local.cells()
    (local.folder / "t.toml").write_text((local.folder / "s.toml").read_text())
    local.sheet = local.folder / "t.csv"
    save(local, [first, second | {"n": "3"}, first | {"n": "4", "idx": ""}])
    run("submit", "t.csv", "--adopt", "--wait")
    rows = Sweep("t.csv").status().rows
    assert [(row.imported, row.val_loss) for row in rows] == [
        (True, 1.5),
        (False, 3.5),
        (False, 4.5),
    ]
