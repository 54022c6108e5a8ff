import json

import pytest

from tests.project import STAND_IN
from tests.render.runtimes import container_runtime, last_call, pyxis
from tests.runner.interruptions import outcomes, time_limit_warner

IMAGE = '[container]\nimage = "image.sif"\n'
PYXIS = '[container]\nruntime = "pyxis"\nimage = "nvcr.io#nvidia/pytorch:24.01-py3"\n'


def script(project):
    return project.sweep("show", 0, "--script", "--sheet", "s.csv").stdout


def seen(project, name="seen"):
    lines = (project.folder / "runs/s/idx_0-run1" / name).read_text().splitlines()
    return dict(line.partition("=")[::2] for line in lines)


def test_without_a_container_the_script_is_plain(local):
    local.write("n\n0\n", 'command = "train {{ n }}"')
    code = [line for line in script(local).splitlines() if line and line[0] != "#"]
    assert code[:2] == ["set -e", "set -o pipefail"] and code[-1] == "train 0" and len(code) < 7


def test_the_jobs_variables_and_folders_get_into_the_container(local):
    container_runtime(local)
    local.write(
        "n,note\n0,$(touch pwned); it's `x`\n",
        """command = 'env CELL={{ note }} HERE="$(pwd)" >{{ run_dir }}/seen'
        setup = ['echo "setup, in an image: ${IMAGE-no}"']
        env = {COLOUR = "red", NOTE = "{{ note }}"}
        """
        + IMAGE
        + 'mounts = ["/data:/mnt:ro"]\noptions = ["--cleanenv"]',
    )
    local.submit("--wait")
    env, run_dir = seen(local), local.folder / "runs/s/idx_0-run1"
    assert env["CELL"] == env["NOTE"] == "$(touch pwned); it's `x`"
    assert not (local.folder / "pwned").exists()
    assert (env["IMAGE"], env["COLOUR"], env["HERE"]) == ("yes", "red", str(local.folder))
    assert (env["SWEEP_IDX"], env["SWEEP_NODE_RANK"], env["MASTER_ADDR"]) == ("0", "0", "127.0.0.1")
    assert local.log().count("setup, in an image") == local.log().count("in an image: no") == 1
    assert last_call(local, "apptainer")[:7] == [
        *("exec", "--pwd", str(local.folder)),
        *("--bind", f"{local.folder},{run_dir},{env['TMPDIR']},/data:/mnt:ro"),
        *("--cleanenv", str(local.folder / "image.sif")),
    ]


def test_a_row_that_runs_in_a_copy_of_its_code_has_the_project_mounted_too(local):
    container_runtime(local)
    (local.folder / "train.sh").write_text("true")
    local.write("n\n0\n", 'snapshot = true\ncommand = "bash train.sh"\n' + IMAGE)
    local.submit("--wait")
    _, _, folder, _, mounts, *_ = last_call(local, "apptainer")
    assert "/.sweep/s/copies/" in folder and str(local.folder) in mounts.split(",")


def test_a_run_folder_behind_a_link_is_mounted_where_the_link_points(local, tmp_path_factory):
    container_runtime(local)
    scratch = tmp_path_factory.mktemp("scratch")
    (local.folder / "runs").symlink_to(scratch)
    local.write("n\n0\n", 'command = "true"\n' + IMAGE)
    local.submit("--wait")
    assert last_call(local, "apptainer")[4].endswith(f",{scratch}/s/idx_0-run1")


def test_a_failure_inside_the_container_fails_the_row(local):
    container_runtime(local, "singularity")
    local.write("n\n0\n", 'command = "(exit 3) | cat; true"\n' + IMAGE + 'runtime = "singularity"')
    local.submit("--wait", code=1)
    assert local.row()["error"] == "exit code 3"


def test_a_warning_reaches_the_trainer_and_spares_a_sites_wrapper(slurm, cluster):
    container_runtime(slurm, "site-wrapper")
    warn = time_limit_warner(slurm, cluster)
    config = f"{IMAGE}wrapper = 'site-wrapper run'"
    slurm.trains(flags="--hold-at 2; touch after.$SWEEP_ATTEMPT", config=config)
    slurm.submit()
    warn(slurm.wait_for(step=2)["job_id"])
    slurm.wait_for(status="done")
    assert outcomes(slurm) == [("timeout", 1), (None, 3)]
    assert not (slurm.folder / "wrapper.signalled").exists()
    assert [path.name for path in slurm.folder.glob("after.*")] == ["after.2"]
    assert last_call(slurm, "site-wrapper")[:2] == ["run", "image.sif"]


@pytest.mark.parametrize(
    ("gpus", "options", "wanted"), [(0, [], False), (1, [], True), (1, ["--rocm"], False)]
)
def test_nvidias_driver_is_mounted_for_a_row_with_gpus(local, gpus, options, wanted):
    local.write(f"gpus\n{gpus}\n", f'command = "true"\n{IMAGE}options = {json.dumps(options)}')
    assert ("apptainer exec --nv " in script(local)) == wanted


def test_python_means_the_images_python(local):
    local.write("n\n0\n", 'command = "{{ python }} train.py"\n' + IMAGE)
    assert "\npython train.py\n" in script(local)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ('command = "true"\n[container]\nimage = "lost.sif"', "there is no image"),
        ('command = "true"\n' + PYXIS, "Pyxis needs Slurm"),
        ('command = "true"\n[container]\nwrapper = "w"\nmounts = ["/a"]', "takes the place"),
        ('command = "true"\n[container]\nimgae = "a"', "Did you mean 'image'?"),
        ('template = "own.sh"\n' + IMAGE, "Start the container in the script"),
    ],
)
def test_a_container_that_cannot_work_is_refused(local, config, said):
    container_runtime(local)
    (local.folder / "own.sh").write_text("#!/bin/bash\nsrun true\n")
    local.write("n\n0\n", config)
    assert said in local.submit(code=2).stderr


def test_a_preempted_trainer_in_a_container_resumes(slurm, cluster):
    container_runtime(slurm)
    slurm.trains(flags="--hold-at 2", config=IMAGE)
    slurm.submit()
    cluster.preempt(slurm.wait_for(step=2)["job_id"])
    slurm.wait_for(status="done")
    assert outcomes(slurm) == [("preempted", 1), (None, 3)]


def test_pyxis_starts_a_task_on_each_node_that_is_warned_and_can_be_entered(slurm, cluster):
    pyxis(slurm)
    warn = time_limit_warner(slurm, cluster)
    command = f"env >{{{{ run_dir }}}}/seen$SWEEP_NODE_RANK; {STAND_IN} --hold-at 2"
    command += "; until [[ -e go || $SWEEP_ATTEMPT == 2 ]]; do sleep 0.2; done"
    slurm.write("nodes\n2\n", f"command = '{command}'\n{PYXIS}mounts = ['/data']")
    slurm.submit()
    job_id = slurm.wait_for(step=2)["job_id"]
    folders = [slurm.folder, slurm.folder / "runs/s/idx_0-run1", seen(slurm, "seen0")["TMPDIR"]]
    assert {
        "--container-image=nvcr.io#nvidia/pytorch:24.01-py3",
        f"--container-workdir={slurm.folder}",
        "--container-mounts=" + ",".join(f"{each}:{each}" for each in [*folders, "/data"]),
    } <= set(last_call(slurm, "srun"))

    asked = "echo $IMAGE $SWEEP_NODE_RANK $SLURMD_NODENAME"
    said = slurm.sweep("shell", 0, "--node", 1, "--", "bash", "-c", asked).stdout
    assert said.split() == ["yes", "1", slurm.history()[0]["nodes"][1]]

    warn(job_id)
    slurm.wait_for(status="done")
    assert outcomes(slurm) == [("timeout", 1), (None, 3)]
    assert seen(slurm, "seen1")["IMAGE"] == "yes"
