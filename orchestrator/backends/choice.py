"""The backend of a site, or of the job that this process is in. Only that one is imported."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from orchestrator.backends.api import Allocation, Scheduler
from orchestrator.backends.kubernetes import JOB_VARIABLE
from orchestrator.backends.tables import Tables
from orchestrator.model.script import Request
from orchestrator.model.site import Site
from orchestrator.model.state import State
from orchestrator.policy.packs import is_a_slot
from orchestrator.store.paths import Paths

if TYPE_CHECKING:
    from orchestrator.backends.slurm.allocation import TrialAllocation
    from orchestrator.backends.slurm.pack import Pack


def scheduler_for(site: Site) -> type[Scheduler]:
    if site.backend == "slurm":
        from orchestrator.backends.slurm.scheduler import SlurmScheduler

        return SlurmScheduler
    if site.backend == "kubernetes":
        from orchestrator.backends.kubernetes.scheduler import KubernetesScheduler

        return KubernetesScheduler
    from orchestrator.backends.local.scheduler import LocalScheduler

    return LocalScheduler


def scheduler_of(paths: Paths, state: State) -> Scheduler:
    return scheduler_for(state.site)(paths, state)


def check_tables(tables: Tables, signal: str | int | None) -> None:
    """Raises InputError for what no site could take."""
    if tables.slurm.options or tables.slurm.keeper_options or signal is not None:
        from orchestrator.backends.slurm.options import parse_options, parse_signal

        parse_options(tables.slurm.options + tables.slurm.keeper_options)
        parse_signal(str("TERM" if signal is None else signal))


def allocation_of(paths: Paths, request: Request, job_id: str | None) -> Allocation:
    """The job that this process is in. A worker or a pod names it on the command line."""
    if job_id and job_id == os.environ.get(JOB_VARIABLE):
        from orchestrator.backends.kubernetes.allocation import PodAllocation

        return PodAllocation(paths, request, job_id)
    if job_id and not is_a_slot(job_id):
        from orchestrator.backends.local.allocation import LocalAllocation

        return LocalAllocation(job_id, request)
    from orchestrator.backends.slurm.allocation import SlurmAllocation, StepAllocation

    return StepAllocation(paths, request, job_id) if job_id else SlurmAllocation(paths, request)


def trial_allocation(paths: Paths) -> TrialAllocation:
    from orchestrator.backends.slurm.allocation import TrialAllocation

    return TrialAllocation(paths)


def interactive_allocation(paths: Paths, backend: str, request: Request) -> Allocation:
    """The `InteractiveJob` that this process is in."""
    if backend == "slurm":
        return trial_allocation(paths)
    if backend == "kubernetes":
        return allocation_of(paths, request, os.environ[JOB_VARIABLE])
    return allocation_of(paths, Request(), f"interactive{os.getpid()}_0")


def pack_of(paths: Paths, pool: str) -> Pack:
    """The job for many runs that this process is in."""
    from orchestrator.backends.slurm.pack import Pack

    return Pack(paths, pool)
