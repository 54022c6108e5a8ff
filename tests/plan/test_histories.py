"""Whatever is edited, and whenever, a result belongs to what its row shows.

The commands and the runner are the real ones. Only the keeper is missing: the history chooses which
queued job runs next, and whether it stops halfway or fails.
"""

import csv
import json
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from orchestrator import Sweep
from orchestrator.model.errors import InputError
from orchestrator.store.state_file import load_state

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_keeper")]

# Each step appends what it trained with to the checkpoint. A branch's begins as its parent's.
TRAINER = """
out=$1 lr=$2 data=$3 from=$4 fate=$(cat fate.txt)
[ -e $out/made ] || { [ -z "$from" ] || cat $from; } > $out/made
for step in $(seq $(($(wc -l < $out/made) + 1)) $((${from:+2} + 2))); do
    echo "$lr $data $MIX VERSION" >> $out/made
    echo "{\\"step\\": $step, \\"total_steps\\": $((${from:+2} + 2)), \\"loss\\": 2}"
    [ $((step % 2)) = 0 ] || case $fate in stop) exit 0;; fail) exit 1;; esac
done
"""
CONFIG = """
backend = "local"
command = "bash train.sh {{{{run_dir}}}} {{{{lr}}}} {data} {{{{ parent.checkpoint if parent }}}}"
env.MIX = "{mix}"
retry.pause_after = 0
branch = {{ parent = "{{{{ trunk }}}}", checkpoint = "made" }}
[after.score]
command = "(cat {{{{ run_dir }}}}/made; echo {task}) > {{{{ stage_dir }}}}/made"
where = "lr > {above}"
"""
CHOICES = {"data": ["c4", "pile"], "mix": ["a", "b"], "task": ["piqa", "arc"], "above": [0, 1]}


class Study:
    def __init__(self, folder, chance):
        self.folder, self.chance, self.sweep = folder, chance, Sweep(folder / "s.csv")
        self.config = {name: values[0] for name, values in CHOICES.items()}
        self.code = 0
        self.versions = {}  # What the column `code` has called each edit of the trainer.
        (folder / "s.csv").write_text("name,lr,trunk\nt,1,\nb,1,t\nu,2,\n")
        self.edit_config()
        self.edit_code()

    def edit_config(self):
        name = self.chance.choice(list(CHOICES))
        self.config[name] = self.chance.choice(CHOICES[name])
        (self.folder / "s.toml").write_text(CONFIG.format(**self.config))

    def edit_code(self):
        self.code += 1
        (self.folder / "train.sh").write_text(TRAINER.replace("VERSION", str(self.code)))

    def edit_cell(self):
        lines = self.lines()
        self.chance.choice(lines)["lr"] = self.chance.choice("12")
        with (self.folder / "s.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(lines[0]))
            writer.writeheader()
            writer.writerows(lines)

    def command(self):
        flip, row = lambda: self.chance.random() < 0.5, self.chance.randrange(3)
        commands = [
            lambda: self.sweep.submit(stale=flip(), new_code=flip()),
            lambda: self.sweep.submit(row, stale=True),
            lambda: self.sweep.retry(row, fresh=flip()),
            lambda: self.sweep.retry("all"),
            lambda: self.sweep.cancel(row),
        ]
        with suppress(InputError):
            self.chance.choice(commands)()

    def run_a_job(self, fates=("finish", "finish", "stop", "fail")):
        paths = self.sweep.paths
        self.sweep.step()
        queued = [run for run in load_state(paths).runs.values() if run.status == "queued"]
        if not queued:
            return False
        run = self.chance.choice(queued)
        (self.folder / "fate.txt").write_text(self.chance.choice(fates))
        paths.local.mkdir(exist_ok=True)
        (paths.local / run.job.id).symlink_to("0")
        runner = [
            sys.executable,
            "-m",
            "orchestrator.runner",
            paths.home,
            run.job.token,
            run.job.id,
        ]
        subprocess.run(runner, cwd=self.folder, check=False, stdout=subprocess.DEVNULL)
        self.sweep.step()
        return True

    def lines(self):
        with (self.folder / "s.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def check(self):
        rows, lines = json.loads(json.dumps(self.shown(), default=str)), self.lines()
        trunk = [f"{lines[0]['lr']} {self.config['data']} {self.config['mix']}"] * 2
        for row, line in zip(rows, lines, strict=True):
            if row["status"] != "done" or row["stale"]:
                continue
            made = self.made(row)
            own = [f"{line['lr']} {self.config['data']} {self.config['mix']}"] * 2
            assert [step.rpartition(" ")[0] for step in made] == trunk * bool(line["trunk"]) + own
            if line["trunk"] and rows[0]["status"] == "done":
                assert made[:2] == self.made(rows[0])
            edits = dict.fromkeys(step.split()[-1] for step in made[-2:])
            for edit, version in zip(edits, row["code"].split(","), strict=True):
                assert self.versions.setdefault(edit, version) == version
            stage = row["stages"].get("score")
            if stage and stage["status"] == "done" and not (stage["stale"] or stage["removed"]):
                assert self.made(stage) == [*made, self.config["task"]]
        assert len(set(self.versions.values())) == len(self.versions)
        return rows

    def shown(self):
        """In the order of the sheet's lines. Two lines that swap their values swap their rows."""
        rows, table = self.sweep.status().as_json()["rows"], self.sweep.results()
        idx_of = dict(zip(table["name"], table["idx"], strict=True))
        return [rows[idx_of[line["name"]]] for line in self.lines()]

    def made(self, row):
        return (self.folder / row["run_dir"] / "made").read_text().splitlines()


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))]
)
def test_each_result_belongs_to_what_its_row_shows(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = Study(tmp_path, chance := random.Random(seed))
    study.sweep.submit()
    edits = [study.edit_cell, study.edit_config, study.edit_code]
    for _ in range(30):
        chance.choice([*edits, *[study.command] * 3, *[study.run_a_job] * 4])()
        study.check()
    for _ in range(4):  # The commands that `status` offers lead out of any history.
        study.sweep.submit(stale=True)
        study.sweep.retry(status="failed,cancelled", fresh=True)
        if any(row["stages"] for row in study.shown()):
            study.sweep.retry(stage="score", status="failed,cancelled", fresh=True)
        while study.run_a_job(["finish"]):
            study.check()
    rows = study.check()
    assert [(row["status"], row["stale"]) for row in rows] == [("done", False)] * 3
    wanted = [int(line["lr"]) > study.config["above"] for line in study.lines()]
    stages = [row["stages"]["score"] for row, has in zip(rows, wanted, strict=True) if has]
    assert all(stage["status"] == "done" and not stage["stale"] for stage in stages)
