"""Lets a node's tasks share one Pyxis container, which the first unpacks and the last removes.

Pyxis keeps a named container on the node's disk for ever, and two steps that name a new one at
once both unpack it. So they take turns, by locks on a file of the node's own.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
from contextlib import suppress

from dunscaith.node import processes
from dunscaith.node.failure import NotStartedError, last_line
from dunscaith.node.protocol import THIS_NODE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# Offsets in the lock file. Every process that uses the container has a shared lock on the first,
# and the process that unpacks or removes it has an exclusive lock on the second.
USING, CHANGING = 0, 1
# Pyxis puts `pyxis_` before the name, and at some sites the job's id too.
REMOVE = """
for each in $(enroot list); do
  case $each in pyxis_*"$0") enroot remove --force "$each" ;; esac
done
"""
# Seconds for `enroot remove`.
REMOVE_TIMEOUT = 120


class SharedContainer:
    """One process's use of the node's container. It does nothing if the config names none."""

    def __init__(self, config: Config, node: str) -> None:
        self._settings, self._node = config["container"] or {}, node
        self._name = self._settings.get("name", "").replace(THIS_NODE, node)
        self._path, self._file = f"/tmp/{self._name}.lock", -1
        self._environment: dict[str, str] = {}

    def join(self, environment: dict[str, str]) -> None:
        """Unpack the container, or wait while another task does. May raise NotStartedError."""
        if not self._name:
            return
        self._environment = environment
        self._lock()
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH, 1, USING)
            if os.pread(self._file, 5, 0) != b"whole":
                if os.fstat(self._file).st_size:
                    self._remove()
                os.pwrite(self._file, b"begun", 0)
                self._create()
                os.pwrite(self._file, b"whole", 0)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, CHANGING)

    def leave(self) -> None:
        """Remove the container, unless another task or a standby still uses it."""
        if self._file < 0:
            return
        with suppress(OSError):
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, CHANGING)
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, USING)
            os.pwrite(self._file, b"begun", 0)
            self._remove()
            os.unlink(self._path)
        os.close(self._file)
        self._file = -1

    def _lock(self) -> None:
        """Open the lock file, and wait for the exclusive right to change the container."""
        while True:
            file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if os.fstat(file).st_uid != os.getuid():
                raise NotStartedError(f"{self._path} belongs to another user")
            fcntl.lockf(file, fcntl.LOCK_EX, 1, CHANGING)
            if os.fstat(file).st_nlink:  # else the last user has left meanwhile
                self._file = file
                return
            os.close(file)

    def _create(self) -> None:
        argv = [argument.replace(THIS_NODE, self._node) for argument in self._settings["create"]]
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
        )
        if done.returncode:
            last_output = last_line(
                "; ".join(done.stdout.decode(errors="replace").splitlines()[-8:])
            )
            raise NotStartedError(f"the image exited with code {done.returncode}{last_output}")

    def _remove(self) -> None:
        # Pyxis does not let a job's variables move Enroot's directories either.
        environment = {k: v for k, v in self._environment.items() if not k.startswith("ENROOT_")}
        argv = ["/bin/sh", "-c", REMOVE, self._name]
        for _ in range(3):  # an order to kill the task may reach it before it is spared
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=environment)
            processes.spared.add(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(REMOVE_TIMEOUT)
            processes.spared.discard(process.pid)
            if (process.returncode or 0) >= 0:
                return
