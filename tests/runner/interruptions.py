"""Stopping a row on the testbed, and seeing how it went on."""

import shutil


def time_limit_warner(project, cluster):
    """Call it before `submit`. It gives a function that sends a job Slurm's warning.

    The shortest real limit takes a minute to come near, so squeue understates the time left.
    """
    understate = r"s/^(RUNNING\|.*\|)[^|]*\|[^|]*$/\10:05|1:00:00/"
    squeue = shutil.which("squeue")
    project.shim(
        "squeue",
        f"""[[ $* == *TimeLeft* ]] || exec {squeue} "$@"\n{squeue} "$@" | sed -E '{understate}'""",
    )
    return lambda job_id: cluster.run("scancel", "--batch", "--signal=USR2", job_id)


def outcomes(project):
    """Of each attempt, why it fell short and the step at which it began."""
    return [(attempt["reason"], attempt["first_step"]) for attempt in project.history()]
