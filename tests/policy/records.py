"""Records with the fields that a test does not care about filled in."""

from orchestrator.model.attempt import Attempt, Fault, Progress
from orchestrator.model.formats import FORMAT
from orchestrator.model.script import Request, ScriptRef
from orchestrator.model.settings import RetryPolicy, Settings
from orchestrator.model.site import Partition, Site
from orchestrator.model.state import Run, State

SITE = Site("slurm", "c", {"main": Partition(("a", "b", "c", "d"), 16, 8, 65536)}, "main")


def an_attempt(reason, first=None, last=None, number=1, message="", **more):
    fields = {"started": 100.0, "updated": 200.0, "ended": True} | more
    progress = Progress(first_step=first, step=last or first)
    fault = Fault(reason, message) if reason else None
    return Attempt(number, "token", "1_0", progress=progress, fault=fault, **fields)


def a_run(idx, resources=None, **more):
    return Run(idx, 1, "folder", {}, ScriptRef("file", 0), "", resources or Request(), **more)


def a_state(runs, max_stalls=3, site=SITE, **settings):
    settings = Settings(retry=RetryPolicy(max_stalls=max_stalls), **settings)
    state = State(FORMAT, "id", "home", "s.csv", "me", 0, "python", ".", "logs", site, settings)
    return state.with_runs(runs)
