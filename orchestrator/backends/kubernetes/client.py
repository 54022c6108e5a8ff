"""Every call to Kubernetes's API goes through lightkube, here, and fails as a BackendError."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from orchestrator.backends.kubernetes import JOB_VARIABLE
from orchestrator.backends.kubernetes.objects import ConfigMap, Event, Job, Resource
from orchestrator.model.errors import BackendError, Full, InputError, Refused, Unanswered
from orchestrator.model.site import Site

try:
    import httpx2
    import lightkube
    from lightkube.generic_resource import create_global_resource, create_namespaced_resource
    from lightkube.types import CascadeType
except ImportError:
    raise InputError(
        'The backend kubernetes needs an extra. In sweep\'s source: pip install ".[kubernetes]"'
    ) from None

TIMEOUT = 10  # Seconds for each call.
THROTTLED_TRIES = 4

Kind = TypeVar("Kind", bound=Resource)
Answer = TypeVar("Answer")


class Forbidden(BackendError):
    """The account lacks a right, or a quota or a policy is in the way."""


class Missing(Refused):
    pass


class Duplicate(Refused):
    pass


class Throttled(BackendError):
    pass


# After any other status, such as a gateway's timeout, the request may have been carried out.
_BY_STATUS = {
    400: Refused,
    401: BackendError,
    403: Forbidden,
    404: Missing,
    409: Duplicate,
    413: Refused,
    422: Refused,
    429: Throttled,
}


class Api:
    """One namespace of the cluster. The default is that of the kubeconfig."""

    def __init__(self, namespace: str | None = None) -> None:
        self._named = namespace

    @classmethod
    def of(cls, site: Site) -> "Api":
        return cls(site.name.partition("@")[0])

    @property
    def namespace(self) -> str:
        return self._named or _call(lambda: self._client.namespace)

    def site(self) -> Site:
        """It is named for its authority's certificate too, since addresses differ inside pods."""
        authority = self.get(ConfigMap, "kube-root-ca.crt")
        if authority is None:
            raise BackendError(f"there is no namespace {self.namespace}")
        digest = hashlib.sha256(authority.data.get("ca.crt", "").encode()).hexdigest()
        return Site("kubernetes", f"{self.namespace}@{digest[:6]}", {}, largest_batch=1)

    def get(self, kind: type[Kind], name: str) -> Kind | None:
        with suppress(Missing):
            return msgspec.convert(_call(lambda: self._client.get(_generic(kind), name)), kind)
        return None

    def find(
        self, kind: type[Kind], labels: dict[str, Any] | None = None, **fields: Any
    ) -> list[Kind]:
        resource = _generic(kind)
        found = _call(lambda: list(self._client.list(resource, labels=labels, fields=fields)))
        return msgspec.convert(found, list[kind])  # type: ignore[valid-type]

    def latest_warnings(self) -> dict[str, Event]:
        """By the name of the object that each is about."""
        events = self.find(Event, type="Warning")
        events.sort(key=lambda each: each.last_timestamp.timestamp() if each.last_timestamp else 0)
        return {each.involved_object.name: each for each in events}

    def create_job(self, manifest: Mapping[str, Any]) -> None:
        try:
            _call(lambda: self._client.create(_generic(Job)(manifest)))
        except Duplicate:  # The name holds a token of ours, so a proxy sent the request twice.
            pass
        except Forbidden as error:
            if "exceeded quota" in str(error):
                raise Full(str(error)) from None
            if "cannot create resource" not in str(error):  # A right can be granted later.
                raise Refused(str(error)) from None
            raise

    def delete_job(self, name: str) -> None:
        """Its pods get SIGTERM. By default the API would leave them running."""
        with suppress(Missing):
            _call(lambda: self._client.delete(_generic(Job), name, cascade=CascadeType.BACKGROUND))

    def allows(self, verb: str, group: str, resource: str, name: str = "") -> bool:
        kind = "SelfSubjectAccessReview"
        review = create_global_resource("authorization.k8s.io", "v1", kind, f"{kind.lower()}s")
        resource, _, part = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": part}
        spec = {"resourceAttributes": asked | {"namespace": self.namespace, "name": name}}
        answer = _call(lambda: self._client.create(review(spec=spec)))
        return bool(answer["status"]["allowed"])

    @cached_property
    def _client(self) -> Any:
        return _connect(self._named, os.environ.get("KUBECONFIG", ""))


@cache
def _connect(namespace: str | None, kubeconfig: str) -> lightkube.Client:
    """As kubectl does, it takes a kubeconfig, or else the account of the pod that it is in."""
    names = kubeconfig.split(os.pathsep) if kubeconfig else ["~/.kube/config"]
    files = [file for name in names if (file := Path(name).expanduser()).is_file()]
    if JOB_VARIABLE in os.environ or (not files and "KUBERNETES_SERVICE_HOST" in os.environ):
        config = lightkube.KubeConfig.from_service_account()
    elif not files:
        raise BackendError(f"there is no kubeconfig at {os.pathsep.join(names)}")
    else:
        config = _merged(files)
    return lightkube.Client(config, namespace, timeout=httpx2.Timeout(TIMEOUT))


def _merged(files: list[Path]) -> lightkube.KubeConfig:
    """Of several files, the first to set something wins."""
    try:
        first, *others = map(lightkube.KubeConfig.from_file, files)
    except Exception as error:  # lightkube passes on whatever PyYAML or a missing key raises.
        raise BackendError(f"the kubeconfig cannot be read ({type(error).__name__})") from None
    for other in others:
        first.current_context = first.current_context or other.current_context
        first.contexts = other.contexts | first.contexts
        first.clusters = other.clusters | first.clusters
        first.users = other.users | first.users
    return first


@cache
def _generic(kind: type[Resource]) -> Any:
    """A resource of plain dicts, which spares the import of lightkube's models."""
    return create_namespaced_resource(kind.group, "v1", kind.__name__, f"{kind.__name__.lower()}s")


def _call(request: Callable[[], Answer]) -> Answer:
    """A request that was throttled has not been carried out, so it is safe to send again."""
    with suppress(Throttled):
        return _once(request)
    from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random

    retrying = Retrying(
        retry=retry_if_exception_type(Throttled),
        stop=stop_after_attempt(THROTTLED_TRIES),
        wait=wait_random(1, 2),
        reraise=True,
    )
    return retrying(lambda: _once(request))


def _once(request: Callable[[], Answer]) -> Answer:
    try:
        return request()
    except lightkube.ApiError as error:
        code = error.response.status_code
        said = " ".join((error.status.message or f"HTTP {code}").split())
        raise _BY_STATUS.get(code, Unanswered)(said[:500]) from None
    except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
        raise BackendError(f"no connection to the Kubernetes API: {error}") from None
    except (httpx2.HTTPError, msgspec.DecodeError) as error:
        raise Unanswered(f"the Kubernetes API gave no answer: {error}") from None
    except (lightkube.ConfigError, OSError, KeyError) as error:
        raise BackendError(f"the kubeconfig cannot be used: {error}") from None
