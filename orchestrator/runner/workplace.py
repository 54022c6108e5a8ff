"""Where an attempt runs: in the working folder while that has its frozen code, or in a copy."""

import os
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from orchestrator.runner.claim import Claim
from orchestrator.store import git
from orchestrator.store.code_copies import CodeCopy
from orchestrator.store.snapshots import assigned_code, edited_files

MOST_EDITED = 10
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_SEARCH_PATHS = ("PYTHONPATH", "PATH")


class Workplace:
    """The folder and code of one attempt. The job itself starts in the sweep's working folder."""

    def __init__(self, claim: Claim) -> None:
        self._claim, self._paths, self._key = claim, claim.paths, claim.task.key
        self._code = assigned_code(self._paths, self._key)
        self._copy: CodeCopy | None = None
        self._frozen: list[str] = []
        self.folder, self.snapshot = Path.cwd(), self._code.digest if self._code else ""
        self.version = self._code.version if self._code else self._version_in_place()

    @property
    def is_a_copy(self) -> bool:
        return self._copy is not None

    def prepare(self) -> None:
        if left := CodeCopy.left_by(self._paths, self._key):
            left.dissolve()
        code = self._code
        if code and (code.always_copied or self._edited(1)):
            self._copy = CodeCopy(self._paths, self._key, code)
            is_inside = self.folder.is_relative_to(self._copy.root)  # Or `--chdir` led elsewhere.
            self._frozen = self._copy.make(self.folder if is_inside else self._copy.root)
            self.folder = self._copy.mirrored(self.folder) if is_inside else self.folder

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The preamble puts SWEEP_IMPORTS on PYTHONPATH, after `setup` may have replaced that.

        A container mounts SWEEP_COPY_OF, since the copy's links lead there, and since the script's
        own mount of the project has been redirected to the copy.
        """
        variables = {"SWEEP_CODE": self._code.version if self._code else ""}
        variables |= {"SWEEP_IMPORTS": "", "SWEEP_COPY_OF": ""}
        if self._copy:
            variables["SWEEP_COPY_OF"] = str(self._copy.root)
            variables["SWEEP_IMPORTS"] = os.pathsep.join(map(str, self._import_folders(self._copy)))
            variables |= dict.fromkeys({"PWD", "SLURM_SUBMIT_DIR"} & {*env}, str(self.folder))
            variables |= {n: self.redirected(env[n]) for n in _SEARCH_PATHS if n in env}
        return variables

    def redirected(self, text: str) -> str:
        """The text, with each absolute path of frozen code replaced by that of its copy."""
        if not (copy := self._copy):
            return text
        frozen = {str(each) for name in self._frozen for each in (Path(name), *Path(name).parents)}

        def in_the_copy(path: re.Match[str]) -> str:
            is_frozen = os.path.normpath(f".{path[1]}") in frozen
            return f"{copy.mirrored(copy.root)}{path[1]}" if is_frozen else path[0]

        roots = "|".join(map(re.escape, _spellings(copy.root)))
        return re.sub(
            rf"(?<![\w./~-])(?:{roots})((?:/[\w.+@-]*)*)(?![\w.$*{{-])", in_the_copy, text
        )

    def edited_meanwhile(self) -> tuple[str, ...]:
        """The frozen files that were edited while the attempt ran among them."""
        return () if self._copy else self._edited(MOST_EDITED)

    def leave(self) -> list[Path]:
        """As `CodeCopy.dissolve`. Once a later attempt has been claimed, the copy is that one's."""
        is_ours = self._copy and self._claim.files.last_number() == self._claim.attempt.number
        return self._copy.dissolve() if self._copy and is_ours else []

    def _edited(self, most: int) -> tuple[str, ...]:
        if self._code is None:
            return ()
        edited = edited_files(self._paths, self._code.digest, self._paths.located(self._code.root))
        return tuple(islice(edited, most))

    def _version_in_place(self) -> str | None:
        script = self._claim.script
        if script.snapshot:
            return script.commit
        return git.described_head(self.folder, self._paths.name)

    def _import_folders(self, copy: CodeCopy) -> list[Path]:
        """`pip install -e` makes Python import from the project, and from the clones inside it."""
        folders = []
        for file in (copy.root / name for name in self._frozen if name.endswith(_PROJECT_FILES)):
            has_source = copy.mirrored(source := file.parent / "src").is_dir()
            packages = source if has_source else file.parent
            if file.parent == copy.root or any(packages.glob("*.egg-info")):
                folders.append(copy.mirrored(packages))
        return list(dict.fromkeys(folders))


def _spellings(folder: Path) -> list[str]:
    home = Path.home().resolve()
    if folder == home or not folder.is_relative_to(home):
        return [str(folder)]
    below = folder.relative_to(home)
    return [str(folder), *(f"{each}/{below}" for each in (Path.home(), "~", "$HOME", "${HOME}"))]
