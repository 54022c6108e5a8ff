"""Running `sweep serve` on another machine through ssh, or in a pod through kubectl."""

import os
import re
import selectors
import shlex
import shutil
import stat
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from orchestrator.config.file import RemoteTable
from orchestrator.mirror.link import NotInstalled, Unreachable
from orchestrator.model.errors import InputError, SweepError

PROTOCOL = 2  # It rises when a request or a reply changes in a way that another version misreads.
# `sweep serve` begins its output with this line. What comes before is from a start-up file.
GREETING = "sweep speaks protocol"

_SSH_FAILED, _NOT_FOUND, _NOT_EXECUTABLE = 255, 127, 126
_OPTIONS = (
    *("ControlMaster=auto", "ControlPersist=10m", "ServerAliveInterval=15"),
    *("RemoteCommand=none", "EscapeChar=none"),
)
_CONNECT_TIMEOUT = 20  # Seconds.

Sink = Callable[[bytes], object]


def greeting() -> str:
    return f"{GREETING} {PROTOCOL} {version('sweep-orchestrator')}"


class Connection(ABC):
    def __init__(self, remote: RemoteTable) -> None:
        self._remote = remote
        self.their_version: str | None = None

    def ask(self, request: bytes) -> bytes:
        """The reply of `sweep serve` to a request on its standard input."""
        reply, said = bytearray(), bytearray()
        if self._run([], reply.extend, said.extend, request=request):
            raise SweepError(f"sweep failed on {self._remote.machine}:\n{_text(said)}")
        return bytes(reply)

    def stream(self, request: str, *, terminal: bool, with_input: bool) -> int:
        """Pass on the output of `sweep serve REQUEST` as it comes, and return its exit code."""
        out, err = _writer(sys.stdout.fileno()), _writer(sys.stderr.fileno())
        return self._run([request], out, err, terminal, None if terminal or with_input else b"")

    def converse(self, request: str) -> "Dialogue":
        """Start `sweep serve REQUEST`, and leave it running."""
        return Dialogue(self._start([request], False, subprocess.PIPE), self._check)

    @abstractmethod
    def _words(self, arguments: Sequence[str], terminal: bool) -> list[str]:
        """The command that runs `sweep serve` there."""

    @abstractmethod
    def _has_failed(self, code: int, was_greeted: bool) -> bool:
        """Whether the exit code is that of the connection, and not of the command."""

    def _without_remarks(self, data: bytes) -> bytes:
        """Standard error, less what the program that connects adds to it."""
        return data

    def _serve(self, arguments: Sequence[str]) -> str:
        """The `sweep serve` command, quoted for a shell except for a leading `~/`."""
        program = self._remote.sweep
        home, rest = ("~/", program[2:]) if program.startswith("~/") else ("", program)
        return home + shlex.join([rest, "serve", *arguments])

    def _run(
        self,
        arguments: Sequence[str],
        out: Sink,
        err: Sink,
        terminal: bool = False,
        request: bytes | None = None,
    ) -> int:
        """Without a `request`, it reads our own standard input."""
        streams = _AfterGreeting(out), _AfterGreeting(err, self._without_remarks)
        stdin = None if request is None else subprocess.PIPE
        with self._start(arguments, terminal, stdin) as process:
            try:
                _exchange(process, request or b"", *streams)
            except BaseException:
                process.terminate()
                raise
        self._check(process.returncode, *streams)
        return process.returncode

    def _start(
        self, arguments: Sequence[str], terminal: bool, stdin: int | None
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._words(arguments, terminal),
            bufsize=0,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def _check(self, code: int, out: "_AfterGreeting", err: "_AfterGreeting") -> None:
        host, program = self._remote.machine, self._remote.sweep
        said = "".join(_text(err.before or out.before).splitlines()[-1:])
        if code < 0 or self._has_failed(code, out.greeting is not None):
            if out.greeting is None:
                raise Unreachable(f"There is no connection to {host}. {said}".strip())
            raise Unreachable(
                f"The connection to {host} was lost. The command may have been carried out, and is "
                "safe to repeat."
            )
        if out.greeting is None and code in (_NOT_FOUND, _NOT_EXECUTABLE):
            raise NotInstalled(
                f"There is no {program} to run on {host}: {said}\n"
                'Install sweep there, and give its path under [remote]: sweep = "~/env/bin/sweep"'
            )
        protocol, _, self.their_version = (out.greeting or "").partition(" ")
        if protocol != str(PROTOCOL):
            what = f"is {self.their_version}" if protocol else f'says "{said}"'
            raise NotInstalled(
                f"{program} on {host} is another version of sweep, which cannot work with this "
                f"one: it {what}. Install the same version on both machines."
            )


class _Ssh(Connection):
    def _words(self, arguments: Sequence[str], terminal: bool) -> list[str]:
        """It runs in a login shell, since only that is sure to have Slurm and `module`."""
        command = f"""bash -lc 'exec "$0" "$@"' {self._serve(arguments)}"""
        return [*self._ssh, "-t" if terminal else "-T", "--", self._remote.host, command]

    def _has_failed(self, code: int, was_greeted: bool) -> bool:
        return code == _SSH_FAILED

    @cached_property
    def _ssh(self) -> list[str]:
        """ssh takes the first setting of each option, so the user's options come before ours."""
        words = ["ssh", *self._remote.options, *(f"-o{option}" for option in _OPTIONS)]
        try:
            config = self._quietly([*words, "-G"])
        except FileNotFoundError:
            raise InputError("[remote] needs ssh, which is not on the PATH.") from None
        if config.returncode:
            raise InputError(f"ssh refuses the host or options of [remote]: {_text(config.stderr)}")
        lines = (line.partition(" ") for line in _text(config.stdout).splitlines())
        configured = {name for name, _, value in lines if value != "none"}
        if "controlpath" not in configured:  # Otherwise a login of the user's own is shared.
            words.append(f"-oControlPath={_socket_folder()}/%C")
        # Behind a jump host, the timeout would run while the user answers that host's prompts.
        if not configured & {"connecttimeout", "proxyjump", "proxycommand"}:
            words.append(f"-oConnectTimeout={_CONNECT_TIMEOUT}")
        if sys.stderr.isatty() and self._quietly([*words, "-O", "check"]).returncode:
            # ssh may ask for a second factor on stderr, which every later call holds back.
            login = [*words, "-T", "--", self._remote.host, "true"]
            code = subprocess.call(login, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            if code == _SSH_FAILED:
                raise Unreachable(f"There is no connection to {self._remote.host}.")
        # This keeps ssh's remarks out of a command's output. The login above goes without it,
        # since it also hides a second factor's instructions.
        return [*words, "-oLogLevel=ERROR"]

    def _quietly(self, words: list[str]) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([*words, "--", self._remote.host], capture_output=True, check=False)


class _Kubectl(Connection):
    def _words(self, arguments: Sequence[str], terminal: bool) -> list[str]:
        """It does not run in a login shell, which would replace the image's PATH."""
        if not shutil.which("kubectl"):
            raise InputError("[remote] pod needs kubectl, which is not on the PATH.")
        flags = ["--quiet", "-it" if terminal else "-i", *self._remote.options]
        command = ["bash", "-c", f"exec {self._serve(arguments)}"]
        return ["kubectl", "exec", *flags, f"pod/{self._remote.pod}", "--", *command]

    def _has_failed(self, code: int, was_greeted: bool) -> bool:
        return code == 1 and not was_greeted

    def _without_remarks(self, data: bytes) -> bytes:
        return re.sub(rb"command terminated with exit code \d+\n\Z", b"", data)


def connection_to(remote: RemoteTable) -> Connection:
    return _Kubectl(remote) if remote.pod else _Ssh(remote)


class _AfterGreeting:
    """Holds back a stream up to the end of the greeting's line, and passes on the rest."""

    def __init__(self, sink: Sink, cleaned: Callable[[bytes], bytes] = bytes) -> None:
        self.before, self._sink, self._cleaned = b"", sink, cleaned
        self.greeting: str | None = None

    def write(self, data: bytes) -> None:
        data = self._cleaned(data)
        if self.greeting is None:
            self.before += data
            line, has_ended, data = self.before.partition(GREETING.encode())[2].partition(b"\n")
            self.greeting = _text(line) if has_ended else None
        if data and (self.greeting or "").partition(" ")[0] == str(PROTOCOL):
            self._sink(data)


class Dialogue:
    """A command on the other machine that answers each line with a line."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        check: Callable[[int, _AfterGreeting, _AfterGreeting], None],
    ) -> None:
        self._process, self._check = process, check
        self._reply, self._said = bytearray(), bytearray()
        self._streams = _AfterGreeting(self._reply.extend), _AfterGreeting(self._said.extend)

    def ask(self, line: bytes) -> bytes:
        """Raises SweepError if the command has ended."""

        def is_answered() -> bool:
            return self._reply.endswith(b"\n")

        self._reply.clear()
        _exchange(self._process, line + b"\n", *self._streams, until=is_answered)
        if is_answered():
            return bytes(self._reply)
        code = self._process.wait()
        self._check(code, *self._streams)
        error = InputError if code == InputError.exit_code else SweepError
        raise error(_text(self._said) or f"sweep has ended there, with exit code {code}.")

    def close(self) -> None:
        with self._process:
            self._process.terminate()


def _exchange(
    process: subprocess.Popen[bytes],
    request: bytes,
    out: _AfterGreeting,
    err: _AfterGreeting,
    until: Callable[[], bool] | None = None,
) -> None:
    """Send the request, and pass on the output until ssh ends.

    `communicate` would wait longer, since the shared login may keep a pipe open.
    Given `until`, it returns once that holds, and leaves standard input open for more.
    """
    assert process.stdout and process.stderr
    unsent = memoryview(request)
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, out)
        selector.register(process.stderr, selectors.EVENT_READ, err)
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE)
        while selector.get_map() and not (until and until()):
            has_ended = process.poll() is not None
            if not (ready := selector.select(0 if has_ended else 0.2)) and has_ended:
                return
            for key, _ in ready:
                if key.data is None:
                    unsent = _send(key.fd, unsent)
                    if not unsent and process.stdin:
                        selector.unregister(key.fileobj)
                        if not until:
                            process.stdin.close()
                elif data := os.read(key.fd, 1 << 16):
                    key.data.write(data)
                else:
                    selector.unregister(key.fileobj)


def _send(descriptor: int, data: memoryview) -> memoryview:
    """Write what the pipe takes, and return the rest."""
    try:
        return data[os.write(descriptor, data) :]
    except BrokenPipeError:  # ssh has ended, and its exit code says why.
        return data[:0]


def _writer(descriptor: int) -> Sink:
    def write(data: bytes) -> None:
        while data:  # On a terminal that ssh also reads, it has made writes non-blocking.
            with selectors.SelectSelector() as selector:
                selector.register(descriptor, selectors.EVENT_WRITE)
                selector.select()
            data = data[os.write(descriptor, data) :]

    return write


def _socket_folder() -> Path:
    """It is in /tmp, since a socket's path must be short, and private, since it gives a login."""
    folder = Path(f"/tmp/sweep-ssh-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise SweepError(f"{folder} is not yours alone. Set ControlPath in ~/.ssh/config.")
    return folder


def _text(data: bytes | bytearray) -> str:
    return data.decode(errors="replace").strip()
