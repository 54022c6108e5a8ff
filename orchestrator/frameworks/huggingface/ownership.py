"""Which run a Hugging Face `output_dir` belongs to, when it lies outside the run folder.

A hidden file holds the run's id. It lies beside the folder if it can, since many training scripts
refuse a new `output_dir` that is not empty. templates/_launcher.sh.j2 writes and checks the same
file, because only the script sees a folder that lies in a container or follows a `cd`.
"""

import os
from contextlib import suppress
from pathlib import Path

from orchestrator.store.files import replace_file

CURE = "Move that folder away, or leave output_dir out, so that each run saves in its run folder."


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self._path = path = Path(os.path.realpath(path))
        self._owner_file = path / ".sweep-run"
        if path.parent.name and os.access(path.parent, os.W_OK):
            self._owner_file = path.with_name(f".{path.name}.sweep-run")

    def owner(self) -> str:
        """The id of the run that owns the folder, if any. A folder that was moved has no owner."""
        with suppress(OSError):
            if self._path.is_dir():
                return self._owner_file.read_text(errors="replace").partition("\n")[0]
        return ""

    def checkpoints(self) -> list[Path]:
        return sorted(self._path.glob("checkpoint-[0-9]*"))

    def check(self, run_id: str, began: float | None, inherited: int | None) -> None:
        """Raises OSError if the folder is another run's.

        This run's script first ran at `began`. A branch has `inherited` one step's checkpoint.
        """
        owner = self.owner()
        if owner == run_id:
            return
        saved = [path for path in self.checkpoints() if path.name != f"checkpoint-{inherited}"]
        # A row has one live run, so another run of this row that saved nothing is not in the way.
        is_same_row = owner.rpartition("-run")[0] == run_id.rpartition("-run")[0]
        if owner and (saved or not is_same_row):
            raise OSError(f"its output_dir {self._path} belongs to the run {owner}. {CURE}")
        if any(began is None or path.stat().st_mtime < int(began) for path in saved):
            raise OSError(f"its output_dir {self._path} has another run's checkpoints. {CURE}")
        if os.path.lexists(self._owner_file):
            self._owner_file.unlink()

    def take(self, run_id: str) -> None:
        """Records the owner after `check`. For a folder with no checkpoint, the script does so."""
        if self.checkpoints() and not self.owner():
            replace_file(self._owner_file, f"{run_id}\n".encode())
