from orchestrator.model.attempt import Fault, Reason
from orchestrator.trainer_logs.reader import error_excerpt
from tests.trainer_logs.reading import read_log, traceback


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def test_an_excerpt_is_the_failing_ranks_traceback_alone(tmp_path):
    pairs = zip(
        traceback("KeyError: 1", "[rank1]: "), traceback("OSError", "[rank2]: "), strict=True
    )
    log = write(tmp_path / "log", ["[rank1]: é\r\nchatter"] * 9 + [x for p in pairs for x in p])
    fault = read_log(log).fault
    assert error_excerpt(log, fault) == traceback("KeyError: 1")
    assert error_excerpt(log, fault, lines=2) == ["    go()", "KeyError: 1"]


def test_an_excerpt_is_found_though_the_reader_missed_the_logs_first_lines(tmp_path):
    fault = read_log(write(tmp_path / "log", traceback("KeyError: 1"))).fault
    log = write(tmp_path / "log", ["sweep: attempt 1 starts"] * 9 + traceback("KeyError: 1"))
    assert error_excerpt(log, fault) == traceback("KeyError: 1")


def test_a_fault_from_outside_the_log_is_its_own_excerpt(tmp_path):
    assert error_excerpt(write(tmp_path / "log", ["x"]), Fault(Reason.HANG, "No step")) == [
        "No step"
    ]
