"""Failure signatures: what errors look like in a log, and what they mean.

A line is an error only if it has one of the `SHAPES`; the word "error" alone is not enough.
`MEANINGS` then says what kind of error it is. In each table the first match wins.
"""

from enum import IntEnum, auto

from msgspec import Struct

from orchestrator.model.attempt import Reason


class Weight(IntEnum):
    """How well a line explains an attempt's end. The first of the heaviest lines is the fault."""

    STEP_ENDED = auto()  # A job step was cancelled, which srun also does after a task fails.
    ECHO = auto()  # A launcher says that something under it died.
    LOST_PEER = auto()  # The network failed, or the rank at its other end did.
    SUSPECT = auto()  # An error that a script can survive, or that a later line may explain.
    CANCELLED = auto()
    EVICTED = auto()  # Slurm says why it ends the job.
    CAUSE = auto()  # An error that is fatal in itself.


class Shape(Struct, frozen=True):
    """A kind of line that is an error."""

    trigger: str  # Text that every such line holds.
    pattern: str
    weight: Weight


class Notice(Struct, frozen=True):
    """Slurm's announcement that it is ending the job. Later errors are only its consequences."""

    pattern: str
    reason: Reason
    weight: Weight = Weight.EVICTED


class Meaning(Struct, frozen=True):
    """The reason for errors whose message matches. Its weight replaces that of the shape."""

    pattern: str
    reason: Reason
    weight: Weight


NOTICE_TRIGGERS = ("CANCELLED", "error: Node failure")
_CANCELLED = r"\*\*\* (?:JOB|STEP) [^*\[]* CANCELLED AT \S+"
NOTICES = (
    Notice(rf"{_CANCELLED} DUE TO (?:PREEMPTION|JOB REQUEUE).*", Reason.PREEMPTED),
    Notice(rf"{_CANCELLED} DUE TO TIME LIMIT.*", Reason.TIMEOUT),
    Notice(rf"{_CANCELLED} DUE TO NODE FAILURE.*|srun: error: Node failure.*", Reason.NODE_FAILURE),
    Notice(rf"{_CANCELLED} DUE TO TASK FAILURE.*", Reason.ERROR, Weight.STEP_ENDED),
    Notice(r"\*\*\* JOB [^*\[]* CANCELLED AT.*", Reason.CANCELLED, Weight.CANCELLED),
    Notice(rf"{_CANCELLED}.*", Reason.CANCELLED, Weight.STEP_ENDED),
)

# Slurm reports these as it cleans up, so they also count after a notice.
KILLED_FOR_MEMORY = (
    r"Exceeded (?:job|step) memory limit|exceeded (?:virtual )?memory limit"
    r"|oom[-_]kill event|task.*: Out Of Memory"
)

EXCEPTION = r"^\s*(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?::|$)"
_SHELL = r"^(?:\S+: line \d+|\S*sh(?:: \d+)?|\S+: \d+): "
_MEGATRON_RERUN = "ERROR:megatron.core.rerun_state_machine:"

# These decide which errors count against a script that exits 0 all the same.
LIBRARY_FRAME = r'File "(?:<|[^"]*/(?:lib|lib64)/python[\d.]*/)'
CLEAN_UP_FRAME = (
    r"multiprocessing/(?:util\.py.*_run_finalizers|resource_tracker\.py)|/weakref\.py"
    r"|/threading\.py.*_bootstrap"
)
# A command's failure is noted by its shell, which also knows whether the command mattered.
SEEN_BY_THE_SHELL = (
    rf"^srun: error: .*tasks? [\d,-]+: |{_SHELL}(?!.*(?:python|torchrun|accelerate|deepspeed|srun))"
    r".*(?:not found|No such file or directory|Permission denied)$"
)

SHAPES = (
    Shape("rror:", rf"error: .*(?:{KILLED_FOR_MEMORY})", Weight.CAUSE),
    Shape("rror:", r"srun: error: .*tasks? [\d,-]+: (?:Segmentation|Bus error)", Weight.SUSPECT),
    Shape("rror:", r"srun: error: .*tasks? [\d,-]+: ", Weight.ECHO),
    Shape("rror:", r"error: (?:execve\(\)|Task launch)", Weight.SUSPECT),
    Shape("rror:", r"srun: error: Unable to (?:create step|confirm allocation)", Weight.SUSPECT),
    Shape("rror:", r"^(?!srun|slurm|sbatch)[\w./-]+(?: [\w.-]+)*: error: \D", Weight.SUSPECT),
    Shape("rror:", rf"{EXCEPTION}(?! *\d+\.\d+$)", Weight.SUSPECT),
    Shape("Exception", EXCEPTION, Weight.SUSPECT),
    Shape("rror:", r"^(?:CUDA|HIP|NCCL) error:|^nccl\w+Error:|Fatal Python error:", Weight.SUSPECT),
    Shape("CUDA out of memory", r"^CUDA out of memory", Weight.CAUSE),
    Shape("what():", r"^\s*what\(\): ", Weight.CAUSE),
    Shape("with exception", r"watchdog thread terminated with exception: ", Weight.CAUSE),
    Shape("operation timeout", r"Watchdog caught collective operation timeout", Weight.LOST_PEER),
    Shape("NCCL's watchdog", r"ProcessGroupNCCL's watchdog got stuck", Weight.LOST_PEER),
    Shape("Got completion", r"NCCL WARN NET/[\w/]+ ?: Got completion", Weight.LOST_PEER),
    # torch.cuda.is_available() only warns of a broken GPU. The trainer then fails in its own words.
    Shape(
        "CUDA initialization: ",
        r"Warning: CUDA initialization: (?:Unexpected error|CUDA unknown|CUDA driver init)",
        Weight.CAUSE,
    ),
    Shape(
        _MEGATRON_RERUN,
        r"found (?:NaN|Inf)|Possible \w+ error|rescheduled on the same GPU",
        Weight.CAUSE,
    ),
    Shape("Cuda failure", r"^Cuda failure ", Weight.CAUSE),
    Shape("Invalid metadata file", r"ERROR: Invalid metadata file", Weight.CAUSE),
    Shape("FATAL:   ", r"^FATAL:   ", Weight.SUSPECT),  # Apptainer.
    Shape("exitcode", r"failed \(exitcode: -(?:4|7|8|9|11)\)", Weight.SUSPECT),
    Shape("exitcode", r"failed \(exitcode: -?\d+\)", Weight.ECHO),
    Shape("exits with return code", r"exits with return code = ", Weight.ECHO),
    Shape("not found", rf"{_SHELL}.*not found$", Weight.SUSPECT),
    Shape("No such file", rf"{_SHELL}.*No such file or directory$", Weight.SUSPECT),
    Shape("No such file", r"^\S*python[\d.]*: can't open file", Weight.CAUSE),
    Shape("No module named", r"^\S*python[\d.]*: (?:No module|Error while finding)", Weight.CAUSE),
    Shape("Permission denied", rf"{_SHELL}.*Permission denied$", Weight.SUSPECT),
    Shape(": line ", rf"{_SHELL}(?:syntax error|.*unbound variable$)", Weight.CAUSE),
    Shape(": line ", rf"{_SHELL} *\d+ (?:Bus error|Illegal instruction)", Weight.SUSPECT),
    Shape("Killed", rf"^Killed$|{_SHELL} *\d+ Killed +(?:\S*/)?(?:python|torchrun)", Weight.ECHO),
    Shape("Segmentation fault", rf"(?:^|{_SHELL} *\d+ )Segmentation fault", Weight.SUSPECT),
)

# A CUDA error is the node's fault only if one of the next two lists has it. Their wordings count
# only in a message that names the GPU's software, since others also say "unknown error".
_GPU_SOFTWARE = r"(?i:cuda|cublas|cudnn|nccl|nvidia|nvml|\bhip|\bgpu)"

# The hardware is broken, or the driver or one of its services is.
_BROKEN_GPU = (
    r"uncorrectable (?:ECC|NVLink) error",
    r"\bXid\b|fallen off the bus|GPU is lost|GPU requires reset",
    r"unknown error|CUDA_ERROR_UNKNOWN",
    r"system not yet initialized|GPU fabric is not ready",  # The fabric manager is not running.
    r"Driver/library version mismatch",  # The driver was upgraded, and the node not restarted.
    r"MPS client failed to connect|between the MPS server and|MPS server is not ready",
    r"valid Grid license",
)

# A broken GPU gives these, and so does a bug or a wrong setup. `policy/nodes.py` lists them too,
# and tells the two apart by whether the error follows the row to other nodes.
_BROKEN_GPU_OR_BUG = (
    # A kernel crashed.
    r"illegal (?:memory access|address|instruction)|misaligned address",
    r"invalid program counter|hardware stack error|Invalid access of peer GPU memory",
    r"unspecified launch failure|launch timed out",
    r"CU(?:BLAS|DNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)",
    # No GPU came up.
    r"No (?:CUDA|HIP) GPUs are available|no \w+-capable device|no GPUs found|no NVIDIA driver",
    r"driver initialization failed|busy or unavailable",
    r"unsupported display driver|forward compatibility was attempted",
    r"Error 101: invalid device ordinal|Error 304: OS call failed",  # While CUDA counts the GPUs.
)

_OTHER_CUDA_ERROR = (
    r"(?:CUDA|HIP)(?: driver)? [Ee]rror|Cuda failure|Triton Error|cudaGetDeviceCount"
    r"|CU(?:BLAS|DNN)_STATUS_"
)

_NETWORK = (
    # NCCL, and torch's watchdog over it.
    r"NCCL (?:error|timeout|communicator was aborted|WARN NET)",
    r"nccl(?:System|Remote|Internal)Error|ncclTimeout",
    r"collective operation timeout|watchdog got stuck",
    # The rendezvous and its store, whose errors also arrive inside exceptions of other types.
    r"Dist(?:Network|Store)Error|Rendezvous(?:Connection|Timeout|Closed)Error",
    r"via c10d key-value store|(?:wait|barrier) timeout after|Timeout waiting for key",
    r"Timed out (?:waiting|initializing|after \d+ seconds waiting)",
    r"(?:client|server) socket has (?:timed out|failed)|TCP client failed to connect",
    r"[Ff]ailed to (?:recv, got|send, sent) 0 bytes",
    # Gloo.
    r"gloo/transport|connectFullMesh failed|Application timeout caused pair closure",
    r"(?:failed to pass|timed out in|successfully reached) monitoredBarrier",
    # Any socket, such as that of a download.
    r"Connection(?:Reset|Refused|Aborted)?Error|\b(?:Read|Connect)Timeout(?:Error)?\b",
    r"(?i:connection (?:reset|refused|closed|timed out)|socket timeout|broken pipe)",
    r"^TimeoutError: (?:timed out|.*(?:read|handshake) operation timed out)",
    r"[Aa]ddress already in use|No route to host|Network is unreachable",
    r"Temporary failure in name resolution",
)

MEANINGS = (
    Meaning(
        r"ChildFailedError|SignalException|KeyboardInterrupt|ProcessExitedException"
        r"|ProcessRaisedException|CalledProcessError.*(?:python|torchrun|deepspeed)"
        r"|Fatal Python error: Aborted",
        Reason.ERROR,
        Weight.ECHO,
    ),
    Meaning(
        rf"(?i:out of memory)|OutOfMemoryError|\bMemoryError|ArrayMemoryError|std::bad_alloc"
        rf"|_STATUS_\w*ALLOC(?:ATION)?_FAILED|RESOURCE_EXHAUSTED|(?:Cannot|can't) allocate memory"
        rf"|{KILLED_FOR_MEMORY}",
        Reason.OUT_OF_MEMORY,
        Weight.CAUSE,
    ),
    # The runner's agent could not start, as while sweep is being reinstalled. It may next time.
    Meaning(
        r"(?:specification for|No module named) '?orchestrator\.(?:runner|model)\b",
        Reason.UNFINISHED,
        Weight.CAUSE,
    ),
    # A step that Slurm could not start, as while its controller restarts, may start next time.
    Meaning(r"Task launch for \S+ failed on node", Reason.NODE_FAILURE, Weight.SUSPECT),
    Meaning(r"Unable to (?:create step|confirm allocation)", Reason.NETWORK, Weight.SUSPECT),
    Meaning(
        rf"^(?=.*{_GPU_SOFTWARE}).*(?:{'|'.join(_BROKEN_GPU + _BROKEN_GPU_OR_BUG)})",
        Reason.GPU_FAULT,
        Weight.CAUSE,
    ),
    # NCCL names the CUDA error on a later line, and it is often a lack of memory.
    Meaning(r"(?i)unhandled ?cuda ?error", Reason.GPU_FAULT, Weight.SUSPECT),
    Meaning(_OTHER_CUDA_ERROR, Reason.ERROR, Weight.CAUSE),
    # These are bugs in the script, even where NCCL or Gloo reports them.
    Meaning(
        r"invalid (?:argument|usage)|op\.preamble\.length <= op\.nbytes"
        r"|error: (?:unrecognized arg|the following arg|argument |ambiguous option|one of the arg)",
        Reason.ERROR,
        Weight.CAUSE,
    ),
    # Megatron logs a NaN and then runs the step again. The run has diverged, unless a later line
    # says that the second result was different, which points to the GPU.
    Meaning(r"^Unexpected result .* on rank .*found (?:NaN|Inf)", Reason.DIVERGED, Weight.SUSPECT),
    Meaning(r"Possible transient error!", Reason.GPU_FAULT, Weight.CAUSE),
    # A run that is resumed after such a NaN repeats the step once more, to try another GPU.
    # "Possible persistent error" accuses the earlier attempt's GPU, so it stays a plain error.
    Meaning(r"Got rescheduled on the same GPU", Reason.DIVERGED, Weight.CAUSE),
    Meaning(
        r"(?i)found (?:nan|inf)\b|\b(?:nan|non-finite) (?:loss|detected in loss)"
        r"|loss (?:is|became|was) (?:nan|inf|not finite)\b|loss scale already at minimum",
        Reason.DIVERGED,
        Weight.CAUSE,
    ),
    Meaning("|".join(_NETWORK), Reason.NETWORK, Weight.LOST_PEER),
    # The real cause follows: the worker's own traceback, or Slurm's out-of-memory line.
    Meaning(
        r"Caught \w+ in (?:DataLoader|replica)|DataLoader worker", Reason.ERROR, Weight.SUSPECT
    ),
)
