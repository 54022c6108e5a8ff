"""`diff`, `plot` and `show` of several rows, on one small sweep that has really run."""

import json
import re
from array import array

import click
import pytest

from orchestrator import InputError, Sweep
from orchestrator.commands.plot import Plot, RowCurve
from tests.project import Project

pytestmark = pytest.mark.processes

TRAINER = """import json, sys
for step in range(1, 201):
    figures = {"train_loss": float(sys.argv[1]) + 1 / step, "grad/norm": 99 if step == 150 else 1}
    print(json.dumps({"step": step, "total_steps": 200} | figures))
"""
CONFIG = "command = 'python train.py {{ level }} {{ width }} {{ run_dir }}'\nenv.MODE = 'a'\n"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("comparing"), "local")
    (project.folder / "train.py").write_text(TRAINER)
    project.write("level,width,notes\n2,64,first\n3.5,64,\n", CONFIG)
    project.submit("--wait")
    yield project
    project.close()


@pytest.fixture
def project(finished):
    """A test's edits are undone after it."""
    files = {path: path.read_text() for path in finished.folder.glob("*.*") if path.is_file()}
    yield finished
    for path, text in files.items():
        path.write_text(text)


def edit(project, name, old, new):
    path = project.folder / name
    path.write_text(path.read_text().replace(old, new))


def test_two_rows_show_only_what_differs(project):
    found = json.loads(project.sweep("diff", 0, 1, "--json").stdout)
    assert found["values"] == {"level": [2, 3.5], "notes": ["first", None]}
    assert found["results"] == {"train_loss": [2.005, 3.505]} and not found["code"]
    old, new = (line[1:] for line in found["script"] if line[0] in "+-")
    assert old.replace("train.py 2", "train.py 3.5") == new
    assert not Sweep(project.sheet).diff(0)


def test_a_row_is_compared_with_what_it_last_ran(project):
    edit(project, "s.csv", "3.5,64", "3.5,128")
    edit(project, "s.toml", "'a'", "'b'")
    edit(project, "train.py", "1 / step", "2 / step")
    found = Sweep(project.sheet).diff(1)
    assert found.values == {"width": [64, 128], "env.MODE": ["a", "b"]}
    assert [*found.files] == ["train.py"] and found.code[0] != found.code[1]
    screen = project.sweep("diff", 1).stdout
    assert "differ in values, script, code" in screen and re.search(r"\+ .* 2 / step", screen)


def test_a_stale_row_lends_no_old_result_to_a_comparison_or_a_plot(project):
    edit(project, "s.csv", "3.5,64", "4,64")
    sweep = Sweep(project.sheet)
    found = sweep.diff(0, 1)
    assert found.values["level"] == [2, 4] and found.results["train_loss"] == [2.005, None]
    assert "stale" in found.warnings[0] and [*sweep.plot().curves] == [0]


def test_a_row_that_never_ran_can_be_compared_only_with_another(project):
    project.sheet.write_text(project.sheet.read_text() + "2,256\n")
    assert Sweep(project.sheet).diff(0, 2).values["width"] == [64, 256]
    with pytest.raises(InputError, match="never run"):
        Sweep(project.sheet).diff(2)


def test_a_plot_fits_the_terminal_and_tells_its_rows_apart_without_colour(project):
    lines = project.sweep("plot", "0,1").stdout.splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 24
    lowest = [max(n for n, line in enumerate(lines) if mark * 9 in line) for mark in "ab"]
    assert lowest[0] > lowest[1] and re.match(r"b +1 +3.5 +200 +3.505", lines[-1])


def test_any_metric_is_drawn_and_one_spike_stays_in_sight(project):
    sweep = Sweep(project.sheet)
    found = sweep.plot(0, metric="grad/norm", first_step=101)
    assert [*found.curves[0].steps] == [*range(101, 201)]
    top = click.unstyle(found.draw(40, colour=True, log=True)).splitlines()[1]
    assert re.search("[⠁-⣿]", top)
    with pytest.raises(InputError, match="Did you mean 'grad_norm'"):
        sweep.plot(0, metric="gradnorm")


def test_a_long_curve_is_thinned_without_losing_a_spike():
    curve = RowCurve(array("q", range(100_000)), array("d", [1.0] * 100_000))
    curve.values[77_777] = 9
    steps, values = curve.thinned()
    assert len(steps) < 3000 and steps[values.argmax()] == 77_777 and steps[-1] == 99_999


def test_show_takes_several_rows(project):
    assert re.findall(r"s, row (\d): done", project.sweep("show", 0, 1).stdout) == ["0", "1"]
    shown = json.loads(project.sweep("show", "0-1", "--json").stdout)
    assert [row["idx"] for row in shown] == [0, 1]


def test_an_option_of_another_command_names_that_command(project):
    assert "It belongs to `sweep retry`." in project.sweep("status", "--fresh", code=2).stderr
    assert "belongs" not in project.sweep("status", "--frush", code=2).stderr


def test_best_says_which_size_and_seed_each_new_row_has(local):
    lines = [
        f"{width},{seed},{lr},{3 - lr + seed / 100}"
        for width in (64, 128)
        for seed in (1, 2)
        for lr in (0.1, 0.2)
    ]
    local.write("\n".join(["width,seed,lr,val_loss", *lines, ""]))
    said = local.sweep("best", "s.csv", "--over", "lr", "--extend").stderr
    for width, seed in ((64, 1), (64, 2), (128, 1), (128, 2)):
        assert f"  width {width}, seed {seed}, lr 0.4\n" in said


@pytest.mark.parametrize("log", [False, True])
def test_each_label_of_a_plot_is_the_value_of_its_line(log):
    curve = RowCurve(array("q", [1, 2]), array("d", [2.99, 2.14]))
    lines = Plot("loss", {0: curve}, None, []).draw(log=log).splitlines()
    labels = [float(text) for line in lines if (text := line.rpartition("│")[2]) and "│" in line]
    assert labels == pytest.approx([2.96, 2.8, 2.64, 2.48, 2.33, 2.17], abs=0.04)
