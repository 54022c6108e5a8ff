"""The variables that rows were submitted with, so that it is no matter who makes a later pass."""

import os
import re
from pathlib import Path

from orchestrator.records.script import ScriptRef
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths

# Secrets never reach the disk, and what belongs to a login would be out of date.
_SECRET = (
    r"SECRET|PASSW|APIKEY|(?:^|_)(?:TOKEN|KEY|PASS|PWD|PAT|AUTH|CREDENTIALS?|JWT|COOKIE)(?:_|=)"
)
_PASSWORD_IN_URL = r"://[^/\s]*@"
_OF_THE_LOGIN = r"^(?:SSH_|XDG_RUNTIME|XDG_SESSION|DBUS_|KRB5CC|DISPLAY=|SLURM_CONF)"
_UNFROZEN = re.compile(rf"^[^=]*?(?:{_SECRET})|{_PASSWORD_IN_URL}|{_OF_THE_LOGIN}", re.IGNORECASE)


def freeze_environment(paths: Paths, scripts: str) -> None:
    """Keep this process's variables beside a file of scripts, for its owner's eyes alone."""
    entries = (f"{k}={v}\0" for k, v in os.environ.items() if _is_frozen(k, v))
    replace_file(_file(paths, scripts), os.fsencode("".join(entries)), mode=0o600)


def environment_of(paths: Paths, script: ScriptRef) -> dict[str, str]:
    """The variables that were frozen with a script, and this process's for those that never are."""
    try:
        entries = os.fsdecode(_file(paths, script.file).read_bytes()).split("\0")[:-1]
    except FileNotFoundError:
        return dict(os.environ)
    frozen = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    return {k: v for k, v in os.environ.items() if not _is_frozen(k, v)} | frozen


def _is_frozen(name: str, value: str) -> bool:
    return not _UNFROZEN.search(f"{name}={value}")


def _file(paths: Paths, scripts: str) -> Path:
    return (paths.scripts / scripts).with_suffix(".env")
