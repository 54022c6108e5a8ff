"""One row as a call of pretrain_gpt.py: the flags that follow from others, and its target."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from orchestrator.frameworks import cooldowns
from orchestrator.frameworks.args import Args, as_switch, as_table
from orchestrator.frameworks.cooldowns import BranchApi, RowApi
from orchestrator.frameworks.megatron import rules
from orchestrator.frameworks.megatron.checkpoints import TRACKER
from orchestrator.frameworks.megatron.rules import GROUPS, HEADS, Flags, our_name
from orchestrator.model.errors import RowError

_DIALECTS = {"nvidia": ("log-throughput",), "bigcode": ()}
_PRECISIONS = {"bf16": ("bf16",), "fp16": ("fp16",), "fp32": ()}
_HEAD_TYPES = {"multihead": None, "multiquery": 1}

_COUNTS = (
    *("num-layers", "hidden-size", HEADS, GROUPS, "ffn-hidden-size", "kv-channels", "seq-length"),
    *("global-batch-size", "train-iters", "train-samples", *rules.SPLITS),
    *("save-interval", "eval-interval", "log-interval"),
)
_BLENDS = ("data-path", "train-data-path", "valid-data-path", "test-data-path")
_VALIDATION = ("valid-data-path", "valid-weighted-split-paths", "valid-weighted-split-paths-path")
_LISTINGS = (
    *("data-args-path", "per-split-data-args-path", "train-weighted-split-paths-path"),
    *("valid-weighted-split-paths-path", "test-weighted-split-paths-path"),
)
_OTHER_DATA = ("mock-data", "train-data-path", "train-weighted-split-paths", *_LISTINGS)
_FILES = ("vocab-file", "merge-file", "pretrained-checkpoint", *_LISTINGS)
# A branch that changed one of these would fail to load, or silently train on something else.
_SHARED = (
    *("num-layers", "hidden-size", HEADS, GROUPS, "ffn-hidden-size", "kv-channels", "num-experts"),
    *("attention-head-type", "swiglu", "normalization", "position-embedding-type", "vocab-size"),
    *("untie-embeddings-and-output-weights", "disable-bias-linear", "max-position-embeddings"),
    *("tokenizer-type", "tokenizer-model", "tokenizer-file", "vocab-file", "data-path", "split"),
    *("mock-data", "train-data-path", "data-args-path", "per-split-data-args-path", "seed"),
    *("train-weighted-split-paths", "train-weighted-split-paths-path", "seq-length"),
    *("global-batch-size", "rampup-batch-size", "step-batch-size-schedule", "lr", "min-lr"),
    *("optimizer", "use-distributed-optimizer", "pretrained-checkpoint"),
)
_OVERRIDE, _OLD_OVERRIDE = "override-opt-param-scheduler", "override-opt_param-scheduler"
_LOCAL_PATH = re.compile(r"^[/.~]|/.*/|\.(?:json|model)$")
_WEIGHT = re.compile(r"[\d.]+(?:e[-+]?\d+)?")


class Pretraining:
    """Used by megatron.sh.j2. `given` are its flags, in NVIDIA's spelling; `args` override them."""

    def __init__(
        self,
        given: Mapping[str, Any],
        args: Args,
        *,
        ranks: int,
        dialect: str,
        precision: str,
        attention_head_type: str,
        tokens: float | None,
        tokenizer: str | None,
        max_micro_batch_size: int,
        branch: BranchApi | None = None,
    ) -> None:
        theirs = {_hyphened(name): value for name, value in as_table(args).items()}
        self._off = {name for name, value in theirs.items() if as_switch(value) is False}
        merged = _filled(given) | _filled(theirs)
        self.flags = Flags({name: merged[name] for name in merged if name not in self._off})
        # A cell such as 2k counts as a number, but would be rendered as it was typed.
        self.flags.update({flag: self.flags.whole(flag) for flag in _COUNTS if flag in self.flags})
        self._bigcode = dialect == "bigcode"
        self._branch, self._is_chosen = branch, "lr-decay-style" in self.flags
        self._tokenizer = tokenizer and str(tokenizer)
        self._add(GROUPS, _chosen("attention_head_type", attention_head_type, _HEAD_TYPES))
        self._add("load", self.flags.get("save"))
        self._add_batch(ranks, Flags(max_micro_batch_size=max_micro_batch_size))
        self._add_schedule(tokens)
        self._add_data()
        self._add_tokenizer(self._tokenizer)
        self._add_switches(dialect, precision)
        self.faults = rules.faults_of(self.flags, ranks)
        if branch and branch.is_branch:
            self.faults += rules.branch_faults(self.flags)
        self._translate_query_groups()
        in_place = {flag: self.flags[flag] for flag in given if flag in self.flags}
        self.flags = Flags(in_place | self.flags)

    @property
    def steps(self) -> int | None:
        """The run's last step. None if the batch size ramps up, when only the log can tell."""
        if "train-iters" in self.flags:
            return self.flags.whole("train-iters")
        if self.flags.has_any("rampup-batch-size", "step-batch-size-schedule"):
            return None
        return self.flags.whole("train-samples") // self.flags.whole("global-batch-size")

    @property
    def tracker(self) -> str | None:
        folder = self.flags.get("save")
        return f"{folder}/{TRACKER}" if folder else None

    @property
    def evaluates(self) -> bool:
        shares = re.findall(r"[\d.]+", str(self.flags.get("split", "")))
        held_out = any(map(float, shares[1:2])) or self.flags.has_any(*_VALIDATION)
        return held_out and self.flags.whole("eval-iters", least=0) > 0

    @property
    def files(self) -> Iterator[tuple[str, str]]:
        """The files that the run needs, as (setting, path)."""
        for flag in _BLENDS:
            for prefix in self.flags.words(flag):
                if not _WEIGHT.fullmatch(prefix) and "://" not in prefix:
                    yield our_name(flag), f"{prefix}.idx"
        for flag in _FILES:
            yield from ((our_name(flag), path) for path in self.flags.words(flag))
        if self._tokenizer and (self._bigcode or _LOCAL_PATH.search(self._tokenizer)):
            yield "tokenizer", self._tokenizer

    def declare(self, sweep: RowApi, run_dir: str) -> None:
        """Describe the run to its branches, and check it against its parent."""
        flags, (unit, a_step) = self.flags, self._unit
        span = flags.whole(f"lr-decay-{unit}", flags.whole(f"train-{unit}"))
        warmup: float = flags.whole(f"lr-warmup-{unit}", 0, least=0)
        if "lr-warmup-fraction" in flags:
            warmup = flags.number("lr-warmup-fraction") * span
        cooldown = 0 if flags.get("lr-decay-style") == "constant" else None
        if flags.get("lr-decay-style") == "WSD":
            steady = span - flags.whole(f"lr-wsd-decay-{unit}", 0, least=0)
            cooldown = max(0, flags.whole(f"train-{unit}") - steady) // a_step
        shared = {flag: flags.get(flag) for flag in _SHARED}
        # Checkpoints in the old format load only on the layout that saved them.
        is_old = self._bigcode or flags.get("ckpt-format") == "torch"
        for split in (rules.TENSOR, rules.PIPELINE):
            name = f"with the torch checkpoint format, {our_name(split)}"
            shared[name] = flags.whole(split) if is_old else None
        folder, lacking = flags.get("save"), "no-save-optim" if "no-save-optim" in flags else None
        warmup_setting = "lr_warmup_iters" if unit == "iters" else f"lr-warmup-samples {a_step} ×"
        cooldowns.Schedule(
            end=self.steps,
            every=flags.get("save-interval"),
            folder=None if folder == run_dir else folder,
            warmup=math.ceil(warmup / a_step),
            cooldown=cooldown,
            style_setting="lr_decay_style",
            warmup_setting=warmup_setting,
            is_chosen=self._is_chosen,
            shared=shared,
            weights_only=lacking if folder else "save = false",
        ).declare(sweep, our_name)

    @property
    def _unit(self) -> tuple[str, int]:
        """What the schedule's flags count, and how many of that make a step."""
        if "train-samples" in self.flags:
            return "samples", self.flags.whole("global-batch-size")
        return "iters", 1

    def _add(self, flag: str, value: Any) -> None:
        if value is not None and flag not in self._off:
            self.flags.setdefault(flag, value)

    def _add_batch(self, ranks: int, limits: Flags) -> None:
        if str(self.flags.get("micro-batch-size", "auto")).lower() == "auto":
            ceiling = limits.whole("max_micro_batch_size")
            self.flags["micro-batch-size"] = rules.largest_micro_batch(self.flags, ranks, ceiling)

    def _add_schedule(self, tokens: float | None) -> None:
        flags = self.flags
        if "train-samples" in flags:
            flags.pop("train-iters", None)
        elif "train-iters" not in flags and tokens is None:
            if not (end := cooldowns.implied_end(self._branch)):
                raise RowError("the run has no length. Give it tokens or train_iters.")
            if flags.has_any("lr-warmup-samples", "lr-decay-samples"):
                flags["train-samples"] = end * flags.whole("global-batch-size")
            else:
                flags["train-iters"] = end
        elif "train-iters" not in flags:
            a_step = flags.whole("global-batch-size") * flags.whole("seq-length")
            flags["train-iters"] = math.ceil(Flags(tokens=tokens).whole("tokens") / a_step)
        flags.setdefault("min-lr", float(f"{flags.number('lr') / 10:.12g}"))
        self._add_cooldown()
        self._add("lr-decay-style", "cosine")
        if not flags.has_any("lr-warmup-iters", "lr-warmup-samples"):
            self._add("lr-warmup-fraction", 0.01)
        tenth = math.ceil((self.steps or 10_000) / 10)
        self._add("save-interval", cooldowns.save_interval(self._branch, self.steps, tenth))
        self._add("eval-interval", tenth)

    def _add_cooldown(self) -> None:
        flags, branch, (unit, a_step) = self.flags, self._branch, self._unit
        if branch is None or not (
            branch.is_branch or branch.is_trunk or branch.cooldown is not None
        ):
            return
        if branch.is_branch and not flags.has_any(_OVERRIDE, _OLD_OVERRIDE):
            self._add(_OLD_OVERRIDE if self._bigcode else _OVERRIDE, True)
        if not flags.has_any("lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction"):
            # A fraction would give each branch another warm-up than its parent's.
            warmup = cooldowns.parents_warmup(branch)
            if warmup is None and "lr-warmup-fraction" not in self._off:
                warmup = flags.whole(f"train-{unit}") // a_step // 100
            self._add(f"lr-warmup-{unit}", warmup and warmup * a_step)
        if flags.get("lr-decay-style", "WSD") != "WSD":
            return
        cooldown = cooldowns.cooldown_of(branch, self.steps)
        self._add("lr-decay-style", "WSD" if cooldown else "constant")
        if cooldown and self._bigcode:
            raise RowError(
                "BigCode's fork has no WSD schedule for a cooldown. Use dialect nvidia, or "
                "cooldown 0, or set lr_decay_style."
            )
        if cooldown:
            self._add(f"lr-wsd-decay-{unit}", cooldown * a_step)
            self._add("lr-wsd-decay-style", "minus_sqrt")

    def _add_data(self) -> None:
        flags = self.flags
        self._add("max-position-embeddings", flags.whole("seq-length"))
        for flag in _BLENDS:
            words = str(flags.get(flag, "")).split()
            if words and _WEIGHT.fullmatch(words[0]):  # `0.7 a 0.3 b`, not a path with a space.
                flags[flag] = words
        if flags.has_any("data-path", "mock-data"):
            self._add("split", "969,30,1")
        elif not flags.has_any(*_OTHER_DATA):
            raise RowError("there is no data. Set data_path, or mock-data = true in [args].")

    def _add_tokenizer(self, tokenizer: str | None) -> None:
        if tokenizer is None:
            if "tokenizer-type" not in self.flags:
                raise RowError("there is no tokenizer. Set tokenizer, or tokenizer-type in [args].")
            return
        path = PurePath(tokenizer)
        if path.suffix == ".model":
            kind, flag = "GPTSentencePieceTokenizer", "tokenizer-model"
        elif self._bigcode:
            kind, flag = "TokenizerFromFile", "tokenizer-file"
            tokenizer = tokenizer if path.suffix == ".json" else f"{path}/tokenizer.json"
        else:
            kind, flag = "HuggingFaceTokenizer", "tokenizer-model"
            if path.suffix == ".json":  # Transformers wants the folder.
                tokenizer = str(path.parent) if path.is_absolute() else f"./{path.parent}"
        self._add("tokenizer-type", kind)
        self._add(flag, tokenizer)

    def _add_switches(self, dialect: str, precision: str) -> None:
        switches = [*_chosen("dialect", dialect, _DIALECTS)]
        if not self.flags.has_any("bf16", "fp16"):
            switches += _chosen("precision", precision, _PRECISIONS)
        if self.flags.whole(rules.TENSOR) > 1:
            switches.append("sequence-parallel")
        for flag in switches:
            self._add(flag, True)

    def _translate_query_groups(self) -> None:
        heads = self.flags.whole(HEADS)
        groups = self.flags.pop(GROUPS, heads)
        if self._bigcode and self.flags.pop(rules.CONTEXT, 1) > 1:
            self.faults.append("BigCode's fork cannot split the context. Use context_parallel 1.")
        if groups == heads:
            return
        if not self._bigcode:
            self.flags.update({"group-query-attention": True, GROUPS: groups})
        elif groups == 1:
            self.flags["attention-head-type"] = "multiquery"
        else:
            self.faults.append(
                f"BigCode's fork has no grouped-query attention. Use kv_heads 1 or {heads}."
            )


def uses_fsdp(args: Args) -> bool:
    """Whether `args` turn on one of Megatron's implementations of FSDP."""
    switches = {"use-torch-fsdp2", "use-megatron-fsdp", "use-custom-fsdp"}
    given = as_table(args).items()
    return any(_hyphened(name) in switches and as_switch(value) for name, value in given)


def _hyphened(name: str) -> str:
    """`weight_decay` is `weight-decay`. A few real flags mix the two, and stay as they are."""
    return name if "-" in name else name.replace("_", "-")


def _filled(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value is not None}


def _chosen(name: str, choice: str, meanings: Mapping[str, Any]) -> Any:
    if choice not in meanings:
        raise RowError(f"{name} is {choice!r}. Use {' or '.join(meanings)}.")
    return meanings[choice]
