"""The supervisor's side of the heartbeat.

Each shim sends its whole state over UDP, ten times in a node time-out and at once when it changes.
Each is answered with the whole of the current order. So a lost datagram only costs time.
"""

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from hmac import compare_digest
from typing import Any

from dunscaith.policy.evidence import Failure, TaskReport
from dunscaith.runtime.shim import Order

# Room for the answers of some thousand shims to one order.
RECEIVE_BUFFER = 8 << 20


@dataclass
class Member:
    node: str
    address: Any = None
    # The shim's own clock at its latest beat. An answer renews its lease from that time.
    sent: float = 0
    heard_at: float = 0
    expires_at: float = 0
    # Where it reaches the supervisor, and the ports that it has found free, if it needs any.
    via: str = ""
    port: int = 0
    server_port: int = 0
    output: int = 0


class Heartbeat:
    """The sets hold task numbers. `news` says that one of them has grown."""

    def __init__(self, timeout: float) -> None:
        dual = socket.has_dualstack_ipv6()
        self.socket = socket.socket(socket.AF_INET6 if dual else socket.AF_INET, socket.SOCK_DGRAM)
        if dual:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        self.socket.bind(("", 0))
        self.socket.setblocking(False)
        self.port: int = self.socket.getsockname()[1]
        self.secret, self._timeout = os.urandom(16).hex(), timeout
        self.order = Order.WAIT
        # Where each part's workers meet. Empty until the tasks are told to run.
        self.masters: list[tuple[str, int]] = []
        self.members: dict[int, Member] = {}
        self.ready: set[int] = set()
        self.signalled: set[int] = set()
        self.dumped: set[int] = set()
        self.failures: dict[int, Failure] = {}
        self.reports: dict[int, TaskReport] = {}
        self.news = False
        self.output_at = time.monotonic()
        # Not heard from since this process was itself paused.
        self._doubted: set[int] = set()

    def listen(self) -> None:
        """Take in the beats that have arrived, and answer them."""
        for _ in range(4096):
            try:
                data, address = self.socket.recvfrom(65536)
            except BlockingIOError:
                return
            with suppress(ValueError, TypeError, LookupError):
                beat = json.loads(data)
                if compare_digest(beat["secret"], self.secret):
                    self._answer(self._hear(beat, address))

    def give(self, order: Order) -> None:
        """Orders only ever go forward."""
        if order > self.order:
            self.order = order
            self.output_at = time.monotonic()
            for member in self.members.values():
                self._answer(member)

    def silent(self) -> dict[int, Member]:
        """Those whose lease has run out before they reported."""
        now = time.monotonic()
        unreported = ((t, m) for t, m in self.members.items() if t not in self.reports)
        return {task: member for task, member in unreported if member.expires_at < now}

    def excuse(self, seconds: float) -> None:
        """Silence proves nothing while this process was paused, as by a suspended job."""
        self.output_at += seconds
        self._doubted = set(self.members) - set(self.reports)
        for member in self.members.values():
            member.expires_at += seconds

    def _hear(self, beat: dict[str, Any], address: Any) -> Member:
        task, now = beat["task"], time.monotonic()
        member = self.members.get(task) or self.members.setdefault(task, Member(beat["node"]))
        if beat["sent"] < member.sent:
            return member
        member.address, member.sent, member.heard_at = address, beat["sent"], now
        member.via, member.port, member.server_port = beat["via"], beat["port"], beat["serverPort"]
        # A shim that hears no answers is given up when it gives the supervisor up.
        left = beat["lease"]
        member.expires_at = now + (left if left < self._timeout / 2 else self._timeout)
        self._doubted.discard(task)
        if beat["output"] != member.output:
            member.output, self.output_at = beat["output"], now
        for name in ("ready", "signalled", "dumped"):
            if beat[name] and task not in (tasks := getattr(self, name)):
                tasks.add(task)
                self.news = True
        if beat["failure"] and task not in self.failures:
            self.failures[task], self.news = Failure.model_validate(beat["failure"]), True
        if beat["report"] and task not in self.reports:
            self.reports[task], self.news = TaskReport.model_validate(beat["report"]), True
        return member

    def _answer(self, member: Member) -> None:
        answer = {
            "secret": self.secret,
            "order": self.order,
            "sent": member.sent,
            "now": time.time(),
            "masters": self.masters,
            "doubt": bool(self._doubted),
        }
        with suppress(OSError):
            self.socket.sendto(json.dumps(answer).encode(), member.address)
