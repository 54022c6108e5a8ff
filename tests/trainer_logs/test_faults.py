import pytest

from orchestrator.model.attempt import Fault, Reason
from tests.trainer_logs.reading import read, steps, traceback

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:80"
TIMEOUT = "[E ProcessGroupNCCL.cpp:828] [Rank 3] Watchdog caught collective operation timeout: x"
CHILD = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
EXITED = "srun: error: n1: task 0: Exited with exit code 1"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some tasks were OOM Killed."


def notice(why="", what="JOB 7"):
    return f"slurmstepd: error: *** {what} ON n1 CANCELLED AT 2026-01-01T10:00:00{why} ***"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (OOM, "out_of_memory"),
        (OOM_KILL, "out_of_memory"),
        ("slurmstepd: error: Exceeded job memory limit", "out_of_memory"),
        ("srun: error: n1: task 3: Out Of Memory", "out_of_memory"),
        ("RuntimeError: CUDA error: out of memory", "out_of_memory"),
        ("RuntimeError: CUDA error: unspecified launch failure", "gpu_fault"),
        ("RuntimeError: CUDA error: device-side assert triggered", "error"),
        ("torch.distributed.DistBackendError: NCCL error in: x, unhandled system error", "network"),
        ("RuntimeError: NCCL error in: x.cpp:12, invalid usage", "error"),
        (TIMEOUT, "network"),
        ("srun: error: Unable to create step for job 72: Invalid generic resource", "network"),
        ("srun: error: Unable to confirm allocation for job 7: Unable to contact", "network"),
        ("srun: error: Task launch for StepId=7.0 failed on node n1: Socket", "node_failure"),
        ("AssertionError: Rank 0: found NaN in local forward loss calculation", "diverged"),
        ("job.sh: line 4: torchrun: command not found", "error"),
        ("/bin/sh: 1: torchrun: not found", "error"),
        ("train.py: error: unrecognized arguments: --lr", "error"),
        ("python3: can't open file 'x.py': [Errno 2] No such file or directory", "error"),
        ("job.sh: line 4: 991 Segmentation fault (core dumped) python x.py", "error"),
        (
            "/v/bin/python: Error while finding module specification for "
            "'orchestrator.runner.agent' (ModuleNotFoundError: No module named 'orchestrator')",
            "unfinished",
        ),
        (EXITED, "error"),
        ("KeyError: 1", "error"),
        (notice(" DUE TO PREEMPTION"), "preempted"),
        (notice(" DUE TO JOB REQUEUE"), "preempted"),
        (notice(" DUE TO TIME LIMIT"), "timeout"),
        (notice(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "node_failure"),
        (notice(), "cancelled"),
        (notice(what="STEP 7.0"), "cancelled"),
    ],
)
def test_a_failure_gets_its_reason(line, reason):
    assert read("starting", " 3: " + line, "bye").fault.reason == reason


@pytest.mark.parametrize(
    "line",
    [
        "WARNING - Error running lspci: [Errno 2] No such file or directory: 'lspci'",
        "ERROR: ld.so: object 'x.so' from LD_PRELOAD cannot be preloaded: ignored.",
        "validation error: 0.12",
        "error: 0.12",
        "top1 error: 0.31",
        "MeanSquaredError: 0.25",
        "will halve the batch on CUDA out of memory",
        "UserWarning: this will raise a RuntimeError: soon",
        "NCCL_ASYNC_ERROR_HANDLING=1",
        "/opt/amdgpu/amdgpu.ids: No such file or directory",
        "sweep: the last attempt ended with " + notice(),
    ],
)
def test_a_harmless_line_is_no_error(line):
    assert read(line).fault is None


def test_an_exception_that_python_ignored_is_no_error():
    assert read("Exception ignored in: <function x>", *traceback("OSError: closed")).fault is None


@pytest.mark.parametrize("exception", ["AssertionError", "StopIteration", "my.Boom: no data"])
def test_an_exception_of_any_name_ends_a_traceback(exception):
    assert read(*traceback(exception), "Bye: now").fault.message == exception


def test_the_root_cause_is_found_among_hundreds_of_interleaved_ranks():
    ranks = [traceback(OOM if n == 217 else RESET, f"[rank{n}]: ") for n in range(300)]
    lines = [line for together in zip(*ranks, strict=True) for line in together]
    fault = read(*lines, *traceback(CHILD), EXITED).fault
    assert (fault.reason, fault.message) == ("out_of_memory", OOM)


def test_of_two_real_errors_the_first_counts():
    assert read(*traceback("KeyError: 'a'"), *traceback(OOM)).fault.message == "KeyError: 'a'"


def test_a_crashed_rank_outranks_the_connections_that_it_broke():
    crash = "E0101 10:00:00.1 7 api.py:869] failed (exitcode: -11) local_rank: 1"
    assert read(*traceback(RESET), crash).fault.message == "failed (exitcode: -11) local_rank: 1"


def test_slurm_explains_a_killed_data_loader():
    killed = traceback("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.")
    assert read(*killed, notice(what="STEP 7.0"), OOM_KILL).fault.reason == "out_of_memory"


def test_an_error_followed_by_training_was_survived():
    assert read(*traceback(OOM), *steps([2.0])).fault is None
    assert read(*traceback(OOM), *steps([2.0, 2.0]), TIMEOUT).fault.reason == "network"


def test_steps_that_torchrun_relayed_late_do_not_hide_a_crash():
    late = ["[default0]:" + line for line in steps([2.0] * 3)]
    lines = *traceback(OOM, "[default1]:"), *late, *traceback(RESET, "[default0]:")
    assert read(*lines).fault.reason == "out_of_memory"


def test_errors_around_a_preemption_are_its_echoes():
    lines = *traceback(RESET), notice(" DUE TO PREEMPTION"), *steps([2.0]), *traceback("OSError: x")
    assert read(*lines).fault.reason == "preempted"


def test_a_step_that_srun_cancelled_for_a_failed_task_is_not_a_cancellation():
    assert read(EXITED, notice(what="STEP 7.0")).fault.reason == "error"


def test_rows_that_fail_alike_have_one_cause():
    def cause(message):
        return Fault(Reason.ERROR, message).gist()

    missing = "FileNotFoundError: [Errno 2] No such file or directory: '{}'"
    assert cause(missing.format("/a/row_1/x.bin")) == cause(missing.format("runs/b/y.idx"))
    assert cause("ValueError: 256 on node-3, lr 1e-3") == cause("ValueError: 8 on node-17, lr 0.5")
    assert cause(OOM) == "torch.OutOfMemoryError: CUDA out of memory"
    assert cause("KeyError: 'text'") != cause("KeyError: 'label'")


@pytest.mark.parametrize("prefix", ["worker-0: ", "10.0.0.2: ", "gpu07: [rank9]: "])
def test_a_traceback_is_read_through_the_host_that_pdsh_puts_before_it(prefix):
    error = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    fault = read(*traceback(error, prefix)).fault
    assert (fault.reason, fault.message) == ("gpu_fault", error)
