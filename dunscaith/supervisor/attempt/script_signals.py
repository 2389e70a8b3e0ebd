"""Decides which signals a batch job's script and its steps get, other than the stop signal."""

import signal

from dunscaith.node.protocol import Order, Signal
from dunscaith.records.job import ScriptWarning
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from dunscaith.supervisor.attempt.poller import Poller
from dunscaith.supervisor.attempt.time_warning import TimeWarning
from dunscaith.supervisor.machine import BatchMachine


class ScriptSignals:
    """Sends the warning that the script has asked for, and passes on the supervisor's own signals.

    The scheduler cannot be left to send that warning, since the supervisor is its batch script.
    """

    def __init__(
        self,
        asked: ScriptWarning | None,
        machine: BatchMachine,
        heartbeat: Heartbeat,
        poller: Poller,
    ) -> None:
        self._asked, self._machine, self._heartbeat = asked, machine, heartbeat
        self._warning = TimeWarning(asked.lead if asked else None, poller, machine.time())
        machine.user_signals.clear()

    @property
    def stops_steps(self) -> bool:
        """Whether the warning is SIGTERM for the steps, which then becomes an ordinary stop."""
        asked = self._asked
        return asked is not None and asked.signal == signal.SIGTERM and not asked.to_script

    def forward(self) -> None:
        while self._machine.user_signals:
            self._heartbeat.send_signal(self._machine.user_signals.pop(0), Signal.FORWARDED)

    def warn_if_due(self) -> bool:
        """Send the warning if its time has come, and return whether it has."""
        asked, now = self._asked, self._machine.time()
        if asked is None or self._heartbeat.order is not Order.RUN:
            return False
        if self._machine.has_notice:
            self._warning.poll_deadline(now)
        if not self._warning.has_come(now):
            return False
        if not self.stops_steps:
            kind = Signal.SCRIPT_WARNING if asked.to_script else Signal.STEPS_WARNING
            self._heartbeat.send_signal(asked.signal, kind)
        return True
