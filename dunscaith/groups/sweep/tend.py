"""What a pass does for a sweep. Its cost grows with the slots, and not with the members."""

from collections.abc import Sequence

from dunscaith.adapter import Handle, Phase, Rebuff
from dunscaith.engine.context import Context
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.reconcile import MOST_ROUNDS, Result, first_pass, reconcile, take
from dunscaith.engine.waiting_follow_up import follow_others, keep_follow_up
from dunscaith.errors import RecordError
from dunscaith.groups.sweep.members import is_current, take_turn
from dunscaith.groups.sweep.slots import Use, next_slots
from dunscaith.query.sweep import recorded_members, verdict
from dunscaith.records.events import Cancelled, Turn
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.root import Root
from dunscaith.records.secrets import remove_spent
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.spec.words import State


def queued_members(root: Root, record: Record) -> list[Record]:
    """Those with a slot that the scheduler has had."""
    sweep = Sweep(root, root.record(record.id))
    members = (sweep.member(turn.member) for turn in sweep.refresh().taken)
    return [each for each in members if each and each.state.last_handle]


def tend(result: Result, earlier: Sequence[Result]) -> tuple[list[Result], bool]:
    """Follows a pass over the sweep's own record, and perhaps over some members.

    Returns the passes that it made over members, and whether nothing is left to do for the sweep.
    """
    tending = _Tending(earlier)
    for _ in range(MOST_ROUNDS):
        if result.context and not result.outrun:
            take(result, tending.run)
        if not (result.context and result.outrun):
            break
        [again] = reconcile(result.context.host, [result.record], result.context.caller)
        result.context, result.error, result.outrun = again.context, again.error, again.outrun
    return tending.results, tending.is_over


class _Tending:
    def __init__(self, earlier: Sequence[Result]) -> None:
        self.results: list[Result] = []
        self.is_over = False
        self._passed = {each.record.id: each for each in earlier}
        self._members: dict[Turn, Record] = {}
        self._damage: RecordError | None = None
        # What the follow-up job was last told to wait for.
        self._awaited: set[Handle] | None = None

    def run(self, context: Context) -> None:
        """The context's record stays as old as its view of the queue, so another is read."""
        root = context.host.root
        self._context, self._sweep = context, Sweep(root, root.record(context.job.id))
        self._awaited = None
        if context.record.is_waiting and not self._sweep.refresh().taken:
            if not context.view.error:
                follow_others(context)
            return
        slots = self._fill()
        state = self._sweep.record.state
        if not (state.finished or self._live(slots)) and slots.next == self._sweep.turn_count:
            self._end(slots)
        if context.state.finished and not slots.taken:
            self._clear()
        else:
            while self._follow(slots := self._read()):
                pass
        if self._damage:
            raise self._damage

    def _fill(self) -> Slots:
        """Take back the slots of members that have finished, and give them to the next."""
        sweep = self._sweep
        while True:
            slots = self._read()
            record, state = sweep.record, sweep.record.state
            if state.outcome is State.CANCELLED:
                self._cancel(slots)
            # Under a limit on the count of jobs, the follow-up has the second place.
            if self._awaited is None and self._handles(slots) and not self._has_follow_up():
                self._follow(slots)
            for member in self._in_sight(slots):
                if member.id not in self._passed:
                    self._pass(member)
            is_stopped = state.hold or record.is_waiting or sweep.root.pause_file()
            wanted = next_slots(
                sweep.terms,
                slots,
                {turn: self._use(turn) for turn in slots.taken},
                sweep.turn_count,
                sweep.turns,
                may_start=not (is_stopped or self._context.view.error or self._is_full(slots)),
                has_ended=state.finished,
            )
            if wanted == slots:
                return slots
            sweep.replace(wanted)

    def _read(self) -> Slots:
        slots = self._sweep.refresh()
        for turn in slots.taken:
            try:
                if turn not in self._members:
                    self._members[turn] = take_turn(self._sweep, turn)
                elif self._members[turn].has_news():
                    self._members[turn].refresh()
            except RecordError as error:  # it keeps its slot, since it may be running
                self._members.pop(turn, None)
                self._damage = error
        return slots

    def _use(self, turn: Turn) -> Use:
        member = self._members.get(turn)
        if member and not is_current(member, turn):
            return Use.OVER
        if member is None or not member.state.finished:
            return Use.LIVE
        if owes_delivery(member.job, member.state):
            return Use.DELIVERING
        return Use.FAILED if member.state.outcome in (State.FAILED, State.ESCALATED) else Use.OVER

    def _live(self, slots: Slots) -> list[Record]:
        live = (turn for turn in slots.taken if self._use(turn) is Use.LIVE)
        return [self._members[turn] for turn in live if turn in self._members]

    def _cancel(self, slots: Slots) -> None:
        cancelled = []
        for turn in (each for each in slots.taken if each in self._members):
            member = self._members[turn]
            while self._use(turn) is Use.LIVE:
                if member.append(Cancelled(reason="its sweep was cancelled")):
                    cancelled.append(member)
        self._note(reconcile(self._context.host, cancelled, self._context.caller))

    def _pass(self, member: Record) -> None:
        host, caller = self._context.host, self._context.caller
        if member.state.version == 1 and not self._context.view.error:
            self._note([first_pass(host, member, caller)])
        else:
            self._note(reconcile(host, [member], caller))

    def _note(self, results: list[Result]) -> None:
        self.results += results
        self._passed |= {each.record.id: each for each in results}
        for member in self._members.values():
            if member.id in {each.record.id for each in results}:
                member.refresh()

    def _is_full(self, slots: Slots) -> bool:
        """Whether the scheduler takes no more jobs for now. One that it refuses stops no other."""
        for state in (each.state for each in self._live(slots) if not each.state.last_handle):
            rebuff = state.submission and state.submission.rebuff
            if state.submission is None or (rebuff and rebuff.rebuff is not Rebuff.REFUSED):
                return True
        return False

    def _has_follow_up(self) -> bool:
        context = self._context
        runs = (context.view.bearer(each.token) for each in context.state.waiting_follow_ups[-1:])
        return any(run and run.phase is Phase.PENDING for run in runs)

    def _in_sight(self, slots: Slots) -> list[Record]:
        turns = (turn for turn in slots.taken if self._use(turn) in (Use.LIVE, Use.DELIVERING))
        return [self._members[turn] for turn in turns if turn in self._members]

    def _handles(self, slots: Slots) -> list[Handle]:
        return list(filter(None, (each.state.last_handle for each in self._in_sight(slots))))

    def _follow(self, slots: Slots) -> bool:
        """False if it has been told of these jobs already. Another pass may undo that at once."""
        context, handles = self._context, self._handles(slots)
        if context.view.error or self._awaited == set(handles):
            return False
        members = self._in_sight(slots)
        is_due = slots.next < self._sweep.turn_count and not self._sweep.record.state.hold
        context.unsettled = (
            any(map(self._is_unsettled, members)) if handles else bool(members or is_due)
        )
        has_moved = any(each.events for each in self._passed.values())
        self._awaited = set(handles)
        keep_follow_up(context, handles, is_stale=has_moved or context.caller.leaving)
        return True

    def _is_unsettled(self, member: Record) -> bool:
        """Its job in the queue may have ended, so that waiting for it would be no wait at all."""
        state, result = member.state, self._passed.get(member.id)
        is_between = not state.finished and state.attempt.handle is None
        return bool(state.last_handle and (is_between or (result and result.unsettled)))

    def _end(self, slots: Slots) -> None:
        if self._damage:
            return
        sweep, record = self._sweep, self._context.record
        if record.state.version != sweep.record.state.version:
            raise OutrunError
        members = recorded_members(sweep, slots)
        sweep.confirm_unopened(each.number for each in members if each.id is None)
        record.commit(verdict(members, sweep.terms, slots))

    def _clear(self) -> None:
        """A member that was resubmitted by itself may have waited for a slot until now."""
        context, sweep = self._context, self._sweep
        again = {sweep.member_id(turn.member) for turn in sweep.record.state.turns}
        waiting = read_jobs(sweep.root, (each for each in sweep.root.markers() if each in again))[0]
        self._note(reconcile(context.host, waiting, context.caller))
        remove_spent(context.record, uploading=False)
        sweep.root.unmark(context.record)
        self.is_over = True
