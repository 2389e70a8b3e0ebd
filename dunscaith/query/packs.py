"""Builds the status of a sweep's packs."""

from collections.abc import Iterator

from dunscaith.adapter import Phase
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.policy.fact import Fact
from dunscaith.records.record import Record


class PackStatus(Fact):
    """A pack that is in the queue. `size` is the number of members that it runs at a time."""

    scheduler_id: str
    state: str
    nodes: tuple[str, ...]
    size: int
    # Why it is pending, or why it takes no more members.
    reason: str


def queued_packs(host: Host, sweep: Record) -> Iterator[PackStatus]:
    state = sweep.state
    if state.finished or not state.packs:
        return
    for run in ask_scheduler(host, [sweep])[sweep.id].runs:
        submission = state.submissions.get(run.token)
        if submission and (pack := submission.intent.pack) and run.phase is not Phase.ENDED:
            closed = state.closed_packs.get((run.token, run.handle))
            yield PackStatus(
                scheduler_id=run.handle.id,
                state=run.phase.name.lower(),
                nodes=run.nodes,
                size=pack.size,
                reason=f"it takes no more members: {closed.reason}" if closed else run.reason,
            )
