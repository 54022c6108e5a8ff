"""`submit --take-over`, with two real users."""

import json
import os
import pwd
import shutil

import pytest

from tests.cli.test_branches import tree, weights
from tests.cli.test_steering import edit
from tests.project import STAND_IN, until
from tests.testbed import users

# Each start notes who runs it, and what it was given.
NOTES = 'echo "$(id -un) ${HF_TOKEN-none} ${COLOUR-none}" >>{{ run_dir }}/who'
THEIRS = {"HF_TOKEN": "hf_theirs", "COLOUR": "red"}
OLD, NEW = f"{users.USER} hf_theirs red", f"{users.COLLEAGUE} none none"


@pytest.fixture
def project(backend, request, colleague):
    found = request.getfixturevalue(backend)
    found.user = users.USER
    found.env["PATH"] = ":".join(
        entry
        for entry in found.env["PATH"].split(":")
        if not users.closed_above(found.folder.joinpath(entry).resolve() / "x")
    )
    return found


def as_colleague(project, *words, code=0, **options):
    return project.sweep(*words, user=users.COLLEAGUE, code=code, **options)


def take_over(project, *words, code=0, **options):
    return as_colleague(project, "submit", "s.csv", "--take-over", *words, code=code, **options)


def submit_as_owner(project, *words, umask=0o002):
    """The folder is the group's, and the owner's shell has a secret and a variable."""
    for path in (project.folder, project.sheet):
        path.chmod(0o775)
    env, project.env = project.env, project.env | THEIRS
    project.sweep("submit", "s.csv", *words, umask=umask)
    project.env = env


def rows_that_hold(project, holds, config=""):
    sheet = "hold\n" + "".join(f"{step}\n" for step in holds)
    command = f"{NOTES}; {STAND_IN} --hold-at {{{{ hold }}}} --n {{{{ idx }}}}"
    project.write(sheet, f"command = '{command}'\nslurm.keeper_every = '3s'\n{config}")


def who(project, idx):
    return (project.folder / f"runs/s/idx_{idx}-run1/who").read_text().splitlines()


def grant(project, refusal):
    """The owner runs the commands that the refusal gives."""
    cure = refusal.partition("grants that with\n")[2].rpartition("\nNothing")[0]
    project.run("bash", "-ec", cure)


def users_of(processes):
    return {pwd.getpwuid(each.uids().real).pw_name for each in processes}


@pytest.mark.parametrize("backend", ["local", pytest.param("slurm", marks=pytest.mark.slow)])
def test_running_rows_finish_and_the_rest_go_on_as_the_colleagues(project, backend, request):
    one_at_a_time = "local.jobs = 1\nslurm.options = ['--exclusive', '--nodelist=127.0.0.11']"
    rows_that_hold(project, [9, 1, 2, 8], one_at_a_time)
    submit_as_owner(project)
    project.wait_for(1, step=1)
    assert "--take-over" in as_colleague(project, "submit", "s.csv", code=2).stderr
    assert "--take-over" in as_colleague(project, "cancel", 1, code=2).stderr
    assert "would take over" in take_over(project, "--dry-run").stdout

    done = take_over(project, "--json")
    report = json.loads(done.stdout)
    assert (report["taken_over_from"], report["in_their_jobs"]) == (users.USER, [1])
    assert (report["started"], done.stderr) == ([], "")
    assert [row["status"] for row in project.rows()] == ["done", "running", "queued", "queued"]
    assert users.COLLEAGUE in project.sweep("cancel", 1, code=2).stderr
    assert f"job of {users.USER}" in as_colleague(project, "shell", 1, code=2).stderr
    until(lambda: users.USER not in users_of(project.processes("keeper")))

    (project.folder / "go").touch()
    assert [line["status"] for line in project.wait_for_sheet()] == ["done"] * 4
    if backend == "slurm":
        until(lambda: not request.getfixturevalue("cluster").jobs())
    assert [who(project, idx) for idx in range(4)] == [[OLD], [OLD], [NEW], [NEW]]
    events = json.loads(project.sweep("history", "--json").stdout)["events"]
    assert [each["event"] for each in events if each["by"] == users.COLLEAGUE] == ["taken_over"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local"])
def test_a_missing_permission_is_named_with_a_cure_that_works(project):
    rows_that_hold(project, [1, 9], "local.jobs = 1")
    submit_as_owner(project, umask=0o022)
    project.wait_for(step=1)
    said = take_over(project, code=2).stderr
    assert f"write to {project.folder}/logs/s (drwxr-xr-x {users.USER} users)" in said
    assert json.loads((project.folder / ".sweep/s/state.json").read_text())["owner"] == users.USER
    grant(project, said)
    assert {file.stat().st_mode & 0o77 for file in project.folder.rglob("*.env")} == {0}

    # The row resumes, though its files are the old owner's and the new owner's umask is strict.
    take_over(project, umask=0o077)
    as_colleague(project, "pause", 0, "--now", umask=0o077)
    until(lambda: "save and stop" in project.log(0))
    as_colleague(project, "resume", 0)
    until(lambda: project.starts(0)[1:])
    (project.folder / "go").touch()
    assert [line["status"] for line in project.wait_for_sheet()] == ["done"] * 2
    assert who(project, 0) == [OLD, NEW]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local"])
def test_a_private_sweep_names_each_permission_until_it_can_be_taken(project):
    rows_that_hold(project, [8, 9])
    (project.folder / "s.toml").chmod(0o600)
    submit_as_owner(project, "--rows", 0, "--wait", umask=0o077)
    until(lambda: not project.processes())
    refusals = []
    while (done := take_over(project, "--wait", code=None)).returncode and len(refusals) < 6:
        refusals.append(done.stderr)
        grant(project, done.stderr)
    assert done.returncode == 0, done.stderr
    assert f"read {project.folder}/s.toml (-rw-------" in refusals[0]
    assert [who(project, idx) for idx in (0, 1)] == [[OLD], [NEW]]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local"])
def test_a_secret_that_the_colleague_replaced_in_the_config_is_not_used(project):
    rows_that_hold(project, [1, 9], f"local.jobs = 1\nenv.HF_TOKEN = 'hf_{'a' * 34}'")
    submit_as_owner(project)
    project.wait_for(step=1)
    assert "A secret is typed" in take_over(project, "--dry-run").stderr
    edit(project.folder / "s.toml", "a" * 34, "b" * 34)
    assert "secret" not in take_over(project, "--keep").stderr
    (project.folder / "go").touch()
    project.wait_for_sheet()
    assert who(project, 1) == [f"{users.COLLEAGUE} hf_{'b' * 34} none"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local"])
def test_a_gpu_stays_the_old_owners_until_their_row_ends_and_they_can_take_it_back(project):
    project.env["CUDA_VISIBLE_DEVICES"] = f"GPU-{os.getpid()}"
    rows_that_hold(project, [1, 9], "resources.gpus = 1\nlocal.jobs = 2")
    submit_as_owner(project)
    project.wait_for(step=1)
    take_over(project, umask=0o002)
    keeper = project.folder / ".sweep/s/keeper.json"
    until(lambda: json.loads(keeper.read_text())["idle_passes"] >= 2)
    assert [row["status"] for row in project.rows()] == ["running", "queued"]
    assert f"took over from {users.COLLEAGUE}" in project.submit("--take-over").stdout
    (project.folder / "go").touch()
    project.wait_for_sheet()
    assert [who(project, idx) for idx in (0, 1)] == [[OLD], [f"{users.USER} none none"]]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local"])
def test_branches_stages_and_frozen_code_go_on_in_the_old_owners_repository(project):
    stage = "local.jobs = 1\nafter.eval.command = 'cat {{ run_dir }}/final note.py'\n"
    tree(project, "a,10,,,--hold-at 7\nb,8,a,5,\nc,12,a,10,\n", config=stage)
    (project.folder / "note.py").write_text("frozen")
    git = ("git", "-c", "user.name=t", "-c", "user.email=t@example.org")
    for words in (("init",), ("add", "note.py", "s.toml"), ("commit", "-m", "first")):
        project.run(*git, *words)
    submit_as_owner(project)
    project.wait_for(step=7)
    (project.folder / "note.py").write_text("edited")
    (project.folder / ".sweep/s/copies").mkdir(0o700)
    shutil.chown(project.folder / ".sweep/s/copies", users.USER)
    take_over(project)
    (project.folder / "go").touch()
    as_colleague(project, "submit", "s.csv", "--wait")
    assert [weights(project, idx) for idx in (1, 2)] == ["00000111", "0" * 10 + "22"]
    assert "frozen" in project.sweep("tail", 2, "--stage", "eval").stdout


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["slurm"])
def test_the_old_owners_preempted_job_is_replaced_and_a_cancel_stops_another(project, cluster):
    rows_that_hold(project, [1, 2], "slurm.options = ['--exclusive']")
    submit_as_owner(project)
    first, _ = project.wait_for(0, step=1), project.wait_for(1, step=2)
    take_over(project)
    assert as_colleague(project, "cancel", 1).stderr == ""
    cluster.preempt(first["job_id"])
    assert [line["status"] for line in project.wait_for_sheet()] == ["done", "cancelled"]
    until(lambda: not cluster.jobs("--user", users.USER))
    assert who(project, 0) == [OLD, NEW] and project.history(0)[1]["first_step"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["slurm"])
def test_the_old_owners_worker_finishes_its_rows_and_takes_no_more(project, cluster):
    config = "slurm.pack = true\nslurm.pack_nodes = 1\nresources.gpus = 4"
    rows_that_hold(project, [1, 2, 7, 8, 9], config)
    submit_as_owner(project)
    project.wait_for(0, step=1), project.wait_for(1, step=2)
    assert take_over(project).stderr == ""
    (project.folder / "go").touch()
    assert [line["status"] for line in project.wait_for_sheet()] == ["done"] * 5
    until(lambda: not cluster.jobs())
    assert [who(project, idx) for idx in range(5)] == [[OLD]] * 2 + [[NEW]] * 3


@pytest.mark.slow
def test_a_site_that_hides_jobs_doubles_no_row(own_cluster, colleague):
    project, _ = own_cluster(extra_conf="PrivateData=jobs")
    rows_that_hold(project, [1, 9], "slurm.options = ['--exclusive', '--nodelist=127.0.0.11']")
    submit_as_owner(project)
    project.wait_for(step=1)
    assert json.loads(take_over(project, "--json").stdout)["in_their_jobs"] == [0]
    (project.folder / "go").touch()
    assert [line["status"] for line in project.wait_for_sheet(240)] == ["done"] * 2
    assert [who(project, idx) for idx in (0, 1)] == [[OLD], [NEW]]
