"""A real sshd on loopback, which lets its own user in and has a login shell that prints."""

import os
import shlex
import shutil
import socket
import subprocess
from contextlib import suppress

import psutil

from tests.project import until
from tests.testbed import users

PROGRAM = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


class Sshd:
    """`ssh -F config cluster` reaches it. Only a login shell gets the project's variables."""

    def __init__(self, project, folder):
        self._project, self._folder, self.config = project, folder, folder / "ssh_config"
        self.log, self.home = folder / "sshd.log", folder / "home"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        for name in ("host", "client"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True
            )
        self.home.mkdir()
        (folder / "banner").write_text("Authorised use only.\n")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/client.pub\nStrictModes no\nBanner {folder}/banner\n"
            f"SetEnv HOME={self.home}\n"
        )
        (folder / "known").write_text(f"cluster {(folder / 'host.pub').read_text()}")
        self.config.write_text(
            f"Host cluster\nHostName 127.0.0.1\nPort {self.port}\nUser {project.user or 'root'}\n"
            f"IdentityFile {folder}/client\nIdentityAgent none\nHostKeyAlias cluster\n"
            f"UserKnownHostsFile {folder}/known\nBatchMode yes\nRemoteCommand tmux\n"
        )
        self.write_profile()

    def write_profile(self):
        names = ("PATH", "SLURM_CONF", "CUDA_VISIBLE_DEVICES")
        exports = (f"export {name}={shlex.quote(self._project.env[name])}\n" for name in names)
        noise = "echo 'Welcome! {'; echo 'quota: 97%' >&2; printf 'no line end'\n"
        (self.home / ".bash_profile").write_text("".join(exports) + noise)

    @property
    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    def start(self):
        users.hand_over(self._folder, self._project.user or "root")
        os.chown(self.config, os.getuid(), -1)
        words = [PROGRAM, "-D", "-f", self._folder / "sshd_config", "-E", self.log]
        user = users.as_user(self._project.user)
        # To open a terminal, sshd must be able to give it to the group `tty`.
        self._process = subprocess.Popen(words, **user | {"extra_groups": ["tty"]})
        until(self._listens, every=0.05)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def cut_connections(self):
        """As when a laptop closes: the sessions end, and their commands are told nothing."""
        for child in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.name().startswith("sshd"):
                    child.kill()

    def stop(self):
        if self._process.poll() is None:
            self.cut_connections()
            self._process.kill()
            self._process.wait()
