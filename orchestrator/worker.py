"""`python -m orchestrator.worker HOME POOL`: what a job that holds many runs runs."""

import sys
from contextlib import suppress
from pathlib import Path
from subprocess import SubprocessError

from orchestrator.backends.choice import pack_of
from orchestrator.runner.claim import make_a_pass
from orchestrator.store.pass_request import pass_requested
from orchestrator.store.paths import Paths

_NO_RUN = "worker"  # In place of the key of the run whose job makes the pass.


def main(home: str, pool: str) -> int:
    paths = Paths(Path(home))

    def tell_the_sweep(may_share: bool) -> None:
        with (
            suppress(OSError, SubprocessError),
            pass_requested(paths, only_report=False) as is_ours,
        ):
            if is_ours or not may_share:
                make_a_pass(paths, _NO_RUN)

    return pack_of(paths, pool).work(tell_the_sweep)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
