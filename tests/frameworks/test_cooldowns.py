"""The schedule that `[branch]` gives each trainer, and the branches that are refused."""

import json
from dataclasses import asdict

import pytest

from orchestrator import InputError, Sweep
from orchestrator.frameworks.reference.flags import DEFAULTS
from orchestrator.trainers.recipe import WARMUP_STEPS, Recipe
from tests.frameworks.megatron.test_flags import config as megatron_config
from tests.render.rendering import FILES, arguments, megatron_flags

BRANCH = """
[branch]
parent = "{{ parent }}"
step = "{{ at }}"
cooldown = "{{ cooldown }}"
"""
HEADER = "train_iters,parent,at,cooldown,args\n"
MEGATRON = megatron_config(tokens=None).replace("[args]", "") + BRANCH
TRAINER = 'template = "torchrun"\n[values]\nscript = "train.py"\nargs_style = "huggingface"\n'
GPT = "orchestrator.trainers.gpt"
REFERENCE = f'template = "torchrun"\n[values]\nmodule = "{GPT}"\n'


@pytest.fixture
def submit(sweep, tmp_path):
    """Checks the rows, and gives each one's script."""
    for name in FILES:
        (tmp_path / name).touch()

    def check(config, rows):
        project = sweep(HEADER + rows, config.replace("gpus = 8", "gpus = 0"))
        project.submit(dry_run=True)
        return [Sweep("s.csv").script(idx).text for idx in range(rows.count("\n"))]

    return check


def picked(flags, *names):
    return tuple(flags.get(name) for name in names)


def options(text, script):
    words = [word for word in arguments(text, script) if word != "${resume[@]}"]
    return {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}


def test_each_kind_of_row_gets_its_megatron_schedule(submit):
    rows = (
        "8000,,,,\n,0,2000,500,\n5000,0,4000,,\n9000,0,,0,\n1000,,,100,\n1000,,,,\n"
        "5000,0,4000,200,--lr-decay-style linear\n,0,2000,500,--train-samples 768000\n"
    )
    flags = list(map(megatron_flags, submit(MEGATRON, rows)))
    names = "train-iters", "lr-decay-style", "lr-wsd-decay-iters", "lr-warmup-iters"
    assert [picked(each, *names) for each in flags[:7]] == [
        ("8000", "constant", None, "80"),
        ("2500", "WSD", "500", "80"),
        ("5000", "WSD", "1000", "80"),
        ("9000", "constant", None, "80"),
        ("1000", "WSD", "100", "10"),
        ("1000", "cosine", None, None),
        ("5000", "linear", None, "80"),
    ]
    assert picked(flags[7], "lr-wsd-decay-samples", "lr-warmup-samples") == ("128000", "20480")
    assert flags[0]["save-interval"] == "1000"
    assert flags[1]["lr-wsd-decay-style"] == "minus_sqrt"
    assert ["override-opt-param-scheduler" in each for each in flags[:2]] == [False, True]


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (",0,400,100,--lr 1e-3", "learning_rate is 0.001, but 0.0006 in its parent"),
        (",0,400,100,--min-lr 0", "min_lr is 0, but 6e-05"),
        (",0,400,100,--seed 7", "seed is 7, but not set"),
        (",0,400,100,--swiglu", "swiglu is true"),
        (",0,400,100,--global-batch-size 128", "global_batch_size is 128"),
        (",0,400,100,--split 1", "split is 1"),
        (",0,400,100,--ckpt-step 400", "each attempt back"),
        (",0,400,100,--no-load-optim", "drop the optimizer"),
        (",0,400,100,--pretrained-checkpoint corpus.idx", "pretrained_checkpoint is"),
        (",0,400,100,--lr-warmup-fraction 0.01", "Use lr_warmup_iters 10"),
        ("450,0,400,100,", "Use cooldown 50, or end at step 500"),
        (",0,400,100,\n,0,401,100,", "saves every 100 steps, so not at step 401. Use 400"),
        ("900,,,,--lr-decay-style cosine\n,1,450,100,", "decays from the start"),
        ("900,,,100,\n,1,,100,", "Use step 800 or less"),
        ("900,,,,--no-save-optim\n,1,450,100,", "Train the trunk without it"),
        ("900,,,,--lr-warmup-iters 500\n,1,450,100,", "within the warm-up"),
        ("900,,,,--ckpt-format torch\n,1,450,100,", "torch checkpoint format"),
        ("900,,,,--save x --load x\n,1,450,100,--save x --load x", "its parent's folder"),
    ],
)
def test_a_megatron_branch_that_would_not_continue_its_parent_is_refused(submit, rows, said):
    with pytest.raises(InputError) as refusal:
        submit(MEGATRON, f"1000,,,,\n{rows}\n")
    assert said in " ".join(str(refusal.value).split())


def test_bigcodes_fork_has_no_cooldown(submit):
    config = MEGATRON.replace("[values]", '[values]\ndialect = "bigcode"')
    assert "--override-opt_param-scheduler" in submit(config, "100,,,,\n200,0,,0,\n")[1]
    with pytest.raises(InputError, match="no WSD"):
        submit(config, "100,,,,\n200,0,,,\n")


def test_the_trainer_gets_a_schedule_a_length_and_a_save_interval(submit):
    rows = ",,,,--max_steps 900 --warmup_ratio 0.1\n,0,300,50,\n,,,,--max_steps 9\n"
    trunk, branch, plain = (options(text, "train.py") for text in submit(TRAINER + BRANCH, rows))
    assert picked(trunk, "lr_scheduler_type", "save_steps") == ("constant_with_warmup", "300")
    names = "lr_scheduler_type", "max_steps", "warmup_steps"
    assert picked(branch, *names) == ("warmup_stable_decay", "350", "90")
    decay = json.loads(branch["lr_scheduler_kwargs"])
    assert decay == {"num_decay_steps": 50, "decay_type": "1-sqrt"}
    assert plain.keys() == {"output_dir", "max_steps"}


@pytest.mark.parametrize(
    ("trunk", "branch", "said"),
    [
        ("--learning_rate 1e-3", "--learning_rate 0.002", "learning_rate is 0.002, but 0.001"),
        ("--save_only_model", "", "save_only_model"),
        ("", "--resume_from_checkpoint x", "each attempt back"),
        ("--warmup_ratio 0.1", "--warmup_ratio 0.1", "Use warmup_steps 90"),
        ("--lr_scheduler_type cosine", "", "decays from the start"),
        ("--save_steps 200", "", "saves every 200 steps"),
        ("", "--gradient_accumulation_steps 2", "batch over all GPUs is 16"),
    ],
)
def test_a_trainers_branch_that_would_not_continue_is_refused(submit, trunk, branch, said):
    with pytest.raises(InputError) as refusal:
        submit(TRAINER + BRANCH, f",,,,--max_steps 900 {trunk}\n,0,300,50,{branch}\n")
    assert said in " ".join(str(refusal.value).split())


def test_a_reference_trainers_rows_are_scheduled_and_checked(submit):
    trunk, branch = (options(t, GPT) for t in submit(REFERENCE + BRANCH, ",,,0,\n,0,100,28,\n"))
    assert trunk == {"cooldown": "0", "save-every": "100"}
    assert picked(branch, "cooldown", "tokens") == ("28", "65536")
    with pytest.raises(InputError, match=r"past the end of row 0\. Use 384"):
        submit(REFERENCE + BRANCH, ",,,0,\n,0,400,28,\n")


def test_the_templates_know_the_reference_trainers_defaults():
    assert DEFAULTS.items() <= asdict(Recipe(warmup=WARMUP_STEPS)).items()
