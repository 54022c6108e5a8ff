"""A running `sweep report --live`, and rows that train, fail and end when a test says so."""

import http.client
import signal
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

MARKUP = "</pre></script><img src=x onerror=\"document.title='ran'\"> {{ 7 * 7 }} &amp;"
TRAINER = f"""
import json, os, sys, time
from pathlib import Path

orders, step = Path(f"orders-{{sys.argv[1]}}"), 0
print({MARKUP!r}, "signed in as", os.environ.get("SERVICE_PASSWORD"), *sys.argv[2:], flush=True)
while step < 100:
    order = orders.read_text() if orders.exists() else "10"
    if order == "fail":
        raise ValueError({MARKUP!r})
    while step < int(order or 0):
        step += 1
        line = {{"step": step, "total_steps": 100, "train_loss": 2 + 1 / step}}
        print(json.dumps(line), flush=True)
    time.sleep(0.2)
print(json.dumps({{"step": 100, "val_loss": 2 + int(sys.argv[1]) / 10}}))
"""


def write_trainer(folder, arguments=""):
    """Returns the config's command. Row `n` trains to step 10, and then as `order` says."""
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(TRAINER)
    return f"command = '{sys.executable} -S train.py {{{{ n }}}} {arguments}'\n"


def order(folder, n, what):
    """`what` is a step to train to, or "fail"."""
    (folder / f"orders-{n}").write_text(str(what))


class Served:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip()
        assert self.url, process.stderr.read()
        address = urlsplit(self.url)
        self.port, self.query = address.port, address.query

    def get(self, target, method="GET", **headers):
        """The response, with its body as `text`. `$` in the target stands for the token's query."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as link:
            link.request(method, target.replace("$", self.query), headers=headers)
            response = link.getresponse()
            response.text = response.read().decode()
        return response

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        _, said = self.process.communicate(timeout=60)
        assert (self.process.returncode, "Traceback" in said) == (0, False), said


@contextmanager
def served(project, *arguments):
    with project.start("report", "--live", *arguments) as process:
        try:
            yield Served(process)
        finally:
            process.kill()
