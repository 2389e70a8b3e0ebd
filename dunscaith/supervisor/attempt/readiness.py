"""Probes an attempt's server: waits until it is ready, records its endpoint, and detects a hang."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from threading import Event, Thread

from dunscaith.node.protocol import task_log
from dunscaith.policy.evidence import Outcome, TaskReport
from dunscaith.query.endpoint import TIMEOUT, ask, gate_key, is_ready, unguarded_paths
from dunscaith.records.events import Claimed
from dunscaith.records.job import Server
from dunscaith.records.record import Record
from dunscaith.spec.duration import format_duration

# Seconds between probes until the server is ready, and the most between probes after that.
READY_INTERVAL = 0.5
LONGEST_HANG_INTERVAL = 10
# The share of the time left that a server gets to become ready. If it reached the time limit, that
# would be taken for the cause, and the job would be retried.
SHARE_OF_TIME_LEFT = 0.9
GUARD_REMEDY = (
    "have it listen on 127.0.0.1:$PORT, where dunscaith guards every path, or set serve.open to "
    "let everyone on the cluster use it"
)


class Readiness:
    """Probes in a thread, which calls `wake` once it has set `problem` or `is_hung`."""

    def __init__(
        self, record: Record, server: Server, claim: Claimed, wake: Callable[[], None]
    ) -> None:
        self._record, self._server, self._claim, self._wake = record, server, claim, wake
        self._paths = record.paths.attempt(claim.attempt)
        self._closed = Event()
        self.answered = False
        self.problem = ""
        self.is_hung = False

    def start(self, node: str, address: str, port: int) -> None:
        Thread(target=self._probe, args=(node, address, port), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def amend(self, report: TaskReport) -> TaskReport:
        """Change a task's outcome to not-started if the server never became ready."""
        if self.problem and report.task == 0:
            message = self.problem
        elif self.answered or self.problem or report.signalled_at:
            return report
        elif report.outcome in (Outcome.FAILED, Outcome.EXITED_ZERO):
            code = report.failure.exit_code if report.failure else 0
            log = self._paths.logs / task_log(report.node, report.task)
            last = self._record.disk.tail(log, 400).strip().rpartition("\n")[2]
            message = f"the server exited with code {code} before it answered: {last}"
        else:
            return report
        update = {"outcome": Outcome.NOT_STARTED, "message": message.removesuffix(": ")}
        return report.model_copy(update=update)

    def _probe(self, node: str, address: str, port: int) -> None:
        host = f"[{address}]" if ":" in address else address
        with suppress(OSError):
            socket.getaddrinfo(node, port)
            host = node
        timeout = self._server.ready_within.total_seconds()
        if deadline := self._claim.deadline:
            timeout = min(timeout, (deadline.timestamp() - time.time()) * SHARE_OF_TIME_LEFT)
        self.problem = self._await_ready(f"{host}:{port}", timeout)
        if not self.problem and (hung_after := self._server.hung_after):
            self.is_hung = self._await_hang(f"{host}:{port}", hung_after.total_seconds())
        self._wake()

    def _await_hang(self, address: str, timeout: float) -> bool:
        """Return True once probes have failed for `timeout` seconds, or False on `close`.

        A probe counts for no longer than it can take, so that a suspended job is not found hung.
        """
        interval, unready, last = min(timeout / 4, LONGEST_HANG_INTERVAL), 0.0, time.monotonic()
        key = gate_key(self._record)
        while unready < timeout:
            if self._closed.wait(interval):
                return False
            is_up, now = is_ready(ask(address, self._server.probe, key)), time.monotonic()
            unready = 0 if is_up else unready + min(now - last, interval + TIMEOUT)
            last = now
        return True

    def _await_ready(self, address: str, timeout: float) -> str:
        """Wait for the server and write its endpoint. Return a message if it is unusable."""
        until = time.monotonic() + timeout
        while not self._closed.wait(READY_INTERVAL):
            answer = ask(address, self._server.probe, gate_key(self._record))
            if answer and answer.status == 200 and self._server.guarded:
                return "the server answers without its token; mend your configuration of it"
            found = unguarded_paths(address) if is_ready(answer) and self._server.gated else []
            if found:
                return f"the server answers {', '.join(found)} without its key; {GUARD_REMEDY}"
            if is_ready(answer) and found is not None:
                self.answered = True
                with suppress(OSError):  # it is written once the root is in order again
                    self._record.disk.write(self._paths.endpoint, f"{address}\n".encode())
                    break
            if not self.answered and time.monotonic() > until:
                within = format_duration(timedelta(seconds=round(timeout)))
                where = "0.0.0.0:$PORT"
                if self._server.gated:
                    where += ", or on 127.0.0.1:$PORT"
                said = f"it says {answer.status}" if answer else f"it must listen on {where}"
                return f"the server was not ready at {address} within {within}; {said}"
        return ""
