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


def test_the_tutorial_does_what_it_says(slurm):
    script = "\n".join(blocks(ROOT / "docs/tutorial.md", "sh"))
    done = slurm.run("bash", "-ec", script, code=None, timeout=500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "row 20 failed: out_of_memory" in done.stderr
    rows = slurm.rows()
    assert [row["status"] for row in rows] == ["done"] * 22
    assert [row["idx"] for row in rows if row["attempts"] > 1] == [0, 20]
    law = json.loads(slurm.sweep("fit", "--json").stdout)
    assert (law["alpha"], law["beta"]) == pytest.approx((0.34, 0.28), abs=0.005)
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
