"""Why a row cannot start, as `status` and `doctor` say it on the real cluster."""

import json
import textwrap

import pytest

from tests.backends.kubernetes.rows import needs_you
from tests.project import STAND_IN, until


def findings(project, code):
    found = json.loads(project.sweep("doctor", "--json", code=code).stdout)
    return {each["check"]: each for each in found["findings"]}


def test_a_node_that_is_too_small_and_a_missing_image_need_the_user_until_they_are_mended(
    kubernetes,
):
    kubernetes.configure(image='"localhost/absent:1"')
    config = f"command = '{STAND_IN} {{{{ n }}}}'\ntuning = ['gpus']\nslurm.pack = true"
    kubernetes.write("n,gpus,partition\n0,9,a\n1,1,a\n", config)
    assert "slurm.pack, partition" in " ".join(kubernetes.submit().stderr.split())
    needs_you(
        kubernetes,
        "The keeper cannot start: the image localhost/absent:1 cannot be pulled",
        "row 0 cannot start: no node could take its pod",
        "row 1 cannot start: the image localhost/absent:1 cannot be pulled",
    )
    kubernetes.configure()
    kubernetes.sheet.write_text(kubernetes.sheet.read_text().replace("0,9,a", "0,8,a"))
    kubernetes.submit()
    assert {line["status"] for line in kubernetes.wait_for_sheet(240)} == {"done"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"claim": '"absent"'}, 'the claim cannot be used: persistentvolumeclaim "absent" not'),
        ({"secrets": '["absent"]'}, 'secret "absent" not found'),
        ({"service_account": '"absent"'}, 'serviceaccount "absent" not found'),
    ],
    ids=["claim", "secret", "account"],
)
def test_what_is_missing_is_named_by_status_and_by_doctor(kubernetes, keys, why):
    kubernetes.configure(**keys)
    assert any("absent" in each["detail"] for each in findings(kubernetes, 1).values())
    kubernetes.trains(1)
    kubernetes.submit()
    assert why in needs_you(kubernetes, "row 0 cannot start").partition("row 0 cannot start")[2]


@pytest.mark.slow
def test_a_quota_or_a_node_that_is_only_in_use_is_no_news_and_a_small_quota_is(kubernetes):
    cluster = kubernetes.cluster
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=8")
    kubernetes.write("gpus,nodes\n8,1\n8,1\n16,2\n", f"command = '{STAND_IN} --hold-at 2'")
    kubernetes.submit()
    needs_you(kubernetes, "row 2 cannot start: the quota gpus allows only 8 of")
    until(lambda: "the quota gpus is in use" in [row["note"] for row in kubernetes.rows()])
    assert [row["blocked"] for row in kubernetes.rows()] == [False, False, True]
    cluster.kubectl("delete", "quota", "gpus")
    until(lambda: "Insufficient nvidia.com/gpu" in str([r["note"] for r in kubernetes.rows()]), 180)
    until(lambda: not kubernetes.row(2)["blocked"], 180)
    assert "Needs you" not in kubernetes.sweep("status").stdout


@pytest.mark.slow
def test_a_quota_on_jobs_is_a_cap_which_finished_jobs_do_not_use_up(kubernetes):
    kubernetes.cluster.kubectl("create", "quota", "jobs", "--hard=count/jobs.batch=4")
    kubernetes.trains(6)
    kubernetes.submit()
    assert {line["status"] for line in kubernetes.wait_for_sheet(300)} == {"done"}
    assert all(len(kubernetes.starts(idx)) == 1 for idx in range(6))


@pytest.mark.slow
def test_doctor_prints_what_an_administrator_must_apply_and_is_then_content(kubernetes):
    kubernetes.configure(service_account='"default"')
    kubernetes.trains(1, "--hold-at 2")
    kubernetes.submit()
    needs_you(kubernetes, "The keeper cannot start", "forbidden", "sweep doctor")
    cure = findings(kubernetes, 1)["keeper"]["cure"]
    rights = textwrap.dedent(cure.partition("\n")[2].partition("Then set")[0])
    kubernetes.cluster.kubectl("delete", "-f", "-", given=rights)
    kubernetes.cluster.kubectl("apply", "-f", "-", given=rights)
    kubernetes.configure()
    assert "Sweeps will work here" in kubernetes.sweep("doctor").stdout
    kubernetes.submit()
    (kubernetes.folder / "go").touch()
    assert kubernetes.wait_for_sheet()[0]["status"] == "done"
    until(lambda: not kubernetes.cluster.names("jobs"))
