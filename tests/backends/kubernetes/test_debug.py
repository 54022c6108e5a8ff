"""`sweep debug` in pods of its own."""

import pytest

from tests.commands.test_debug import PYTHON, TRAINER, use_pdb
from tests.project import until


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_pdb_works_in_the_first_pod_and_no_job_is_left(kubernetes, nodes):
    (kubernetes.folder / "train.py").write_text(TRAINER)
    (kubernetes.folder / "stop").touch()
    command = f"{PYTHON} train.py {{{{ run_dir }}}}/$SWEEP_NODE_RANK"
    kubernetes.write("name\nada\n", f"command = '{command}'\nresources.nodes = {nodes}")
    use_pdb(kubernetes, 0)
    assert len(list(kubernetes.folder.glob("runs/s/.debug/*/*/*/state"))) == nodes
    until(lambda: not kubernetes.cluster.names("jobs,pods"))
    assert not (kubernetes.folder / ".sweep/s").exists()
