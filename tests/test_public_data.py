"""A test run says what it skipped for want of the public data, and CI refuses a needless skip."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.processes

TESTS = """
import pytest
from tests import public_data

public_data.BESIDE_THE_CHECKOUT = public_data.ROOT

@pytest.mark.parametrize("name", ["a.csv", "b.csv"])
def test_data(name):
    public_data.public(name)

def test_other():
    pytest.skip("for another reason")
"""


@pytest.mark.parametrize(
    ("files", "required", "skipped", "code"),
    [([], "1", "2 tests", 0), (["a.csv"], "", "1 test", 0), (["a.csv"], "1", "0 tests", 1)],
)
def test_skips_are_counted_across_workers_and_fail_in_ci_if_the_data_is_there(
    tmp_path, files, required, skipped, code
):
    (tmp_path / "test_it.py").write_text(TESTS)
    (data := tmp_path / "data").mkdir()
    for name in files:
        (data / name).touch()
    env = {"SWEEP_TEST_DATA": str(data), "SWEEP_REQUIRE_DATA": required}
    # With the usual base for temporary files, pytest would close it to the testbed's user.
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-n", "1", "--basetemp", "temp"],
        cwd=tmp_path,
        env=os.environ | env | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert f"\n{skipped} skipped for want of the public data" in done.stdout
