"""The one place that runs Slurm's commands."""

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from threading import Timer
from typing import TextIO

from dunscaith.adapter import Connection
from dunscaith.errors import SchedulerError

TIMEOUT = 30


@dataclass(frozen=True)
class Answer:
    """`code` is None when the command was ended for taking too long."""

    code: int | None
    out: str
    err: str

    @property
    def complaint(self) -> str:
        lines = [line.strip() for line in self.err.splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line] or lines
        if self.code is None:
            errors.append("no answer in time")
        return "; ".join(list(dict.fromkeys(errors))[-3:])[:500] or f"exit code {self.code}"


class Commands:
    """`cluster` is the one that a handle without a cluster means."""

    def __init__(self, connection: Connection, cluster: str | None) -> None:
        self.environment = dict(connection)
        self.cluster = cluster
        # Known only inside a job, which a site may have sent to another cluster.
        self.here = os.environ.get("SLURM_CLUSTER_NAME") if "SLURM_JOB_ID" in os.environ else None

    def ask(self, tool: str, *arguments: str, cluster: str | None = None) -> str:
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
    ) -> Answer:
        # What sbatch is given reaches the job, which should not inherit a time format.
        extra = {} if tool == "sbatch" else {"SLURM_TIME_FORMAT": "%s"}
        # Files, not pipes: a wrapper's background child could keep a pipe open for ever.
        with _scratch() as out, _scratch() as err:
            try:
                process = subprocess.Popen(
                    [tool, *self.cluster_flag(cluster), *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    env=self.environment | extra,
                    cwd=cwd,
                    start_new_session=True,
                )
            except OSError as error:
                raise SchedulerError(f"{tool} cannot be run: {error.strerror}") from None
            code = _wait(process, timeout)
            out.seek(0)
            err.seek(0)
            return Answer(code, out.read(), err.read())

    def cluster_flag(self, cluster: str | None) -> list[str]:
        """Nothing for the local cluster, since the flag needs the accounting database."""
        wanted = cluster or self.cluster
        return [] if wanted in (None, self.here or self.cluster) else [f"--clusters={wanted}"]


def _scratch() -> TextIO:
    """A file in memory, which a full disk cannot cut short."""
    return open(os.memfd_create("answer"), "w+", encoding="utf-8", errors="replace")


def _wait(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    # Popen.wait with a time-out polls, which adds up to 50 ms to every call.
    timer = Timer(timeout, end)
    timer.daemon = True
    timer.start()
    try:
        code = process.wait()
    except BaseException:
        end()
        raise
    finally:
        timer.cancel()
    return None if code == -signal.SIGKILL else code
