"""An API that is down, slow or throttling loses and doubles nothing."""

import pytest

from tests.backends.kubernetes.gateway import Gateway
from tests.backends.kubernetes.rows import await_training, finish, write_row
from tests.project import until

pytestmark = pytest.mark.slow


def test_each_row_runs_once_though_its_request_is_throttled_repeated_unanswered_or_late(kubernetes):
    kubernetes.trains(4, "--hold-at 2", 'order = "{{ n }}"')
    with Gateway(kubernetes.cluster) as gateway:
        kubernetes.env["KUBECONFIG"] = str(gateway.kubeconfig)
        gateway.faults += ["throttled", "throttled", "repeated", "unanswered", "late"]
        kubernetes.submit(code=None)
        for idx in range(4):
            kubernetes.wait_for(idx, step=2, timeout=180)
        assert gateway.held and not gateway.faults
        gateway.deliver_late()
        until(lambda: len(kubernetes.cluster.names("jobs", "-l=sweep-row")) == 4)
        (kubernetes.folder / "go").touch()
        assert {line["status"] for line in kubernetes.wait_for_sheet()} == {"done"}
    assert [len(kubernetes.starts(idx)) for idx in range(4)] == [1] * 4


def test_a_row_trains_on_while_the_api_hangs_for_a_minute(kubernetes):
    write_row(kubernetes)
    kubernetes.submit()
    await_training(kubernetes, 1)
    with kubernetes.cluster.frozen("control", "kube-apiserver"):
        assert kubernetes.row()["status"] == "unknown"
        assert "Kubernetes does not answer" in kubernetes.submit(code=1).stderr
        kubernetes.run("sleep", "30")
    kubernetes.wait_for(status="running")
    line = finish(kubernetes)
    assert (line["status"], line["attempts"]) == ("done", "1")


def test_a_sweep_with_unfinished_rows_is_not_moved_to_another_namespace(kubernetes):
    cluster = kubernetes.cluster
    kubernetes.trains(1, "--hold-at 2")
    kubernetes.submit()
    cluster.kubectl("create", "namespace", "other")
    cluster.kubectl("create", "rolebinding", "u", "-n=other", "--clusterrole=edit", "--user=user")
    until(lambda: cluster.names("configmaps", "-n=other"))
    kubernetes.configure(namespace='"other"')
    assert "has unfinished rows on default@" in kubernetes.submit(code=2).stderr
    assert not cluster.names("jobs", "-n=other")
