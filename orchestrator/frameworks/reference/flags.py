"""The flags that `[branch]` gives the reference trainers."""

import math
from typing import Any

from orchestrator.frameworks import cooldowns
from orchestrator.frameworks.args import Args, as_count, as_steps, as_table
from orchestrator.frameworks.cooldowns import RowApi, Schedule

_USUAL_SAVES = 500  # The default of --save-every.
DEFAULTS = {
    "width": 32,
    "layers": 2,
    "heads": 2,
    "seq": 32,
    "batch": 16,
    "lr": 0.006,
    "seed": 0,
    "tokens": 196_608,
    "warmup": 20,
}


def schedule_flags(args: Args, sweep: RowApi, run_dir: str) -> dict[str, Any]:
    """Declares the row's schedule, and returns the flags that the user's `args` lack."""
    given = {name: value for name, value in as_table(args).items() if value is not None}
    branch, added = sweep.branch, dict[str, Any]()
    recipe = {name: given.get(name, default) for name, default in DEFAULTS.items()}
    a_step = (as_count(recipe["batch"]) or 1) * (as_count(recipe["seq"]) or 1)
    tokens, warmup = as_count(recipe.pop("tokens")), as_steps(recipe.pop("warmup"))
    if "tokens" not in given and (implied := cooldowns.implied_end(branch)):
        tokens = added["tokens"] = implied * a_step
    end = tokens and math.ceil(tokens / a_step)
    if "warmup" not in given and (inherited := cooldowns.parents_warmup(branch)) is not None:
        warmup = added["warmup"] = inherited
    if "cooldown" not in given:
        added["cooldown"] = cooldowns.cooldown_of(branch, end)
    if branch and branch.steps:
        added["save-every"] = cooldowns.save_interval(branch, end, _USUAL_SAVES)
    final = added | given
    cooldown = as_steps(final["cooldown"])
    Schedule(
        end=end,
        every=as_count(final.get("save-every", _USUAL_SAVES)),
        folder=cooldowns.other_folder(given.get("out"), run_dir),
        warmup=None if cooldown is None else warmup,
        cooldown=cooldown,
        style_setting="",
        warmup_setting="warmup",
        is_chosen=False,
        shared=recipe,
    ).declare(sweep)
    return {name: value for name, value in added.items() if name not in given}
