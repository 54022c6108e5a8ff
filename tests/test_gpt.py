import csv
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from orchestrator.gpt import gpt_flops, gpt_params, peak_tflops
from tests.public_data import public


def rows_of(name):
    with public(f"tables/{name}").open() as file:
        return list(csv.DictReader(file))


def whole(text):
    return int(text.replace(",", ""))


def test_pythia_counts_match_the_published_table_exactly():
    rows = rows_of("arch_pythia_exact.csv")
    assert len(rows) == 8
    for row in rows:
        shape = int(row["layers"]), int(row["d_model"]), int(row["heads"])
        vocab = {"6.9B": 50432, "12B": 50688}.get(row["model"], 50304)
        pythia = {"vocab": vocab, "tied": False, "learned_positions": False}
        assert gpt_params(*shape, **pythia) == whole(row["total"])
        assert gpt_params(*shape, **pythia, embeddings=False) == whole(row["non-embedding"])


def test_multi_query_counts_match_bigcodes_sheet():
    rows = rows_of("bigcode_sheet.csv")
    assert len(rows) == 116
    for row in rows:
        shape = int(row["num_layer"]), int(row["hidden_size"]), int(row["num_heads"])
        millions = gpt_params(*shape, kv_heads=1, vocab=49280, seq=2048) / 1e6
        assert millions == pytest.approx(float(row["param_count"]), abs=0.06)


def test_counts_match_what_megatron_prints():
    assert gpt_params(2, 64, vocab=256, seq=64) == 120576
    assert gpt_params(2, 64, vocab=256, seq=64, tied=False) == 136960


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.torch
def test_a_llama_has_these_parameters_and_torch_counts_these_flops(kv_heads, tied):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    config = transformers.LlamaConfig(
        num_hidden_layers=3,
        hidden_size=32,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        intermediate_size=88,
        vocab_size=100,
        tie_word_embeddings=tied,
        attn_implementation="eager",
    )
    model = transformers.LlamaForCausalLM(config)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 16, dtype=torch.long)).logits.sum().backward()
    # The rotary table is one outer product a batch, not part of any token's training.
    rotary = counter.get_flop_counts().get("LlamaForCausalLM.model.rotary_emb", {})

    shape = {"vocab": 100, "seq": 16, "kv_heads": kv_heads, "ffn": 88, "swiglu": True}
    llama = {"tied": tied, "learned_positions": False, "bias": False, "rms_norm": True}
    assert gpt_params(3, 32, 4, **shape, **llama) == model.num_parameters()
    assert gpt_flops(3, 32, 4, **shape) * 2 * 16 == counter.get_total_flops() - sum(rotary.values())


@pytest.mark.torch
def test_the_reference_gpt_has_these_parameters_and_torch_counts_these_flops():
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from orchestrator.trainers.accelerate_engine import GPT

    model = GPT(width=48, layers=3, heads=4, seq=16)
    # The counter has no formula for the CPU's fused attention, and would charge nothing for it.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 16, dtype=torch.long)).sum().backward()

    assert gpt_params(3, 48, 4, vocab=256, seq=16) == sum(p.numel() for p in model.parameters())
    assert gpt_flops(3, 48, 4, vocab=256, seq=16) * 2 * 16 == counter.get_total_flops()


COUNT_MEGATRONS_MODEL = """
from orchestrator.trainers.megatron_engine import MegatronEngine
from orchestrator.trainers.recipe import Recipe

engine = MegatronEngine(Recipe(width=48, layers=3, heads=4, seq=16), tp=1, pp=1)
print(sum(p.numel() for group in engine.optimizer.param_groups for p in group["params"]))
"""


@pytest.mark.torch
@pytest.mark.skipif(not find_spec("megatron"), reason="needs the `megatron` extra")
def test_the_reference_megatron_model_has_these_parameters():
    # In a process of its own, since the engine patches torch and joins a process group.
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    alone |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-W", "ignore", "-c", COUNT_MEGATRONS_MODEL]
    printed = subprocess.check_output(command, env=os.environ | alone, text=True)
    assert int(printed.split()[-1]) == gpt_params(3, 48, 4, vocab=256, seq=16)


def test_causal_flops_follow_megatrons_formula():
    layers, hidden, seq, vocab = 24, 2048, 4096, 50304
    expected = 72 * layers * hidden**2 + 6 * layers * seq * hidden + 6 * hidden * vocab
    assert gpt_flops(layers, hidden, seq=seq, causal=True) == expected


def test_a_gated_mlp_is_as_wide_as_megatron_makes_it():
    assert gpt_params(1, 4096, swiglu=True) == gpt_params(1, 4096, swiglu=True, ffn=10880)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": 0, "hidden": 64}, "layers must be a positive whole number, not 0"),
        ({"layers": 2, "hidden": "wide"}, "hidden must be a positive whole number, not 'wide'"),
        ({"layers": 2, "hidden": 64, "kv_heads": 1}, "kv_heads needs heads"),
        ({"layers": 2, "hidden": 64, "heads": 5, "kv_heads": 1}, "not a multiple of heads 5"),
        ({"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 3}, "not a multiple of kv_heads 3"),
    ],
)
def test_a_bad_shape_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpt_params(**arguments)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("Tesla K80", None),
    ],
)
def test_a_gpus_peak_is_found_from_its_name(name, peak):
    assert peak_tflops(name) == peak
