import copy

import jinja2.sandbox
import pytest

from orchestrator.sheet import canonical, column_name, parse_value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1.00E+05", 100_000),
        ("4.0", 4),
        ("1,024", 1024),
        ("100_000", 100_000),
        ("1\u202f024", 1024),
        ("3.00E+19", 3 * 10**19),
        ("1.23E+23", 123 * 10**21),
        ("18446744073709551617", 2**64 + 1),
        ("−5", -5),
        ("3.00E-04", 0.0003),
        ("3,00E-04", 0.0003),
        ("\uff11\uff12", 12),
        (" .5 ", 0.5),
        ("0,1", "0,1"),
        ("969,30,1", "969,30,1"),
        ("1234e567", "1234e567"),
        ("1.2.3", "1.2.3"),
        ("nan", "nan"),
        ('="007"', "007"),
        ("python\u00a0train.py", "python train.py"),
    ],
)
def test_a_text_becomes_the_value_that_a_trainer_accepts(text, value):
    assert (parse_value(text), type(parse_value(text))) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "number"),
    [("007", 7), ("16G", 16e9), ("1.3B", 1.3e9), ("1856k", 1_856_000), ("11%", 0.11)],
)
def test_a_number_whose_spelling_matters_counts_but_shows_as_typed(text, number):
    value = parse_value(text)
    assert value * 2 == number * 2
    assert str(value) == f"{value}" == str(copy.deepcopy(value)) == text


def test_a_template_sees_truth_and_spelling():
    template = jinja2.sandbox.SandboxedEnvironment().from_string(
        "{{ size }} {{ size // 1000 }} {{ flash }}{% if flash %} on{% endif %}"
    )
    assert template.render(size=parse_value("1.3B"), flash=parse_value("No")) == "1.3B 1300000 No"


def test_a_translated_boolean_reaches_the_script_in_english():
    assert (parse_value("FALSCH"), bool(parse_value("FALSCH"))) == ("FALSE", False)
    assert (parse_value("VRAI"), bool(parse_value("VRAI"))) == ("TRUE", True)


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("2:00:00", "02:00:00"),
        ("48:00:00", "48:00:00"),
        ("8:00:00 PM", "20:00:00"),
        ("12:30 AM", "00:30:00"),
        ("1/2/1900 12:00:00 AM", "48:00:00"),
        ("02.01.1900 06:00", "54:00:00"),
        ("1900-01-01 12:00:00", "36:00:00"),
        ("1 days 02:00:00", "26:00:00"),
        ("30:00", "30:00"),
        ("1-12:00:00", "1-12:00:00"),
        ("2024-01-02 06:00:00", "2024-01-02 06:00:00"),
    ],
)
def test_a_time_limit_comes_back_from_a_time_value(text, time):
    assert parse_value(text) == time


# Fingerprints on users' disks are hashes of these forms. They can be added to, never changed.
@pytest.mark.parametrize(
    ("form", "spellings"),
    [
        ("0.0003", ["3.00E-04", "0.00030", "0.03%", 3e-4]),
        ("0.3", ["0.3", 0.1 + 0.2]),
        ("0.00000001", ["1e-8", 1e-8]),
        ("1300000000", ["1.3B", "1,300,000,000", "1.3E+09", 1.3e9, 1_300_000_000]),
        ("1" + "0" * 23, ["1E+23", 1e23, 10**23]),
        ("9007199254740993", ["9007199254740993", 2**53 + 1]),
        ("7", ["007", "7.0", 7, 7.0]),
        ("0", ["-0", 0, -0.0]),
        ("true", ["TRUE", "yes", "WAHR", True]),
        ("false", ["False", "no", False]),
        ("02:00:00", ["2:00:00", "2:00:00 AM"]),
        ("a\nB", [" a\r\nB ", "a\nB"]),
        ("inf", ["inf", float("inf")]),
    ],
)
def test_every_spelling_of_a_value_has_one_canonical_form_for_ever(form, spellings):
    parsed = [parse_value(text) for text in spellings if isinstance(text, str)]
    assert {canonical(value) for value in spellings + parsed} == {form}


@pytest.mark.parametrize(
    ("header", "name"),
    [
        (" Learning  Rate ", "learning_rate"),
        ("LEARNING-RATE", "learning_rate"),
        ("tok / sec", "tok_sec"),
        ("NEW # params", "new_params"),
        ("2nd stage", "_2nd_stage"),
        ("Größe", "größe"),
        ("%", "_"),
    ],
)
def test_a_header_gives_an_identifier(header, name):
    assert column_name(header) == name
