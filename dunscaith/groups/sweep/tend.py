"""What a pass does for a sweep. Its cost grows with the slots, and not with the members."""

from collections.abc import Sequence

from dunscaith.adapter import Handle, Phase
from dunscaith.engine.context import Context
from dunscaith.engine.queueing.waiting_follow_up import follow_others, keep_follow_up
from dunscaith.engine.reconcile import MOST_ROUNDS, Result, first_pass, reconcile, reporting
from dunscaith.groups.sweep.holders import Holders
from dunscaith.groups.sweep.members import abandon_members
from dunscaith.groups.sweep.slots import next_slots
from dunscaith.query.sweep import conclude, recorded_members
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.root import Root
from dunscaith.records.secrets import remove_spent
from dunscaith.records.sweep import Sweep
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
    passed, tending = {each.record.id: each for each in earlier}, None
    results: list[Result] = []
    for _ in range(MOST_ROUNDS):
        if (context := result.context) is None:
            break
        if not result.outrun:
            tending = _Tending(context, passed, results)
            with reporting(result):
                tending.run()
        if not result.outrun:
            break
        [again] = reconcile(context.host, [result.record], context.caller)
        result.context, result.error, result.outrun = again.context, again.error, again.outrun
    return results, tending is not None and tending.is_over


def _would_wait_in_vain(members: Sequence[Record]) -> bool:
    """Tell whether one has yet to be queued, while all that are in the queue are held."""
    states = [each.state for each in members if not each.state.finished]
    queued = [each for each in states if each.last_handle]
    is_left_out = any(not (each.last_handle or each.hold) for each in states)
    return is_left_out and bool(queued) and all(each.hold for each in queued)


class _Tending:
    """`passed` has each job's latest pass, and `results` is given those that are made here."""

    def __init__(self, context: Context, passed: dict[str, Result], results: list[Result]) -> None:
        self._context, self._passed, self._results = context, passed, results
        # The context's record must stay as old as its view of the queue, so another is read.
        self._sweep = Sweep(context.host.root, context.host.root.record(context.job.id))
        self._holders = Holders(self._sweep)
        # The members that have had a pass since they were seen to hold a slot.
        self._started: set[tuple[str, int]] = set()
        # What the follow-up job was last told to wait for.
        self._awaited: set[Handle] | None = None
        # The site then had no room for it, which a member may since have made.
        self._was_barred = False
        self.is_over = False

    def run(self) -> None:
        context, sweep, holders = self._context, self._sweep, self._holders
        if context.record.is_waiting and not sweep.refresh().taken:
            if not context.view.error:
                follow_others(context)
            return
        self._fill()
        is_done = holders.slots.next == sweep.turn_count and not (holders.live or holders.damage)
        if is_done and not sweep.record.state.finished:
            self._end()
        if context.state.finished and not holders.slots.taken:
            self._clear()
        else:
            # A pass that knew less may have told the follow-up after this one did.
            while self._follow():
                holders.read()
        if holders.damage:
            raise holders.damage

    def _fill(self) -> None:
        """Take back the slots of members that have finished, and give them to the next."""
        context, sweep, holders = self._context, self._sweep, self._holders
        while True:
            holders.read()
            state = sweep.record.state
            if state.outcome is State.CANCELLED:
                self._note(reconcile(context.host, holders.cancel(), context.caller))
            # Under a limit on the count of jobs, the follow-up has the second place.
            if self._awaited is None and holders.handles and not self._has_follow_up():
                self._follow()
            for member in filter(self._needs_pass, holders.in_sight):
                self._pass(member)
            is_stopped = state.hold or sweep.record.is_waiting or sweep.root.pause_file()
            wanted = next_slots(
                sweep.terms,
                holders.slots,
                {turn: holders.use(turn) for turn in holders.slots.taken},
                sweep.turn_count,
                sweep.turns,
                may_start=not (is_stopped or context.view.error or holders.are_turned_away),
                has_ended=state.finished or holders.are_stopped_by_administrator,
            )
            if wanted == holders.slots:
                return
            sweep.replace(wanted)

    def _needs_pass(self, member: Record) -> bool:
        """One that was resubmitted may have had its pass before it had its slot."""
        is_new = member.is_waiting and (member.id, member.state.first_attempt) not in self._started
        return is_new or member.id not in self._passed

    def _pass(self, member: Record) -> None:
        host, caller = self._context.host, self._context.caller
        self._started.add((member.id, member.state.first_attempt))
        if member.state.version == 1 and not self._context.view.error:
            self._note([first_pass(host, member, caller)])
        else:
            self._note(reconcile(host, [member], caller))

    def _note(self, results: list[Result]) -> None:
        self._results += results
        self._passed |= {each.record.id: each for each in results}

    def _has_follow_up(self) -> bool:
        context = self._context
        runs = (context.view.bearer(each.token) for each in context.state.waiting_follow_ups[-1:])
        return any(run and run.phase is Phase.PENDING for run in runs)

    def _follow(self) -> bool:
        """False if it has been told of these jobs already."""
        context, sweep, handles = self._context, self._sweep, self._holders.handles
        has_new_room = context.host.bars.get(context.job.id) is None and self._was_barred
        if context.view.error or (self._awaited == set(handles) and not has_new_room):
            return False
        members = self._holders.in_sight
        is_due = self._holders.slots.next < sweep.turn_count and not sweep.record.state.hold
        context.unsettled = (
            any(map(self._is_unsettled, members)) if handles else bool(members or is_due)
        )
        has_moved = any(each.events for each in self._passed.values())
        self._awaited = set(handles)
        if any(map(self._is_forgotten, members)) or _would_wait_in_vain(members):
            context.unsettled = True
            keep_follow_up(context, (), is_stale=True)
        else:
            keep_follow_up(
                context, handles, bool(handles) and (has_moved or context.caller.leaving)
            )
        self._was_barred = context.host.bars.get(context.job.id) is not None
        return True

    def _is_forgotten(self, member: Record) -> bool:
        """Tell whether the scheduler has forgotten its job, and so would wait only for the rest."""
        result, handle = self._passed.get(member.id), member.state.last_handle
        if not (handle and result and (seen := result.context)) or seen.view.error:
            return False
        is_known = any(run.handle == handle for run in seen.view.runs)
        return not is_known and seen.fresh and seen.state.last_handle == handle

    def _is_unsettled(self, member: Record) -> bool:
        """Its job in the queue may have ended, so that waiting for it would be no wait at all."""
        state, result = member.state, self._passed.get(member.id)
        is_between = not state.finished and state.attempt.handle is None
        return bool(state.last_handle and (is_between or (result and result.unsettled)))

    def _end(self) -> None:
        sweep, slots, record = self._sweep, self._holders.slots, self._context.record
        if record.state.version != sweep.record.state.version:
            raise OutrunError
        members = recorded_members(sweep, slots)
        sweep.confirm_unopened(each.number for each in members if each.id is None)
        record.commit(conclude(sweep, members, slots))

    def _clear(self) -> None:
        """Close the members that were resubmitted and got no slot, and remove what is spent."""
        context, sweep = self._context, self._sweep
        again = {sweep.member_id(turn.member) for turn in sweep.record.state.turns}
        waiting = read_jobs(sweep.root, (each for each in sweep.root.markers() if each in again))[0]
        if context.state.outcome is State.CANCELLED:
            waiting += abandon_members(sweep)
        self._note(reconcile(context.host, waiting, context.caller))
        remove_spent(context.record, uploading=False)
        sweep.root.unmark(context.record)
        self.is_over = True
