"""`sweep init`: writing a sheet's first config, from starter.toml.j2 and the column names."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from orchestrator.config.file import RESOURCE_NAMES, Config, config_path, load_config
from orchestrator.gpt import GPT2_VOCAB
from orchestrator.model.errors import InputError, nearest
from orchestrator.plan.halving import GLOBAL_BATCH
from orchestrator.render.switches import Trainers
from orchestrator.render.templates import built_in_names
from orchestrator.sheet import Sheet, read_sheet
from orchestrator.store.recent import remember

# Common column names for each setting, in order of preference after the setting's own name.
_GPUS = "num_gpu num_gpus n_gpu n_gpus ngpu ngpus gpu_count world_size"
_PARAMS = "params param_count parameters n_params num_params total_params model_size params_m"
_NODES = "num_nodes num_node n_nodes nnodes"
_MEGATRON = {
    "num_layers": "num_layer n_layers n_layer layers depth num_hidden_layers",
    "hidden_size": "hidden d_model model_dim n_embd width dim",
    "num_heads": "num_head n_heads n_head heads num_attention_heads",
    "kv_heads": "num_kv_heads n_kv_heads num_query_groups num_key_value_heads",
    "kv_channels": "d_head head_dim head_size",
    "ffn_hidden_size": "ffn ffn_dim ffn_size d_ff d_ffn intermediate_size",
    "attention_head_type": "",
    "seq_length": "sequence_length seq_len seq context_length n_ctx block_size",
    "tensor_parallel": "tp tp_size tensor_parallel_size tensor_model_parallel_size",
    "pipeline_parallel": "pp pp_size pipeline_parallel_size pipeline_model_parallel_size",
    "context_parallel": "cp cp_size context_parallel_size",
    "global_batch_size": "global_batch gbs batch_size batch batch_size_tokens",
    "micro_batch_size": "micro_batch mbs local_bsz per_device_batch_size",
    "train_iters": "training_iters iters iterations train_steps total_steps max_steps steps",
    "tokens": "training_tokens train_tokens n_tokens num_tokens total_tokens tokens_b",
    "learning_rate": "lr max_lr peak_lr",
    "min_lr": "min_learning_rate",
    "lr_decay_style": "lr_schedule schedule",
    "lr_warmup_iters": "warmup_iters warmup_steps lr_warmup_steps",
    "weight_decay": "wd",
    **dict.fromkeys(("seed", "precision", "data_path", "tokenizer", "eval_iters"), ""),
}
_INTERVALS = "save_interval eval_interval log_interval"
_TUNING = (
    f"{_INTERVALS} per_device_eval_batch_size num_workers save_every log_every eval_every"
    " save_steps logging_steps eval_steps"
).split()
_MICRO_BATCH = (
    f"micro_batch_size {_MEGATRON['micro_batch_size']} per_device_train_batch_size".split()
)
# Columns that describe a run, or hold what came of it. No script takes them as flags.
_NOTES = {
    *("idx", "name", "note", "notes", "comment", "comments", "description", "compute", "flops"),
    *("params", "param_count", "est_hours", "training_time", "status", "reason", "attempts"),
    *("step", "loss", "train_loss", "val_loss", "valid_loss", "gpu_hours"),
}

_ACCUMULATION = r"accum|grad_acc|^gas$"
_SURELY_TOKENS = 65_536  # A batch size this large counts tokens, not sequences.
_SURELY_BILLIONS = 10_000  # A token count this small is in billions.


def write_config(sheet: Path, template: str | None) -> Path:
    """Write the config beside the sheet, and return its path. One that exists is left alone."""
    path, shared = config_path(sheet), Config()
    if not path.exists():
        shared = load_config(sheet)
    text = starter_config(read_sheet(sheet, shared.tab, encoding=shared.encoding), template)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path.name} exists. Edit it, or move it away first.") from None
    remember(Path.cwd(), sheet, submitted=False)
    return path


def starter_config(sheet: Sheet, template: str | None) -> str:
    launchers = [name for name in built_in_names() if name != "base"]
    if template is not None and template not in launchers:
        cure = nearest(template, launchers, "built-in template")
        raise InputError(f"There is no built-in template {template!r}. {cure}")
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.filters["read"] = lambda expression: "{{ " + expression + " }}"
    trainer = Trainers().named_in(["train.py"], Path.cwd())
    environment.filters["argument"] = lambda name: (trainer.flag_for(name) or name).lstrip("-")
    source = Path(__file__).with_name("starter.toml.j2").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        sheet=sheet.path.name, template=template, columns=_Columns(sheet)
    )


class _Columns:
    """`columns` in starter.toml.j2: the sheet's columns, by what each is probably for."""

    def __init__(self, sheet: Sheet) -> None:
        self._lines = sheet.lines
        self.filled = [column.name for column in sheet.columns if self._values(column.name)]
        self.resources = self._matched({"gpus": _GPUS, "nodes": _NODES})
        self.megatron = self._matched(_MEGATRON)
        for_resources = {*RESOURCE_NAMES, *self.resources.values()}
        # `parent` alone may mean anything. Beside `branch_step`, it is a sheet of branches.
        self.parent = self._first(["parent", "from"])
        self.has_branches = bool(self.parent) and "branch_step" in self.filled
        taken = for_resources | ({self.parent, "branch_step"} if self.has_branches else set())
        self._free = [name for name in self.filled if name not in taken]
        self.arguments = [name for name in self._free if name not in _NOTES]
        tuning = [*_TUNING, *_MICRO_BATCH] if self._fixes_global_batch() else _TUNING
        self.tuning = [name for name in self.arguments if name in tuning]

    def _fixes_global_batch(self) -> bool:
        """Whether the trainer is given the global batch, and is left to choose the accumulation."""
        given = (name for name in self.arguments if not self.has_gaps(name))
        is_given = any(re.search(GLOBAL_BATCH, name) for name in given)
        return is_given and not any(re.search(_ACCUMULATION, name) for name in self.arguments)

    @property
    def not_for_megatron(self) -> list[str]:
        read = {*self.megatron.values(), *_INTERVALS.split(), "idx"}
        read |= {"name", "cooldown_steps"} if self.has_branches else set()
        return [name for name in self._free if name not in read]

    @property
    def megatron_formulas(self) -> dict[str, str]:
        """Formulas for the settings whose column has another name or another unit."""
        formulas = dict(self.megatron)
        if min(self._numbers(batch := formulas.get("global_batch_size"))) >= _SURELY_TOKENS:
            formulas["global_batch_size"] = f"({batch} / seq_length) | round"
        if 0 < max(self._numbers(tokens := formulas.get("tokens"))) < _SURELY_BILLIONS:
            formulas["tokens"] = f"({tokens} * 1e9) | round"
        return {name: formula for name, formula in formulas.items() if name != formula}

    @property
    def params_formula(self) -> str | None:
        """For a sheet that gives the shape of each model, and not its size."""
        shape = self.megatron
        if self._first(_PARAMS.split()) or not {"num_layers", "hidden_size"} <= shape.keys():
            return None
        given = [shape["num_layers"], shape["hidden_size"]]
        keywords = {"seq": "seq_length", "ffn": "ffn_hidden_size"}
        if "num_heads" in shape:
            keywords |= {"heads": "num_heads", "kv_heads": "kv_heads"}
        given += [f"{key}={shape[name]}" for key, name in keywords.items() if name in shape]
        return f"gpt_params({', '.join(given)}, vocab={GPT2_VOCAB})"

    def tokens_formula(self, template: str | None) -> str | None:
        """For a sheet that gives steps. A Megatron config always has a batch and a sequence."""
        names = dict(self.megatron)
        if template == "megatron":
            names |= {name: name for name in ("global_batch_size", "seq_length")}
        elif min(self._numbers(names.get("global_batch_size"))) >= _SURELY_TOKENS:
            names["seq_length"] = "1"
        factors = [names.get(each) for each in ("train_iters", "global_batch_size", "seq_length")]
        if "tokens" in names or None in factors:
            return None
        return " * ".join(each for each in factors if each and each != "1")

    def has_gaps(self, name: str) -> bool:
        return len(self._values(name)) < len(self._lines)

    def _matched(self, aliases: dict[str, str]) -> dict[str, str]:
        found = {name: self._first([name, *usual.split()]) for name, usual in aliases.items()}
        return {name: column for name, column in found.items() if column}

    def _first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.filled), None)

    def _values(self, name: str | None) -> list[object]:
        return [line.cells[name].value for line in self._lines if name in line.cells]

    def _numbers(self, name: str | None) -> list[float]:
        return [value for value in self._values(name) if isinstance(value, int | float)] or [0]
