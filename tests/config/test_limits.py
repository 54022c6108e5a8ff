"""Templates that run away, and text that cannot be a path."""

import json
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import InputError
from orchestrator.config import limits

SHEET = "params,n\n" + "".join(f"7e9,{n}\n" for n in range(1000))

EXPRESSIONS = [
    "2 ** params",
    "10 ** 5000",
    "9 ** (9 ** 9)",
    "(10 ** 3000) * (10 ** 3000)",
    "'x' * 10 ** 10",
    "params * [n]",
    "[[[n] * 1000] * 1000] * 1000",
    "'x' | center(params)",
    "'x' | center(width=10 ** 10)",
    "'a\\nb' | indent(params)",
    "'%9999999999d' | format(n)",
    "'%*d' % (params, n)",
    "'%.9999999999f' % n",
    "('%(a)s' * 99999) % {'a': 'x' * 99999}",
    "'{:>9999999999}'.format(n)",
    "'{:>{w}}'.format_map({'w': params})",
    "'{0:>{1}}'.format(n, params)",
    "range(99999) | join('x' * 99999)",
    "('x' * 99999).join('y' * 99999)",
    "('x' * 99999) | replace('x', 'y' * 99999)",
    "[n] | batch(params, 0) | list",
    "[n] | slice(params) | list",
    "[n] | tojson(params)",
    "['x'] | map('center', params) | list",
    "n | round(-params)",
    "n | round(params, 'ceil')",
    "'x'.ljust(params)",
    "'x'.zfill(params)",
    "'\\t'.expandtabs(params)",
    "n.to_bytes(params, 'big')",
    "range(params) | list",
    "lipsum(params)",
    "n | dictsort",
    "n | no_such_filter",
    "(" * 500 + "n" + ")" * 500,
    "1" * 5000,
]
LOOP = "{% for i in range(99999) %}"
STATEMENTS = [
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    "{% macro m(k) %}{% if k %}{{ m(k - 1) }}{{ m(k - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
    LOOP * 3 + "{% endfor %}" * 3,
    LOOP * 2 + "text" * 100 + "{% endfor %}" * 2,
    LOOP + "{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% for i in range(500) %}{% for j in range(500) %}{% endfor %}{% endfor %}",
    "{% set s = namespace(x='x') %}" + LOOP + "{% set s.x = s.x ~ s.x %}{% endfor %}",
    "{% set s = namespace(x=3) %}" + LOOP + "{% set s.x = s.x * s.x %}{% endfor %}",
    "{% set s = namespace(x=1) %}" + LOOP + "{% set s.x = [s.x, s.x] %}{% endfor %}",
    "{% set x = [n] %}" + LOOP + "{{ x.extend(x) or '' }}{% endfor %}",
    "{% set x = [n] %}{% for i in x %}{{ x.append(i) or '' }}{% endfor %}",
    "{% for i in [n] recursive %}{{ loop([i]) }}{% endfor %}",
    "{% for i in [n] %}" * 30 + "{% endfor %}" * 30,
    "{{ 'x' * 999000 }}{{ n }}",
]


@pytest.fixture
def small_reserve(monkeypatch):
    """What runs without end is stopped sooner, so that these tests are quick."""
    monkeypatch.setattr(limits, "RESERVE_SECONDS", 0.1)


def refusal(sweep, **options):
    with pytest.raises(InputError) as caught:
        sweep.submit(dry_run=True, **options)
    return str(caught.value)


def brief(value):
    return value[:50]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=brief)
def test_an_expression_that_runs_away_is_refused_wherever_it_stands(
    sweep, small_reserve, expression
):
    sheet, template = "params,n\n7e9,1\n", f"{{{{ {expression} }}}}"
    assert refusal(sweep(sheet, f"command = 'x {{{{ v }}}}'\nvalues.v = {json.dumps(template)}"))
    assert refusal(sweep(sheet, f"command = {json.dumps('x ' + template)}"))
    assert refusal(sweep(f'params,n,command\n7e9,1,"x {template}"\n', ""))
    assert "--where" in refusal(sweep(sheet, "command = 'x'"), where=expression)


@pytest.mark.parametrize("template", STATEMENTS, ids=brief)
@pytest.mark.thorough
def test_a_template_that_runs_away_on_a_thousand_rows_is_refused(sweep, small_reserve, template):
    assert refusal(sweep(SHEET, f"command = 'x {{{{ v }}}}'\nvalues.v = {json.dumps(template)}"))
    assert refusal(sweep(SHEET, f"command = {json.dumps('x ' + template)}"))


@pytest.mark.parametrize(
    "double", ['"{{{{ v{0} ~ v{0} }}}}"', '["{{{{ v{0} }}}}", "{{{{v{0}}}}}"]']
)
@pytest.mark.thorough
def test_values_that_double_each_other_are_refused(sweep, small_reserve, double):
    values = "".join(f"v{k + 1} = {double.format(k)}\n" for k in range(60))
    config = f"command = 'x {{{{ v60 }}}}'\n[values]\nv0 = 'x'\n{values}"
    assert "cannot be worked out" in refusal(sweep(SHEET, config))


@pytest.mark.parametrize("tag", ["include 't.j2'", "extends 't.j2'", "import 't.j2' as t"])
def test_a_template_that_uses_itself_is_refused(sweep, tmp_path, tag):
    (tmp_path / "t.j2").write_text(f"{{% {tag} %}}")
    assert "includes itself" in refusal(sweep("n\n1\n", "template = 't.j2'"))


def test_only_the_row_whose_number_is_too_large_is_refused(sweep):
    made = sweep("k\n3\n7e9\n", "command = 'x {{ 2 ** k }}'")
    assert "row 1: the result would have more than 4,000 digits" in refusal(made)
    assert made.submit(0, dry_run=True).started == [0]


def test_a_value_that_cannot_be_stored_is_its_rows_error(sweep):
    config = """command = 'x {{ v }}'\nvalues.v = "{{ {n: 1, 'a': 2} }}" """
    assert "row 0: a value cannot be stored" in refusal(sweep("n\n1\n", config))


def test_the_limits_hold_in_any_thread(sweep, small_reserve):
    made = sweep(SHEET, f"command = '{LOOP * 2}{'{% endfor %}' * 2}'")
    with ThreadPoolExecutor(2) as pool:
        assert all("takes too long" in said for said in pool.map(refusal, [made, made]))


def test_the_command_line_exits_with_2_in_under_2_gb(sweep):
    sweep(SHEET, "command = 'x {{ v }}'\nvalues.v = \"{{ 'x' * 10 ** 10 }}\"")
    ended = subprocess.run(
        [sys.executable, "-m", "orchestrator", "submit", "s.csv", "--dry-run"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2
    assert "v cannot be worked out: the result would be longer than" in ended.stderr


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("'{:>{w},}'.format(params, w=3)", "7,000,000,000"),
        ("'%.*f' % (1, params)", "7000000000.0"),
        ("'%d' | format(params)", "7000000000"),
        ("params | center(3) | replace('7', params) | length", "19"),
        ("1 ** params + 2 ** 10", "1025"),
        ("params | round(-3)", "7000000000"),
        ("range(3) | map('string') | join('-')", "0-1-2"),
        ("(n | string).zfill(3)", "001"),
        ("missing | default(10 ** 12)", "1000000000000"),
    ],
)
def test_large_numbers_in_ordinary_expressions_are_left_alone(sweep, expression, result):
    made = sweep("params,n\n7e9,1\n", f'command = "x {{{{ {expression} }}}}"')
    assert made.script(0).text.splitlines()[-1] == f"x {result}"


def test_a_long_command_with_no_slash_is_not_taken_for_a_file(sweep):
    command = "python train.py" + "".join(f" --a-long-flag-{k} {{{{ n }}}}" for k in range(14))
    assert sweep("n\n1\n", f"command = '{command}'").submit(dry_run=True).started == [0]
    assert sweep(f"n,command\n1,{command}\n", "").submit(dry_run=True).started == [0]


@pytest.mark.parametrize("name", ["x" * 300, "é" * 200, "d/" * 3000, "~nobody-at-all/x"], ids=brief)
@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("template = 'NAME'", "there is no template"),
        ("""command = '{% include "NAME" %}'""", "there is no template"),
        ("template = 'torchrun'\nvalues.script = 'NAME'", "there is no file"),
        ("command = 'x'\ncontainer.image = 'NAME.sif'", "there is no image"),
        ("command = 'x'\nrun_root = 'NAME'", "run_root cannot be a folder"),
    ],
)
def test_a_name_that_no_file_could_have_is_refused_like_a_missing_file(sweep, config, said, name):
    assert said in refusal(sweep("n\n1\n", config.replace("NAME", name)))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ('command = "x\\u0000"', "holds \\u0000"),
        ('command = "x"\nrun_root = "a\\u0000"', "holds \\u0000"),
        ("""command = "x {{ '%c' | format(0) | raw }}" """, "NUL character"),
    ],
)
def test_a_nul_is_refused(sweep, config, said):
    assert said in refusal(sweep("n\n1\n", config))
