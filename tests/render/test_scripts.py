"""What the templates render. `UPDATE_GOLDEN=1 pytest` rewrites the golden scripts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.render.examples import EXAMPLES
from tests.render.rendering import arguments

GOLDEN = Path(__file__).with_name("golden")
SYSTEM = "/usr/bin:/bin"


def launching(template, values="", args="", gpus=16):
    values = f'script = "train.py"\n{values}'
    return (
        f'template = "{template}"\n[values]\n{values}\n[args]\n{args}\n[resources]\ngpus = {gpus}'
    )


def run(script, folder, launcher, **env):
    """The words that the launcher gets when the script is run."""
    stand_in = folder / launcher
    stand_in.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    stand_in.chmod(0o755)
    env |= {"PATH": f"{folder}:{SYSTEM}", "TMPDIR": str(folder)}
    done = subprocess.run(["bash", "-c", script.text], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("golden", sorted(path.stem for path in GOLDEN.glob("*.sh")))
def test_each_example_renders_its_golden_script_on_two_nodes(script_of, tmp_path, golden):
    example, _, dialect = golden.partition("-")
    lines = (EXAMPLES / f"{example}.toml").read_text().partition("\n[resources]")[0].splitlines()
    config = "\n".join(line for line in lines if not line.startswith("processes_per_node"))
    if dialect:
        values = 'dialect = "bigcode"\nkv_heads = 1\ndata_path = "corpus"\ntokenizer = "t.json"\n'
        config = config.partition("[args]")[0] + values
    sheet = (EXAMPLES / f"{example}.csv").read_text()
    text = script_of(f"{config}\n[resources]\ngpus = 16\n", sheet).text
    text = text.replace(str(tmp_path), "/project").replace(sys.executable, "/venv/bin/python")
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{golden}.sh").write_text(text)
    assert text == (GOLDEN / f"{golden}.sh").read_text()


def test_a_users_template_overrides_blocks_of_a_built_in_one(script_of, tmp_path):
    (tmp_path / "mine.j2").write_text(
        '{% extends "torchrun" %}\n'
        "{% block before %}echo before{% endblock %}\n"
        "{% block arguments %}\n{{ super() }}\n# Why not.\n--name {{ name }}\n{% endblock %}\n"
        "{% block after %}echo after{% endblock %}\n"
    )
    script = script_of(launching("mine.j2", args='note = "a b"'), "n,name\n1,it's; $HOME\n")
    said = run(script, tmp_path, "torchrun")
    assert said[0] == "before"
    assert said[-6:] == ["train.py", "--note", "a b", "--name", "it's; $HOME", "after"]


def test_launcher_args_go_before_the_script(script_of, tmp_path):
    script = script_of(launching("torchrun", "launcher_args = { tee = 3 }"))
    assert run(script, tmp_path, "torchrun")[-4:] == ["--tee", "3", "--", "train.py"]


@pytest.mark.parametrize("template", ["torchrun", "accelerate", "deepspeed"])
def test_a_missing_script_is_refused(script_of, tmp_path, template):
    (tmp_path / "train.py").unlink()
    (fault,) = script_of(launching(template)).faults
    assert fault.startswith("script: there is no file train.py.")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (launching("accelerate", 'config_file = "z.yaml"'), "config_file: there is no file z.yaml"),
        (launching("deepspeed", args='deepspeed = "z.json"'), "there is no file z.json"),
        (launching("accelerate", 'precision = "half"'), "Use bf16, fp16, fp8 or fp32."),
        (launching("torchrun", 'args_style = "hf"'), "Use flags, hydra or huggingface."),
        (launching("torchrun", "processes_per_node = 0"), "Use a whole number, 1 or more."),
    ],
    ids=["config_file", "deepspeed", "precision", "args_style", "processes_per_node"],
)
def test_a_bad_value_is_refused_with_its_cure(script_of, config, said):
    (fault,) = script_of(config).faults
    assert said in fault


def test_deepspeed_is_given_the_jobs_own_gpus_and_a_hostfile(script_of, tmp_path):
    script = script_of(launching("deepspeed", "processes_per_node = 2"))
    words = run(script, tmp_path, "deepspeed", SWEEP_HOSTS="a,b", CUDA_VISIBLE_DEVICES="4,5")
    assert words[words.index("--include") + 1] == "a:4,5@b:4,5"
    assert (tmp_path / "hostfile").read_text() == "a slots=6\nb slots=6\n"


WHOLE = "GPU 0: NVIDIA H100 (UUID: GPU-aa)\nGPU 1: NVIDIA H100 (UUID: GPU-bb)"
ONE_INSTANCE = "GPU 0: NVIDIA H100 (UUID: GPU-aa)\n  MIG 1g.10gb     Device  0: (UUID: MIG-cc)"
TWO_INSTANCES = f"{ONE_INSTANCE}\n  MIG 1g.10gb     Device  1: (UUID: MIG-dd)"


def deepspeed_on(script_of, folder, listing, visible):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    script = script_of(launching("deepspeed", gpus=len(visible.split(","))))
    words = run(script, folder, "deepspeed", SWEEP_HOSTS="a", CUDA_VISIBLE_DEVICES=visible)
    return words[words.index("--include") + 1]


@pytest.mark.parametrize(
    ("listing", "visible", "included"),
    [(WHOLE, "GPU-bb", "a:1"), (WHOLE, "GPU-aa,GPU-bb", "a:0,1"), (ONE_INSTANCE, "MIG-cc", "a:0")],
)
def test_deepspeed_is_given_numbers_for_uuids(script_of, tmp_path, listing, visible, included):
    assert deepspeed_on(script_of, tmp_path, listing, visible) == included


@pytest.mark.parametrize(("listing", "visible"), [(TWO_INSTANCES, "MIG-dd"), (WHOLE, "GPU-zz")])
def test_deepspeed_does_not_start_on_a_gpu_that_may_be_anothers(
    script_of, tmp_path, listing, visible
):
    with pytest.raises(AssertionError, match=f"mean {visible}. Use the template torchrun"):
        deepspeed_on(script_of, tmp_path, listing, visible)


def test_a_trainer_resumes_from_the_highest_checkpoint_that_is_whole(script_of, tmp_path):
    script = script_of(launching("torchrun", 'args_style = "huggingface"', 'output_dir = "my out"'))
    assert run(script, tmp_path, "torchrun")[-2:] == ["--output_dir", "my out"]

    states = {90: "{\n}\n", 100: "{\n}\n", 110: "{\n}\n", 120: '{\n  "log": {\n  }\n', 130: None}
    for step, state in states.items():
        (folder := tmp_path / f"my out/checkpoint-{step}").mkdir(parents=True)
        if state:
            (folder / "trainer_state.json").write_text(state)
    (tmp_path / "my out/checkpoint-110/checkpoint-is-incomplete.txt").touch()
    words = run(script, tmp_path, "torchrun")
    assert words[-2:] == ["--resume_from_checkpoint", "my out/checkpoint-100"]


def test_a_trainer_is_told_false_and_gets_tables_as_json(script_of):
    args = "remove_unused_columns = false\nlr_scheduler_kwargs = { min_lr = 0.1 }"
    script = script_of(launching("torchrun", 'args_style = "huggingface"', args))
    assert arguments(script.text)[2:6] == [
        *("--remove_unused_columns", "false"),
        *("--lr_scheduler_kwargs", '{"min_lr": 0.1}'),
    ]


@pytest.mark.parametrize("text", ["a,b", "it's", 'say "hi"', "a=b (c)", "C:\\dir\\", "ü"])
def test_hydra_reads_a_cell_as_it_was_typed(script_of, text):
    parser = pytest.importorskip("hydra.core.override_parser.overrides_parser")
    args = 'optim.name = "{{ name }}"\nbetas = [0.9, 0.95]\n"--config-name" = "big"\non = false'
    cell = text.replace('"', '""')
    script = script_of(launching("torchrun", 'args_style = "hydra"', args), f'n,name\n1,"{cell}"\n')
    flag, name, _, *words = arguments(script.text)
    parsed = parser.OverridesParser.create().parse_overrides(words)
    assert (flag, name) == ("--config-name", "big")
    assert {each.key_or_group: each.value() for each in parsed} == {
        "optim.name": text,
        "betas": [0.9, 0.95],
        "on": False,
    }
