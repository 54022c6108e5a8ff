import json
import re
from pathlib import Path

import msgspec
import pytest

from orchestrator import Sweep
from orchestrator.config.file import Config, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.torch
def test_the_tutorial_does_what_it_says(slurm):
    script = "\n".join(blocks(ROOT / "docs/tutorial.md", "sh"))
    done = slurm.run("bash", "-ec", script, code=None, timeout=1500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    tuned = json.loads(slurm.sweep("best", "--over", "lr", "--json").stdout)["groups"][:4]
    assert "Added" in done.stdout and [group["at_edge"] for group in tuned] == [[]] * 4
    *earlier, larger = slurm.rows()
    assert {row["status"] for row in (*earlier, larger)} == {"done"}
    assert "Invalid value for '--heads'" in done.stdout and "retrying row" in done.stdout
    assert larger["attempts"] == 2
    fit = ("fit", "--where", f"idx < {larger['idx']}", "--at", "70464,409600", "--json")
    predicted = json.loads(slurm.sweep(*fit).stdout)["at"][0]["loss"]
    assert predicted["low"] < larger["val_loss"] < predicted["high"]
    assert (slurm.folder / "study-report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere_and_every_config_loads(page, tmp_path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    for config in blocks(page, "toml"):
        (tmp_path / "s.toml").write_text(config)
        assert isinstance(load_config(tmp_path / "s.csv"), Config)


def test_every_config_key_and_every_method_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    tables = [Config, *(type(field.default) for field in msgspec.structs.fields(Config))]
    keys = [key for table in tables for key in getattr(table, "__struct_fields__", ())]
    methods = [name for name in vars(Sweep) if name[0] != "_"]
    assert [name for name in keys + methods if not re.search(rf"[`.\[\n]{name}\b", text)] == []


def test_the_guide_to_fixing_a_bug_does_what_it_says(local):
    script = "\n".join(blocks(ROOT / "docs/fixing-a-bug.md", "sh"))
    for role in ("AUTHOR", "COMMITTER"):
        local.env |= {f"GIT_{role}_NAME": "t", f"GIT_{role}_EMAIL": "t@example.org"}
    said = local.run("bash", "-ec", script).stdout
    assert "older code is held by 2 unfinished rows" in said and "would retry rows 0-1" in said
    rows, head = local.rows(), local.run("git", "rev-parse", "HEAD").stdout.strip()
    assert [(row["val_loss"], row["code"]) for row in rows] == [
        (loss, head) for loss in (2.9, 2.8, 2.7, 2.6)
    ]
    assert [row["run_dir"][-4:] for row in rows] == ["run2", "run2", "run1", "run1"]
