"""The one place that runs Slurm's commands."""

import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dunscaith.adapter import Connection
from dunscaith.errors import SchedulerError
from dunscaith.frozen import frozen

TIMEOUT = 30
POLL_INTERVAL = 0.05
# The key under which a job's connection keeps the cluster that its job file names.
CLUSTER = "DUNSCAITH_CLUSTER"
CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")


@frozen
class Answer:
    """A command's exit code and output. `code` is None if the command timed out."""

    code: int | None
    out: str
    err: str

    @property
    def complaint(self) -> str:
        """Summarise the command's errors in one line."""
        lines = [line.strip() for line in self.err.splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line] or lines
        if self.code is None:
            errors.append("no answer in time")
        return "; ".join(list(dict.fromkeys(errors))[-3:])[:500] or f"exit code {self.code}"


class Commands:
    """Runs Slurm's commands in a job's connection. `cluster` is the default for every command."""

    def __init__(self, connection: Connection, cluster: str | None) -> None:
        self.environment = dict(connection)
        named = self.environment.pop(CLUSTER, None)
        self.cluster = cluster or named
        # Known only inside a job, which a site may have sent to another cluster.
        here = os.environ.get("SLURM_CLUSTER_NAME") if "SLURM_JOB_ID" in os.environ else None
        # If False, a command with no flag is only presumed to reach `cluster`.
        self.knows_cluster = bool(here or named)
        self._local_cluster = here if self.knows_cluster else cluster
        if named and self.cluster == here and "SLURM_CONF" in os.environ:
            # The submitter's slurm.conf is another cluster's. Slurm gives each job its node's own.
            self.environment["SLURM_CONF"] = os.environ["SLURM_CONF"]

    def ask(self, tool: str, *arguments: str, cluster: str | None = None) -> str:
        """Run a command and return its output. Raise SchedulerError if it fails."""
        answer = self.run(tool, *arguments, cluster=cluster)
        if answer.code != 0:
            raise SchedulerError(f"{tool} failed: {answer.complaint}")
        return answer.out

    def run(
        self,
        tool: str,
        *arguments: str,
        cluster: str | None = None,
        cwd: str = "/",
        timeout: float = TIMEOUT,
        variables: Mapping[str, str] = {},
    ) -> Answer:
        """Run a command, and kill its process group if it outlasts the timeout."""
        # What sbatch is given reaches the job, which should not inherit a time format.
        extra = {} if tool == "sbatch" else {"SLURM_TIME_FORMAT": "%s"}
        try:
            process = subprocess.Popen(
                [tool, *([] if tool == "sacctmgr" else self.cluster_flag(cluster)), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**variables, **self.environment, **extra},
                cwd=cwd,
                start_new_session=True,
            )
        except OSError as error:
            raise SchedulerError(f"{tool} cannot be run: {error.strerror}") from None
        with process:
            try:
                return _collect_output(process, time.monotonic() + timeout)
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    def cluster_flag(self, cluster: str | None) -> list[str]:
        """Return the --clusters flag, or none for the local cluster, since it needs slurmdbd."""
        wanted = cluster or self.cluster
        return [] if wanted in (None, self._local_cluster) else [f"--clusters={wanted}"]

    def configured_cluster(self) -> str | None:
        given = self.environment.get("SLURM_CONF")
        for path in [given] if given else CONFIGURATIONS:
            with suppress(OSError):
                text = Path(path).read_text(errors="replace")
                found = re.search(r"^\s*ClusterName\s*=\s*([\w.-]+)", text, re.I | re.M)
                return found[1].lower() if found else None
        return None


def _collect_output(process: subprocess.Popen[bytes], deadline: float) -> Answer:
    """Collect a process's output until it exits or the deadline passes.

    `communicate` would also wait for a wrapper's background child to close the pipes.
    """
    out, err = bytearray(), bytearray()
    with selectors.DefaultSelector() as pipes:
        for pipe, output in ((process.stdout, out), (process.stderr, err)):
            pipes.register(pipe or -1, selectors.EVENT_READ, output)
        while pipes.get_map() and time.monotonic() < deadline:
            has_exited = process.poll() is not None
            ready = pipes.select(0 if has_exited else POLL_INTERVAL)
            if has_exited and not ready:
                break
            for key, _ in ready:
                key.data.extend(block := os.read(key.fd, 1 << 16))
                if not block:
                    pipes.unregister(key.fd)
    with suppress(subprocess.TimeoutExpired):
        process.wait(deadline - time.monotonic())
    return Answer(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))
