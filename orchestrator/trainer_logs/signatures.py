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
    Shape("Got completion", r"NCCL WARN NET/\w+ ?: Got completion", Weight.LOST_PEER),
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
    Shape("Segmentation fault", rf"(?:^|{_SHELL} *\d+ )Segmentation fault", Weight.SUSPECT),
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
        rf"|_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED|(?:Cannot|can't) allocate memory"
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
    # These are bugs in the script or its setup, even where CUDA reports them: any GPU would fail.
    Meaning(
        r"device-side assert|invalid device ordinal|no kernel image|invalid (?:argument|usage)"
        r"|invalid configuration|driver version is insufficient|CUBLAS_STATUS_(?:INVALID|NOT_SUPP)"
        r"|error: (?:unrecognized arg|the following arg|argument |ambiguous option|one of the arg)",
        Reason.ERROR,
        Weight.CAUSE,
    ),
    Meaning(
        r"(?:CUDA|HIP)(?: driver| unknown)? error|Cuda failure|\bECC\b"
        r"|\bXid\b|fallen off the bus|GPU is lost|CUDA driver initialization failed"
        r"|CU(?:BLAS|DNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)",
        Reason.GPU_FAULT,
        Weight.CAUSE,
    ),
    # NCCL names the CUDA error on a later line, and it is often a lack of memory.
    Meaning(r"(?i)unhandled ?cuda ?error", Reason.GPU_FAULT, Weight.SUSPECT),
    Meaning(
        r"(?i)found (?:nan|inf)\b|\b(?:nan|non-finite) (?:loss|detected in loss)"
        r"|loss (?:is|became|was) (?:nan|inf|not finite)\b|loss scale already at minimum",
        Reason.DIVERGED,
        Weight.CAUSE,
    ),
    Meaning(
        r"collective operation timeout|NCCL (?:error|communicator was aborted|WARN NET)"
        r"|nccl(?:System|Remote|Internal)Error|Dist(?:Network|Store)Error"
        r"|Rendezvous(?:Connection|Timeout|Closed)Error|Connection(?:Reset|Refused)?Error"
        r"|(?i:connection (?:reset|refused|closed|timed out)|socket timeout|broken pipe)"
        r"|Timed out (?:waiting|initializing)|client socket has (?:timed out|failed)"
        r"|[Aa]ddress already in use|No route to host|Network is unreachable|gloo/transport",
        Reason.NETWORK,
        Weight.LOST_PEER,
    ),
    # The real cause follows: the worker's own traceback, or Slurm's out-of-memory line.
    Meaning(
        r"Caught \w+ in (?:DataLoader|replica)|DataLoader worker", Reason.ERROR, Weight.SUSPECT
    ),
)
