"""A sheet on a laptop that has no claim, through `kubectl exec` into a workbench pod."""

import json
import sys
from pathlib import Path

import pytest

from tests.project import STAND_IN, Project, until
from tests.testbed.kubernetes import IMAGE

pytestmark = pytest.mark.slow


def start_workbench(cluster):
    """Its user has no account in the image, as is usual."""
    mount = {"name": "data", "mountPath": str(cluster.shared)}
    spec = {
        "serviceAccountName": "sweep",
        "securityContext": {"runAsUser": 4321, "runAsGroup": 4321},
        "containers": [{"name": "bench", "image": IMAGE, "volumeMounts": [mount]}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "workbench"}, "spec": spec}
    cluster.kubectl("create", "-f", "-", given=json.dumps(pod))
    cluster.kubectl("wait", "pod/workbench", "--for=condition=Ready", "--timeout=120s")


def test_commands_run_in_the_pod_and_the_laptops_sheet_is_filled(kubernetes, tmp_path):
    cluster, there = kubernetes.cluster, kubernetes.folder / "my study"
    kubernetes.folder.chmod(0o777)
    laptop = Project(tmp_path, "kubernetes", cluster.env)
    sweep = Path(sys.executable).with_name("sweep")
    remote = f'[remote]\npod = "workbench"\nfolder = "{there}"\nsweep = "{sweep}"\n'
    (tmp_path / "sweep.toml").write_text(f'backend = "kubernetes"\n{cluster.table()}{remote}')
    laptop.write("level\n3\n4\n", f"command = '{STAND_IN} --hold-at 2 --loss {{{{ level }}}}'")
    assert "There is no connection to workbench" in laptop.submit(code=1).stderr

    start_workbench(cluster)
    assert "Sweeps will work here" in laptop.sweep("doctor").stdout
    done = laptop.submit()
    assert done.stdout.startswith("s: submitted 2 rows to Kubernetes") and done.stderr == ""
    laptop.wait_for(step=2)
    assert "still here" in laptop.sweep("tail", 0).stdout
    assert "command terminated" not in laptop.sweep("show", 7, code=2).stderr
    assert "cancelled row 1" in laptop.sweep("cancel", 1).stdout
    (there / "go").touch()
    laptop.sweep("watch", code=1)
    assert [(line["status"], line["val_loss"]) for line in laptop.cells()] == [
        ("done", "3.0"),
        ("cancelled", ""),
    ]
    until(lambda: not cluster.names("jobs"))
