"""What it means for a row when its script calls sbatch. All times are in seconds.

A script may submit other work, such as an evaluation. It may not hand its training to another job,
which sweep could neither follow nor keep from running beside the row's next attempt.
"""

from collections.abc import Sequence

from msgspec import Struct

from orchestrator.model.attempt import Fault, Progress, Reason

TOO_SHORT_TO_TRAIN = 120  # For a script whose log shows no training.
_LOG_DELAY = 3  # A step may be read this long after it was printed.


class Submitted(Struct, frozen=True):
    job_id: str
    at: float
    dependent: bool  # It was given a --dependency, and so is meant to run afterwards.


def may_have_trained(progress: Progress, seconds: float) -> bool:
    figures = (progress.step, progress.train_loss, progress.val_loss, *progress.metrics)
    return seconds > TOO_SHORT_TO_TRAIN or any(each is not None for each in figures)


def left_undone(
    jobs: Sequence[Submitted], progress: Progress, seconds: float, *, resubmitted: bool
) -> Fault | None:
    """Why a script that exited 0 after so many seconds has not done the row's training."""
    if resubmitted:
        return Fault(Reason.UNFINISHED, "the script asked sbatch to run it again")
    if may_have_trained(progress, seconds) or all(job.dependent for job in jobs):
        return None
    return Fault(
        Reason.ERROR,
        "the script only submitted another job, which sweep cannot follow and has cancelled. "
        "Make that job's script the `template`. If this script did train, give its sbatch "
        "--dependency=afterok:$SLURM_JOB_ID",
    )


def successors(jobs: Sequence[Submitted], now: float, since_step: float | None) -> list[str]:
    """The jobs that may be meant to carry on an attempt which is not done.

    A job that training went on after, such as the evaluation of a checkpoint, is not one.
    """
    trained_until = now - (TOO_SHORT_TO_TRAIN if since_step is None else since_step) - _LOG_DELAY
    return [job.job_id for job in jobs if job.dependent or job.at >= trained_until]
