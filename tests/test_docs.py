"""The docs, against the product.

A guide with the line `<!-- tested on: FIXTURE -->` has its `sh` blocks run as one script, in the
empty folder of that fixture's project. A `text` block after one of them shows lines that it prints,
in their order, where `…` stands for any text. Commands in a `bash` block are not run. A guide that
needs a second user, or whose command does not end, has a test of its own.
"""

import json
import re
from pathlib import Path

import msgspec
import pytest

from docs import generate
from orchestrator.config.file import Config, load_config
from tests.live import Served
from tests.mirror.google_stand_in import URL
from tests.mirror.test_google import google  # noqa: F401 (a fixture)
from tests.mirror.test_laptop import laptop  # noqa: F401 (a fixture)
from tests.project import STAND_IN, until
from tests.testbed import users

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
END_OF_BLOCK = "-- end of block --"
# The fixtures that a guide may name, each with the marker that conftest.py would give it.
MARKERS = {"local": "processes", "google_sheet": "processes", "slurm": "slurm", "laptop": "slurm"}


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.stem)
def test_the_reference_agrees_with_the_code(page):
    text = page.read_text()
    assert text == generate.regenerated(text), "Run `make docs`."
    assert generate.UNDESCRIBED not in text


def test_the_reference_has_the_keys_of_every_table_of_the_config():
    text = (ROOT / "docs/reference/config.md").read_text()
    fields = msgspec.structs.fields(Config)
    tables = {field.name for field in fields if isinstance(field.default, msgspec.Struct)}
    assert set(re.findall(r"<!-- generated: keys (\w+) -->", text)) == {*tables, "after"}


def test_the_readme_lists_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*\.md)", (ROOT / "README.md").read_text())
    assert {ROOT / name for name in linked} == set(PAGES[1:])


@pytest.fixture
def google_sheet(google, local):  # noqa: F811
    """A local project, whose `$URL` names a tab of one row."""
    google.tab.rows = [["lr"], [0.5]]
    local.env |= google.env | {"URL": URL}
    return local


def guides():
    for page in PAGES:
        if found := re.search(r"<!-- tested on: (\w+) -->", page.read_text()):
            marker = getattr(pytest.mark, MARKERS[found[1]])
            yield pytest.param(page, found[1], marks=marker, id=page.stem)


def steps_of(page):
    """Each `sh` block, with the lines that the page says it prints."""
    steps = []
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
        if language == "sh":
            steps.append((text, []))
        elif language == "text":
            steps[-1][1].extend(filter(str.strip, text.splitlines()))
    return steps


def is_line(shown, printed):
    parts = " ".join(shown.split()).split("…")
    return re.fullmatch(".*".join(map(re.escape, parts)), " ".join(printed.split()))


def assert_shows(output, shown):
    printed = iter(output.splitlines())
    for line in shown:
        assert any(is_line(line, each) for each in printed), f"{line!r} is not in:\n{output}"


@pytest.mark.parametrize(("page", "fixture"), list(guides()))
def test_a_guides_commands_work_and_print_what_it_shows(page, fixture, request):
    project, steps = request.getfixturevalue(fixture), steps_of(page)
    for role in ("AUTHOR", "COMMITTER"):
        project.env |= {f"GIT_{role}_NAME": "t", f"GIT_{role}_EMAIL": "t@example.org"}
    script = "".join(f"{commands}echo '{END_OF_BLOCK}'\n" for commands, _ in steps)
    outputs = project.run("bash", "-ec", f"exec 2>&1\n{script}").stdout.split(END_OF_BLOCK)
    print(*outputs)
    for (_, shown), output in zip(steps, outputs[:-1], strict=True):
        assert_shows(output, shown)


@pytest.mark.slow
def test_the_guide_to_the_live_page_serves_one(local):
    [(command, shown)] = steps_of(ROOT / "docs/guides/watch-a-live-page.md")
    local.trains()
    local.submit("--wait")
    with local.spawn("bash", "-c", f"exec {command}") as process:
        try:
            server = Served(process)
            assert_shows(f"{server.url}\n{process.stderr.readline()}", shown)
            assert server.get("/?$").status == 200
            server.stop()
        finally:
            process.kill()


def test_the_guide_to_a_take_over_works_for_a_colleague(local, colleague):
    (asking, refusal), (taking, report) = steps_of(ROOT / "docs/guides/take-over-a-sweep.md")
    sheet, local.user = local.folder / "study.csv", users.USER
    path = local.env["PATH"].split(":")
    local.env["PATH"] = ":".join(p for p in path if not users.closed_above(Path(p).resolve() / "x"))
    sheet.write_text("hold\n9\n1\n8\n")  # Only the second row reaches the step at which it holds.
    config = f"command = '{STAND_IN} --hold-at {{{{ hold }}}}'\nlocal.jobs = 1"
    sheet.with_suffix(".toml").write_text(config)
    for shared in (local.folder, sheet):
        shared.chmod(0o775)
    local.sweep("submit", sheet.name, umask=0o022)
    until(lambda: (local.folder / "runs/study/idx_1-run1/starts").exists())

    said = local.run("bash", "-c", asking, user=colleague, code=2).stderr
    assert_shows(said, refusal)
    local.run("bash", "-ec", said.partition("grants that with\n")[2].rpartition("\nNothing")[0])
    assert_shows(local.run("bash", "-c", taking, user=colleague).stdout, report)
