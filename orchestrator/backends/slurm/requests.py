"""A row's resources. Its columns override the config, which overrides #SBATCH lines."""

import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial

from msgspec.structs import replace

from orchestrator.backends.slurm.options import (
    GPU_OPTIONS,
    RESOURCE_LISTS,
    Options,
    directives,
    gpu_entry,
    gpu_type,
    gres_entries,
    megabytes,
    parse_options,
    parse_signal,
    signal_in,
    spell_options,
)
from orchestrator.backends.slurm.packing import Packing
from orchestrator.backends.slurm.site import beyond_limits, gpus_in
from orchestrator.backends.tables import SlurmTable
from orchestrator.model.errors import RowError
from orchestrator.model.script import Request, Script
from orchestrator.model.site import Site
from orchestrator.model.units import clock_time, parse_duration

_MEM_OPTIONS = ("mem-per-cpu", "mem-per-gpu")
_NAME = r"[\w.,:@+-]+"
_NAMED = {"partition": _NAME, "account": _NAME, "qos": _NAME, "constraint": r"[\w.,:&|*()\[\]-]+"}


class SlurmRequests:
    """The answers are cached, since a thousand rows make only a few distinct requests."""

    def __init__(self, site: Site, slurm: SlurmTable, signal: str | int | None = None) -> None:
        self._slurm, self._site, self._signal = slurm, site, signal
        self._cached, self._faults = cache(self._resolve), cache(partial(beyond_limits, site=site))
        self._packing = Packing(site, slurm.pack)

    def resolve(self, asked: Mapping[str, str], script: Script | None = None) -> Request:
        lines = directives(script.text) if script and script.own else ()
        request = self._cached(tuple(asked.items()), lines)
        return self._placed(request, script) if script else request

    def faults(self, request: Request) -> list[str]:
        return self._faults(request)

    def _placed(self, request: Request, script: Script) -> Request:
        return self._packing.placed(request, script)

    def _with_default_gpus(self, request: Request) -> Request:
        """For a request that names none."""
        return request

    def _resolve(self, pairs: tuple[tuple[str, str], ...], lines: tuple[str, ...]) -> Request:
        asked = dict(pairs)
        if (share := _gpu_share(asked.get("gpus", ""))) < 1:
            asked["gpus"] = "1"
        options = parse_options(lines + self._slurm.options)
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
        elif signal := signal_in(lines + self._slurm.options):
            resources = replace(resources, signal=signal)
        if not lines and (even := _spread_evenly(options, resources.nodes)):
            resources = replace(resources, native=spell_options(options | even))
        if "gpus" not in asked and not resources.gpus:
            return self._with_default_gpus(resources)
        return replace(resources, gpu_share=share)

    def _with_gpus(self, options: Options, asked: Mapping[str, str]) -> Options:
        gpus = _whole("gpus", asked["gpus"], least=0)
        most = self._gpus_per_node(options.get("partition")) or gpus
        nodes = int(asked["nodes"]) if "nodes" in asked else -(-gpus // most) if gpus else 1
        if gpus % nodes:
            raise RowError(
                f"gpus {gpus} cannot be spread evenly over {nodes} nodes. "
                f"Use {-(-gpus // nodes) * nodes}."
            )
        kind = asked.get("gpu_type") or gpu_type(options)
        gpu = f"gpu:{_matching('gpu_type', kind, _NAME)}" if kind else "gpu"
        options = _without_gpus(options)
        if gpus:
            options["gres"] = ",".join([*gres_entries(options, "gres"), f"{gpu}:{gpus // nodes}"])
        if nodes > 1 or (gpus and "nodes" in options):
            options["nodes"] = str(nodes)
        return options

    def _gpus_per_node(self, partition: str | None) -> int | None:
        sizes = (each.gpus for each in self._site.partitions_for(partition))
        return self._slurm.gpus_per_node or max(sizes, default=None)


def amounts_in(asked: Mapping[str, str], gpus_per_node: int | None) -> Request:
    """The sizes and the time, for another backend, so that a sheet means the same there."""
    amounts = {k: v for k, v in asked.items() if k in ("gpus", "nodes", "cpus", "mem", "time")}
    slurm = SlurmRequests(Site("slurm", "", {}), SlurmTable(gpus_per_node=gpus_per_node))
    return replace(slurm.resolve(amounts), native=())


def _describe(options: Options, most_gpus: int | None) -> Request:
    """Read back from the options the few facts that sweep itself needs."""

    def last_number(name: str) -> int:
        found = re.search(r"(\d+)$", options.get(name) or "")
        return int(found[1]) if found else 0

    def gpus(name: str) -> int:
        return gpus_in(",".join(gres_entries(options, name)))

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
    return Request(
        nodes=nodes,
        gpus=per_node * nodes or in_all,
        cpus=last_number("cpus-per-task") or None,
        mem_mb=megabytes(mem) if mem else None,
        seconds=parse_duration(options.get("time") or "") or None,
        queue=options.get("partition"),
        account=options.get("account"),
        native=spell_options(options),
        names_its_nodes="nodelist" in options,
    )


def _without_gpus(options: Options) -> Options:
    rest = _without(options, GPU_OPTIONS + RESOURCE_LISTS)
    for name in RESOURCE_LISTS:
        if others := [entry for entry in gres_entries(options, name) if not gpu_entry(entry)]:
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


def _gpu_share(text: str) -> float:
    """The part of a GPU that `0.25` or `1/4` asks for. Any other text gives 1."""
    with suppress(ValueError, ZeroDivisionError):
        if len(text) < 30 and "e" not in text and 0 < (share := float(Fraction(text))) < 1:
            return share
    return 1


def _whole(name: str, text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        part = " Or a part of one, such as 0.25." if name == "gpus" else ""
        raise RowError(f"{name} is {text!r}. Use a whole number, {least} or more.{part}")
    return int(text)


def _time_limit(text: str) -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise RowError(f"time {text!r} is not a time limit. Write 20:00:00, 1-12:00:00 or 20h.")
    return seconds


def _sbatch_memory(text: str) -> str:
    if re.fullmatch(r"[1-9]\d?", text):
        raise RowError(f"mem {text} would be megabytes to Slurm. Write {text}G or {text}M.")
    return text if re.fullmatch(r"\d+[KMGT]?", text) else f"{megabytes(text)}M"
