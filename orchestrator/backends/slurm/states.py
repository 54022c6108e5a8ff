"""Slurm's words for a job, in ours. A state that is not here is unfamiliar, and never an end."""

import re

from orchestrator.model.attempt import Cause, Fault, Reason
from orchestrator.model.site import Listing, Obstacle, Phase

STATES: dict[str, tuple[Phase, Reason | None]] = {
    "PENDING": (Phase.PENDING, None),
    "EXPEDITING": (Phase.PENDING, None),
    "REQUEUED": (Phase.PENDING, None),
    "REQUEUE_FED": (Phase.PENDING, None),
    "REQUEUE_HOLD": (Phase.PENDING, None),
    "RESV_DEL_HOLD": (Phase.PENDING, None),
    "SPECIAL_EXIT": (Phase.PENDING, None),
    "CONFIGURING": (Phase.RUNNING, None),
    "RUNNING": (Phase.RUNNING, None),
    "RESIZING": (Phase.RUNNING, None),
    "SIGNALING": (Phase.RUNNING, None),
    "STOPPED": (Phase.RUNNING, None),
    "SUSPENDED": (Phase.RUNNING, None),
    "COMPLETING": (Phase.ENDING, None),
    "STAGE_OUT": (Phase.ENDING, None),
    "COMPLETED": (Phase.ENDED, None),
    "FAILED": (Phase.ENDED, None),
    "CANCELLED": (Phase.ENDED, Reason.CANCELLED),
    "PREEMPTED": (Phase.ENDED, Reason.PREEMPTED),
    "TIMEOUT": (Phase.ENDED, Reason.TIMEOUT),
    "DEADLINE": (Phase.ENDED, Reason.ERROR),
    "NODE_FAIL": (Phase.ENDED, Reason.NODE_FAILURE),
    "BOOT_FAIL": (Phase.ENDED, Reason.NODE_FAILURE),
    "OUT_OF_MEMORY": (Phase.ENDED, Reason.OUT_OF_MEMORY),
}

NOT_LAUNCHED = r"JobLaunchFailure|RaisedSignal:53"
_KILLED = range(129, 160)  # Slurm 22.05 also says JobLaunchFailure of a job that a signal ended.
# The usual cause lies on the shared disk, so this must not count against the job's nodes.
_LAUNCH_FAILED = Fault(
    Reason.UNFINISHED,
    "Slurm could not launch the job, as when its log folder is missing or its disk is full",
    cause=Cause.NO_RUNNER,
)
HELD_AFTER_LAUNCH = r"launch.fail(ed|ure.limit.exceeded).requeued.held|JobHoldMaxRequeue"

# The reasons for pending that pass without the user. Any other is shown, so that a new one is seen.
PASSES = (
    # The job waits for its turn, or for its owner, who held it.
    r"$|None|Priority|Resources|BeginTime|(Dependency|Reservation)$|Licenses|JobArrayTaskLimit"
    r"|SchedDefer|Prolog|Cleaning|BurstBuffer|FedJobLock|MpiPortsBusy|NvidiaImex|JobHeldUser"
    # Nodes are away.
    r"|ReqNodeNotAvail|Nodes.required.for.job|(Node|FrontEnd|Partition)Down|PartitionInactive"
    r"|Constraints|Power|MaxPoweredUpNodes"
    # Other jobs fill a limit. A limit on minutes in all is not here, since it stays spent.
    r"|(QOS|Assoc)Grp(?!Wall|\w*(?<!Run)Minutes)|(QOS|Assoc)?Max\w*Per(User|Account)"
    r"|AssocMax(Jobs|SubmitJob)Limit|(QOS|Association)(Job|Resource|Time)Limit"
    r"|QOSUsageThreshold|AccountingPolicy"
    # A requeued job may still show why it ended.
    r"|NonZeroExitCode|RaisedSignal|TimeLimit|OutOfMemory|JobLaunchFailure"
)

# Slurm's two schedulers take turns to give their own word for one cause.
MEANINGS = {
    r"Partition(Config|NodeLimit|TimeLimit)|MaxMemPerLimit": (
        "it asks for more than its partition allows, or its account is not let in"
    ),
    r"(QOS|Assoc)Max\w*Per(Job|Node)": "it asks for more than its QOS or account allows",
    r"QOSMin": "it asks for less than its QOS requires",
    r"(QOS|Assoc)Grp": "its QOS or account has too little time left to spend",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed|Job's.(account|QOS)|uid.\d+.not.in.group": (
        "its account or QOS is not allowed there"
    ),
    r"BadConstraints": "no node meets its constraints",
    r"DependencyNeverSatisfied": "a job that it depends on has failed",
    r"Reservation": "its reservation is gone",
    r"JobHeldAdmin": "an administrator has held it, and only one can release it",
    r"user.env.retrieval": (
        "Slurm held it when your login profile failed or was slow. Remove --export and "
        "--get-user-env from its options, or mend the profile and run `scontrol release`"
    ),
    r"": "Slurm keeps it waiting for a reason that may not pass",
}


def listing(job_id: str, state: str, why: str, owner_uid: int, exited: str = "") -> Listing:
    """`state` is squeue's or sacct's, which adds who cancelled: `CANCELLED by 1000`."""
    name, _, by = state.partition(" by ")
    phase, reason = STATES.get(name, (Phase.UNFAMILIAR, None))
    if reason is Reason.CANCELLED and by.isdigit() and int(by) != owner_uid:
        reason = Reason.UNFINISHED  # Someone else cancelled it, so it gets the usual retries.
    code = _exit_code(exited) if phase is Phase.ENDED else None
    if name == "FAILED" and re.match(NOT_LAUNCHED, why) and code not in _KILLED:
        return Listing(job_id, phase, state, _LAUNCH_FAILED)
    if phase is not Phase.PENDING:
        cause = Fault(reason, f"Slurm says {state}") if reason else None
        return Listing(job_id, phase, state, cause, exit_code=code)
    if re.match(HELD_AFTER_LAUNCH, why):
        return Listing(job_id, phase, why, None, Obstacle.LAUNCH_HOLD)
    if re.match(PASSES, why) or name == "EXPEDITING":  # Slurm holds an expedited job briefly.
        return Listing(job_id, phase, "" if why == "None" else why)
    meaning = next(meaning for words, meaning in MEANINGS.items() if re.match(words, why))
    return Listing(job_id, phase, meaning, None, Obstacle.IMPOSSIBLE, code=why)


def _exit_code(exited: str) -> int | None:
    """The code as a shell gives it, from `CODE:SIGNAL` or from an older squeue's wait status."""
    if pair := re.fullmatch(r"(\d+):(\d+)", exited):
        code, signal = int(pair[1]), int(pair[2])
    elif exited.isdecimal():
        code, signal = int(exited) >> 8 & 0xFF, int(exited) & 0x7F
    else:
        return None
    return 128 + signal if signal else code


def tasks_in(folded: str) -> list[int]:
    """The task ids in `7` or `[0-20:4,31%2]`."""
    if folded.isdecimal():
        return [int(folded)]
    return [
        task
        for low, high, stride in re.findall(
            r"(\d+)(?:-(\d+)(?::(\d+))?)?", folded.partition("%")[0]
        )
        for task in range(int(low), int(high or low) + 1, int(stride or 1))
    ]
