"""What `doctor` tries on Kubernetes. Run as a module in a pod, it names the rights it lacks."""

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from orchestrator.backends.kubernetes import manifests, states
from orchestrator.backends.kubernetes.client import Api
from orchestrator.backends.kubernetes.objects import (
    JOB_LABEL,
    Job,
    PersistentVolumeClaim,
    Pod,
    ServiceAccount,
)
from orchestrator.backends.kubernetes.requests import table_in
from orchestrator.backends.probes import (
    PATIENCE,
    WARNING_EXIT_CODE,
    Finding,
    Probe,
    TrialSpec,
    Verdict,
    config_lines,
    findings_in,
    script_of,
)
from orchestrator.backends.tables import KubernetesTable
from orchestrator.model.errors import BackendError
from orchestrator.model.site import Site

# All that the keeper needs, and a workbench pod too: a group, its resources, verbs, and a name.
RIGHTS = (
    ("batch", ("jobs",), ("create", "get", "list", "delete"), ""),
    ("", ("pods", "events", "resourcequotas"), ("list",), ""),
    ("", ("configmaps",), ("get",), "kube-root-ca.crt"),
)
_TIME_TO_SETTLE = 5  # Seconds for which an obstacle must last. A new claim is bound meanwhile.


def examine(site: Site, spec: TrialSpec) -> Iterator[Finding]:
    api, table = Api.of(site), table_in(spec.settings.keeper_options)
    try:
        if missing := missing_rights(api):
            cure = f"Ask an administrator for the role `edit` in {api.namespace}."
            yield Finding("rights", Verdict.FAILED, f"You may not {missing}.", cure)
            return
        yield Finding("rights", Verdict.OK, f"You may run Jobs in {api.namespace}.")
        obstacles = [*_claim(api, table), *_account(api, table)]
        yield from obstacles
        if all(each.verdict is not Verdict.FAILED for each in obstacles):
            yield from _trial(api, table, spec)
    except BackendError as error:
        yield Finding("kubernetes", Verdict.FAILED, f"{error}.")


def missing_rights(api: Api) -> str:
    return ", ".join(
        f"{verb} {resource}"
        for group, resources, verbs, name in RIGHTS
        for resource in resources
        for verb in verbs
        if not api.allows(verb, group, resource, name)
    )


def _claim(api: Api, table: KubernetesTable) -> Iterator[Finding]:
    if not api.allows("get", "", "persistentvolumeclaims"):  # The trial pod will tell.
        return
    claim = api.get(PersistentVolumeClaim, table.claim)
    cure = "Name a ReadWriteMany claim that holds this folder, under [kubernetes]."
    if claim is None:
        yield Finding("claim", Verdict.FAILED, f"There is no claim {table.claim}.", cure)
    elif claim.status.phase == "Bound" and "ReadWriteMany" not in claim.status.access_modes:
        detail = f"{table.claim} is not ReadWriteMany, so only one node can mount it."
        yield Finding("claim", Verdict.WARNING, detail, cure)
    elif claim.status.phase == "Bound":
        yield Finding("claim", Verdict.OK, f"{table.claim} is bound, and ReadWriteMany.")


def _account(api: Api, table: KubernetesTable) -> Iterator[Finding]:
    name = table.service_account
    if api.allows("get", "", "serviceaccounts") and api.get(ServiceAccount, name) is None:
        detail = f"There is no service account {name}."
        yield Finding("keeper", Verdict.FAILED, detail, _for_the_administrator(api, table))


def _trial(api: Api, table: KubernetesTable, spec: TrialSpec) -> Iterator[Finding]:
    probes = [*spec.probes, *_probes(api, table)]
    name, row = f"sweep-doctor-{os.urandom(4).hex()}", spec.request
    request = replace(row, nodes=1, gpus=row.gpus_per_node)
    longest = spec.wait + PATIENCE * len(probes)
    job = manifests.trial_job(name, sys.executable, script_of(probes), request, table, longest)
    spec.tell(f"Waiting for the trial Job {name}, which asks for one node of a row.")
    try:
        api.create_job(job)
        ended = _await_end(api, name, spec.wait, longest)
    finally:
        with suppress(BackendError):
            api.delete_job(name)
    if isinstance(ended, Finding):
        yield ended
        return
    said = ended.main.state.terminated.message if ended.main.state.terminated else ""
    if findings := findings_in(probes, said):
        yield Finding("trial pod", Verdict.OK, f"{table.image} ran on {ended.spec.node_name}.")
        yield from findings
    else:
        detail = f"It could not run: {said.strip() or ended.status.message}"
        yield Finding("trial pod", Verdict.FAILED, detail, "The image needs bash and Python.")


def _await_end(api: Api, name: str, wait: float, longest: float) -> Pod | Finding:
    began = unhindered = time.monotonic()
    while True:
        job, pods = api.get(Job, name), api.find(Pod, {JOB_LABEL: name})
        now = time.monotonic()
        if ended := next((pod for pod in pods if pod.has_ended), None):
            return ended
        if job is None or now > began + longest:
            return Finding("trial pod", Verdict.UNKNOWN, "It was stopped before it had answered.")
        if not any(pod.is_running for pod in pods):
            why = states.wait_of(job, pods, api.latest_warnings().get)
            unhindered = unhindered if why.needs_user else now
            if why.needs_user and now > min(unhindered + _TIME_TO_SETTLE, began + wait):
                return Finding("trial pod", Verdict.FAILED, f"It cannot start: {why.why}.")
            if now > began + wait:
                detail = f"It did not start in {wait:.0f} s: {why.why}."
                return Finding("trial pod", Verdict.UNKNOWN, detail, "Try a longer --wait.")
        time.sleep(1)


def _probes(api: Api, table: KubernetesTable) -> list[Probe]:
    ours = shlex.quote(sys.executable)
    return [
        Probe(
            "interpreter",
            f'[ -x {ours} ] || {{ echo Pods lack {ours}, and use "$SWEEP_PYTHON".; '
            f"exit {WARNING_EXIT_CODE}; }}",
            "Pods have the same Python as this machine.",
            "",
            "Write python3 in place of {{ python }}, and install this version of sweep there.",
        ),
        Probe(
            "keeper",
            '"$SWEEP_PYTHON" -P -m orchestrator.backends.kubernetes.doctor',
            f"The service account {table.service_account} may send and remove Jobs.",
            _for_the_administrator(api, table),
        ),
    ]


def _for_the_administrator(api: Api, table: KubernetesTable) -> str:
    """Every other pod of the namespace has the account `default`, so that one gets no rights."""
    is_default = table.service_account == "default"
    name = "sweep" if is_default else table.service_account
    metadata = f"metadata: {{name: {name}, namespace: {api.namespace}}}"
    lines = ["apiVersion: v1", "kind: ServiceAccount", metadata, "---"]
    lines += ["apiVersion: rbac.authorization.k8s.io/v1", "kind: Role", metadata, "rules:"]
    for group, resources, verbs, only in RIGHTS:
        lines += [f'- apiGroups: ["{group}"]', f"  resources: [{', '.join(resources)}]"]
        lines += [f"  resourceNames: [{only}]"] if only else []
        lines += [f"  verbs: [{', '.join(verbs)}]"]
    lines += ["---", "apiVersion: rbac.authorization.k8s.io/v1", "kind: RoleBinding", metadata]
    lines += [f"subjects: [{{kind: ServiceAccount, name: {name}}}]"]
    lines += [f"roleRef: {{kind: Role, name: {name}}}"]
    cure = "Have an administrator apply this once, without the indent:"
    cure += "".join(f"\n  {line}" for line in lines)
    if is_default:
        cure += f"\nThen set:{config_lines('kubernetes', service_account=name)}"
    return cure


if __name__ == "__main__":
    lacking = missing_rights(Api())
    sys.exit(f"The pods' service account may not {lacking}." if lacking else 0)
