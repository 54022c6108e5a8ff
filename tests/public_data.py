"""Public sheets and logs, read in place from beside the checkout or from $SWEEP_TEST_DATA."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("SWEEP_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def public(name):
    """The path of a public file such as "tables/bigcode_sheet.csv"; skips the test if absent."""
    path = ROOT / name
    if not path.exists():
        pytest.skip(f"the public data set is not here: no {name} under {ROOT}")
    return path
