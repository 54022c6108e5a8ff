"""How the pods of one row find and talk to each other, without DNS or a Service.

Each pod but the first is a member. It listens on its own address, and writes that address and a
random key to the sweep's folder, for its owner alone. Both ends of a link prove that they have it.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

import msgspec

from orchestrator.store.files import names_in, read_file, replace_file
from orchestrator.store.readers import OWNER

HEARTBEAT = 2.0
SILENCE = 30.0  # Seconds without a word, after which the other end counts as dead.


class Word(Enum):
    """The first byte of a message."""

    ALIVE = b"."
    NOTICE = b"!"  # The member's pod got SIGTERM.
    START = b"s"
    INPUT = b"<"
    END_OF_INPUT = b"e"
    OUTPUT = b">"
    EXIT = b"x"


class Address(msgspec.Struct, frozen=True):
    node: str
    ip: str
    port: int
    key: bytes


class Start(msgspec.Struct, frozen=True):
    command: list[str]
    folder: str
    variables: dict[str, str]


class Link:
    """It sends heartbeats by itself, since a node that dies closes no connection."""

    def __init__(self, peer: socket.socket, key: bytes, *, is_member: bool) -> None:
        """Raises OSError unless the other end has the key."""
        with peer:
            self._connection, self._lock = Connection(os.dup(peer.fileno())), threading.Lock()
            os.set_blocking(self._connection.fileno(), True)
            impatience = threading.Timer(SILENCE, _shut, [peer])
            impatience.start()
            steps = [deliver_challenge, answer_challenge]
            try:
                for step in steps if is_member else reversed(steps):
                    step(self._connection, key)
            except (AuthenticationError, AssertionError, EOFError):
                raise ConnectionRefusedError from None
            finally:
                impatience.cancel()
        self.heard_at = time.monotonic()
        threading.Thread(target=self._beat, daemon=True).start()

    @classmethod
    def to(cls, member: Address, patience: float = SILENCE) -> "Link":
        peer = socket.create_connection((member.ip, member.port), patience)
        return cls(peer, member.key, is_member=False)

    def send(self, word: Word, content: bytes = b"") -> None:
        """A link that is broken shows in `messages`."""
        with self._lock, suppress(OSError):
            self._connection.send_bytes(word.value + content)

    def messages(self) -> Iterator[tuple[Word, bytes]]:
        """They end when the other end has gone."""
        with suppress(OSError, EOFError):
            while self._connection.poll(SILENCE):
                message, self.heard_at = self._connection.recv_bytes(), time.monotonic()
                if (word := Word(message[:1])) is not Word.ALIVE:
                    yield word, message[1:]

    def _beat(self) -> None:
        while True:
            self.send(Word.ALIVE)
            time.sleep(HEARTBEAT)


def _shut(peer: socket.socket) -> None:
    with suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def announce(folder: Path, rank: int, address: Address) -> None:
    replace_file(folder / str(rank), msgspec.json.encode(address), OWNER, durable=False)


def announced(folder: Path) -> dict[int, Address]:
    """By rank. A Job that was suspended has left addresses at which nobody answers."""
    found = {}
    for name in filter(str.isdecimal, names_in(folder)):
        with suppress(OSError, msgspec.DecodeError):
            found[int(name)] = msgspec.json.decode(read_file(folder / name), type=Address)
    return found
