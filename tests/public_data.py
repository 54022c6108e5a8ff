"""Public sheets and logs, read in place from beside the checkout or from $SWEEP_TEST_DATA."""

import os
from pathlib import Path

import pytest

BESIDE_THE_CHECKOUT = Path(__file__).parents[2] / "shared" / "data"
ROOT = Path(os.environ.get("SWEEP_TEST_DATA", BESIDE_THE_CHECKOUT))
ABSENT = "the public data set is not here"  # conftest.py counts the skips that give this reason.


def case(name):
    """The path of a small input such as "nemo.log", in the folder beside the data set."""
    path = ROOT.parent / "cases" / name
    return path if path.exists() else pytest.skip(f"{ABSENT}: no {path}")


def public(name):
    """The path of a public file such as "tables/bigcode_sheet.csv".

    Without the file, the test is skipped. Under $SWEEP_REQUIRE_DATA it fails if the machine has
    the data set, since a renamed file or a wrong $SWEEP_TEST_DATA would otherwise go unnoticed.
    """
    path = ROOT / name
    if path.exists():
        return path
    if os.environ.get("SWEEP_REQUIRE_DATA"):
        for folder in (ROOT, BESIDE_THE_CHECKOUT):
            if any(folder.glob("*")):
                pytest.fail(f"the public data set is in {folder}, but there is no {path}")
    pytest.skip(f"{ABSENT}: no {name} under {ROOT}")
