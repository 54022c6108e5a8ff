"""TRUE and FALSE, as real parsers read the flags that they become."""

import runpy
import sys

import pytest

from tests.render.rendering import arguments

SHEET = "bias\nTRUE\nFALSE\n"
CONFIG = 'command = "python train.py {{ args | flags }}"\n[args]\nbias = "{{ bias }}"\n'
ARGPARSE = "import argparse, ast\np = argparse.ArgumentParser()\n%s\nbias = p.parse_args().bias\n"
CLICK = """import click
@click.command()
@click.option(%s)
def main(bias): return bias
bias = main(standalone_mode=False)
"""
TRAINERS = [
    *(
        ARGPARSE % f"p.add_argument({declared})"
        for declared in (
            "'--bias', action='store_true'",
            "'--bias', action=argparse.BooleanOptionalAction, default=True",
            "'--no-bias', dest='bias', action='store_false'",
            "'--bias', action='store_true'); p.set_defaults(bias=True"
            "); p.add_argument('--plain', dest='bias', action='store_false'",
            "'--bias', type=bool, default=True",
            "'--bias', type=ast.literal_eval, default=True",
            "'--bias', type=lambda text: text.lower() == 'true', default=True",
            "'--bias', type=lambda text: text.lower() == 'true', nargs='?', const=True",
        )
    ),
    CLICK % "'--bias/--plain', default=True",
    CLICK % "'--bias', is_flag=True",
    CLICK % "'--bias', type=bool, default=True",
]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_trainer_reads_what_the_cell_says(script_of, tmp_path, monkeypatch, trainer):
    (tmp_path / "train.py").write_text(trainer)
    for idx, meant in enumerate([True, False]):
        script = script_of(CONFIG, SHEET, idx)
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments(script.text)])
        assert (script.faults, runpy.run_path("train.py")["bias"]) == ([], meant)


def test_type_bool_takes_neither_zero_nor_off_for_true(script_of, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(ARGPARSE % "p.add_argument('--bias', type=bool)")
    for idx, meant in enumerate([True, False]):
        script = script_of(CONFIG, "bias\n1\n0\n", idx)
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments(script.text)])
        assert (script.faults, runpy.run_path("train.py")["bias"]) == ([], meant)
    [fault] = script_of(CONFIG, "bias\noff\n").faults
    assert "--bias is off" in fault


@pytest.mark.parametrize(
    ("trainer", "meant"),
    [
        ("flags.DEFINE_bool('bias', True, '')", ["--nobias"]),
        ("HfArgumentParser(Arguments).parse_args_into_dataclasses()", ["--bias", "FALSE"]),
        ("tyro.cli(main)", ["--no-bias"]),
    ],
)
def test_other_libraries_get_false_in_their_own_way(script_of, tmp_path, trainer, meant):
    (tmp_path / "train.py").write_text(trainer)
    assert arguments(script_of(CONFIG, SHEET, 1).text) == meant


@pytest.mark.parametrize(
    "launch",
    [
        'command = "python -m lab.train {{ args | flags }}"',
        'template = "torchrun"\nvalues.script = "lab/train.py"',
        'template = "torchrun"\nvalues.module = "lab.train"',
    ],
)
@pytest.mark.parametrize("imports", ["from . import options", "from lab.options import parser"])
def test_a_parser_is_found_in_a_file_that_the_trainer_imports(script_of, tmp_path, launch, imports):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/train.py").write_text(f"import torch\n{imports}\n")
    (tmp_path / "lab/options.py").write_text(TRAINERS[1])
    script = script_of(f'{launch}\n[args]\nbias = "{{{{ bias }}}}"', SHEET, 1)
    assert (script.faults, script.text.split()[-1]) == ([], "--no-bias")


@pytest.mark.parametrize(
    "trainer",
    [
        "",
        "add_argument(",
        "p.add_argument('--bias', action='store_true', default=True)",
        "p.add_argument('--bias', action='store_true', default=config.bias)",
        "p.add_argument('--bias', action=Custom)",
        "p.add_argument('--bias', **options)",
    ],
)
def test_false_is_refused_where_nothing_shows_how_to_say_it(script_of, tmp_path, trainer):
    (tmp_path / "train.py").write_text(trainer)
    assert arguments(script_of(CONFIG, SHEET, 0).text) == ["--bias"]
    [fault] = script_of(CONFIG, SHEET, 1).faults
    assert "--bias is FALSE" in fault and "| switch" in fault


@pytest.mark.parametrize(
    ("cure", "meant"),
    [
        ("switch", [["--bias"], []]),
        ("switch('--plain')", [["--bias"], ["--plain"]]),
        ("text", [["--bias", "TRUE"], ["--bias", "FALSE"]]),
    ],
)
def test_the_config_can_say_what_the_trainer_takes(script_of, cure, meant):
    config = CONFIG.replace("{{ bias }}", f"{{{{ bias | {cure} }}}}")
    assert [arguments(script_of(config, SHEET, idx).text) for idx in (0, 1)] == meant


def test_the_configs_own_false_is_left_out_unless_the_option_is_on_by_default(script_of, tmp_path):
    (tmp_path / "train.py").write_text(TRAINERS[1] + "p.add_argument('--resume')")
    config = CONFIG.replace('"{{ bias }}"', "false\nresume = false\nunknown = false")
    assert arguments(script_of(config).text) == ["--no-bias"]


def test_no_is_a_switch_only_to_a_switch(script_of, tmp_path):
    (tmp_path / "train.py").write_text(TRAINERS[1] + "p.add_argument('--save')")
    config = CONFIG + 'save = "{{ bias }}"\nunknown = "{{ bias }}"'
    given = arguments(script_of(config, "bias\nno\n").text)
    assert given == ["--no-bias", "--save", "no", "--unknown", "no"]
