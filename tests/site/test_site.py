"""The guest is emulated and slow, so these tests wait long, and most do without a keeper."""

import json

import pytest

from tests.project import STAND_IN, Project, until
from tests.runner.interruptions import outcomes
from tests.runner.saving import COMMANDS, ONCE, OWN_SCRIPTS, saves, start
from tests.site.conftest import SHARED, mount_anew

pytestmark = [pytest.mark.site, pytest.mark.timeout(1800)]

NO_KEEPER = "slurm.keeper = false\n"
ONE_NODE = NO_KEEPER + "slurm.options = ['--nodelist=127.0.0.11']"
TWO_NODES = NO_KEEPER + "resources.nodes = 2\nslurm.options = ['--nodelist=127.0.0.[11-12]']"
GROWS = """
import json, os, sys, time
for step in range(1, 21):
    print(json.dumps({"step": step, "total_steps": 99, "train_loss": 3}), flush=True)
for _ in range(int(sys.argv[1]) - 1):
    if not os.fork():
        break
held = [bytearray(os.urandom(1 << 20)) for _ in range(600 // int(sys.argv[1]))]
time.sleep(20)
sys.exit(1)
"""


def test_the_site_tracks_processes_by_cgroup_and_jobs_have_another_mount(site, site_cluster):
    assert "proctrack/cgroup" in site_cluster.run("scontrol", "show", "config")
    device = ["stat", "-c", "%d", SHARED]
    assert site.run(*device).stdout != site.run("srun", *device).stdout


def test_a_preempted_trainer_saves_and_resumes(site, site_cluster):
    start(site, [COMMANDS[0], COMMANDS[2], COMMANDS[4]], ONE_NODE)
    site_cluster.preempt(site.row()["job_id"])
    assert saves(site, 3) == [[ONCE]] * 3
    assert [line["status"] for line in site.wait_for_sheet(600)] == ["done"] * 3
    assert outcomes(site) == [("preempted", 1), (None, 2)]


def test_each_node_of_a_preempted_row_saves(site, site_cluster):
    start(site, [COMMANDS[2], COMMANDS[3]], TWO_NODES, ranks=2)
    site_cluster.preempt(site.row()["job_id"])
    assert saves(site, 2) == [[ONCE, ONCE]] * 2


def test_a_trainer_in_an_own_script_saves_on_a_preemption(site, site_cluster):
    start(site, OWN_SCRIPTS, ONE_NODE, own=True)
    site_cluster.preempt(site.row()["job_id"])
    assert saves(site, 3) == [[ONCE]] * 3


def test_a_trainer_saves_before_its_time_limit(site):
    start(site, COMMANDS[:1], NO_KEEPER + "resources.time = '3m'")
    assert saves(site, 1) == [[ONCE]]
    site.wait_for_sheet(600)
    assert outcomes(site) == [("timeout", 1), (None, 2)]


def test_a_row_that_runs_out_of_memory_fails_as_such_with_its_last_step(site):
    (site.folder / "grows.py").write_text(GROWS)
    config = "command = 'python grows.py {{ workers }}'\nresources.mem = '200M'\n"
    site.write("workers\n1\n40\n", config + NO_KEEPER)
    site.submit()
    ends = [(line["status"], line["step"]) for line in site.wait_for_sheet(600)]
    assert ends == [("failed", "20")] * 2
    assert [(row["reason"], row["attempts"]) for row in site.rows()] == [("out_of_memory", 1)] * 2


def test_a_branch_starts_from_its_parents_checkpoint_with_the_keepers_help(site):
    site.write(
        "name,trunk,at,steps\nmain,,,8\ncool,main,4,6\n",
        f"command = '{STAND_IN} --steps {{{{ steps }}}} --save-at 4"
        " {% if parent %}--init {{ parent.checkpoint }}{% endif %}'\n"
        "[branch]\nparent = '{{ trunk }}'\nstep = '{{ at }}'\n"
        "checkpoint = 'step-{{ parent.step }}'",
    )
    site.submit()
    assert [line["status"] for line in site.wait_for_sheet(900)] == ["done", "done"]
    assert site.history(1)[0]["first_step"] == 5


def test_packed_rows_each_save_and_one_that_runs_out_of_memory_harms_no_other(site, site_cluster):
    packed = NO_KEEPER + "resources = { gpus = 1, mem = '200M', partition = 'whole' }"
    (site.folder / "grows.py").write_text(GROWS)
    start(site, [COMMANDS[0], COMMANDS[2]], packed)
    job = site.row()["job_id"]
    assert site.row(1)["job_id"] == job

    config = site.folder / "s.toml"
    grows = "{% if n == 2 %}exec python grows.py 1{% else %}case"
    config.write_text(config.read_text().replace("case", grows).replace("esac", "esac{% endif %}"))
    site.sheet.write_text(site.sheet.read_text() + "2\n")
    site.submit("--keep")
    assert site.wait_for(2, 600, status="failed", job_id=job)["reason"] == "out_of_memory"
    assert [row["status"] for row in site.rows()[:2]] == ["running"] * 2

    site_cluster.preempt(job)
    assert saves(site, 3) == [[ONCE], [ONCE], []]
    assert [line["status"] for line in site.wait_for_sheet(900)] == ["done", "done", "failed"]


def test_doctor_sees_a_trainer_save(site):
    site.write("n\n1\n", "command = 'true'\n" + NO_KEEPER)
    report = json.loads(site.sweep("doctor", "--json", "--sheet", "s.csv", timeout=900).stdout)
    assert {f["check"]: f["verdict"] for f in report["findings"]}["saving"] == "ok"


def test_a_mount_that_hides_other_machines_writes_is_refused_by_name(site, site_cluster):
    mount_anew("/nocto", "nocto", "actimeo=600")
    folder = SHARED.with_name("nocto") / site.folder.name
    until(folder.exists)
    project = Project(folder, "slurm", site_cluster.env)
    project.trains()
    assert "NFS option nocto" in project.submit(code=1).stderr
    assert site_cluster.jobs() == []
