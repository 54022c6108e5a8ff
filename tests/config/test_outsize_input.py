"""A refusal is short however long the input, and keeps its start and its end."""

import pytest

from orchestrator.model.errors import InputError

LONG = 200_000
ECHO = 'command = "echo {{ n }}"\n'
CASES = {
    "a word": (f"n,time\n1,{'x' * LONG}\n", ECHO, "row 0: time"),
    "words": (f"n,time\n1,{'x ' * LONG}\n", ECHO, "row 0: time"),
    "a formula": (f'n\n"=A{(chr(10) + "+1") * LONG}"\n', ECHO, "or type the value"),
    "an idx": (f"n,idx\n1,{'x' * LONG}\n", ECHO, "or rename the column"),
    "rows": (
        "n,time\n" + "".join(f"1,x{n}{'y' * 5000}\n" for n in range(50)),
        ECHO,
        "other faults",
    ),
    "a key": ("n\n1\n", f"{'k' * LONG} = 1", "unknown key"),
    "keys": ("n\n1\n", "".join(f"k{n} = 1\n" for n in range(20_000)), "unknown key 'k0'"),
    "a name": ("n\n1\n", f'command = "{{{{ {"x" * LONG} }}}}"', "is not a column"),
    "entries": ("n\n1\n", "[values]\n" + "".join(f"k{n} = 1\n" for n in range(1001)), "1,000"),
    "a dotted key": ("n\n1\n", "[values]\n" + "v." * LONG + "v = 1", "line 2: a key has more"),
    "a quoted key": ("n\n1\n", "values = {" + '"v" . ' * 40 + "v = 1}", "more than 32 parts"),
    "a table's name": ("n\n1\n", "[[" + "v." * LONG + "v]]", "more than 32 parts"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_is_short(sweep, case):
    sheet, config, said = CASES[case]
    with pytest.raises(InputError) as refusal:
        sweep(sheet, config).submit(dry_run=True)
    assert said in str(refusal.value)
    assert len(str(refusal.value)) < 4000


def test_a_long_argument_is_not_echoed_whole(local):
    assert len(local.sweep("submit", "s.csv", "--backend", "x" * 50_000, code=2).stderr) < 1000
