"""Works out which of a sweep's members wait for a pack, and how many no open pack has room for."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from dunscaith.adapter import Handle, Pack, Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.observing.tasks_alive import alive_for
from dunscaith.engine.queue_view import QueueView, packs_of
from dunscaith.frozen import frozen
from dunscaith.groups.sweep.counterparts import has_due_turn
from dunscaith.groups.sweep.holders import SlotHolders
from dunscaith.groups.sweep.ready import NEW_PACK, is_in_time, is_ready, kind_of
from dunscaith.records.events import PackClosed, PackStarted
from dunscaith.records.record import Record
from dunscaith.records.sweep import Sweep


@frozen
class SeenPack:
    """One pack, as the sweep's record and the queue show it."""

    token: str
    # None while it is being submitted.
    handle: Handle | None
    asked: Pack
    run: Run | None
    started: PackStarted | None
    closed: PackClosed | None

    @classmethod
    def of(cls, context: Context, token: str, handle: Handle | None) -> "SeenPack":
        state, run = context.state, context.view.run(handle, token)
        if handle is None:
            return cls(token, None, state.pack(token), None, None, None)
        key = (token, handle)
        return cls(
            token,
            handle,
            state.pack(token),
            run,
            state.started_packs.get(key),
            state.closed_packs.get(key),
        )

    @property
    def lead(self) -> PackStarted | None:
        """The start of its batch script, if that was in the run that is running now."""
        run, started = self.run, self.started
        is_current = (
            run and started and (run.phase, run.restarts) == (Phase.RUNNING, started.restarts)
        )
        return started if is_current else None


@frozen
class Demand:
    """What a sweep lacks for one kind of member."""

    # Over the member of that kind that can start first.
    first: Context
    # How many more are to run at once, how many can already, and how many are left to run.
    wanted: int
    places: int
    members: int
    # The number of the sweep's open packs, of any kind.
    packs: int


class Waiting:
    """The members that wait for a pack. `context` is that of the sweep's own record."""

    def __init__(self, context: Context, sweep: Sweep, holders: SlotHolders) -> None:
        self._context, self._sweep, self._holders = context, sweep, holders

    def by_kind(self) -> dict[str, list[Record]]:
        """Return the members that a pack could start, with the least delayed first."""
        ready, kinds = filter(is_ready, self._holders.live), defaultdict(list)
        for member in sorted(ready, key=lambda each: each.state.attempt.delay):
            if not self.held_up_by(member):
                kinds[kind_of(member)].append(member)
        return dict(kinds)

    def held_up_by(self, member: Record) -> list[Handle]:
        """Return the running packs in which an earlier attempt may be alive until they end."""
        context = self.over(member)
        runs = ((each, context.view.run(each.handle, each.token)) for each in member.state.attempts)
        return [
            run.handle
            for attempt, run in runs
            if run and run.phase is Phase.RUNNING and run.handle != context.caller.own
            if attempt.end and alive_for(context, attempt) is None
        ]

    def left_out(self, kind: str) -> list[Record]:
        """Return the members of a kind beyond those that the open packs have free places for."""
        members = self.by_kind().get(kind, [])
        return members[self._free_places(self._usable(kind, members)) :]

    def demand(self, kind: str) -> Demand | None:
        sweep, members = self._sweep, self.by_kind().get(kind, [])
        usable = self._usable(kind, members)
        if not (left_out := members[self._free_places(usable) :]):
            return None
        places = sum(each.asked.size for each in usable)
        # The members that have no slot yet are taken to be like these, if all of these are alike.
        are_alike = all(kind_of(each) == kind for each in self._holders.live)
        later = sweep.count_coming(self._holders.slots) if are_alike else 0
        soon = len(left_out) + (later if self.has_more() else 0)
        wanted = max(len(left_out), min(sweep.terms.max_running - places, soon))
        first, packs = self.over(left_out[0]), len(self.open_packs())
        return Demand(first, wanted, places, len(members) + later, packs)

    def has_more(self) -> bool:
        """Tell whether some member waits for nothing but a slot."""
        return not self._sweep.record.state.hold and has_due_turn(self._sweep, self._holders.slots)

    def open_packs(self) -> list[SeenPack]:
        """Return the open packs, and those that another process is submitting."""
        context = self._context
        unanswered = (each for each in context.state.packs if not (each.handle or each.rebuff))
        sending = [(each.token, None) for each in unanswered if context.in_flight(each.intent)]
        if sending:
            context.retry("another process is submitting a pack")
        return [SeenPack.of(context, *each) for each in (*context.state.open_packs, *sending)]

    def over(self, member: Record) -> Context:
        context = self._context
        view = QueueView(packs_of(member, context.view.runs))
        return Context(context.host, member, view, context.caller)

    def _free_places(self, packs: Sequence[SeenPack]) -> int:
        busy = Counter(each.state.attempt.token for each in self._holders.live)
        return sum(max(each.asked.size - busy[each.token], 0) for each in packs)

    def _usable(self, kind: str, members: Sequence[Record]) -> list[SeenPack]:
        """Return the open packs that could start any of these members, now or once they run."""
        now = self._context.now()

        def has_time(pack: SeenPack) -> bool:
            run, lead = pack.run, pack.lead
            if not (run and lead) or now - lead.at < NEW_PACK:
                return True
            return any(is_in_time(each, run, lead, now) for each in members)

        return [each for each in self.open_packs() if each.asked.kind == kind and has_time(each)]
