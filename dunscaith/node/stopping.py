"""Sends the stop signal to a task's programs, kind by kind, and waits for their saves."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence

from dunscaith.node import processes
from dunscaith.node.processes import stat
from dunscaith.node.signal_handlers import handles
from dunscaith.node.signal_targets import POLL_INTERVAL, SignalTargets, waits_for_a_child
from dunscaith.node.stop_sequence import Kind, StopSequence

# Seconds in which a script starts its next line, if it has one.
NEXT_LINE_TIMEOUT = 0.25


class Stopping:
    """`held` are shells that the caller has paused. They get SIGTERM last, and then go on."""

    def __init__(
        self, targets: SignalTargets, sequence: StopSequence, held: Sequence[int] = ()
    ) -> None:
        self._targets, self._sequence, self._held = targets, sequence, held
        programs = (*targets.workers, *targets.bystanders, *held)
        self._kinds = {pid: self._kind(pid) for pid in programs}
        self._unsignalled = set(self._kinds)
        self._wrappers = dict(targets.wrappers)
        # The servers that each worker has started, which are stopped when it has exited.
        self._servers = {pid: targets.servers_under(pid) for pid in self._kinds}
        # A worker may pass the signal on and exit, so the handlers under it can be saving too.
        self._savers = {
            pid: targets.handlers_under(pid, self._servers[pid])
            + ([] if kind is Kind.NO_HANDLER else [pid])
            for pid, kind in self._kinds.items()
        }
        self._servers |= {pid: [] for pid in held}
        # The earliest kind that is still alive, and when it was last seen.
        self._first, self._seen_at = Kind.NO_HANDLER, 0.0

    def run(self) -> None:
        """Signal each program in its turn, and each wrapper when its workers have exited.

        Return when the command has exited or has no program left, and nothing may be saving.
        """
        targets, sequence = self._targets, self._sequence
        # Paused, a wrapper cannot run on between its child's exit and its own signal.
        paused = list(filter(waits_for_a_child, self._wrappers))
        processes.send(paused, signal.SIGSTOP)
        while True:
            self._refresh()
            sequence.set_remaining(self, remaining := self._remaining_kinds())
            turn = sequence.turn()
            due = [pid for pid in self._unsignalled if self._kinds[pid] <= turn]
            self._unsignalled.difference_update(due)
            self._send([pid for pid in due if pid not in self._held])
            for number in (signal.SIGTERM, signal.SIGCONT):
                processes.send((pid for pid in self._held if pid in due), number)
            for pid in [pid for pid, leads in self._wrappers.items() if not any(map(stat, leads))]:
                del self._wrappers[pid]
                self._send([pid])
                if pid in paused:
                    processes.send([pid], signal.SIGCONT)
            if not (
                self._wrappers or any(self._savers.values()) or (remaining and targets.is_running)
            ):
                return sequence.set_remaining(self, ())
            time.sleep(POLL_INTERVAL)

    def _kind(self, pid: int) -> Kind:
        kind = self._targets.kind(pid)
        # A process that has outlived the scheduler's signal may have dropped its handler to save.
        return min(kind, Kind.MAY_SAVE) if self._sequence.scheduler_signalled_all else kind

    def _refresh(self) -> None:
        """Forget the programs that have exited, and notice those that have set a handler.

        The servers that an exited program had started become programs to stop.
        """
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

    def _remaining_kinds(self) -> set[Kind]:
        """Return the kinds that are still alive.

        A script's later lines count as the kind of the program before them.
        """
        kinds, now = set(self._kinds.values()), time.monotonic()
        if kinds and min(kinds) <= self._first:
            self._first, self._seen_at = min(kinds), now
        elif self._first is not Kind.NO_HANDLER and self._targets.has_script:
            self._seen_at = now if self._targets.runs_later_line() else self._seen_at
            if now - self._seen_at < NEXT_LINE_TIMEOUT:
                return kinds | {self._first}
        self._first = min(kinds, default=Kind.NO_HANDLER)
        return kinds

    def _send(self, pids: list[int]) -> None:
        """Send the stop signal, but no second SIGTERM to a process that has had the scheduler's.

        Python drops its handlers as it exits, so a second one could kill it.
        """
        number = self._targets.number
        if self._sequence.scheduler_signalled_all:
            pids = [pid for pid in pids if number != signal.SIGTERM and handles(pid, number)]
        elif self._sequence.is_terminated and number == signal.SIGTERM:
            pids = [pid for pid in pids if pid not in self._targets.in_steps]
        processes.send(pids, number)
