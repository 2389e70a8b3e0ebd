"""Runs a function as two ranks, each on a host of its own as far as NFS can tell."""

import ctypes
import multiprocessing
import os
import pickle
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.handle import wait_for
from tests.nfs.mounts import EXPORT, MOUNTS

HOSTS = ("n1", "n2")
CLONE_NEWNS, CLONE_NEWUTS = 0x20000, 0x4000000
TIMEOUT = 240


def on_two_hosts(directory, function, **options):
    """Calls a function in a directory of the export as one attempt. Returns each rank's result.

    The ranks are forks, since importing a framework in the guest takes far longer than a run.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    attempt = Path(tempfile.mkdtemp(dir=EXPORT / directory, prefix="attempt-"))
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    variables |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "test"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "DISPATCH_JOB_ID": "test"}
    variables |= {f"DISPATCH_{n.upper()}_FILE": str(attempt / n) for n in ("stop", "done")}

    def run(rank):
        _enter(HOSTS[rank])
        os.chdir(EXPORT / directory)
        os.environ.update(variables, RANK=str(rank), GROUP_RANK=str(rank))
        (attempt / f"result-{rank}").write_bytes(pickle.dumps(function(rank, **options)))

    def codes():
        return [process.exitcode for process in processes]

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=[rank]) for rank in range(len(HOSTS))]
    try:
        for process in processes:
            process.start()
        wait_for(lambda: any(codes()) or None not in codes(), "both ranks to end", TIMEOUT)
        assert codes() == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads(path.read_bytes()) for path in sorted(attempt.glob("result-*"))]


def _enter(host):
    """Gives this process the host's name, and the host's mount in place of the export."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0
    subprocess.run(["mount", "--bind", MOUNTS / host, EXPORT], check=True)
    socket.sethostname(host)
