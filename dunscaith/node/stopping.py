"""Stop a task's programs, each kind in its turn, and wait for those that may be saving."""

from __future__ import annotations

import signal
import time

from dunscaith.node import processes
from dunscaith.node.processes import stat
from dunscaith.node.signal_handlers import handles
from dunscaith.node.signal_targets import GLANCE, Route, waits_for_a_child
from dunscaith.node.stop_sequence import Kind, Turns

# Seconds in which a script starts its next line, if it has one.
NEXT_LINE = 0.25


class Stopping:
    def __init__(self, route: Route, turns: Turns) -> None:
        self._route, self._turns = route, turns
        self._kinds = {pid: self._kind(pid) for pid in (*route.workers, *route.bystanders)}
        self._unsignalled = set(self._kinds)
        self._wrappers = dict(route.wrappers)
        # The servers that each worker has started, which are stopped when it has left.
        self._servers = {pid: route.servers_under(pid) for pid in self._kinds}
        # A worker may pass the signal on and leave, so the handlers under it can be saving too.
        self._savers = {
            pid: route.handlers_under(pid, self._servers[pid])
            + [pid] * (kind is not Kind.NO_HANDLER)
            for pid, kind in self._kinds.items()
        }
        # The first kind that is left. A script's later lines count as the program before them.
        self._first, self._seen_at = Kind.NO_HANDLER, 0.0

    def run(self) -> None:
        """Return when the command has exited or has no program left, and nothing may be saving."""
        route, turns = self._route, self._turns
        # Paused, a wrapper cannot run on between its child's exit and its own signal.
        paused = list(filter(waits_for_a_child, self._wrappers))
        processes.send(paused, signal.SIGSTOP)
        while True:
            self._look()
            turns.note_left(self, left := self._left())
            turn = turns.turn()
            due = [pid for pid in self._unsignalled if self._kinds[pid] <= turn]
            self._unsignalled.difference_update(due)
            self._send(due)
            for pid in [pid for pid, leads in self._wrappers.items() if not any(map(stat, leads))]:
                del self._wrappers[pid]
                self._send([pid])
                processes.send([pid] * (pid in paused), signal.SIGCONT)
            if not (self._wrappers or any(self._savers.values()) or (left and route.is_running)):
                return turns.note_left(self, ())
            time.sleep(GLANCE)

    def _kind(self, pid: int) -> Kind:
        kind = self._route.kind(pid)
        # One that has outlived the scheduler's signal may have dropped its handler to save.
        return min(kind, Kind.MAY_SAVE) if self._turns.is_overtaken else kind

    def _look(self) -> None:
        """Forget the programs that have left, and notice those that have set a handler."""
        for pid, kind in list(self._kinds.items()):
            self._savers[pid] = list(filter(stat, self._savers[pid]))
            if not (stat(pid) or self._savers[pid]):
                del self._kinds[pid]
                self._unsignalled.discard(pid)
                for server in self._servers.pop(pid, ()):
                    self._add(server, Kind.SERVES)
            elif pid in self._unsignalled and kind is Kind.NO_HANDLER and self._kind(pid) < kind:
                self._add(pid, self._kind(pid))

    def _add(self, pid: int, kind: Kind) -> None:
        self._kinds[pid], self._savers[pid] = kind, [pid]
        self._unsignalled.add(pid)

    def _left(self) -> set[Kind]:
        kinds, now = set(self._kinds.values()), time.monotonic()
        if kinds and min(kinds) <= self._first:
            self._first, self._seen_at = min(kinds), now
        elif self._first is not Kind.NO_HANDLER and self._route.has_script:
            self._seen_at = now if self._route.runs_later_line() else self._seen_at
            if now - self._seen_at < NEXT_LINE:
                return kinds | {self._first}
        self._first = min(kinds, default=Kind.NO_HANDLER)
        return kinds

    def _send(self, pids: list[int]) -> None:
        """Spare what has had the scheduler's SIGTERM: Python drops its handlers as it exits."""
        number = self._route.number
        if self._turns.is_overtaken:
            pids = [pid for pid in pids if number != signal.SIGTERM and handles(pid, number)]
        elif self._turns.is_terminated and number == signal.SIGTERM:
            pids = [pid for pid in pids if pid not in self._route.in_steps]
        processes.send(pids, number)
