"""The environment that rows were submitted with, which their jobs get whoever sends them later.

Beside each file of scripts lie its variables (`.env`), and the name and a digest of each of its
secrets (`.withheld`). A secret's value lives in memory alone: in a command, a job or a keeper.
"""

import json
import os
from collections.abc import Collection, Mapping, Sequence

from orchestrator.model.secrets import holds_a_secret, looks_secret, secrets_in
from orchestrator.store.files import replace_file
from orchestrator.store.paths import Paths
from orchestrator.store.readers import OWNER

Environment = Mapping[str, str]
Digests = dict[str, str | None]
"""For each secret's name, the digest of its value. Version 0.1.0 recorded none."""

# The variable that hands a local keeper the secrets for each file of scripts, as JSON.
_CARRIED = "SWEEP_SECRETS"

# These say how to reach the cluster now, so they always come from the process that sends a job.
_FROM_SENDER = ("SLURM_CONF", "SLURM_JWT", "KRB5CCNAME")

# The secrets of a terminal or an editor. They differ at each login, so no job gets or awaits them.
_OF_THE_SESSION = (
    *("SSH_AUTH_SOCK", "XDG_SESSION_", "VSCODE_", "STARSHIP_", "KITTY_", "ITERM_", "WEZTERM_"),
    *("JUPYTERHUB_", "JPY_"),
)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable must not be written to disk. The path of a file with a key may be."""
    if not looks_secret(name, value):
        return False
    return holds_a_secret(value) or not (value.startswith("/") and os.path.exists(value))  # noqa: PTH110


def own_secrets() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if is_secret(name, value)}


def known_secrets(script: str) -> list[str]:
    """What a job's errors could quote: the secrets of this process, and those in the script."""
    return [*own_secrets().values(), *secrets_in(script)]


def own_digests() -> Digests:
    """What rows that this process accepts will wait for."""
    secrets = _for_rows(own_secrets()).items()
    return {k: digest_of(k, v) for k, v in secrets if not k.startswith(_OF_THE_SESSION)}


def digest_of(name: str, value: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()


def freeze_environment(paths: Paths, scripts: str) -> None:
    """Save this process's variables beside a file of scripts, readable only by their owner."""
    save_digests(paths, scripts, own_digests())
    settings = {k: v for k, v in _for_rows(os.environ).items() if not is_secret(k, v)}
    _write(paths, scripts, ".env", settings)


def load_digests(paths: Paths, scripts: str) -> Digests:
    try:
        return {name: each or None for name, each in _read(paths, scripts, ".withheld").items()}
    except FileNotFoundError:
        from orchestrator.store import migrate

        return dict.fromkeys(migrate.withheld_names(_for_rows(os.environ)))


def save_digests(paths: Paths, scripts: str, digests: Digests) -> None:
    _write(paths, scripts, ".withheld", {name: each or "" for name, each in digests.items()})


def secrets_at_hand(
    scripts: str, wanted: Digests, senders: Sequence[Environment]
) -> dict[str, str]:
    """The wanted secrets that these processes hold with the values of the rows' submit."""
    carried = [_carried(sender) for sender in senders]
    sources = [*(each for files in carried for each in files.values()), *senders]
    # With no digest to go by, what a keeper was handed for these very scripts is the best guess.
    guess = next((files[scripts] for files in carried if scripts in files), senders[0])
    found = {}
    for name, digest in wanted.items():
        values = (source[name] for source in (sources if digest else [guess]) if name in source)
        value = next((each for each in values if digest in (None, digest_of(name, each))), None)
        if value is not None:
            found[name] = value
    return found


def missing_secrets(scripts: str, wanted: Digests, senders: Sequence[Environment]) -> list[str]:
    found = secrets_at_hand(scripts, wanted, senders)
    return sorted(name for name, digest in wanted.items() if digest and name not in found)


def environment_of(paths: Paths, scripts: str) -> dict[str, str]:
    """The variables for a job that this process sends for a row in that file of scripts."""
    try:
        frozen = _read(paths, scripts, ".env")
    except FileNotFoundError:
        return {name: value for name, value in os.environ.items() if name != _CARRIED}
    ours = {name: value for name, value in os.environ.items() if name.startswith(_FROM_SENDER)}
    return secrets_at_hand(scripts, load_digests(paths, scripts), [os.environ]) | frozen | ours


def carrying(
    paths: Paths, in_use: Collection[str], senders: Sequence[Environment]
) -> dict[str, str]:
    """The variable that gives a local keeper what these processes hold for the files `in_use`."""
    held = {each: secrets_at_hand(each, load_digests(paths, each), senders) for each in in_use}
    return {_CARRIED: json.dumps(held)}


def _carried(env: Environment) -> dict[str, dict[str, str]]:
    return dict(json.loads(env.get(_CARRIED, "{}")))


def _for_rows(env: Environment) -> dict[str, str]:
    return {k: v for k, v in env.items() if k != _CARRIED and not k.startswith(_FROM_SENDER)}


def _write(paths: Paths, scripts: str, suffix: str, entries: Environment) -> None:
    content = os.fsencode("".join(f"{name}={value}\0" for name, value in entries.items()))
    replace_file((paths.scripts / scripts).with_suffix(suffix), content, OWNER)


def _read(paths: Paths, scripts: str, suffix: str) -> dict[str, str]:
    entries = os.fsdecode((paths.scripts / scripts).with_suffix(suffix).read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries[:-1])}
