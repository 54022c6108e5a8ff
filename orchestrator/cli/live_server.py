"""The web server of a live page. It knows three paths, opens no file, and asks a feed for the rest.

Every user of a login node can reach its loopback, and every site in a browser can try to. So each
request needs the token. It is never put in a cookie, which a browser would send to any other port.
"""

import gzip
import logging
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterable
from http import HTTPStatus
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from waitress.server import create_server

from orchestrator.model.errors import InputError
from orchestrator.model.live import Feed, LiveRequest

LOOPBACK = "127.0.0.1"

# Any port is accepted, since `ssh -L` may change it. Any other host name is refused, since it would
# be that of a web site which resolves to loopback (DNS rebinding).
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_PATHS: dict[str, tuple[Literal["page", "update", "row"], str]] = {
    "/": ("page", "text/html"),
    "/update": ("update", "application/json"),
    "/row": ("row", "text/plain"),  # It is a part of the page, and is not to be opened alone.
}
_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", "frame-ancestors 'none'"),  # The page has the rest of its policy.
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
]


class _Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    type: str = "text/plain"
    is_gzipped: bool = False


class LiveServer:
    """Serves a feed on loopback. With port 0 it takes any free port."""

    def __init__(self, feed: Feed, port: int = 0) -> None:
        self._feed, self._one_at_a_time = feed, threading.Lock()
        self._token = secrets.token_urlsafe(32)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Requests wait during a fit.
        try:
            listener = socket.create_server((LOOPBACK, port))
        except OSError as error:
            why = os.strerror(error.errno or 0)
            raise InputError(f"Port {port}: {why}. Choose another --port.") from None
        self._server = create_server(
            self._application, sockets=[listener], max_request_body_size=1024
        )
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}/?token={self._token}"

    def run(self) -> None:
        """Serve until Ctrl-C."""
        self._server.run()

    def _application(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        status, body, kind, is_gzipped = self._respond(environ)
        headers = [("Content-Type", f"{kind}; charset=utf-8"), *_HEADERS]
        if is_gzipped and "gzip" in environ.get("HTTP_ACCEPT_ENCODING", ""):
            headers.append(("Content-Encoding", "gzip"))
        elif is_gzipped:
            body = gzip.decompress(body)
        if status is HTTPStatus.METHOD_NOT_ALLOWED:
            headers.append(("Allow", "GET, HEAD"))
        start(f"{status.value} {status.phrase}", [*headers, ("Content-Length", str(len(body)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def _respond(self, environ: WSGIEnvironment) -> _Response:
        query = dict(parse_qsl(environ.get("QUERY_STRING", "")))
        has_token = secrets.compare_digest(query.get("token", "").encode(), self._token.encode())
        if not (has_token and _OWN_HOST.fullmatch(environ.get("HTTP_HOST", ""))):
            said = b"Open the whole address that sweep report --live printed."
            return _Response(HTTPStatus.FORBIDDEN, said)
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return _Response(HTTPStatus.METHOD_NOT_ALLOWED, b"This page is read-only.")
        idx = query.get("idx", "0")
        if environ["PATH_INFO"] not in _PATHS or not re.fullmatch("[0-9]{1,18}", idx):
            return _Response(HTTPStatus.NOT_FOUND, b"There is no such page.")
        kind, content_type = _PATHS[environ["PATH_INFO"]]
        with self._one_at_a_time:
            reply = self._feed(LiveRequest(kind, query.get("seen", "")[:64], int(idx)))
        if reply.failure:
            return _Response(HTTPStatus.SERVICE_UNAVAILABLE, reply.failure.encode(errors="replace"))
        return _Response(HTTPStatus.OK, reply.gzipped, content_type, bool(reply.gzipped))
