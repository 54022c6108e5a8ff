"""The flags that `[branch]` gives Hugging Face's Trainer and the reference trainers.

Each function declares the row's schedule, and returns the flags that the user's `args` lack.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jinja2 import UndefinedError

from orchestrator.render import cooldowns
from orchestrator.render.arguments import as_switch
from orchestrator.render.cooldowns import Schedule

if TYPE_CHECKING:
    from orchestrator.render.script import TemplateApi

_USUAL_SAVES = 500  # Steps between checkpoints, in all three trainers.
_WSD, _CONSTANT = "warmup_stable_decay", "constant_with_warmup"
REFERENCE_DEFAULTS = {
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


def huggingface(
    args: Mapping[str, Any], sweep: TemplateApi, run_dir: str, ranks: int
) -> dict[str, Any]:
    given = {name.replace("-", "_"): value for name, value in args.items() if value is not None}
    branch, added = sweep.branch, dict[str, Any]()
    is_branch = bool(branch and branch.is_branch)
    end = _count(given.get("max_steps"))
    if end is None and "num_train_epochs" not in given:
        end = added["max_steps"] = cooldowns.implied_end(branch)

    style = given.get("lr_scheduler_type")
    cooldown = cooldowns.cooldown_of(branch, end) if style in (None, _WSD) else None
    if cooldown is not None:
        added["lr_scheduler_type"] = _WSD if cooldown else _CONSTANT
        if cooldown or style:
            added["lr_scheduler_kwargs"] = {"num_decay_steps": cooldown, "decay_type": "1-sqrt"}
    warmup = _steps(given.get("warmup_steps") or given.get("warmup_ratio", 0), end)
    if given.keys().isdisjoint(("warmup_steps", "warmup_ratio")) and is_branch:
        warmup = cooldowns.parents_warmup(branch)
        added["warmup_steps"] = warmup or None

    strategy = given.get("save_strategy", "steps")
    if branch and branch.steps and strategy == "steps":
        added["save_steps"] = cooldowns.save_interval(branch, end, _USUAL_SAVES)
    final = added | given
    every = _steps(final.get("save_steps"), end) if strategy == "steps" else None
    if branch and is_branch:
        every = branch.parent.every  # The Trainer takes save_steps from the checkpoint.
        if "resume_from_checkpoint" in given:
            sweep.refuse(
                "resume_from_checkpoint would take each attempt back to the same step. Remove it: "
                "a branch finds its parent's checkpoint in its own output_dir."
            )
    a_device = _count(given.get("per_device_train_batch_size")) or 8
    batch = a_device * (_count(given.get("gradient_accumulation_steps")) or 1) * ranks
    weights_only = "save_only_model" if as_switch(given.get("save_only_model")) else None
    Schedule(
        end=end,
        every=every,
        folder=_other_folder(sweep.output_dir(args, run_dir).path, run_dir),
        warmup=warmup,
        cooldown=_trainers_cooldown(final),
        style_setting="lr_scheduler_type",
        warmup_setting="warmup_steps",
        is_chosen=style is not None,
        shared={name: given.get(name) for name in ("learning_rate", "seed", "data_seed", "optim")}
        | {"the batch over all GPUs": batch},
        weights_only="save_strategy no" if strategy == "no" else weights_only,
    ).declare(sweep)
    return {name: value for name, value in added.items() if name not in given}


def reference(args: Mapping[str, Any], sweep: TemplateApi, run_dir: str) -> dict[str, Any]:
    given = {name: value for name, value in args.items() if value is not None}
    branch, added = sweep.branch, dict[str, Any]()
    recipe = {name: given.get(name, default) for name, default in REFERENCE_DEFAULTS.items()}
    a_step = (_count(recipe["batch"]) or 1) * (_count(recipe["seq"]) or 1)
    tokens, warmup = _count(recipe.pop("tokens")), _steps(recipe.pop("warmup"), None)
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
    cooldown = _steps(final["cooldown"], None)
    Schedule(
        end=end,
        every=_count(final.get("save-every", _USUAL_SAVES)),
        folder=_other_folder(given.get("out"), run_dir),
        warmup=None if cooldown is None else warmup,
        cooldown=cooldown,
        style_setting="",
        warmup_setting="warmup",
        is_chosen=False,
        shared=recipe,
    ).declare(sweep)
    return {name: value for name, value in added.items() if name not in given}


def _trainers_cooldown(args: Mapping[str, Any]) -> int | None:
    style, options = args.get("lr_scheduler_type"), args.get("lr_scheduler_kwargs")
    if style != _WSD:
        return 0 if style in ("constant", _CONSTANT) else None
    try:
        options = options if isinstance(options, Mapping) else json.loads(str(options))
        return _steps(options["num_decay_steps"], None)
    except (ValueError, TypeError, KeyError):  # The Trainer will say what is wrong with it.
        return None


def _other_folder(folder: Any, run_dir: str) -> str | None:
    return str(folder) if isinstance(folder, str | int) and folder != run_dir else None


def _steps(value: Any, end: int | None) -> int | None:
    """The Trainer reads a number below 1 as a share of the run. None if it cannot be told."""
    try:
        number = float(value)
        if 0 < number < 1:
            return end and math.ceil(number * end)
        return int(number) if number >= 0 else None
    except (TypeError, ValueError, OverflowError, UndefinedError):
        return None


def _count(value: Any) -> int | None:
    return _steps(value, None) or None
