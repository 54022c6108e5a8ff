import json
import tomllib

import pytest

from orchestrator import InputError, Sweep
from tests.render.rendering import FILES, megatron_flags

MODEL = {
    "script": "pretrain_gpt.py",
    "data_path": "corpus",
    "tokenizer": "tokenizer.json",
    "num_layers": 12,
    "hidden_size": 768,
    "num_heads": 12,
    "seq_length": 1024,
    "global_batch_size": 256,
    "tokens": 1e9,
    "learning_rate": 6e-4,
}


def config(args="", gpus=8, **values):
    given = {name: value for name, value in (MODEL | values).items() if value is not None}
    lines = "".join(f"{name} = {json.dumps(value)}\n" for name, value in given.items())
    return f'template = "megatron"\n[values]\n{lines}[args]\n{args}\n[resources]\ngpus = {gpus}\n'


@pytest.fixture
def flags_of(script_of):
    def render(*args, sheet="n\n1\n", **values):
        script = script_of(config(*args, **values), sheet)
        assert script.faults == []
        return megatron_flags(script.text)

    return render


def test_iterations_follow_from_tokens_and_are_rounded_up(flags_of):
    assert flags_of()["train-iters"] == "3815"  # 1e9 / (256 × 1024) is 3814.7.
    assert flags_of(train_iters=50)["train-iters"] == "50"


def test_a_cell_with_a_suffix_reaches_megatron_as_a_number(flags_of):
    assert flags_of(sheet="train_iters\n2k\n")["train-iters"] == "2000"
    assert flags_of(sheet="tokens\n1B\n", tokens=None)["train-iters"] == "3815"


@pytest.mark.parametrize(
    ("values", "size"),
    [
        ({}, "8"),
        ({"max_micro_batch_size": 64}, "32"),
        ({"max_micro_batch_size": 64, "tensor_parallel": 2}, "64"),
        ({"max_micro_batch_size": 16, "global_batch_size": 240}, "15"),
    ],
)
def test_auto_takes_the_largest_micro_batch_that_divides_the_batch(flags_of, values, size):
    assert flags_of(micro_batch_size="auto", **values)["micro-batch-size"] == size


def test_args_add_flags_replace_them_and_take_them_away(flags_of):
    flags = flags_of('swiglu = true\nadam_beta2 = 0.95\n"--eval-iters" = 0\nlog-throughput = false')
    assert (flags["swiglu"], flags["adam-beta2"], flags["eval-iters"]) == ("", "0.95", "0")
    assert "log-throughput" not in flags


def test_a_column_of_args_is_checked_like_the_rest(script_of):
    script = script_of(config(), "args\n--swiglu --micro-batch-size=64\n")
    assert megatron_flags(script.text)["swiglu"] == ""
    assert script.faults[0].endswith("Use micro_batch_size 32.")


def test_multi_query_attention_is_spelt_for_each_dialect(flags_of):
    nvidia = flags_of(attention_head_type="multiquery")
    assert (nvidia["group-query-attention"], nvidia["num-query-groups"]) == ("", "1")
    bigcode = flags_of(kv_heads=1, dialect="bigcode")
    assert bigcode["attention-head-type"] == "multiquery"
    assert (bigcode["tokenizer-type"], bigcode["tokenizer-file"]) == (
        "TokenizerFromFile",
        "tokenizer.json",
    )


def test_a_blend_is_given_as_words_and_each_part_must_exist(script_of):
    script = script_of(config(data_path="0.7 corpus 0.3 code"))
    assert "--data-path 0.7 corpus 0.3 code " in script.text
    assert script.faults == [
        "data_path: there is no file code.idx. Set data_path to the right path."
    ]


def test_a_tokenizer_on_the_hub_is_not_looked_for_on_disk(flags_of):
    assert flags_of(tokenizer="bigcode/starcoder")["tokenizer-model"] == "bigcode/starcoder"


@pytest.mark.parametrize(
    ("values", "said", "cure"),
    [
        ({"micro_batch_size": 64}, "micro_batch_size 64 × 8 GPUs", "micro_batch_size 32"),
        (
            {"micro_batch_size": 48, "tensor_parallel": 2},
            "× 4 data-parallel replicas",
            "micro_batch_size 32",
        ),
        ({"global_batch_size": 250}, "cannot be shared by 8 GPUs", "global_batch_size 256"),
        ({"num_heads": 10}, "hidden_size 768 is not a multiple", "num_heads 8"),
        ({"kv_heads": 5}, "num_heads 12 is not a multiple", "kv_heads 4"),
        ({"tensor_parallel": 8}, "num_heads 12 cannot be split", "tensor_parallel 4"),
        ({"tensor_parallel": 4, "kv_heads": 6}, "kv_heads 6 cannot be split", "tensor_parallel 2"),
        ({"tensor_parallel": 4, "ffn_hidden_size": 2050}, "ffn_hidden", "tensor_parallel 2"),
        ({"tensor_parallel": 4, "seq_length": 1022}, "seq_length 1022", "tensor_parallel 2"),
        ({"pipeline_parallel": 8}, "num_layers 12 cannot be split", "pipeline_parallel 4"),
        ({"context_parallel": 8, "seq_length": 1000}, "seq_length 1000", "context_parallel 4"),
        ({"tensor_parallel": 4, "pipeline_parallel": 4}, "gpus 8 is not a multiple", "gpus 16"),
        ({"min_lr": 0.001}, "min_lr 0.001 is above learning_rate", "min_lr 6e-05"),
        ({"lr_warmup_iters": 4000}, "not below train_iters 3815", "lr_warmup_iters 381"),
        ({"kv_heads": 4, "dialect": "bigcode"}, "no grouped-query attention", "kv_heads 1"),
    ],
)
def test_a_refusal_names_a_value_that_works(script_of, values, said, cure):
    (fault,) = script_of(config(**values)).faults
    assert said in fault
    assert f"Use {cure}" in fault
    assert script_of(config(**values | tomllib.loads(cure.replace(" ", " = ")))).faults == []


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("checkpoint-activations = true", "exit 0 without training"),
        ('load = "/pretrained"', "could not resume"),
        ("finetune = true", "every attempt at step 0"),
    ],
)
def test_a_flag_that_would_spoil_a_run_in_silence_is_refused(script_of, args, said):
    (fault,) = script_of(config(args)).faults
    assert said in fault


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"num_layers": None}, "'num_layers' is not a column"),
        ({"learning_rate": None}, "'learning_rate' is not a column"),
        ({"tokens": None}, "Give it tokens or train_iters"),
        ({"data_path": None}, "Set data_path"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'. Use a number"),
        ({"tensor_parallel": 0}, "Use a whole number, 1 or more"),
        ({"tensor_parallel": "{{ tq }}"}, "'tq' is not a column"),
        ({"dialect": "neox"}, "Use nvidia or bigcode"),
    ],
)
def test_a_value_that_is_missing_or_mistyped_is_named(script_of, values, said):
    with pytest.raises(InputError, match=said):
        script_of(config(**values))


@pytest.mark.parametrize(
    ("saved", "evaluates", "args", "status"),
    [
        (3815, True, "", "done"),
        (3000, True, "", "failed"),
        (3815, False, "", "failed"),
        (3815, False, 'split = "100,0,0"', "done"),
    ],
)
def test_done_needs_the_last_checkpoint_and_the_final_evaluation(
    local, saved, evaluates, args, status
):
    evaluation = " validation loss at iteration 3815 on validation set | lm loss value: 2.5E+00 |"
    local.shim(
        "torchrun",
        f"""mkdir -p "$SWEEP_RUN_DIR"
        echo {saved} >"$SWEEP_RUN_DIR/latest_checkpointed_iteration.txt"
        echo ' iteration     3810/    3815 | lm loss: 2.4E+00 |'
        echo '{evaluation * evaluates}'""",
    )
    for name in FILES:
        (local.folder / name).touch()
    local.write("n\n1\n", config(args, gpus=0) + "[retry]\nmax_stalls = 0\n")
    local.submit("--wait", code=None)
    row = local.row()
    assert (row["status"], row["reason"]) == (status, None if status == "done" else "unfinished")


@pytest.mark.parametrize(
    ("args", "values", "said"),
    [
        ("", {"lr_decay_style": "WSD"}, "Set lr-wsd-decay-iters = 381 in [args]"),
        ('lr-decay-style = "WSD"', {}, "WSD needs the length of its decay"),
        ("lr-wsd-decay-samples = 9", {"lr_decay_style": "WSD"}, "Set lr-wsd-decay-iters"),
        (
            "train-samples = 2560\nlr-wsd-decay-iters = 1",
            {"lr_decay_style": "WSD"},
            "Set lr-wsd-decay-samples = 256",
        ),
        ("lr-wsd-decay-iters = 4000", {"lr_decay_style": "WSD"}, "is above train_iters 3815"),
        ("", {"lr_decay_style": "wsd"}, "inverse-square-root, WSD"),
        ('lr-wsd-decay-style = "sqrt"', {}, "minus_sqrt"),
        ("lr-decay-samples = 100", {}, "train-iters or lr-decay-samples"),
        ("lr-warmup-samples = 100", {}, "train-iters or lr-warmup-samples"),
        ("rampup-batch-size = [8, 8, 100]", {}, "train-iters or rampup-batch-size"),
        ("train-samples = 2560\nlr-decay-iters = 5", {}, "train-samples or lr-decay-iters"),
        ("train-samples = 2560\nlr-warmup-samples = 2560", {}, "Use lr_warmup_samples 256"),
        ("lr-warmup-fraction = 10", {}, "is not below 1"),
        ("lr-warmup-init = 1", {}, "is above learning_rate"),
        ("", {"min_lr": -1}, "Use min_lr 0"),
        ('weight-decay-incr-style = "linear"', {}, "needs start-weight-decay"),
        ("end-weight-decay = 0.1", {}, "need weight-decay-incr-style"),
        ("", {"num_heads": 7 * 10**12}, "Use num_heads 768"),
    ],
)
def test_a_schedule_that_megatron_would_not_start_is_refused(script_of, args, values, said):
    (fault,) = script_of(config(args, **values)).faults
    assert said in fault


def test_wsd_with_a_decay_length_is_accepted(flags_of):
    args = 'lr_wsd_decay_iters = "{{ train_iters // 10 }}"'
    assert flags_of(args, lr_decay_style="WSD", train_iters=500)["lr-wsd-decay-iters"] == "50"


@pytest.mark.slow
def test_a_blend_of_a_thousand_shards_on_every_row_is_within_the_limits(script_of, tmp_path):
    shards = [f"{'a_long_name_of_a_corpus_' * 3}{n}_text_document" for n in range(1000)]
    for shard in shards:
        (tmp_path / f"{shard}.idx").touch()
    script_of(config(data_path=shards), "seed\n" + "".join(f"{n}\n" for n in range(300)))
    (tmp_path / "sweep.toml").write_text('backend = "local"')
    (tmp_path / "s.toml").write_text(config(data_path=shards, gpus=0))
    assert len(Sweep(tmp_path / "s.csv").submit(dry_run=True).started) == 300


@pytest.mark.parametrize(
    ("args", "is_set"),
    [
        ("", True),
        ("use-torch-fsdp2 = false", True),
        ("use-torch-fsdp2 = true", False),
        ("use_megatron_fsdp = true", False),
        ('use-custom-fsdp = "TRUE"', False),
    ],
)
def test_cuda_is_held_to_one_connection_except_under_fsdp(script_of, args, is_set):
    script = script_of(config(args))
    assert script.faults == []
    assert ("CUDA_DEVICE_MAX_CONNECTIONS" in script.text) is is_set
