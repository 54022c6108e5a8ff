"""The errors of CUDA, NCCL, Gloo, torch and Megatron, in those programs' own wordings."""

import pytest

from orchestrator.model.attempt import Reason
from orchestrator.policy.nodes import bad_nodes
from tests.policy.records import a_run, a_state, an_attempt
from tests.trainer_logs.reading import read, steps, traceback

CUDA = "torch.AcceleratorError: CUDA error: "
COUNTING = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error "
)
BACKEND = "torch.distributed.DistBackendError: "
NCCL = f"{BACKEND}NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, "
STORE = (
    f"{BACKEND}[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d "
    "key-value store by key '0', but store->get('0') got error: "
)
LAUNCHER = (
    "E0101 10:00:00.1 7 api.py:869] failed (exitcode: 16) local_rank: 0",
    *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
)


def fault_of(exception):
    return read(*steps([3.0]), *traceback(exception), *LAUNCHER).fault


def blamed(fault, *histories, gpus=1):
    """The bad nodes, once each row has had this fault on each node of its history."""

    def attempts(history):
        fields = {"message": fault.message, "gpus": gpus}
        return tuple(an_attempt(fault.reason, nodes=(node,), **fields) for node in history)

    runs = [a_run(idx, attempts=attempts(history)) for idx, history in enumerate(histories)]
    return bad_nodes(a_state(runs), 300)


@pytest.mark.parametrize(
    "exception",
    [
        CUDA + "uncorrectable ECC error encountered",
        CUDA + "uncorrectable NVLink error detected during the execution",
        CUDA + "unknown error",
        CUDA + "MPS client failed to connect to the MPS control daemon or the MPS server",
        CUDA + "GPU fabric is not ready within the probe wait budget; application may retry",
        f"RuntimeError: {COUNTING}802: system not yet initialized",
        "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment",
        "RuntimeError: HIP error: uncorrectable ECC error encountered",
        "pynvml.NVMLError_GpuIsLost: GPU is lost",
    ],
)
def test_broken_hardware_counts_against_every_node_that_had_it(exception):
    fault = fault_of(exception)
    assert fault.reason is Reason.GPU_FAULT
    assert blamed(fault, "ab", "ba") == ["a", "b"]


@pytest.mark.parametrize(
    "exception",
    [
        CUDA + "an illegal memory access was encountered",
        CUDA + "an illegal instruction was encountered",
        CUDA + "misaligned address",
        CUDA + "invalid program counter",
        CUDA + "hardware stack error",
        CUDA + "the launch timed out and was terminated",
        CUDA + "Invalid access of peer GPU memory over nvlink or a hardware error",
        CUDA + "CUDA-capable device(s) is/are busy or unavailable",
        CUDA + "no CUDA-capable device is detected",
        "RuntimeError: Triton Error [CUDA]: unspecified launch failure",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "RuntimeError: No CUDA GPUs are available",
        "RuntimeError: Found no NVIDIA driver on your system.",
        "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.",
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        f"RuntimeError: {COUNTING}101: invalid device ordinal",
        f"RuntimeError: {COUNTING}304: OS call failed or operation not supported on this OS",
        f"RuntimeError: {COUNTING}803: system has unsupported display driver / cuda driver",
        f"RuntimeError: {COUNTING}804: forward compatibility was attempted on non supported HW",
        NCCL + "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    ],
)
def test_what_a_bug_also_gives_counts_against_a_node_until_it_follows_the_row(exception):
    fault = fault_of(exception)
    assert fault.reason is Reason.GPU_FAULT
    assert blamed(fault, "a", "a") == ["a"]
    assert blamed(fault, "ab", "ba") == []


def test_a_row_that_asked_for_no_gpu_blames_no_node_for_having_none():
    assert blamed(fault_of("RuntimeError: No CUDA GPUs are available"), "a", "a", gpus=0) == []


@pytest.mark.parametrize(
    "exception",
    [
        CUDA + "the provided PTX was compiled with an unsupported toolchain.",
        CUDA + "no kernel image is available for execution on the device",
        CUDA + "too many resources requested for launch",
        CUDA + "operation not permitted when stream is capturing",
        CUDA + "launch failed because launch would exceed cudaLimitDevRuntimePendingLaunchCount",
        CUDA + "invalid device ordinal",
        CUDA + "initialization error",
        CUDA + "a wording that a later release adds",
        CUDA + "CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`",
        f"RuntimeError: {COUNTING}34: CUDA driver is a stub library",
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
        "RuntimeError: Triton Error [CUDA]: device kernel image is invalid",
        "RuntimeError: [enforce fail at gloo/transport/tcp/pair.cc:456] "
        "op.preamble.length <= op.nbytes. 8 vs 4",
        NCCL + "invalid usage (run with NCCL_DEBUG=WARN for details)",
        "ValueError: unknown error in the config",
        "KeyError: 'ECC'",
        "subprocess.TimeoutExpired: Command 'make' timed out after 60 seconds",
    ],
)
def test_what_any_node_would_repeat_is_an_error(exception):
    assert fault_of(exception).reason is Reason.ERROR


@pytest.mark.parametrize(
    "exception",
    [
        STORE + "wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
        STORE + "failed to recv, got 0 bytes",
        BACKEND + "NCCL timeout in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:180",
        NCCL + "remote process exited or there was a network error, NCCL version 2.27.5",
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients.",
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        "RuntimeError: barrier timeout after 300000ms, key: /0",
        "RuntimeError: Failed to recv, got 0 bytes. Connection was likely closed.",
        "RuntimeError: Gloo connectFullMesh failed with timed out connecting: 10.0.0.2",
        "RuntimeError: Application timeout caused pair closure",
        "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms",
        "TimeoutError: The read operation timed out",
        "httpx.ReadTimeout: timed out",
        "urllib.error.URLError: <urlopen error [Errno -3] Temporary failure in name resolution>",
    ],
)
def test_a_timeout_or_a_lost_peer_is_the_networks_fault(exception):
    assert fault_of(exception).reason is Reason.NETWORK


def test_a_watchdog_that_got_stuck_is_the_networks_fault():
    line = (
        "[rank7]:[E626 05:14:36.39 ProcessGroupNCCL.cpp:1743] [PG ID 0 Rank 7] ProcessGroupNCCL's "
        "watchdog got stuck for 480 seconds without making progress"
    )
    assert read(line, *LAUNCHER).fault.reason is Reason.NETWORK


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("2 'out of memory'", "out_of_memory"),
        ("802 'system not yet initialized'", "gpu_fault"),
        ("'named symbol not found'", "error"),
    ],
)
def test_the_cuda_error_behind_an_nccl_error_decides(failure, reason):
    lines = *traceback(NCCL + "unhandled cuda error"), "Last error:", f"Cuda failure {failure}"
    assert read(*lines).fault.reason == reason


def test_a_warning_that_no_gpu_came_up_explains_the_assertion_after_it():
    warning = f"cuda/__init__.py:182: UserWarning: CUDA initialization: {COUNTING}802: system not "
    warning += "yet initialized"
    assertion = traceback("AssertionError: Megatron requires CUDA.")
    assert read(warning, *assertion).fault.reason is Reason.GPU_FAULT
    assert read(warning, *steps([3.0]), *assertion).fault.reason is Reason.ERROR


RERUN = "megatron.core.rerun_state_machine:"
RANK = "Rank 0, node n1, device 0, iteration #12: "
ITERATION = (
    " [2026-01-01 10:00:00] iteration       10/     100 | consumed samples: 80 | "
    "lm loss: 5.1E+00 | number of nan iterations:   0 |"
)
NAN = (
    "Unexpected result nan on rank 0 at iteration #12 invocation #1 "
    "(message='found NaN in local forward loss calculation')"
)


def rerun(*errors):
    lines = (f"ERROR:{RERUN}{error}" for error in errors)
    saves = "  successfully saved checkpoint from iteration      11 to run"
    return read(ITERATION, *lines, saves, *LAUNCHER).fault


def test_a_nan_that_megatron_reproduces_is_divergence():
    again = "First rerun: unexpected result is reproducible within the tolerance (nan = nan)."
    fault = rerun(NAN, RANK + again)
    assert (fault.reason, fault.message) == (Reason.DIVERGED, NAN)


def test_a_nan_that_megatron_cannot_reproduce_is_the_gpus_fault():
    fault = rerun(NAN, RANK + "Possible transient error!!")
    assert fault.reason is Reason.GPU_FAULT
    assert (blamed(fault, "a", "a"), blamed(fault, "ab", "ba")) == (["a"], [])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            RANK + "Correct result (but possible Application error) (found Inf in local)!",
            "diverged",
        ),
        ("Got rescheduled on the same GPU. Need to resume again from the same", "diverged"),
        (RANK + "Possible persistent error!!", "error"),
    ],
)
def test_a_run_that_is_resumed_after_a_nan_gets_megatrons_finding(line, reason):
    fault = rerun(line)
    assert (fault.reason, fault.message) == (reason, line)


def test_a_spike_that_megatron_survives_is_no_fault():
    spike = "Unexpected result 9.5 on rank 0 at iteration #12 invocation #3 (message='Spiky loss')"
    lines = f"ERROR:{RERUN}{spike}", f"WARNING:{RERUN}{RANK}Possible transient error!!"
    assert read(ITERATION, *lines).fault is None
