"""Waits for an attempt's server to answer, says where it does, and notices when it stops."""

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

GLANCE = 0.5
LONGEST_PAUSE = 10
# Of the time left, so that the time limit is not taken for the cause, and tried again.
MOST_OF_THE_LIMIT = 0.9
GUARD_REMEDY = (
    "have it listen on 127.0.0.1:$PORT, where dunscaith guards every path, or set serve.open to "
    "let everyone on the cluster use it"
)


class Readiness:
    """`ring` is called when `problem` or `is_hung` has been set."""

    def __init__(
        self, record: Record, server: Server, claim: Claimed, ring: Callable[[], None]
    ) -> None:
        self._record, self._server, self._claim, self._ring = record, server, claim, ring
        self._paths = record.paths.attempt(claim.attempt)
        self._closed = Event()
        self.answered = False
        self.problem = ""
        self.is_hung = False

    def start(self, node: str, address: str, port: int) -> None:
        Thread(target=self._watch, args=(node, address, port), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def judge(self, report: TaskReport) -> TaskReport:
        """A server that has never answered has not started, however it ended."""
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

    def _watch(self, node: str, address: str, port: int) -> None:
        host = f"[{address}]" if ":" in address else address
        with suppress(OSError):
            socket.getaddrinfo(node, port)
            host = node
        patience = self._server.ready_within.total_seconds()
        if deadline := self._claim.deadline:
            patience = min(patience, (deadline.timestamp() - time.time()) * MOST_OF_THE_LIMIT)
        self.problem = self._await(f"{host}:{port}", patience)
        if not self.problem and (limit := self._server.hung_after):
            self.is_hung = self._await_hang(f"{host}:{port}", limit.total_seconds())
        self._ring()

    def _await_hang(self, address: str, limit: float) -> bool:
        """A probe counts for no longer than it can take, so a suspended job has not hung."""
        pause, unready, last = min(limit / 4, LONGEST_PAUSE), 0.0, time.monotonic()
        key = gate_key(self._record)
        while unready < limit:
            if self._closed.wait(pause):
                return False
            is_well, now = is_ready(ask(address, self._server.probe, key)), time.monotonic()
            unready, last = 0 if is_well else unready + min(now - last, pause + TIMEOUT), now
        return True

    def _await(self, address: str, patience: float) -> str:
        limit = time.monotonic() + patience
        while not self._closed.wait(GLANCE):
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
            if not self.answered and time.monotonic() > limit:
                within = format_duration(timedelta(seconds=round(patience)))
                where = "0.0.0.0:$PORT" + ", or on 127.0.0.1:$PORT" * self._server.gated
                said = f"it says {answer.status}" if answer else f"it must listen on {where}"
                return f"the server was not ready at {address} within {within}; {said}"
        return ""
