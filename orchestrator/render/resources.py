"""A row's resources. Its columns override the config, which overrides #SBATCH lines."""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from orchestrator.backends.choice import backend_for
from orchestrator.backends.slurm.options import (
    Options,
    gpu_entry,
    parse_options,
    parse_signal,
    signal_in,
    spell_options,
)
from orchestrator.backends.slurm.site import gpus_in
from orchestrator.config.file import SlurmTable
from orchestrator.model.errors import RowError
from orchestrator.model.script import Resources
from orchestrator.model.site import Site
from orchestrator.model.units import clock_time, parse_duration

_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task")  # Each lists `[TYPE:]COUNT`.
_RESOURCE_LISTS = ("gres", "tres-per-task")  # Each may list GPUs among other resources.
_MEM_OPTIONS = ("mem-per-cpu", "mem-per-gpu")
_MEGABYTES = {"K": 1 / 1024, "M": 1, "": 1, "G": 1024, "T": 1024**2}
_NAME = r"[\w.,:@+-]+"
_NAMED = {"partition": _NAME, "account": _NAME, "qos": _NAME, "constraint": r"[\w.,:&|*()\[\]-]+"}


class ResourceResolver:
    """Turns requests into Resources, with a cache, since a thousand rows make only a few."""

    def __init__(
        self, slurm: SlurmTable, site: Site | None, signal: str | int | None = None
    ) -> None:
        self._slurm, self._site, self._signal = slurm, site, signal
        self._cached = lru_cache(maxsize=None)(self._resolve)

    def resolve(self, asked: Mapping[str, str], directives: tuple[str, ...] = ()) -> Resources:
        return self._cached(tuple(asked.items()), directives)

    def _resolve(
        self, pairs: tuple[tuple[str, str], ...], directives: tuple[str, ...]
    ) -> Resources:
        asked = dict(pairs)
        options = parse_options(directives + self._slurm.options)
        for name, pattern in _NAMED.items():
            if name in asked:
                options[name] = _matching(name, asked[name], pattern)
        if "time" in asked:
            options["time"] = clock_time(_time_limit(asked["time"]))
        if "cpus" in asked:
            options["cpus-per-task"] = str(_whole("cpus", asked["cpus"], least=1))
        if "mem" in asked:
            options = _without(options, _MEM_OPTIONS) | {"mem": _sbatch_memory(asked["mem"])}
        if "nodes" in asked:
            options["nodes"] = str(_whole("nodes", asked["nodes"], least=1))
        if "gpus" in asked:
            options = self._with_gpus(options, asked)
        resources = _describe(options, self._gpus_per_node(options.get("partition")))
        if self._signal is not None:
            resources = replace(resources, signal=parse_signal(str(self._signal)))
        elif signal := signal_in(directives + self._slurm.options):
            resources = replace(resources, signal=signal)
        if not directives and (even := _spread_evenly(options, resources.nodes)):
            resources = replace(resources, options=spell_options(options | even))
        if "gpus" not in asked and not resources.gpus and self._site:
            return replace(resources, gpus=backend_for(self._site).default_gpus(self._site))
        return resources

    def _with_gpus(self, options: Options, asked: Mapping[str, str]) -> Options:
        gpus = _whole("gpus", asked["gpus"], least=0)
        most = self._gpus_per_node(options.get("partition")) or gpus
        nodes = int(asked["nodes"]) if "nodes" in asked else -(-gpus // most) if gpus else 1
        if gpus % nodes:
            raise RowError(
                f"gpus {gpus} cannot be spread evenly over {nodes} nodes. "
                f"Use {-(-gpus // nodes) * nodes}."
            )
        kind = asked.get("gpu_type") or _gpu_type(options)
        gpu = f"gpu:{_matching('gpu_type', kind, _NAME)}" if kind else "gpu"
        options = _without_gpus(options)
        if gpus:
            options["gres"] = ",".join([*_entries(options, "gres"), f"{gpu}:{gpus // nodes}"])
        if nodes > 1 or (gpus and "nodes" in options):
            options["nodes"] = str(nodes)
        return options

    def _gpus_per_node(self, partition: str | None) -> int | None:
        if self._site is None:
            return self._slurm.gpus_per_node
        return backend_for(self._site).node_gpus(self._site, partition, self._slurm.gpus_per_node)


def _describe(options: Options, most_gpus: int | None) -> Resources:
    """Read back from the options the few facts that sweep itself needs."""

    def last_number(name: str) -> int:
        found = re.search(r"(\d+)$", options.get(name) or "")
        return int(found[1]) if found else 0

    def gpus(name: str) -> int:
        return gpus_in(",".join(_entries(options, name)))

    least = re.match(r"\d+", options.get("nodes") or "")  # --nodes may be a range, as in 2-4.
    nodes, a_node = int(least[0]) if least else 0, last_number("ntasks-per-node")
    tasks = last_number("ntasks") or (nodes or 1) * (a_node or 1)
    in_all = gpus("gpus") or (gpus("gpus-per-task") or gpus("tres-per-task")) * tasks
    if not in_all and (a_gpu := last_number("ntasks-per-gpu")):
        in_all = last_number("ntasks") // a_gpu
    # Where no nodes are named, Slurm takes as many as the tasks and the GPUs need.
    nodes = nodes or max(
        1, -(-tasks // (a_node or tasks)), -(-in_all // (most_gpus or in_all or 1))
    )
    per_node = gpus("gres") or gpus("gpus-per-node")
    mem = options.get("mem")
    return Resources(
        nodes=nodes,
        gpus=per_node * nodes or in_all,
        cpus=last_number("cpus-per-task") or None,
        mem_mb=_megabytes(mem) if mem else None,
        seconds=parse_duration(options.get("time") or "") or None,
        partition=options.get("partition"),
        options=spell_options(options),
    )


def _entries(options: Options, name: str) -> list[str]:
    """What an option lists, spelt as in --gres."""
    prefix = "gpu:" if name in _GPU_OPTIONS else ""
    return [prefix + entry for entry in (options.get(name) or "").split(",") if entry]


def _gpu_type(options: Options) -> str | None:
    entries = (each for name in _RESOURCE_LISTS + _GPU_OPTIONS for each in _entries(options, name))
    return next((kind for kind, _ in filter(None, map(gpu_entry, entries)) if kind), None)


def _without_gpus(options: Options) -> Options:
    rest = _without(options, _GPU_OPTIONS + _RESOURCE_LISTS)
    for name in _RESOURCE_LISTS:
        if others := [entry for entry in _entries(options, name) if not gpu_entry(entry)]:
            rest[name] = ",".join(others)
    return rest


def _spread_evenly(options: Options, nodes: int) -> Options:
    """Options that give each node as many GPUs, where Slurm would fill one node after another."""
    tasks = options.get("ntasks") or ""
    if nodes == 1 or "gpus-per-task" not in options or not tasks.isdecimal() or int(tasks) % nodes:
        return {}
    even: Options = {"nodes": str(nodes), "ntasks-per-node": str(int(tasks) // nodes)}
    return {name: value for name, value in even.items() if name not in options}


def _without(options: Options, names: tuple[str, ...]) -> Options:
    return {name: value for name, value in options.items() if name not in names}


def _matching(name: str, text: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text):
        raise RowError(f"{name} {text!r} is not a name that Slurm could know. Correct it.")
    return text


def _whole(name: str, text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise RowError(f"{name} is {text!r}. Use a whole number, {least} or more.")
    return int(text)


def _time_limit(text: str) -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise RowError(f"time {text!r} is not a time limit. Write 20:00:00, 1-12:00:00 or 20h.")
    return seconds


def _megabytes(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.upper())
    if not size:
        raise RowError(f"mem {text!r} is not an amount of memory. Write 64G or 500M.")
    return round(float(size[1]) * _MEGABYTES[size[2]])


def _sbatch_memory(text: str) -> str:
    if re.fullmatch(r"[1-9]\d?", text):
        raise RowError(f"mem {text} would be megabytes to Slurm. Write {text}G or {text}M.")
    return text if re.fullmatch(r"\d+[KMGT]?", text) else f"{_megabytes(text)}M"
