"""A command starts quickly because it imports only the libraries that it uses."""

import subprocess
import sys

import pytest

FOR_TABLES_AND_FITS = {"pandas", "numpy", "scipy", "matplotlib", "openpyxl", "torch"}
FOR_SHEETS_AND_JOBS = {"jinja2", "psutil", "submitit"}


def imported_by(project, command):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    lines = project.sweep(*command.split()).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    assert "click" in modules
    return modules


def test_help_and_tail_load_nothing_that_renders_a_sheet_or_runs_a_job(local):
    local.trains(1)
    local.submit("--wait")
    for command in ("--help", "tail 0", "cancel --help"):
        heavy = imported_by(local, command) & (FOR_TABLES_AND_FITS | FOR_SHEETS_AND_JOBS)
        assert not heavy, command


def test_submit_status_and_results_do_without_pandas(local):
    local.trains(1)
    for command in (
        "submit s.csv --wait",
        "status",
        "status --json",
        "results",
        "results --json",
        "results -o x.csv",
    ):
        assert not imported_by(local, command) & FOR_TABLES_AND_FITS, command


def test_a_sheet_that_lives_here_loads_nothing_for_one_that_lives_elsewhere(local):
    local.trains(1)
    for command in ("submit s.csv --wait", "status", "tail 0", "results", "--help"):
        names = ("orchestrator.mirror", "orchestrator.cli.elsewhere", "google", "requests")
        assert not [each for each in imported_by(local, command) if each.startswith(names)]


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("runner.__main__", {"pandas", "torch", "submitit", "jinja2", "click", "psutil"}),
        ("frameworks.checkpoints", {"jinja2"}),  # A runner imports these two when it needs them.
        ("frameworks.huggingface.ownership", {"jinja2"}),
        ("runner.agent", {"msgspec"}),
        ("runner.listener", {"msgspec"}),
        ("cli.tail", {"pandas", "jinja2", "submitit"}),
        ("commands.status", {"pandas", "submitit", "openpyxl"}),
    ],
)
def test_what_must_start_quickly_imports_nothing_heavy(module, heavy):
    code = f"import sys, orchestrator.{module}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
