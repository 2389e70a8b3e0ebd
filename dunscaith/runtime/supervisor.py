"""The process that the batch script becomes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from threading import Thread

from dunscaith.adapter import Allocation
from dunscaith.engine.host import Host
from dunscaith.engine.notify import owed
from dunscaith.engine.reconcile import settle
from dunscaith.engine.supervise import PATIENCE, Supervision
from dunscaith.engine.turn import Caller
from dunscaith.policy.evidence import SupervisorReport
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.runtime.signals import Signals
from dunscaith.runtime.step import Step


def say(message: str) -> None:
    """Write to the batch log, which a full disk must not make fatal."""
    with suppress(OSError):
        os.write(1, f"dunscaith: {message}\n".encode(errors="backslashreplace"))


def supervise(
    host: Host,
    record: Record,
    allocation: Allocation,
    token: str,
    launcher: Sequence[str],
    command: Sequence[str],
) -> bool:
    signals = Signals()
    step: Step | None = None

    def run_attempt(claim: Claimed, unsettled: bool) -> SupervisorReport:
        nonlocal step
        if unsettled or owed(record.job, record.state):
            caller = Caller(own=allocation.handle, on_compute=True)
            arguments = (host, host.root.record(record.id), caller, PATIENCE)
            Thread(target=settle, args=arguments, daemon=True).start()
        step = Step(host, record, claim, signals)
        return step.run(launcher, command)

    succeeded = Supervision(host, record, allocation, token, run_attempt, say).run()
    if step:
        step.linger()
    return succeeded
