"""`sweep report --live`: its server, and for a laptop the cluster's end of its feed."""

import os
import socket
import sys

import click
import msgspec

from orchestrator.cli.live_server import LOOPBACK, LiveServer
from orchestrator.cli.output import print_lines, say
from orchestrator.model.live import Feed, LiveRequest


def serve_page(feed: Feed, port: int | None, as_json: bool) -> None:
    """Serve until Ctrl-C. No browser is started, since its command line would show the token."""
    server = LiveServer(feed, port or 0)
    if as_json:
        click.echo(msgspec.json.encode({"url": server.url, "port": server.port}))
    else:
        print_lines([server.url])
    say("Open this address in a browser, and keep it to yourself. Ctrl-C stops only the page.")
    if "SSH_CONNECTION" in os.environ:
        forward = f"{server.port}:{LOOPBACK}:{server.port}"
        say(f"From another machine, first run there: ssh -N -L {forward} {socket.gethostname()}")
    server.run()


def answer_laptop(feed: Feed) -> None:
    """Answer each line of standard input with a line of JSON, until the laptop hangs up."""
    for line in sys.stdin.buffer:
        click.echo(msgspec.json.encode(feed(msgspec.json.decode(line, type=LiveRequest))))
