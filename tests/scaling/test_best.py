import json
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from orchestrator import Sweep
from orchestrator.cli import main
from orchestrator.scaling import best, extend
from orchestrator.sheet import read_sheet

RISING = "lr,val_loss\n0.001,3.0\n0.002,2.9\n"


@pytest.fixture
def sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="t.csv"):
        Path(name).write_bytes(text.encode())
        return Path(name)

    return write


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def only_group(path, **options):
    [group] = best(path, **{"over": "lr"} | options).groups
    return group


def test_the_json_has_each_groups_best_and_its_edges(sheet):
    path = sheet("params,lr,loss\n1M,1,3\n1M,2,2\n1M,4,nan\n2M,1,3\n2M,2,2\n3M,1,nan\n")
    groups = json.loads(run("best", path, "--over", "lr", "--json").stdout)["groups"]
    assert [[g[key] for key in ("by", "best", "loss", "idx", "at_edge")] for g in groups] == [
        [{"params": 1e6}, {"lr": 2}, 2, 1, []],
        [{"params": 2e6}, {"lr": 2}, 2, 4, ["lr"]],
        [{"params": 3e6}, None, None, None, []],
    ]


@pytest.mark.parametrize(("losses", "noisy"), [((2.0, 3.2), True), ((2.6, 2.6001), False)])
def test_seeds_are_averaged_and_their_noise_is_told(sheet, losses, noisy):
    path = sheet("lr,seed,loss\n1,0,{}\n1,1,{}\n2,0,2.5\n2,1,2.5001\n".format(*losses))
    group = only_group(path)
    assert (group.best, group.within_noise) == ({"lr": 2}, noisy)
    assert ("within the noise" in run("best", path, "--over", "lr").stdout) == noisy


def test_a_setting_under_which_a_seed_diverged_does_not_win(sheet):
    group = only_group(sheet("lr,seed,loss\n1,0,3\n1,1,3\n2,0,2\n2,1,nan\n"))
    assert group.best == {"lr": 1}


def test_a_score_can_be_maximized_and_be_negative(sheet):
    path = sheet("lr,data,reward\n1,a,-3\n2,a,0\n4,a,-1\n8,b,5\n")
    group = only_group(path, loss="reward", maximize=True, where="data == 'a'")
    assert (group.best, group.loss, group.at_edge) == ({"lr": 2}, 0, [])


@pytest.mark.parametrize(
    ("last", "at_edge", "says"),
    [
        ("cancelled,pruned,1.0", [], "every best is bracketed"),
        ("failed,diverged,", [], "every best is bracketed"),
        ("failed,out_of_memory,", ["lr"], "lacks a result"),
        ("running,,1.0", ["lr"], "until it has results for line 4"),
        (",,", ["lr"], "until it has results for line 4"),
    ],
)
def test_only_a_row_that_was_beaten_brackets_and_none_is_added_again(sheet, last, at_edge, says):
    path = sheet(text := f"lr,status,reason,val_loss\n1,done,,3\n2,done,,2\n4,{last}\n")
    assert (only_group(path).best, only_group(path).at_edge) == ({"lr": 2}, at_edge)
    assert says in run("best", path, "--over", "lr", "--extend").stderr
    assert path.read_text() == text


def test_a_planted_power_law_is_found():
    rows = [
        {"params": n, "tokens": d, "lr": k * n**-0.5 * d**0.2, "loss": 2 + (k != 1)}
        for n in (1e8, 4e8)
        for d in (1e9, 1e10)
        for k in (0.5, 1, 2)
    ]
    found = best(pd.DataFrame(rows), over="lr")
    near, far = found.at(2e8, 3e9)["lr"], found.at(1e10, 1e11)["lr"]
    assert far.value == pytest.approx(1e10**-0.5 * 1e11**0.2)
    assert far.high / far.low > near.high / near.low > 1


def test_new_rows_keep_the_sheets_own_spelling_and_are_added_once(sheet):
    head = 'idx;name;lr;tag;seed;acc;val_loss\r\n0;a;0,001;007;0;1;3\r\n1;b;0,002;"x;y";0;2;2,9\r\n'
    path = sheet(head + '2;c;0,002;"x;y";1;2;2,8')
    for added in (2, 0):
        assert len(extend(path, over="lr", clear="acc").added) == added
        assert path.read_bytes().decode().split("2,8\r\n")[1] == (
            ';b_at_lr0.004;0,004;"x;y";0;;\r\n;c_at_lr0.004;0,004;"x;y";1;;\r\n'
        )


def test_a_row_that_where_hides_is_not_added_again(sheet):
    path = sheet(RISING + "0.004,3.5\n")
    assert extend(path, over="lr", where="lr < 0.003").added == []


@pytest.mark.parametrize(
    ("worse", "better", "added"),
    [(256, 192, [96]), (2, 1, []), (0, 0.1, [0.2]), (0.1, 0, []), (0.9, 0.95, [0.975])],
)
def test_a_step_past_the_edge_suits_the_setting(sheet, worse, better, added):
    path = sheet(f"x,loss\n{worse},3\n{better},2\n")
    assert [row["x"] for row in extend(path, over="x").added] == added


def test_a_new_branch_gets_a_trunk_with_its_rate(sheet):
    path = sheet(
        "name,parent,cooldown_steps,tokens,lr,val_loss\n"
        "a,,0,8e6,0.001,2\na1,a,2,5e6,0.001,3\na2,a,2,1e7,0.001,2.8\n"
        "b,,0,8e6,0.002,2\nb1,b,2,5e6,0.002,2.9\nb2,b,2,1e7,0.002,2.7\n"
    )
    sheet('command = "t {{ lr }} {{ tokens }}"\n[branch]\nparent = "{{ parent }}"', "t.toml")
    extend(path, over="lr")
    assert path.read_text().splitlines()[7:] == [
        "b_at_lr0.004,,0,8e6,0.004,",
        "b1_at_lr0.004,b_at_lr0.004,2,5e6,0.004,",
        "b2_at_lr0.004,b_at_lr0.004,2,1e7,0.004,",
    ]
    assert [row.parent for row in Sweep(path).status().plan.rows[6:]] == [None, 6, 6]


def test_a_workbook_keeps_its_formats_formulas_and_table(sheet):
    book = openpyxl.Workbook()
    for row in [["lr", "min_lr", "val_loss"], [0.001, "=A2/10", 3], [0.002, "=A3/10", 2.9]]:
        book.active.append(row)
    book.active["A3"].font = book.active["A4"].font = Font(bold=True)
    book.active.add_table(Table(displayName="runs", ref="A1:C3"))
    book.save("t.xlsx")
    for _ in range(2):
        extend("t.xlsx", over="lr")
    tab = openpyxl.load_workbook("t.xlsx").active
    assert list(tab.values)[3:] == [(0.004, "=A4/10", None)]
    assert tab["A4"].font.bold and tab.tables["runs"].ref == "A1:C4"
    assert read_sheet(Path("t.xlsx")).lines[-1].cells["min_lr"].problem


def test_a_filled_down_formula_is_copied_and_keeps_a_value_that_still_holds(sheet):
    book = openpyxl.Workbook()
    for row in [["lr", "steps", "tokens", "loss"], [1, 5, 111, 3], [2, 5, 222, 2]]:
        book.active.append(row)
    book.active.append(["Average", None, None, "=AVERAGE(D2:D3)"])
    book.save("made.xlsx")
    with ZipFile("made.xlsx") as made, ZipFile("t.xlsx", "w") as saved:  # As Excel stores it.
        for name in made.namelist():
            first = b'<f t="shared" si="0" ref="C2:C3">B2*8</f><v>40</v>'
            xml = made.read(name).replace(b"<v>111</v>", first)
            saved.writestr(name, xml.replace(b"<v>222</v>", b'<f t="shared" si="0"/><v>40</v>'))
    extend("t.xlsx", over="lr")
    assert openpyxl.load_workbook("t.xlsx").active["C5"].value == "=B5*8"
    added = read_sheet(Path("t.xlsx")).lines[-1].cells
    assert {name: cell.value for name, cell in added.items()} == {"lr": 4, "steps": 5, "tokens": 40}


def test_new_lines_go_above_a_summary(sheet):
    path = sheet("name\tlr\tloss\na\t1\t3\nb\t2\t2\nAverage\t\t2.5\n", "t.tsv")
    extend(path, over="lr")
    assert path.read_text().splitlines()[3:] == ["b_at_lr4\t4\t", "Average\t\t2.5"]


def test_a_copied_cell_that_would_repeat_a_run_is_pointed_out(sheet):
    path = sheet("lr,out,loss\n1,runs/1,3\n2,runs/2,2\n")
    sheet('command = "train {{ out }}"', "t.toml")
    assert "No script reads `lr`" in run("best", path, "--over", "lr", "--extend", code=2).stderr
    sheet('command = "train {{ lr }} {{ out }}"', "t.toml")
    assert "`out` of its own" in run("best", path, "--over", "lr", "--extend").stderr


def test_a_sheet_that_is_open_elsewhere_is_left_alone(sheet):
    path, _ = sheet(RISING), sheet("", "~$t.csv")
    assert "open in Excel" in run("best", path, "--over", "lr", "--extend", code=1).stderr
    assert path.read_text() == RISING


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--over lrr", "no column 'lrr'"),
        ("--over lr --by lr", "none that is in --by"),
        ("--over lr --maximize", "needs --loss"),
        ("--over lr --at 7B", "parameters and tokens"),
        ("--over lr --at 7B,1T --extend", "--params"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(sheet, arguments, says):
    path = sheet(RISING)
    assert says in run("best", path, *arguments.split(), code=2).stderr
    assert path.read_text() == RISING


def test_a_grid_can_be_spaced_in_the_logarithm():
    def values(text):
        return run("design", "--grid", text).stdout.split()[1:]

    assert values("lr=log(1e-4,1e-2,5)") == ["0.0001", "0.000316228", "0.001", "0.00316228", "0.01"]
    assert values("batch=8, log(32, 256, 4)") == ["8", "32", "64", "128", "256"]
    for bad in ("log(0,1,3)", "log(1,2)", "log(1,2,1e9)", "log(1,2,3"):
        assert "FIRST,LAST,COUNT" in run("design", "--grid", f"x={bad}", code=2).stderr


def test_a_sweep_is_extended_until_its_best_is_bracketed(local):
    loss = "{{ 2 + (lr - 4) ** 2 }}"
    local.write("lr\n1\n2\n", f"""command = '''echo '{{"val_loss": {loss}, "acc": 1}}' '''""")
    for added in ([{"lr": 4}], [{"lr": 8}], []):
        local.submit("--yes", "--wait")
        found = json.loads(local.sweep("best", "--over", "lr", "--extend", "--json").stdout)
        assert found["added"] == added
    assert (found["groups"][0]["idx"], found["groups"][0]["at_edge"]) == (2, [])
    assert [row["attempts"] for row in local.rows()] == [1] * 4


def test_the_columns_that_fit_is_told_to_read_are_read_too(sheet):
    sheet('[fit]\nparams = "size"\nloss = "1-acc"', "t.toml")
    path = sheet("size,lr,val_loss,acc\n1M,1,3,0.6\n1M,2,2,0.5\n")
    assert "the highest acc for each size" in run("best", path, "--over", "lr").stdout
    assert only_group(path).best == {"lr": 1}
    assert only_group(path, loss="val_loss").best == {"lr": 2}
