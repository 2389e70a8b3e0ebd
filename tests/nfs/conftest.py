"""Fixtures for the tests that run in the guest of containers/nfs, where files are on real NFS."""

import tempfile
from pathlib import Path

import pytest

from tests.cluster.conftest import cluster, home, slot  # noqa: F401
from tests.cluster.researcher import Researcher
from tests.nfs.mounts import EXPORT, MOUNTS


@pytest.fixture(scope="session", autouse=True)
def in_guest():
    if not MOUNTS.exists():
        pytest.skip("real NFS is only in the guest of `make test-nfs`")


@pytest.fixture
def shared():
    """Returns the name of a new directory in the export."""
    return Path(tempfile.mkdtemp(dir=EXPORT, prefix=".")).name


@pytest.fixture
def me(cluster, home):  # noqa: F811
    """Returns hpc, whose home is on NFS. The journal is not, so that its marks and locks hold."""
    assert cluster.run("stat", "-f", "-c%T", home, host="n2").stdout == "nfs\n"
    me = Researcher(cluster, home, forks=True)
    (journal := Path(tempfile.mkdtemp(dir="/tmp"))).chmod(0o777)
    me.journal.rmdir()
    me.journal.symlink_to(journal)
    yield me
    print(me.records())
    assert me.violations() == []
