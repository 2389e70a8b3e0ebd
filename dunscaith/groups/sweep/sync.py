"""Does a sweep's part of a pass: fills its slots, keeps its follow-up job, and ends it.

The cost grows with the slots, and not with the members.
"""

from collections.abc import Sequence
from functools import partial

from dunscaith.adapter import Handle, Phase
from dunscaith.engine.context import Context
from dunscaith.engine.queueing.follow_up import follow_dependencies, follow_jobs
from dunscaith.engine.reconcile import MOST_ROUNDS, Result, catching_errors, first_pass, reconcile
from dunscaith.groups.sweep.counterparts import has_due_turn
from dunscaith.groups.sweep.holders import SlotHolders
from dunscaith.groups.sweep.members import abandon_members
from dunscaith.groups.sweep.packs import Packs
from dunscaith.groups.sweep.ready import is_ready
from dunscaith.query.sweep import conclude, recorded_members
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.root import Root
from dunscaith.records.secrets import remove_spent
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import State


def queued_members(root: Root, record: Record) -> list[Record]:
    """Return the sweep's members that hold a slot and have been submitted, or wait for a pack."""
    sweep = Sweep(root, root.record(record.id))
    members = (sweep.member(turn.member) for turn in sweep.refresh().taken)
    return [each for each in members if each and (each.state.last_handle or each.job.is_packed)]


def sync_sweep(result: Result, earlier: Sequence[Result]) -> tuple[list[Result], bool]:
    """Sync a sweep after `result`, a pass over its own record. `earlier` may include members.

    Return the passes that were made over members, and whether nothing is left to do for the sweep.
    """
    latest, sync = {each.record.id: each for each in earlier}, None
    results: list[Result] = []
    for _ in range(MOST_ROUNDS):
        if (context := result.context) is None:
            break
        if not result.outrun:
            sync = _Sync(context, latest, results)
            with catching_errors(result):
                sync.run()
        if not result.outrun:
            break
        [again] = reconcile(context.host, [result.record], context.caller)
        result.context, result.error, result.outrun = again.context, again.error, again.outrun
    return results, sync is not None and sync.is_over


def _waits_only_for_held(members: Sequence[Record]) -> bool:
    """Tell whether a member has yet to be queued, while every queued member is held."""
    states = [each.state for each in members if not each.state.finished]
    queued = [each for each in states if each.last_handle]
    is_left_out = any(not (each.last_handle or each.hold) for each in states)
    return is_left_out and bool(queued) and all(each.hold for each in queued)


class _Sync:
    """One try at a sync. `latest` has each job's latest pass, and new passes go to `results`."""

    def __init__(self, context: Context, latest: dict[str, Result], results: list[Result]) -> None:
        self._context, self._latest, self._results = context, latest, results
        # The context's record must stay as old as its view of the queue, so a second copy is read.
        self._sweep = Sweep(context.host.root, context.host.root.record(context.job.id))
        self._holders = SlotHolders(self._sweep)
        # The members that have had a pass since they were seen to hold a slot.
        self._started: set[tuple[str, int]] = set()
        # The jobs that the follow-up job was last told to wait for.
        self._awaited: set[Handle] | None = None
        # A submit limit kept the follow-up job out then. A member may since have made room.
        self._was_at_submit_limit = False
        self._packs = (
            Packs(context, self._sweep, self._holders)
            if context.job.sweep and context.job.sweep.packed
            else None
        )
        # Why the packs need another pass.
        self._pack_reasons: list[str] = []
        self.is_over = False

    def run(self) -> None:
        context, sweep, holders = self._context, self._sweep, self._holders
        if context.record.is_waiting and not sweep.refresh().taken:
            if not context.view.error:
                follow_dependencies(context)
            return
        self._fill_slots()
        if self._packs:
            self._keep_packs(self._packs)
        is_done = not (sweep.count_coming(holders.slots) or holders.live or holders.record_error)
        if is_done and not sweep.record.state.finished:
            self._record_end()
            if self._packs:
                self._packs.review(())
        if context.state.finished and not holders.slots.taken:
            self._clean_up()
        else:
            # A pass that knew less may have updated the follow-up job after this pass did.
            while self._update_follow_up():
                holders.read()
        if holders.record_error:
            raise holders.record_error

    def _fill_slots(self) -> None:
        """Take back the slots of members that have finished, and give them to the next members."""
        context, sweep, holders = self._context, self._sweep, self._holders
        while True:
            holders.read()
            state = sweep.record.state
            if state.outcome is State.CANCELLED:
                self._add_results(reconcile(context.host, holders.cancel(), context.caller))
            # Under a limit on the count of jobs, the follow-up job is the second to be queued.
            if (
                self._awaited is None
                and holders.handles
                and not (self._packs or self._has_follow_up())
            ):
                self._update_follow_up()
            for member in filter(self._needs_pass, holders.keeping_slots):
                self._reconcile_member(member)
            if not holders.advance_slots(may_start=not context.view.error):
                return

    def _keep_packs(self, packs: Packs) -> None:
        """Close the packs that have ended, and submit those that are lacking."""
        context = self._context
        passed = [each.record for each in self._latest.values() if each.context]
        # The second fill is for the members that follow those which the first has ended.
        for step in (partial(packs.review, passed), packs.fill, packs.fill):
            if charged := step():
                self._add_results(reconcile(context.host, charged, context.caller))
                self._fill_slots()
        self._pack_reasons = [*context.retry_reasons]

    def _needs_pass(self, member: Record) -> bool:
        """Tell whether a member has had no pass since it was given its slot.

        A resubmitted member may have had a pass before that, which did not queue it.
        """
        is_new = member.is_waiting and (member.id, member.state.first_attempt) not in self._started
        return is_new or member.id not in self._latest

    def _reconcile_member(self, member: Record) -> None:
        host, caller = self._context.host, self._context.caller
        self._started.add((member.id, member.state.first_attempt))
        if member.state.version == 1 and not self._context.view.error:
            self._add_results([first_pass(host, member, caller)])
        else:
            self._add_results(reconcile(host, [member], caller))

    def _add_results(self, results: list[Result]) -> None:
        self._results += results
        self._latest |= {each.record.id: each for each in results}

    def _has_follow_up(self) -> bool:
        context = self._context
        runs = (
            context.view.with_token(each.token) for each in context.state.waiting_follow_ups[-1:]
        )
        return any(run and run.phase is Phase.PENDING for run in runs)

    def _update_follow_up(self) -> bool:
        """Have the follow-up job wait for the queued members. Return False if nothing changed."""
        context, sweep = self._context, self._sweep
        sweep.record.refresh()
        handles = (self._packs or self._holders).handles
        has_new_room = context.known_limit is None and self._was_at_submit_limit
        if context.view.error or (self._awaited == set(handles) and not has_new_room):
            return False
        members = self._holders.keeping_slots
        is_due = not (handles or sweep.record.state.hold) and has_due_turn(
            sweep, self._holders.slots
        )
        context.retry_reasons[:] = self._pack_reasons
        if self._packs:  # a held member is in no queue, and needs no pass
            members = [
                each for each in members if not (each.state.hold and not each.state.attempt.claim)
            ]
            is_due = is_due and len(members) == len(self._holders.keeping_slots)
        if handles and any(map(self._is_unsettled, members)):
            context.retry("a member needs another pass")
        if not handles and (members or is_due):
            context.retry("no member is in the queue")
        has_moved = any(each.events for each in self._latest.values())
        self._awaited = set(handles)
        if any(map(self._is_forgotten, members)) or (
            not self._packs and _waits_only_for_held(members)
        ):
            context.retry("waiting for the members in the queue would not start the next")
            follow_jobs(context, (), is_stale=True)
        else:
            follow_jobs(context, handles, bool(handles) and (has_moved or context.caller.leaving))
        self._was_at_submit_limit = context.known_limit is not None
        return True

    def _is_forgotten(self, member: Record) -> bool:
        """Tell whether the scheduler has forgotten a member's job.

        A follow-up job would then wait only for the other members.
        """
        result, handle = self._latest.get(member.id), member.state.last_handle
        if is_ready(member) and self._packs:
            return False
        if not (handle and result and (seen := result.context)) or seen.view.error:
            return False
        is_known = any(run.handle == handle for run in seen.view.runs)
        return not is_known and seen.view_is_current and seen.state.last_handle == handle

    def _is_unsettled(self, member: Record) -> bool:
        """Tell whether a member's job may have ended already, so that waiting for it is useless."""
        state, result = member.state, self._latest.get(member.id)
        is_between = not (state.finished or state.attempt.handle or self._packs)
        return bool(state.last_handle and (is_between or (result and result.needs_retry)))

    def _record_end(self) -> None:
        """Record the sweep's outcome, unless its record has changed since this pass read it."""
        sweep, slots, record = self._sweep, self._holders.slots, self._context.record
        if record.state.version != sweep.record.state.version:
            raise OutrunError
        members = recorded_members(sweep, slots)
        sweep.confirm_unopened(each.number for each in members if each.id is None)
        record.commit(conclude(sweep, members, slots))

    def _clean_up(self) -> None:
        """Cancel resubmitted members that got no slot, and remove the secrets and the marker."""
        context, sweep = self._context, self._sweep
        resubmitted = {sweep.member_id(turn.member) for turn in sweep.record.state.turns}
        waiting = read_jobs(
            sweep.root, (each for each in sweep.root.markers() if each in resubmitted)
        )[0]
        if context.state.outcome is State.CANCELLED:
            waiting += abandon_members(sweep)
        self._add_results(reconcile(context.host, waiting, context.caller))
        remove_spent(context.record, uploading=False)
        sweep.root.unmark(context.record)
        self.is_over = True
