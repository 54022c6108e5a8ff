"""A gateway on loopback in front of the testbed's API, which misbehaves as real ones do."""

import base64
import http.client
import json
import ssl
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Gateway(ThreadingHTTPServer):
    """Each request that creates a Job meets the next of `faults`. `kubeconfig` leads through it."""

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.faults, self.held = deque(), []
        config = json.loads(Path(cluster.env["KUBECONFIG"]).read_text())
        real = config["clusters"][0]["cluster"]
        self._address = real["server"].removeprefix("https://")
        authority = base64.b64decode(real["certificate-authority-data"]).decode()
        self._trust = ssl.create_default_context(cadata=authority)
        real["server"] = f"http://127.0.0.1:{self.server_port}"
        self.kubeconfig = cluster.folder / "home/gateway.conf"
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def forward(self, method, path, body, headers):
        connection = http.client.HTTPSConnection(self._address, context=self._trust)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def deliver_late(self):
        while self.held:
            assert self.forward(*self.held.pop())[0] == 201

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {k: v for k, v in self.headers.items() if k in ("Authorization", "Content-Type")}
        request, faults = (self.command, self.path, body, headers), self.server.faults
        creates_a_row = self.command == "POST" and b"sweep-row" in body
        fault = faults.popleft() if creates_a_row and faults else None
        if fault == "throttled":
            status, answer = 429, b"Too many requests, please try again later."
        elif fault == "late":
            self.server.held.append(request)
            status, answer = 504, b"<html>Gateway Time-out</html>"
        else:
            status, answer = self.server.forward(*request)
        if fault == "repeated":
            status, answer = self.server.forward(*request)
        if fault != "unanswered":
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    do_GET = do_POST = do_DELETE = _handle

    def log_message(self, *_):
        pass
