"""Which GPUs a job has, against a stand-in for `nvidia-smi -L`."""

import os
from uuid import uuid4

import pytest

from orchestrator.backends.local.machine import gpu_ids, reserve_gpus
from orchestrator.gpt import peak_tflops
from orchestrator.runner.gpus import gpu_name

A100, T4 = "NVIDIA A100-SXM4-40GB", "Tesla T4"
ALIKE = f"GPU 0: {A100} (UUID: GPU-aa11)\nGPU 1: {A100} (UUID: GPU-aa22)"
UNLIKE = f"GPU 0: {T4} (UUID: GPU-bb11)\nGPU 1: {A100} (UUID: GPU-aa22)"
SPLIT = f"""{ALIKE}
  MIG 3g.20gb     Device  0: (UUID: MIG-cc11)
  MIG 1g.5gb      Device  1: (UUID: MIG-cc22)"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def has(listing, visible=None):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n[ $1 = -L ] && echo '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return has


@pytest.mark.parametrize(
    ("listing", "visible", "name"),
    [
        (ALIKE, None, A100),
        (ALIKE, "1", A100),
        (ALIKE, "4,5", A100),  # Cgroups hide the other GPUs, and these two are numbered anew.
        (ALIKE, "", None),
        (UNLIKE, None, None),
        (UNLIKE, "GPU-aa22", A100),
        (UNLIKE, "GPU-b", T4),
        (UNLIKE, "GPU-aa22,GPU-bb11", None),
        (UNLIKE, "GPU-aa22,GPU-gone", None),
        (SPLIT, "MIG-cc22", f"{A100} MIG 1g.5gb"),
        (SPLIT, "GPU-aa11", A100),
        ("Failed to initialize NVML: Unknown Error", "0", None),
    ],
)
def test_only_the_jobs_own_gpus_are_named(machine, listing, visible, name):
    machine(listing, visible)
    assert gpu_name() == name


def test_an_index_names_one_of_unlike_gpus_only_if_cuda_counts_by_bus(machine, monkeypatch):
    machine(UNLIKE, "1")
    assert gpu_name() is None
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpu_name() == A100


def test_a_mig_instance_is_not_measured_against_the_whole_gpus_peak(machine):
    machine(SPLIT, "MIG-cc11")
    assert peak_tflops(gpu_name()) is None


def test_a_machine_without_nvidia_smi_has_no_gpus(machine):
    assert (gpu_name(), gpu_ids()) == (None, [])


@pytest.mark.parametrize(
    ("listing", "visible", "ids"),
    [
        (ALIKE, None, ["0", "1"]),
        (ALIKE, "1,-1,0", ["1"]),
        (ALIKE, "GPU-aa22", ["GPU-aa22"]),
        (UNLIKE, None, ["GPU-bb11", "GPU-aa22"]),
        (SPLIT, None, ["GPU-aa11", "MIG-cc11", "MIG-cc22"]),
    ],
)
def test_local_jobs_get_ids_that_cuda_cannot_mistake(machine, listing, visible, ids):
    machine(listing, visible)
    assert gpu_ids() == ids


def test_a_gpu_that_one_sweep_holds_by_index_is_not_free_by_its_uuid(machine):
    index = str(uuid4().int)  # The locks are shared with every other sweep of this user.
    machine(f"GPU {index}: {A100} (UUID: GPU-{index})")
    [lock] = reserve_gpus([index], 1).values()
    try:
        assert reserve_gpus([f"GPU-{index}"], 1) is None
    finally:
        os.close(lock)
