import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import testbed
from tests.project import Project
from tests.testbed import users

SHARED = Path("/nfs")  # `run` has mounted the guest's NFS export here.


def mount_anew(point, *options):
    """A mount of the export that shares no cache with any other, as on another machine."""
    ours = ["vers=4.2", "addr=127.0.0.1", "clientaddr=127.0.0.1", "nosharecache", *options]
    command = ["mount", "-m", "-i", "-t", "nfs4", "-o", ",".join(ours), "127.0.0.1:/", point]
    subprocess.run(command, check=True)


@pytest.fixture(scope="session")
def site_cluster(slurm_user):
    """Its daemons keep the first mount. This process and its commands get a second, at its path."""
    if os.uname().nodename != "guest":
        pytest.fail("these tests make cgroups, so they run only in the guest: make test-site")
    slurm = None if os.environ.get("TESTBED_SLURM") == "debian" else testbed.CURRENT_SLURM
    with testbed.Testbed(slurm, slurm_user, accounting=0, grace_time=120) as cluster:
        assert ctypes.CDLL(None).unshare(users.CLONE_NEWNS) == 0
        subprocess.run(["umount", SHARED], check=True)
        mount_anew(SHARED)
        yield cluster


@pytest.fixture
def site(site_cluster, monkeypatch):
    """A project on NFS."""
    monkeypatch.setenv("PATH", site_cluster.env["PATH"])
    folder = Path(tempfile.mkdtemp(dir=SHARED))
    yield Project(folder, "slurm", site_cluster.env)
    site_cluster.clear()
