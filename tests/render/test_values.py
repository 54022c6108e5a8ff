"""A cell reaches the trainer as it was meant, by every way that leads there."""

import csv
import io
import json
import subprocess

import openpyxl
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from orchestrator import Sweep
from orchestrator.config.expressions import where
from orchestrator.model.errors import InputError
from tests.render.rendering import arguments

WAYS = {
    "command": 'command = "python train.py --x {{ x }}"',
    "args": 'command = "python train.py {{ args | flags }}"\n[args]\nx = "{{ x }}"',
    "value": 'command = "python train.py --x {{ y }}"\n[values]\ny = "{{ x }}"',
    "env": 'command = "python train.py --x \\"$X\\""\n[env]\nX = "{{ x }}"',
    "script_args": 'template = "own.sh"\nscript_args = ["{{ x }}"]',
}
HYDRA = 'command = "python train.py {{ args | overrides }}"\n[args]\nx = '


def column(*cells):
    text = io.StringIO()
    csv.writer(text).writerows([["x", "n"], *([cell, 1] for cell in cells)])
    return text.getvalue()


def received(script):
    """The words that train.py gets when bash runs the script."""
    assert script.faults == []
    stand_in = "python() { shift; printf '%s\\0' \"$@\"; }\n"
    ran = subprocess.run(
        ["/bin/bash", "-c", stand_in + script.text], capture_output=True, check=True
    )
    return ran.stdout.decode().split("\0")[:-1]


def refusal_of(script_of, config, sheet):
    """A row's faults, whether or not a script could be made in spite of them."""
    try:
        return "\n".join(script_of(config, sheet).faults)
    except InputError as error:
        return str(error)


@pytest.fixture(autouse=True)
def own_script(tmp_path):
    (tmp_path / "own.sh").write_text('#!/bin/bash\npython train.py --x "$1"\n')


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (["1.10"], "1.10"),
        (["2024.10", "2024.9"], "2024.10"),
        (["1.0", "0.5"], "1.0"),
        (["4.0", "8.0"], "4"),
        (["1e3"], "1000"),
        (["007"], "007"),
        (["10%"], "10%"),
        (["3/4/2024"], "3/4/2024"),
        (["128,256", "64,64"], "128,256"),
        (["599,634", "1,024"], "599634"),
        (["65,536"], "65536"),
        (['=""'], ""),
        (["größer"], "größer"),
    ],
)
def test_a_cell_arrives_as_it_was_meant(script_of, way, cells, meant):
    assert received(script_of(WAYS[way], column(*cells))) == ["--x", meant]


@pytest.mark.parametrize("config", [*WAYS.values(), HYDRA + '"{{ x }}"', HYDRA + '"[{{ x }}]"'])
@pytest.mark.parametrize("cell", ["128,256", "3,224,224", "128_256"])
def test_what_may_be_a_number_or_a_list_is_refused_until_it_is_read_as_text(
    script_of, config, cell
):
    fault = refusal_of(script_of, config, column(cell))
    assert f"column x: {cell} could be a number or a list" in fault
    cured = script_of(config.replace("{{ x }}", "{{ x | text }}"), column(cell))
    assert cell in received(cured)[-1]


def test_a_list_is_not_taken_for_a_number_with_a_decimal_comma(script_of):
    assert "64,64 could be" in refusal_of(script_of, WAYS["args"], "x;lr\n64,64;0,001\n")
    assert received(script_of(WAYS["args"], "x;lr\n12,25;0,001\n0,5;1\n")) == ["--x", "12.25"]


def test_arithmetic_shows_that_a_cell_is_a_number(script_of):
    script = script_of('command = "python train.py {{ x // 2 }} {{ x | int }}"', column("599,634"))
    assert received(script) == ["299817", "599634"]


def test_a_list_that_is_read_as_text_can_share_a_name_with_a_padded_number(script_of):
    config = 'command = "python train.py {{ y }}"\n[values]\ny = "{{ x | text }}-{{ n }}"'
    assert received(script_of(config, 'x,n\n"128,256",0.10\n')) == ["128,256-0.10"]


@pytest.mark.parametrize(
    ("template", "cell", "meant"),
    [
        ("data/v{{ x }}", "2.0", "data/v2.0"),
        ("{{ x }}/train", "2.0", "2.0/train"),
        ("{{ 'v' ~ x }}", "2.0", "v2.0"),
        ("v{{ x | replace('.', '_') }}", "1.10", "v1_10"),
        ("--epochs={{ x }}", "2.0", "--epochs=2"),
        ("-j{{ x }}", "2.0", "-j2"),
        ("checkpoint-{{ x }}", "1000.0", "checkpoint-1000"),
        ("out/lr{{ x }}", "1.00E-03", "out/lr0.001"),
    ],
)
def test_a_name_keeps_a_versions_zero_and_a_count_loses_it(script_of, template, cell, meant):
    config = f'command = "python train.py {template} {{{{ y }}}}"\n[values]\ny = "{template}"'
    assert received(script_of(config, column(cell))) == [meant, meant]


def test_a_resource_is_a_number_however_it_is_spelt(script_of):
    script = script_of('command = "true"\n[resources]\ngpus = "{{ x }}"', column("2.0", "0.5"))
    assert (script.faults, "--gres=gpu:2" in script.options) == ([], True)


def test_a_workbooks_text_cell_is_read_as_a_csvs_is(sweep, tmp_path):
    sweep("", WAYS["args"]).sheet.unlink()
    book = openpyxl.Workbook()
    for cell in ("x", "1.10", 1.1, "007", 1e3, "128,256"):
        book.active.append([cell])
    book.save(tmp_path / "s.xlsx")
    scripts = [Sweep("s.xlsx").script(idx) for idx in range(5)]
    assert [arguments(each.text)[1] for each in scripts[:4]] == ["1.10", "1.1", "007", "1000"]
    assert "could be a number or a list" in scripts[4].faults[0]


@pytest.mark.parametrize(
    ("formula", "cell", "meant"),
    [
        ("{{ x }}", "0.10", 0.1),
        ("{{ x }}", "007", "007"),
        ("{{ x }}", "FALSE", False),
        ("{{ x }}", '=""', ""),
        ("{{ x }}", '="1.10"', "1.10"),
        ("{{ x | text }}", "1.10", "1.10"),
        ("{{ x | text }}", "128,256", "128,256"),
        ("[{{ x | text }}]", "128,256", [128, 256]),
        ("1.10", "1", "1.10"),
    ],
)
def test_hydra_reads_what_was_meant(script_of, formula, cell, meant):
    script = script_of(HYDRA + json.dumps(formula), column(cell))
    [override] = OverridesParser.create().parse_overrides(received(script))
    assert (override.value(), type(override.value())) == (meant, type(meant))


def test_a_version_that_hydra_would_take_for_another_number_is_refused(script_of):
    fault = refusal_of(script_of, HYDRA + '"{{ x }}"', column("1.10"))
    assert "Hydra would read 1.10 as 1.1" in fault and "| text" in fault


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("--x {{ x | default('') }} --n 1", ["--x", "", "--n", "1"]),
        ("{{ empty }} b", ["", "b"]),
        ("{{ ['', 'b'] }}", ["", "b"]),
        ("--tag {{ x | default('') | quote }}", ["--tag", ""]),
        ("--fast {{ x | default('') | raw }}", ["--fast"]),
        ("--n 1 {{ x | default('') }}", ["--n", "1"]),
        ("--fast {{ optional }}", ["--fast"]),
        ("a{{ empty }} 'b {{ empty }} c'", ["a", "b  c"]),
    ],
)
def test_an_empty_value_keeps_its_place_and_an_absent_flag_takes_none(script_of, words, meant):
    values = "[values]\nempty = ''\noptional = \"{{ '--x' if x else '' }}\""
    script = script_of(f'command = "python train.py {words}"\n{values}', column(""))
    assert received(script) == meant


def test_an_empty_default_after_another_option_is_refused(script_of):
    [fault] = script_of("command = \"t --tag {{ x | default('') }}\"", column("")).faults
    assert "x is empty and follows --tag" in fault


def test_false_in_a_table_is_false_in_its_json(script_of):
    config = 'command = "python train.py {{ args | flags }}"\n[args]\noptim.fused = "{{ x }}"'
    assert json.loads(received(script_of(config, column("FALSE")))[1]) == {"fused": False}


def formula(definition, values=""):
    return 'command = "python train.py {{ y }}"\n[values]\n' + f"{values}\ny = '{definition}'"


@pytest.mark.parametrize("cell", ["TRUE", "true", "False", "FALSE"])
@pytest.mark.parametrize(
    "expression",
    [
        "x | int",
        "x | float",
        "1 if x == true else 0",
        "1 if x != false else 0",
        '1 if x == "true" else 0',
        "1 if x is true else 0",
        "0 if x is false else 1",
    ],
)
def test_true_is_true_however_a_template_asks(script_of, expression, cell):
    script = script_of(formula("{{ " + expression + " }}"), column(cell))
    assert received(script) == ["1" if cell.lower() == "true" else "0"]


@pytest.mark.parametrize("cell", ["off", "OFF", "N", "none", "disabled", "-"])
@pytest.mark.parametrize(
    "condition",
    [
        "{% if x %}1{% else %}0{% endif %}",
        "{% if false %}2{% elif true and x %}1{% endif %}",
        "{{ 1 if x else 0 }}",
        "{{ 1 - (not x) }}",
    ],
)
def test_a_word_that_may_mean_false_turns_nothing_on(script_of, condition, cell):
    for config in (formula(condition), f"command = 'python train.py {condition}'"):
        assert f"x is {cell!r}" in refusal_of(script_of, config, column(cell))
        assert received(script_of(config, column("on"))) == ["1"]


@pytest.mark.parametrize(
    ("condition", "meant"),
    [("{% if x %}{{ x }}{% endif %}", "off"), ('{{ 1 if x != "off" else 0 }}', "0")],
)
def test_such_a_word_may_be_passed_on_or_compared(script_of, condition, meant):
    assert received(script_of(formula(condition), column("off"))) == [meant]


@pytest.mark.parametrize("use", ["N | default(7)", "N | d(7)", "N if N is defined else 7"])
@pytest.mark.parametrize("name", ["share", "doubled"])
def test_a_default_stands_in_for_an_empty_cell_but_not_for_an_error(script_of, use, name):
    values = 'share = "{{ 8 / x }}"\ndoubled = "{{ 2 * share }}"'
    config = formula("{{ " + use.replace("N", name) + " }}", values)
    assert received(script_of(config, column(""))) == ["7"]
    assert "division by zero" in refusal_of(script_of, config, column("0"))
    assert "share cannot be worked out" in refusal_of(script_of, config, column("TBD"))


@pytest.mark.parametrize("conversion", ["int", "float"])
def test_a_word_does_not_become_zero(script_of, conversion):
    config = formula("{{ x | " + conversion + " }}")
    assert "'TBD' is not a number" in refusal_of(script_of, config, column("TBD"))
    assert received(script_of(config.replace(conversion, f"{conversion}(7)"), column("TBD"))) == [
        "7"
    ]


@pytest.mark.parametrize("batch", ['"32"', '"{% if x %}32{% else %}64{% endif %}"'])
@pytest.mark.parametrize(
    ("arithmetic", "meant"), [("B * 2", "64"), ("3 * B", "96"), ("B + B", "64")]
)
def test_arithmetic_does_not_repeat_a_number_that_is_a_text(script_of, batch, arithmetic, meant):
    config = formula("{{ " + arithmetic + " }}", f"b = {batch}")
    assert "'32' is a text" in refusal_of(script_of, config.replace("B", "b"), column("1"))
    assert received(script_of(config.replace("B", "b | int"), column("1"))) == [meant]


@pytest.mark.parametrize(
    ("definition", "meant"),
    [
        ('{{ "1" * x }}', "111"),
        ("{{ x | text * 2 }}", "33"),
        ('{{ x | string + "000" }}', "3000"),
        ("{{- x }}", "3"),
        ("{{- x * 2 -}}", "6"),
        ("{{ -x }}", "-3"),
        ("{ {{ x }} }", "{ 3 }"),
    ],
)
def test_a_formula_gives_what_it_would_in_a_template(script_of, definition, meant):
    assert received(script_of(formula(definition), column("3"))) == [meant]


@pytest.mark.parametrize(("writer", "load"), [("tojson", json.loads), ("yaml", yaml.safe_load)])
def test_a_table_that_is_written_out_keeps_false_and_small_numbers(script_of, writer, load):
    table = 'table = { fused = "{{ x }}", eps = 1e-8, name = "1e-8" }'
    [text] = received(script_of(formula("{{ table | " + writer + " }}", table), column("FALSE")))
    assert load(text) == {"fused": False, "eps": 1e-8, "name": "1e-8"}


@pytest.mark.parametrize("test", ["bias", "bias == true", "bias == 'true'", "bias | int"])
def test_where_tells_true_from_false(test):
    passes = where(test, ["bias"])
    assert [passes({"bias": cell}) for cell in ("TRUE", "FALSE")] == [True, False]
