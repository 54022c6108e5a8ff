"""The config: `NAME.toml` beside the sheet, laid over the folder's `sweep.toml`."""

import re
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta, Struct

from orchestrator.backends.choice import check_tables, scheduler_for
from orchestrator.backends.tables import (
    BackendName,
    Duration,
    KubernetesTable,
    LocalTable,
    SlurmTable,
)
from orchestrator.model.errors import InputError, explain, nearest
from orchestrator.model.script import Request
from orchestrator.model.settings import DivergenceRule, RetryPolicy, Settings
from orchestrator.model.site import Site
from orchestrator.model.units import parse_duration
from orchestrator.store.paths import SHARED_CONFIG as SHARED_CONFIG
from orchestrator.store.paths import Paths, holds_mirrors
from orchestrator.store.paths import config_path as config_path

MOST_BYTES = 1_000_000
MOST_ENTRIES = 1_000  # In one table.
MOST_KEY_PARTS = 32

# tomllib needs memory in the square of a dotted key's parts, so they are counted before it reads.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MOST_KEY_PARTS}}}", re.MULTILINE)
_MOST_UNKNOWN_KEYS = 10  # A refusal names no more than this many.

Scalar = str | int | float


class ResourcesTable(Struct, frozen=True):
    gpus: Scalar | None = None
    gpu_type: Scalar | None = None
    nodes: Scalar | None = None
    cpus: Scalar | None = None
    mem: Scalar | None = None
    time: Scalar | None = None
    partition: Scalar | None = None
    account: Scalar | None = None
    qos: Scalar | None = None
    constraint: Scalar | None = None


RESOURCE_NAMES = ResourcesTable.__struct_fields__


class RetryTable(Struct, frozen=True):
    max_stalls: Annotated[int, Meta(ge=0)] | None = None
    pause_after: Annotated[int, Meta(ge=0)] | None = None
    stop_diverged: bool | None = None
    hang_after: Duration | None = None
    startup: Duration | None = None
    warn_before: Duration | None = None
    signal: str | int | None = None
    halve_on_oom: str | None = None


class LogsTable(Struct, frozen=True):
    patterns: tuple[str, ...] = ()
    divergence: DivergenceRule = "rise"
    files: tuple[str, ...] = ()
    may_end_early: bool = False
    first_step: Scalar | None = None
    last_step: Scalar | None = None


class ContainerTable(Struct, frozen=True):
    image: str = ""
    runtime: Literal["apptainer", "singularity", "pyxis"] | None = None
    wrapper: str = ""  # A site's own command that starts containers, in place of `runtime`.
    mounts: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    @property
    def is_used(self) -> bool:
        return bool(self.image or self.wrapper)


class BranchTable(Struct, frozen=True):
    parent: Scalar | None = None
    step: Scalar | None = None
    checkpoint: str | None = None
    cooldown: Scalar | None = None  # In steps, for the templates that set the schedule.
    same: tuple[str, ...] | None = None  # The values that a branch must share with its parent.

    @property
    def is_used(self) -> bool:
        return self.parent is not None


class StageTable(Struct, frozen=True):
    command: str
    needs: str | tuple[str, ...] = ()
    where: str | None = None
    results: str | None = None
    setup: tuple[str, ...] = ()
    resources: ResourcesTable = ResourcesTable()
    container: ContainerTable | None = None


class FitTable(Struct, frozen=True):
    params: str | None = None
    tokens: str | None = None
    flops: str | None = None
    loss: str | None = None
    params_unit: Literal["1", "M", "B"] | None = None
    tokens_unit: Literal["1", "M", "B"] | None = None
    where: str | None = None
    pool: str | tuple[str, ...] = ()
    drop_worst: Annotated[int, Meta(ge=0)] = 0
    by: str | None = None
    baseline: Scalar | bool | None = None
    predict: tuple[float, ...] = ()
    at: tuple[tuple[float, float], ...] = ()


class PruneTable(Struct, frozen=True):
    by: tuple[str, ...] = ()
    over: str | None = None
    pool: str | tuple[str, ...] = ()

    @property
    def is_used(self) -> bool:
        return bool(self.over or self.by or self.pool)


class RemoteTable(Struct, frozen=True):
    host: str = ""
    folder: str = ""
    sweep: str = "sweep"
    options: tuple[str, ...] = ()
    pod: str = ""  # In place of `host`.

    @property
    def machine(self) -> str:
        return self.host or self.pod


class Config(Struct, frozen=True):
    command: str | None = None
    template: str | None = None
    script_args: tuple[Scalar | bool, ...] = ()
    tab: str | None = None
    encoding: str | None = None  # Of a sheet that is not Unicode.
    backend: BackendName = "auto"
    setup: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # Columns that are only for people.
    order: Scalar | None = None
    run_root: str = "runs"
    write_back: tuple[str, ...] | None = None
    snapshot: bool | None = None
    snapshot_exclude: tuple[Annotated[str, Meta(pattern=r"[^./]")], ...] = ()
    notify: str | None = None
    budget_gpu_hours: Annotated[float, Meta(ge=0)] | None = None
    values: dict[str, Any] = {}
    args: dict[str, Any] = {}
    env: dict[Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*$")], Scalar | bool] = {}
    resources: ResourcesTable = ResourcesTable()
    slurm: SlurmTable = SlurmTable()
    local: LocalTable = LocalTable()
    kubernetes: KubernetesTable = KubernetesTable()
    retry: RetryTable = RetryTable()
    logs: LogsTable = LogsTable()
    container: ContainerTable = ContainerTable()
    branch: BranchTable = BranchTable()
    after: dict[str, StageTable] = {}
    fit: FitTable = FitTable()
    prune: PruneTable = PruneTable()
    remote: RemoteTable = RemoteTable()


_TABLES = {
    f.name: type(f.default) for f in msgspec.structs.fields(Config) if isinstance(f.default, Struct)
}
_DURATIONS = {
    "retry": ("hang_after", "startup", "warn_before"),
    "slurm": ("keeper_every",),
    "kubernetes": ("gang_timeout",),
}


def load_config(sheet: Path) -> Config:
    shared, own = _read(sheet.with_name(SHARED_CONFIG)), _read(config_path(sheet))
    if own.keys() & {"command", "template"}:
        replaced = ("command", "template", "script_args")
        shared = {key: value for key, value in shared.items() if key not in replaced}
    tables = {key: shared[key] | own[key] for key in shared if isinstance(own.get(key), dict)}
    config = msgspec.convert(shared | own | tables, Config)
    remote, name = config.remote, config_path(sheet).name
    if remote.host and remote.pod:
        raise InputError(f"{name}: [remote] has both `host` and `pod`. Keep one.")
    if remote != RemoteTable() and not (remote.machine and remote.folder):
        raise InputError(f"{name}: [remote] needs both `host` and `folder`, or `pod` and `folder`.")
    return config


def runs_elsewhere(sheet: Path, config: Config) -> bool:
    """The cluster's copy of the config has [remote] too, but there the commands run in place."""
    return bool(config.remote.machine) and not holds_mirrors(sheet.parent)


def refuse_if_remote(sheet: Path, config: Config) -> None:
    if runs_elsewhere(sheet, config):
        why = "which only the command line reaches. Use `sweep`, or run this code there."
        if Paths.of_sheet(sheet).state.exists():
            why = "but it was submitted here. Remove [remote], or submit a copy with --new."
        raise InputError(f"By [remote], {sheet.name} runs on {config.remote.machine}, {why}")


def settings_of(config: Config, site: Site, example: Request) -> Settings:
    """The part of the config that is stored. `example` is the request of one of the rows."""
    retry = {k: v for k, v in msgspec.structs.asdict(config.retry).items() if v is not None}
    # These two are stored with each run, and not with the sweep.
    retry = {k: v for k, v in retry.items() if k not in ("signal", "halve_on_oom")}
    retry |= {key: _seconds(retry[key]) for key in _DURATIONS["retry"] if key in retry}
    common = Settings(
        retry=RetryPolicy(**retry),
        patterns=config.logs.patterns,
        divergence=config.logs.divergence,
        metric_files=config.logs.files,
        may_end_early=config.logs.may_end_early,
        budget_gpu_hours=config.budget_gpu_hours,
        notify=config.notify,
    )
    return scheduler_for(site).settings(common, config, example)


def _seconds(duration: Duration) -> float:
    return parse_duration(str(duration)) or 0


def _read(path: Path) -> dict[str, Any]:
    """Read and check one file before it is merged, so that an error can name the file."""
    try:
        tables = tomllib.loads(_text_of(path))
        has_nul = _has_nul(tables)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"{path.name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid TOML: {explain(error)}.") from None
    if has_nul:
        raise InputError(f"{path.name} holds \\u0000, which no command or path can. Remove it.")
    for name, table in _subtables(tables):
        if len(table) > MOST_ENTRIES:
            raise InputError(
                f"{path.name}: [{name}] has more than {MOST_ENTRIES:,} entries. Remove some."
            )
    faults = list(islice(_unknown_keys(tables), _MOST_UNKNOWN_KEYS))
    try:
        faults += _bad_values(msgspec.convert(tables, Config))
    except msgspec.ValidationError as error:
        what, _, where = str(error).replace(" | null", "").partition(" - at ")
        key = where.replace("$.", "").replace("`", "")
        faults.append(f"{key}: {what}. {_hint_for(key, what)}".strip())
    except (ValueError, OverflowError, RecursionError) as error:  # From a duration or a regex.
        faults.append(f"a setting cannot be read: {explain(error)}.")
    if faults:
        raise InputError("\n".join(f"{path.name}: {fault}" for fault in faults))
    return tables


def _text_of(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path.name} is larger than {MOST_BYTES:,} bytes, which no config needs.")
    if not path.is_file():  # Reading a pipe would wait for ever.
        raise InputError(f"{path.name} is not a file. Rename it, since the config has that name.")
    text = path.read_text(encoding="utf-8-sig")
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise InputError(
            f"{path.name}, line {line}: a key has more than {MOST_KEY_PARTS} parts. Shorten it."
        )
    return text


def _has_nul(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_nul, value.items()))
    if isinstance(value, list | tuple):
        return any(map(_has_nul, value))
    return isinstance(value, str) and "\0" in value


def _hint_for(key: str, complaint: str) -> str:
    if "enum" in complaint:
        kind = get_type_hints(_TABLES.get(key.partition(".")[0], Config))[key.rpartition(".")[2]]
        return "The choices are " + ", ".join(re.findall(r"'(.+?)'", str(kind))) + "."
    return "Put it in quotes." if re.search(r"got `(time|date)", complaint) else ""


def _unknown_keys(tables: dict[str, Any]) -> Iterator[str]:
    homes = dict.fromkeys(Config.__struct_fields__, "the top, above every [table]")
    # A key that Kubernetes shares with another table is more often meant for that one.
    for name in sorted(_TABLES, key=lambda name: name != "kubernetes"):
        homes |= dict.fromkeys(_TABLES[name].__struct_fields__, f"[{name}]")
    homes |= dict.fromkeys(["needs", "where", "results"], "[after.NAME]")
    places = [("", tables, Config.__struct_fields__)] + [
        (f" in [{name}]", tables[name], kind.__struct_fields__)
        for name, kind in _TABLES.items()
        if isinstance(tables.get(name), dict)
    ]
    for name, stage in _subtables(tables.get("after")):
        places.append((f" in [after.{name}]", stage, StageTable.__struct_fields__))
        places += [
            (f" in [after.{name}.{key}]", table, _TABLES[key].__struct_fields__)
            for key, table in _subtables(stage)
            if key in ("resources", "container")
        ]
    return (
        f"unknown key {key!r}{place}. "
        + (f"It belongs at {homes[key]}." if key in homes else nearest(key, known, "key"))
        for place, table, known in places
        for key in table
        if key not in known
    )


def _subtables(table: object) -> list[tuple[str, dict[str, Any]]]:
    entries = table.items() if isinstance(table, dict) else ()
    return [(name, entry) for name, entry in entries if isinstance(entry, dict)]


def _bad_values(config: Config) -> list[str]:
    faults = [
        f'{table}.{key}: {value!r} is not a length of time. Write "90s", "20m" or "2h".'
        for table, keys in _DURATIONS.items()
        for key in keys
        if (value := getattr(getattr(config, table), key)) is not None and not _seconds(value)
    ]
    faults += [
        f"{key!r} is under [values]. It belongs at the top, above every [table]."
        for key in config.values.keys() & {"command", "template"}
        if not (config.command or config.template)
    ]
    faults += [
        f"[after.{name}]: a stage's name begins its columns. Use small letters, digits and _."
        for name in config.after
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name)
    ]
    if config.branch != BranchTable() and not config.branch.is_used:
        faults.append('[branch] names no parent. Add one, such as parent = "{{ trunk }}".')
    if config.branch.is_used and "parent" in config.values:
        faults.append("with [branch], 'parent' is set by sweep. Rename it in [values].")
    try:
        "".encode(config.encoding or "utf-8")
    except (LookupError, UnicodeError):
        faults.append(f'there is no encoding {config.encoding!r}. Write one such as "cp1251".')
    if config.command and config.template:
        faults.append("both `command` and `template` are set. Keep one.")
    try:
        check_tables(config, config.retry.signal)
        if config.logs.patterns:
            from orchestrator.trainer_logs.user_patterns import check_pattern

            for pattern in config.logs.patterns:
                check_pattern(pattern)
        if config.logs.files:
            from orchestrator.trainer_logs.metric_files import check_glob

            for pattern in config.logs.files:
                check_glob(pattern)
    except InputError as error:
        faults.append(str(error))
    return faults
