"""The flags that `[branch]` gives the Trainer."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.frameworks import cooldowns
from orchestrator.frameworks.args import Args, as_count, as_steps, as_switch, as_table
from orchestrator.frameworks.cooldowns import RowApi, Schedule

_USUAL_SAVES = 500  # The Trainer's default save_steps.
_WSD, _CONSTANT = "warmup_stable_decay", "constant_with_warmup"


def schedule_flags(
    args: Args, sweep: RowApi, output_dir: Any, run_dir: str, ranks: int
) -> dict[str, Any]:
    """Declares the row's schedule, and returns the flags that the user's `args` lack."""
    given = {
        name.replace("-", "_"): value for name, value in as_table(args).items() if value is not None
    }
    branch, added = sweep.branch, dict[str, Any]()
    is_branch = bool(branch and branch.is_branch)
    end = as_count(given.get("max_steps"))
    if end is None and "num_train_epochs" not in given:
        end = added["max_steps"] = cooldowns.implied_end(branch)

    style = given.get("lr_scheduler_type")
    cooldown = cooldowns.cooldown_of(branch, end) if style in (None, _WSD) else None
    if cooldown is not None:
        added["lr_scheduler_type"] = _WSD if cooldown else _CONSTANT
        if cooldown or style:
            added["lr_scheduler_kwargs"] = {"num_decay_steps": cooldown, "decay_type": "1-sqrt"}
    warmup = as_steps(given.get("warmup_steps") or given.get("warmup_ratio", 0), end)
    if given.keys().isdisjoint(("warmup_steps", "warmup_ratio")) and is_branch:
        warmup = cooldowns.parents_warmup(branch)
        added["warmup_steps"] = warmup or None

    strategy = given.get("save_strategy", "steps")
    if branch and branch.steps and strategy == "steps":
        added["save_steps"] = cooldowns.save_interval(branch, end, _USUAL_SAVES)
    final = added | given
    every = as_steps(final.get("save_steps"), end) if strategy == "steps" else None
    if branch and is_branch:
        every = branch.parent.every  # The Trainer takes save_steps from the checkpoint.
        if "resume_from_checkpoint" in given:
            sweep.refuse(
                "resume_from_checkpoint would take each attempt back to the same step. Remove it: "
                "a branch finds its parent's checkpoint in its own output_dir."
            )
    a_device = as_count(given.get("per_device_train_batch_size")) or 8
    batch = a_device * (as_count(given.get("gradient_accumulation_steps")) or 1) * ranks
    weights_only = "save_only_model" if as_switch(given.get("save_only_model")) else None
    Schedule(
        end=end,
        every=every,
        folder=cooldowns.other_folder(output_dir, run_dir),
        warmup=warmup,
        cooldown=_cooldown_in(final),
        style_setting="lr_scheduler_type",
        warmup_setting="warmup_steps",
        is_chosen=style is not None,
        shared={name: given.get(name) for name in ("learning_rate", "seed", "data_seed", "optim")}
        | {"the batch over all GPUs": batch},
        weights_only="save_strategy no" if strategy == "no" else weights_only,
    ).declare(sweep)
    return {name: value for name, value in added.items() if name not in given}


def _cooldown_in(args: Mapping[str, Any]) -> int | None:
    style, options = args.get("lr_scheduler_type"), args.get("lr_scheduler_kwargs")
    if style != _WSD:
        return 0 if style in ("constant", _CONSTANT) else None
    try:
        options = options if isinstance(options, Mapping) else json.loads(str(options))
        return as_steps(options["num_decay_steps"])
    except (ValueError, TypeError, KeyError):  # The Trainer will say what is wrong with it.
        return None
