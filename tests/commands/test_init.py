import re
import shutil
import tomllib

import pytest

from orchestrator import Sweep
from orchestrator.gpt import gpt_params
from orchestrator.model.site import Site
from orchestrator.plan.rows import Plan
from orchestrator.render.script import Folders, Renderer
from tests.public_data import public
from tests.render.rendering import arguments, fill_in, megatron_flags

BY_SIZE = (
    'micro_batch_size = "{{ 4 if param_count > 2000 else 8 if param_count > 1000'
    ' else 16 if param_count > 210 else 32 if param_count > 50 else 64 }}"'
)


@pytest.fixture
def bigcode(local):
    shutil.copy(public("tables/bigcode_sheet.csv"), local.sheet)
    local.sweep("init", "s.csv", "--template", "megatron")
    return local


def test_a_rows_script_can_be_seen_at_once_with_the_missing_paths_as_warnings(bigcode):
    shown = bigcode.sweep("show", 39, "--script")
    assert "--nproc_per_node 8 " in shown.stdout
    for flag in ("num-layers 4", "hidden-size 256", "train-iters 599634", "micro-batch-size 32"):
        assert f"--{flag} " in shown.stdout
    assert re.findall(r"(\w+): there is no file", shown.stderr) == [
        "script",
        "data_path",
        "tokenizer",
    ]


@pytest.mark.parametrize(
    ("dialect", "parsers"), [("nvidia", ["0.16", "main"]), ("bigcode", ["bigcode"])]
)
def test_every_bigcode_row_renders_with_flags_that_megatron_has(bigcode, dialect, parsers):
    config = bigcode.folder / "s.toml"
    fill_in(config)
    config.write_text(config.read_text().replace('"nvidia"', f'"{dialect}"'))
    (bigcode.folder / "sweep.toml").write_text("[slurm]\ngpus_per_node = 8\n")
    plan, paths = Plan.load(bigcode.sheet, None), Sweep(bigcode.sheet).paths
    renderer = Renderer(
        plan, Site("slurm", "site", {}), paths, Folders(*[bigcode.folder] * 3), plan.config
    )
    rows = [renderer.render(row, bigcode.folder / "run") for row in plan.rows]

    assert [row.faults for row in rows] == [[]] * 116
    assert "--nnodes 4 --nproc_per_node 8 " in rows[115].script.text
    used = {f"--{flag}" for row in rows for flag in megatron_flags(row.script.text)}
    for parser in parsers:
        assert used <= set(public(f"flags/megatron_{parser}.txt").read_text().split())


def test_bigcodes_micro_batch_override_is_refused_on_exactly_the_rows_that_it_breaks(slurm):
    shutil.copy(public("tables/bigcode_sheet.csv"), slurm.sheet)
    slurm.sweep("init", "s.csv", "--template", "megatron")
    fill_in(slurm.folder / "s.toml")
    slurm.submit("--dry-run")

    fill_in(slurm.folder / "s.toml", BY_SIZE)
    refusal = slurm.submit("--dry-run", code=2).stderr
    assert "15 rows cannot run (39-41, 54-55, 70, 85-86, 97-100, 107-109)" in refusal
    assert "Use micro_batch_size 32." in refusal


def test_a_designed_sheet_needs_only_its_paths(slurm):
    slurm.sweep("design", "--budgets", "3e18,1e20,1e22", "--max-gpus", 32, "-o", "s.csv")
    slurm.sweep("init", "s.csv", "--template", "megatron")
    fill_in(slurm.folder / "s.toml")
    slurm.submit("--dry-run")
    last = slurm.cells()[-1]
    flags = megatron_flags(slurm.sweep("show", len(slurm.cells()) - 1, "--script").stdout)
    assert flags["tensor-model-parallel-size"] == last["tensor_parallel"] != "1"
    assert flags["train-iters"] == last["train_iters"]


def test_other_names_and_units_are_matched(script_of, tmp_path):
    sheet = "n_layers,d_model,n_heads,Batch Size,LR,Tokens (B)\n6,512,8,524288,1e-3,2.5\n"
    (tmp_path / "s.csv").write_text(sheet)
    fill_in(Sweep("s.csv").init("megatron"))
    flags = megatron_flags(script_of(None, sheet).text)
    wanted = {"num-layers": "6", "hidden-size": "512", "num-attention-heads": "8", "lr": "0.001"}
    wanted |= {"global-batch-size": "256", "train-iters": "4769"}
    assert wanted.items() <= flags.items()


@pytest.mark.parametrize("template", [None, "torchrun", "accelerate", "deepspeed"])
def test_columns_become_flags_but_notes_and_resources_do_not(script_of, tmp_path, template):
    sheet = "Learning Rate,seed,save_steps,num_gpu,notes\n0.1,,50,16,try\n0.2,1,50,16,\n"
    (tmp_path / "s.csv").write_text(sheet)
    config = Sweep("s.csv").init(template)
    script = script_of(None, sheet)
    assert arguments(script.text) == [
        *("--learning_rate", "0.1", "--save_steps", "50"),
        *("--output_dir", f"{tmp_path}/runs/s/idx_0-run1"),
    ]
    assert (script.faults, set(script.options)) == ([], {"--gres=gpu:8", "--nodes=2"})
    assert tomllib.loads(config.read_text())["tuning"] == ["save_steps"]


@pytest.mark.parametrize(
    ("others", "is_tuning"),
    [("lr", False), ("global_batch_size", True), ("global_batch_size,grad_accum_steps", False)],
)
def test_a_batch_is_tuning_only_if_the_global_batch_stays_the_same(sweep, others, is_tuning):
    study = sweep(f"micro_batch_size,{others}\n8{',64' * len(others.split(','))}\n", "")
    study.sheet.with_suffix(".toml").unlink()
    tuning = tomllib.loads(study.init().read_text())["tuning"]
    assert ("micro_batch_size" in tuning) is is_tuning


def test_flags_are_spelt_as_the_trainer_declares_them(script_of, tmp_path):
    sheet = "Batch Size,use_bias\n8,FALSE\n"
    (tmp_path / "s.csv").write_text(sheet)
    (tmp_path / "train.py").write_text(
        "p.add_argument('-b', '--batch-size', type=int)\np.add_argument('--output-dir')\n"
        "p.add_argument('--use-bias', action=BooleanOptionalAction, default=True)\n"
    )
    Sweep("s.csv").init()
    given = arguments(script_of(None, sheet).text)
    assert given[:-1] == ["--batch-size", "8", "--no-use-bias", "--output-dir"]


def test_a_sheet_of_commands_still_runs_after_init(local):
    local.write("command\necho hello\n")
    local.sweep("init", "s.csv")
    local.submit("--wait")
    assert "hello" in local.log()


def test_init_says_what_is_left_to_fill_in(local):
    local.write("layers,width,steps\n2,64,10\n")
    said = local.sweep("init", "s.csv", "--template", "megatron").stderr
    assert "Fill in script, data_path, tokenizer, num_heads." in said


def test_a_config_is_never_overwritten(local):
    local.write("n\n1\n", "# Mine.\n")
    assert "s.toml exists" in local.sweep("init", "s.csv", code=2).stderr
    assert (local.folder / "s.toml").read_text() == "# Mine.\n"


def test_a_mistyped_template_writes_nothing(local):
    local.write("n\n1\n")
    said = local.sweep("init", "s.csv", "--template", "megatorn", code=2).stderr
    assert "Did you mean 'megatron'?" in said
    assert not (local.folder / "s.toml").exists()


def test_a_new_micro_batch_leaves_a_megatron_row_done_and_a_new_rate_makes_it_stale(local):
    sheet = "layers,width,heads,steps,lr,mbs\n2,64,2,10,0.001,4\n"
    local.write(sheet)
    local.sweep("init", "s.csv", "--template", "megatron")
    config = local.folder / "s.toml"
    fill_in(config, "eval_iters = 0")
    config.write_text(config.read_text().replace("gpus = 8", "gpus = 0"))
    tracker = "$SWEEP_RUN_DIR/latest_checkpointed_iteration.txt"
    local.shim("torchrun", f'mkdir -p "$SWEEP_RUN_DIR"; echo 10 >"{tracker}"')
    local.submit("--wait")

    local.write(sheet.replace(",4", ",2"))
    assert (local.row()["status"], local.row()["stale"]) == ("done", False)
    local.write("idx," + sheet.replace("\n2,", "\n0,2,").replace("0.001", "0.002"))
    assert local.row()["stale"]


@pytest.mark.parametrize("template", [None, "megatron", "torchrun"])
@pytest.mark.parametrize("batch", [512, 512 * 1024])
def test_a_sheet_of_shapes_gets_params_and_tokens(local, template, batch):
    local.write(f"n_layer,d_model,heads,seq_len,batch,steps\n12,768,12,1024,{batch},1000\n")
    said = local.sweep("init", "s.csv", *["--template", template] * bool(template)).stderr
    assert "Check params, which assumes" in said and "Check tokens" in said
    [row] = Sweep(local.sheet).records()
    assert (row["params"], row["tokens"]) == (gpt_params(12, 768, seq=1024), 1000 * 512 * 1024)


def test_params_and_tokens_that_the_sheet_has_are_not_written(bigcode):
    values = tomllib.loads((bigcode.folder / "s.toml").read_text())["values"]
    assert "params" not in values and values["tokens"] == "{{ training_tokens }}"
