"""Seeded sweeps as untidy as real ones, taken through the commands that need no job."""

import csv
import json
import random
import shlex

import pytest
from click.testing import CliRunner

from orchestrator.cli import main

HEADERS = {
    "Learning Rate": "learning_rate",
    "batch-size": "batch_size",
    "Hidden Size": "hidden_size",
    "warmup_steps": "warmup_steps",
    "größe": "größe",
    "数据集": "数据集",
    "a_very_long_name_" * 18 + "z": "a_very_long_name_" * 18 + "z",
    **{f"Option {k}": f"option_{k}" for k in range(120)},
}
NUMBERS = ["0", "1", "4096", "0.1", "0.0003", "-1", "7000000000"]
WORDS = ["adamw", "café", "模型", "naïve Bayes", "it's", 'say "hi"', "a,b", "a;b", "$HOME", "🚀"]
WORDS += ["meta-llama/Llama-3.1-8B", "s3://bucket/key", "~/data", "*.json", "{a: 1}", "50% off"]
WORDS += ["back\\slash", "two\nlines", "x" * 300, "данные" * 60, "`date`", "a | b & c"]
PROGRAMS = ["python train.py", "python -m lab.train", "OMP_NUM_THREADS=1 python entraîner.py"]
PROGRAMS += ["cd src && ./run", "torchrun --nproc_per_node 1 train.py", "~/bin/train"]
EXTRAS = [
    'setup = ["module load cuda/12.4", "source ~/envs/größe/bin/activate"]',
    'run_root = "résultats/my runs"',
    'env.WANDB_NAME = "essai {{ idx }} — 実験"',
    "values.tag = \"{{ '%03d' | format(idx) }}-{{ 2 ** 10 }}\"",
    'resources.time = "1-12:00:00"',
    'retry.hang_after = "45m"',
    "# Réglages de Zoë " + "=" * 300,
]


class DrawnSweep:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.name = draw.choice(["s", "lr sweep (v2)", "expérience-模型", "long-" * 20])
        self.headers = draw.sample(list(HEADERS), draw.choice([2, 6, 14, 40, 120]))
        kinds = [draw.choice([NUMBERS, NUMBERS, WORDS]) for _ in self.headers]
        self.rows = [[draw.choice(kind) for kind in kinds] for _ in range(draw.choice([1, 3, 12]))]
        self.used = self.headers[: draw.choice([1, 14, 60])]
        flags = (f"--flag-{k} {{{{ {HEADERS[name]} }}}}" for k, name in enumerate(self.used))
        self.command = draw.choice([" ", " \\\n  "]).join([draw.choice(PROGRAMS), *flags])

    def write(self, folder):
        draw = self.random
        config = ['backend = "local"', *draw.sample(EXTRAS, draw.randrange(len(EXTRAS)))]
        config.insert(0, f"labels = {json.dumps(['seed', *map(HEADERS.get, self.headers)])}")
        table = [["seed", *self.headers], *([n, *row] for n, row in enumerate(self.rows))]
        place = draw.choice(["config", "cell", "template"])
        if place == "config":
            config.append(f"command = {json.dumps(self.command, ensure_ascii=False)}")
        elif place == "cell":
            table = [[*row, self.command if n else "command"] for n, row in enumerate(table)]
        else:
            launch = f'{{% extends "base" %}}{{% block launch %}}{self.command}{{% endblock %}}'
            (folder / "mon modèle.j2").write_text(launch)
            config.append('template = "mon modèle.j2"')
        (folder / f"{self.name}.toml").write_text("\n".join(config))
        sheet = folder / f"{self.name}.csv"
        with sheet.open("w", newline="", encoding=draw.choice(["utf-8", "utf-8-sig"])) as file:
            csv.writer(file, lineterminator=draw.choice(["\n", "\r\n"])).writerows(table)
        return sheet


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("seed", range(30))
def test_a_realistic_sweep_is_accepted_and_its_cells_arrive_whole(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    drawn = DrawnSweep(seed)
    sheet, last = drawn.write(tmp_path), len(drawn.rows) - 1
    cells = dict(zip(drawn.headers, drawn.rows[last], strict=True))

    run("submit", sheet, "--dry-run")
    run("show", last, "--sheet", sheet)
    run("results", "--sheet", sheet)

    script = run("show", last, "--sheet", sheet, "--script")
    words = shlex.split(script[script.index("--flag-0 ") :].replace(" \\\n", " "))
    assert words[1::2] == [cells[name] for name in drawn.used]
    shown = json.loads(run("show", last, "--sheet", sheet, "--json"))["values"]
    assert {name: shown[HEADERS[name]] for name in cells} == cells
    records = json.loads(run("results", "--sheet", sheet, "--json"))["rows"]
    assert [record["seed"] for record in records] == list(range(len(drawn.rows)))
