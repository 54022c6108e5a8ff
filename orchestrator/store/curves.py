"""The file that holds a run's brief curve. Its runner writes it; passes and `status` read it."""

import msgspec

from orchestrator.model.curve import BriefCurve
from orchestrator.store.files import read_file, replace_file
from orchestrator.store.paths import Paths

_DECODER = msgspec.json.Decoder(BriefCurve)
_NAME = "curve"  # With no .json, which in this folder marks an attempt's file.


def load_curve(paths: Paths, run_key: str) -> BriefCurve | None:
    try:
        return _DECODER.decode(read_file(paths.attempts / run_key / _NAME))
    except (OSError, msgspec.DecodeError):
        return None


def save_curve(paths: Paths, run_key: str, curve: BriefCurve) -> None:
    replace_file(paths.attempts / run_key / _NAME, msgspec.json.encode(curve), durable=False)
