"""The environment that rows were submitted with, which their jobs get whoever sends them later.

Beside each file of scripts lie its variables (`.env`) and the names of its secrets (`.withheld`).
A secret's value lives in memory alone: in the command that accepted the rows, and in a keeper.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths

# The variable that hands a local keeper the secrets for each file of scripts, as JSON.
_CARRIED = "SWEEP_SECRETS"

# These say how to reach the cluster now, so they always come from the process that sends a job.
_FROM_SENDER = ("SLURM_CONF", "SLURM_JWT", "KRB5CCNAME")

_SECRET_NAME = (
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEB_?HOOK|HOOK_UR[LI]|CONN(ECTION)?_?STR|AUTHORIZATION"
    r"|(API|ACCESS|PRIVATE)_?KEY|(API|ACCESS|AUTH)_?TOKEN|(^|_)(DSN|JWT|COOKIES?|BEARER|CREDS)(_|$)"
)
_SECRET_VALUE = (
    r"://(?!git@)[^/\s]*@(?!sha256:)"  # A URL with a password or a token before its host.
    r"|://hooks\.|://\S*(webhook|hc-ping\.com/|/bot\d+:)"
    r"|[?&](\w*token|\w*key|sig|[\w-]*signature)=[^$\s]"
    r"|(password|secret|(api|account|access)[-_]?key)[\"']?[=:] ?[\"']?[^$\s\"']|;\s*pwd="
    r"|PRIVATE KEY-----|\bbearer [\w.-]{8}"
    r"|(?<![\w/.-])(hf_[a-z0-9]{30}|gh[pousr]_\w{30}|github_pat_|glpat-|xox[abp]-|sk-[\w-]{20})"
)
# These words name a secret in HF_TOKEN and DB_PASS, and a setting in EOS_TOKEN and NUM_PASS.
_AMBIGUOUS_NAME = r"TOKEN\d*(_|$)|(^|_)(KEY|(SSH|DB)?PASS|PWD|PAT|AUTH)\d*(_|$)"
_TRAINING_WORD = (
    r"(^|_)(MAX|MIN|NUM|N|PER|LEN|LENGTH|SIZE|COUNT|LIMIT|BUDGET|DIM|HEADS?|RATE|RATIO|PROB|DROPOUT"
    r"|PAD|PADDING|EOS|BOS|EOT|EOD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|PREFIX|SUFFIX"
    r"|SORT|GROUP|SPLIT|CACHE|JSON|TEXT|LABEL|INPUT|OUTPUT|TARGET|PROMPT|RESPONSE|ANSWER|CONTENT"
    r"|COLUMN|FIELD|INDEX|METRIC|LOSS|REWARD|FORWARD|BACKWARD|FIRST|SECOND|SINGLE|MULTI|AT|TYPE"
    r"|MODE|LEVEL|ORDER|FORMAT|STRATEGY)(_|$)"
)
_SWITCH = r"|\d{1,2}|true|false|yes|no|on|off|none"
_NUMBER_OR_SPECIAL_TOKEN = r"-?\d{1,7}(\.\d+)?(e-?\d{1,2})?[kmbt]?|<\S{1,30}>|\[\w{1,20}\]"
_RANDOM_TEXT = r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}"

_accepted_here: dict[Path, dict[str, str]] = {}  # The secrets of the files that this process wrote.


def is_secret(name: str, value: str) -> bool:
    """Whether a variable looks like a secret, and so must not be written to disk.

    In doubt the answer is yes, since a job still gets a withheld variable from its sender.
    """
    if _has(_SECRET_VALUE, value):
        return True
    if not (_has(_SECRET_NAME, name) or _has(_AMBIGUOUS_NAME, name)):
        return False
    if _is(_SWITCH, value) or (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110
        return False
    if _has(_SECRET_NAME, name) or _has(_RANDOM_TEXT, value):
        return True
    is_setting = _is(_NUMBER_OR_SPECIAL_TOKEN, value) and not _has("PASS|PWD", name)
    return not (is_setting or _has(_TRAINING_WORD, name))


def own_secrets() -> dict[str, str]:
    return {name: value for name, value in _for_rows(os.environ).items() if is_secret(name, value)}


def freeze_environment(paths: Paths, scripts: str) -> None:
    """Save this process's variables beside a file of scripts, readable only by their owner."""
    file, secrets = paths.scripts / scripts, own_secrets()
    entries = [f"{k}={v}" for k, v in _for_rows(os.environ).items() if k not in secrets]
    _write(file.with_suffix(".withheld"), secrets)
    _write(file.with_suffix(".env"), entries)
    _accepted_here[file] = secrets


def environment_of(paths: Paths, scripts: str) -> dict[str, str]:
    """The variables for a job that this process sends for a row in that file of scripts."""
    try:
        entries = _read((paths.scripts / scripts).with_suffix(".env"))
    except FileNotFoundError:
        return {name: value for name, value in os.environ.items() if name != _CARRIED}
    frozen = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    ours = {name: value for name, value in os.environ.items() if name.startswith(_FROM_SENDER)}
    return secrets_given(paths, scripts, os.environ) | frozen | ours


def withheld_names(paths: Paths, scripts: str, sender: Mapping[str, str]) -> list[str]:
    """The variables that rows in that file of scripts must get from whoever sends them."""
    try:
        return _read((paths.scripts / scripts).with_suffix(".withheld"))
    except FileNotFoundError:
        from orchestrator.store import migrate

        return migrate.withheld_names(_for_rows(sender))


def secrets_given(paths: Paths, scripts: str, sender: Mapping[str, str]) -> dict[str, str]:
    """The secrets that those rows get from a process whose variables are `sender`."""
    if (carried := _carried(sender).get(scripts)) is not None:
        return carried
    return {name: sender[name] for name in withheld_names(paths, scripts, sender) if name in sender}


def keeper_environment(
    paths: Paths, base: Mapping[str, str], in_use: Collection[str]
) -> dict[str, str]:
    """`base`, with the secrets that a local keeper needs.

    Those are what `base` carries for the script files `in_use`, and what this process withheld.
    """
    carried = {scripts: each for scripts, each in _carried(base).items() if scripts in in_use}
    for file, secrets in _accepted_here.items():
        if secrets and file.parent == paths.scripts:
            carried[file.name] = secrets
    return {**base, _CARRIED: json.dumps(carried)}


def _carried(env: Mapping[str, str]) -> dict[str, dict[str, str]]:
    return dict(json.loads(env.get(_CARRIED, "{}")))


def _for_rows(env: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in env.items() if k != _CARRIED and not k.startswith(_FROM_SENDER)}


def _has(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text, re.IGNORECASE))


def _is(pattern: str, text: str) -> bool:
    return bool(re.fullmatch(pattern, text, re.IGNORECASE))


def _write(path: Path, entries: Collection[str]) -> None:
    replace_file(path, os.fsencode("".join(f"{entry}\0" for entry in entries)), mode=0o600)


def _read(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")[:-1]
