"""Which edits make a row stale, and which sheets are refused for training the same twice."""

from pathlib import Path

import pytest

from orchestrator.model.errors import InputError

pytestmark = pytest.mark.usefixtures("no_keeper")

FLAGS = " ".join(f"--option-{n} {n}" for n in range(40))
SHEET = "lr,gpus,time,notes\n0.1,1,1:00:00,first\n0.2,1,1:00:00,\n"
CONFIG = f"""
setup = ["echo loading cuda 12"]
tuning = ["workers", "NCCL_DEBUG"]
command = '''python train.py {FLAGS} --data c4 \\
    --lr {{{{ lr }}}} {{{{ args | flags }}}}'''
[args]
warmup = 100
workers = 4
[env]
MIX = "web"
NCCL_DEBUG = "WARN"
HF_TOKEN = "hf_MadeUpOne"
"""
OWN = "#!/bin/bash\n#SBATCH --time=60\n#SBATCH --gres=gpu:1\n# A note.\ntrain --seed 1 {{ lr }}\n"


@pytest.fixture
def stale_after(sweep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "91,92")

    def edited(name, old, new, config=CONFIG):
        Path("job.sh").write_text(OWN)
        made = sweep(SHEET, config)
        made.submit()
        before = Path(name).read_text()
        assert old in before
        Path(name).write_text(before.replace(old, new, 1))
        stale = [row.idx for row in made.status().rows if row.stale]
        Path(name).write_text(before)
        assert not any(row.stale for row in made.status().rows), "an undo brings the run back"
        return stale

    return edited


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("--data c4", "--data code", [0, 1]),
        ("--option-17 17", "", [0, 1]),
        ("warmup = 100", "warmup = 200", [0, 1]),
        ('"web"', '"books"', [0, 1]),
        ("[env]\n", "[env]\nSEED = 2\n", [0, 1]),
        ("c4 \\\n    --lr {{ lr }}", "c4 --lr {{lr}}", []),
        ("cuda 12", "cuda 13", []),
        ("workers = 4", "workers = 8", []),
        ('"WARN"', '"INFO"', []),
        ('tuning = ["workers"', 'tuning = ["warmup", "MIX", "workers"', []),
    ],
)
def test_an_edit_of_the_config(stale_after, old, new, stale):
    assert stale_after("s.toml", old, new) == stale


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [("--seed 1", "--seed 2", [0, 1]), ("A note", "Another", []), ("=60", "=90", [])],
)
def test_an_edit_of_an_own_script(stale_after, old, new, stale):
    assert stale_after("job.sh", old, new, "template = 'job.sh'") == stale


@pytest.mark.parametrize(
    ("config", "stale"),
    [(CONFIG, [0]), (CONFIG.replace("tuning = [", 'tuning = ["gpus", '), [])],
    ids=["by default", "under tuning"],
)
def test_the_gpus_are_a_setting_unless_tuning_names_them(stale_after, config, stale):
    assert stale_after("s.csv", "0.1,1,", "0.1,2,", config) == stale


def test_a_time_limit_is_no_setting(stale_after):
    assert stale_after("s.csv", "1:00:00", "2:00:00") == []


def test_keep_accepts_an_edited_command_and_status_offers_it(sweep):
    made = sweep("lr\n1\n", "command = 'train --data c4 {{ lr }}'")
    made.submit()
    Path("s.toml").write_text("command = 'train --dataset c4 {{ lr }}'")
    [notice] = [each for each in made.status().notices() if "stale" in each.text]
    assert "--stale" in notice.text and "--keep" in notice.text
    made.submit(keep=True)
    [row] = made.status().rows
    assert not row.stale and row.run_dir.endswith("run1")
    assert "--data c4" in made.script(0).text


GRID = "lr,wd,paper_loss,notes\n1,0.1,3.1,a\n1,0.2,3.2,b\n2,0.1,3.3,c\n"


def test_rows_that_differ_only_in_unread_numbers_are_refused_with_a_cure_that_works(sweep):
    with pytest.raises(InputError, match=r"rows 0-1 would train the same.*wd, paper_loss"):
        sweep(GRID, "command = 'train {{ lr }} --wd 0.1'").submit(dry_run=True)
    for cured in (
        "command = 'train {{ lr }} {{ wd }}'",
        "labels = ['wd', 'paper_loss']\ncommand = 't {{ lr }}'",
    ):
        assert sweep(GRID, cured).submit(dry_run=True).started == [0, 1, 2]


@pytest.mark.parametrize(
    ("sheet", "config"),
    [
        ("lr,notes\n1,first\n1,again\n", "command = 'train {{ lr }}'"),
        ("lr,n\n1,1\n1,2\n", "command = 'train {{ lr }} --seed {{ idx }}'"),
        ("lr,n\n1,1\n1,2\n", "order = '{{ n }}'\ncommand = 'train {{ lr }}'"),
        ("lr,n\n1,1\n1,2\n", "command = 'train {{ lr }}'\nenv.SEED = '{{ n }}'"),
    ],
)
def test_replicates_and_columns_that_have_some_effect_are_not_refused(sweep, sheet, config):
    assert sweep(sheet, config).submit(dry_run=True).started == [0, 1]


def test_a_constant_that_hides_a_column_is_refused(sweep):
    made = sweep("lr,wd\n1,0.1\n2,0.2\n", "command = 't {{ lr }} {{ wd }}'\nvalues.wd = 0.1")
    with pytest.raises(InputError, match=r"row 1: column wd is not used"):
        made.submit(dry_run=True)


@pytest.mark.parametrize(
    ("command", "is_accepted"),
    [
        ("t --batch {{ b }}", False),
        ("t --batch {{ b }} --accumulate {{ 64 // b }}", True),
        ("t --batch {{ b }} --global-batch-size 64", True),
    ],
)
def test_halving_needs_a_global_batch_that_stays(sweep, command, is_accepted):
    made = sweep("b\n8\n", f"tuning = ['b']\nretry.halve_on_oom = 'b'\ncommand = '{command}'")
    if is_accepted:
        assert made.submit(dry_run=True).started == [0]
    else:
        with pytest.raises(InputError, match="would change the global batch"):
            made.submit(dry_run=True)


def test_a_new_stage_of_a_paused_row_is_paused_too(sweep):
    made = sweep("lr\n1\n", "command = 't {{ lr }}'\nafter.eval.command = 'one'")
    made.submit()
    made.pause(0)
    Path("s.toml").write_text("command = 't {{ lr }}'\nafter.other.command = 'two'")
    assert made.submit(stale=True).dropped == {"eval": [0]}
    assert made.status().rows[0].stages["other"].pause is not None


def test_a_command_may_have_an_inline_if_with_no_else(sweep):
    made = sweep("lr\n1\n", """command = "t {{ '--big' if lr > 5 }} '{{ lr }}'" """)
    assert made.script(0).text.rstrip().endswith("t  '1'")


@pytest.mark.parametrize(
    ("added", "stale"),
    [
        ("{% if notes %}--note {{ lr }}{% endif %}", [0]),
        ("{% if lr > 1 %}--big{% elif lr > 0.15 %}--middle{% else %}{% endif %}", [1]),
        ("{{ '--big' if lr > 0.15 }}", [1]),
        ("{{ '--big' if lr > 0.15 else '' }}", [1]),
        ("{% if sweep.name == 'x' %}--other{% endif %}", [0, 1]),
    ],
)
def test_words_under_a_condition_count_only_for_the_rows_that_meet_it(stale_after, added, stale):
    assert stale_after("s.toml", "--data c4", f"--data c4 {added}") == stale


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [("--data c4", "--data code", "script (text)"), ("web", "x", "env.MIX")],
)
def test_an_edit_after_an_undo_is_of_the_run_that_came_back(sweep, old, new, edited):
    def edit(file, before, after):
        Path(file).write_text(Path(file).read_text().replace(before, after, 1))

    made = sweep("lr\n0.125\n", CONFIG)
    made.submit()
    first = made.status().rows[0].run_dir
    edit("s.csv", "0.125", "0.375")
    made.submit(stale=True)
    assert made.status().rows[0].run_dir != first
    edit("s.csv", "0.375", "0.125")
    edit("s.toml", old, new)
    assert [list(each.cells) for each in made.submit(keep=True).changed] == [[edited]]
    assert made.status().rows[0].run_dir == first
