"""What is refused before any Job exists. A dry run says it with no cluster to ask."""

import pytest

from orchestrator.backends.kubernetes.manifests import merged
from orchestrator.model.errors import BackendError, InputError


@pytest.fixture
def on_kubernetes(sweep, tmp_path):
    table = f'[kubernetes]\nimage = "i"\nclaim = "c"\nmount = "{tmp_path}"\n'
    (tmp_path / "sweep.toml").write_text(f'backend = "kubernetes"\n{table}')
    (tmp_path / "own.sbatch").write_text("#!/bin/bash\n#SBATCH --nodes=2\nsrun x {{ n }}\n")
    return lambda config: sweep("n\n1\n", config)


X = "command = 'x {{ n }}'\n"


@pytest.mark.parametrize(
    ("config", "refusal"),
    [
        ("template = 'own.sbatch'", "own.sbatch is an sbatch script"),
        (X + "container.image = 'docker://x'", r"\[container\] starts a container"),
        (X + "resources.gpus = 0.5", "only whole GPUs"),
        (X + "run_root = '/var/tmp/runs'", "pods cannot see /var/tmp/runs"),
        (X + "kubernetes.claim = ''", "lacks claim"),
        (X + "kubernetes.gang_timeout = 'soon'", "not a length of time"),
        (X + "kubernetes.pod.toleration = []", "pod.toleration is not a field"),
        (X + "kubernetes.pod.containers = [{ resources.limit.a = '1' }]", "resources.limit is not"),
        (X + "kubernetes.pod.tolerations = 3", "not a pod's spec"),
    ],
)
def test_what_cannot_work_in_a_pod_is_refused_by_name(on_kubernetes, config, refusal):
    with pytest.raises(InputError, match=refusal):
        on_kubernetes(config).submit(dry_run=True)


def test_without_a_cluster_nothing_is_submitted_and_nothing_runs_here(on_kubernetes):
    with pytest.raises(BackendError, match=r"Kubernetes does not answer .*no kubeconfig"):
        on_kubernetes(X).submit()


def test_gpus_are_spread_over_pods_by_the_size_of_a_node(on_kubernetes):
    config = X + "resources.gpus = 16\nresources.mem = '2G'\nkubernetes.gpus_per_node = 4"
    request = on_kubernetes(config).script(0).request
    assert (request.nodes, request.gpus_per_node, request.mem_mb) == (4, 4, 2048)


def test_the_users_pod_adds_to_ours_and_replaces_only_what_it_names():
    ours = {"containers": [{"name": "main", "env": [{"name": "A"}]}], "volumes": [{"name": "shm"}]}
    theirs = {
        "containers": [{"env": [{"name": "B"}]}, {"name": "sidecar"}],
        "volumes": [{"name": "shm", "hostPath": {}}],
    }
    assert merged(ours, theirs) == {
        "containers": [
            {"name": "main", "env": [{"name": "A"}, {"name": "B"}]},
            {"name": "sidecar"},
        ],
        "volumes": [{"name": "shm", "hostPath": {}}],
    }
