import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.render.quoting import resolve, word

HOSTILE = [
    "$(touch x)",
    "`touch x`",
    "'; touch x; '",
    '"; touch x; "',
    "a\ntouch x",
    "a\\",
    "*",
    "~",
    "a b",
]


def fill(script, value):
    return resolve(script.replace("CELL", word(value)), False, lambda _: "cell")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.text(st.sampled_from("ab $()`'\"\\\n;&|<>*?~#{}!é\t"), min_size=1) | st.sampled_from(HOSTILE)
)
def test_any_cell_reaches_the_program_as_one_word_of_text(value):
    script, faults = fill("printf '%s|' CELL --x=CELL", value)
    assert faults == []
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    assert printed.decode() == f"{value}|--x={value}|"


@pytest.mark.parametrize(
    "script",
    [
        'echo "CELL"',
        "echo 'CELL'",
        "echo $'CELL'",
        "echo `echo CELL`",
        'bash -c "echo \\"a\\" CELL"',
        'echo "$(echo CELL)"',
        "# note CELL",
        "true # note CELL",
        "cat <<END\nCELL\nEND",
        "cat <<-'END' | tee\n\tx\n\tCELL\n\tEND",
        "echo $((CELL + 1))",
        "(( CELL ))",
        "[[ CELL -eq 1 ]]",
        "echo ${x:-CELL}",
        "echo ${x[CELL]}",
        "echo $CELL",
        "echo \\CELL",
    ],
)
def test_a_special_cell_is_refused_where_quotes_would_not_protect_it(script):
    [fault] = fill(script, "$(touch x)")[1]
    assert "special to the shell" in fault
    assert fill(script, "plain-1.5")[1] == []


@pytest.mark.parametrize(
    "before",
    [
        "# it's a comment\n",
        'echo "it\'s" \'"\' \\" $# a#b\n',
        "echo 'a\\' \"$'\"\n",
        "cat <<END\nit's\nEND\n",
        'cat <<<"x"; echo $((1 << 2)) ${#list[@]}\n',
        'x="$(echo "a")"; [[ -n $x ]]\n',
        "case $x in a) true;; esac\n",
        "f() {\n",
    ],
)
def test_what_comes_before_a_cell_does_not_confuse_its_quoting(before):
    assert fill(before + "echo CELL", "a b") == (before + "echo 'a b'", [])
