import pytest

from orchestrator.trainer_logs.tail import last_lines, strip_colour


@pytest.mark.parametrize(
    ("data", "n", "lines"),
    [
        (b"", 3, []),
        (b"a\nb\n", 0, []),
        (b"a\nb\nc\n", 2, ["b", "c"]),
        (b"a\r\n\nc", 9, ["a", "", "c"]),
        (b"a\n\r 1/9\r 2/9\r", 2, ["a", " 2/9"]),
        (b"\xff\n", 1, ["\ufffd"]),
        (b"%d\n" * 50_000 % tuple(range(50_000)), 30_000, [str(n) for n in range(20_000, 50_000)]),
    ],
    ids=range(7),
)
def test_the_last_lines_are_as_a_terminal_shows_them(tmp_path, data, n, lines):
    (log := tmp_path / "log").write_bytes(data)
    assert last_lines(log, n) == (lines, len(data))


def test_a_gigabyte_with_no_newline_gives_its_end(tmp_path):
    with (log := tmp_path / "log").open("wb") as file:
        file.seek(1 << 30)
        file.write(b"the end")
    (line,), end = last_lines(log, 10)
    assert line.endswith("the end") and len(line) <= 1 << 16
    assert end == (1 << 30) + 7


def test_colour_is_stripped():
    assert strip_colour("\x1b[38;2;180;60;0mloss\x1b[0m: 2\x1b[A") == "loss: 2"
