"""Keeps as many packs in the queue as a sweep's members need, and no others.

A packed member is never submitted. It waits until a pack claims it, and the record allows one
claim for each attempt, so a pack too many wastes a moment and runs nothing twice.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from dunscaith.adapter import PACK_STEP, Handle, Phase, Run
from dunscaith.engine.advance import commit
from dunscaith.engine.context import Context
from dunscaith.engine.observing.ending import conclude
from dunscaith.engine.observing.observe import no_capacity
from dunscaith.engine.queue_view import is_pending_or_running
from dunscaith.engine.reconcile import reconcile
from dunscaith.groups.sweep.holders import SlotHolders
from dunscaith.groups.sweep.pack_demand import SeenPack, Waiting
from dunscaith.groups.sweep.pack_ends import closing, has_ended
from dunscaith.groups.sweep.pack_sizes import submit_pack
from dunscaith.groups.sweep.ready import runs_in
from dunscaith.policy.evidence import Actor, Evidence
from dunscaith.records.events import PackClosed, Submitted
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import Cause, State

# The causes of a pack's end that the members which waited for it are given, and for how long.
CHARGED, CHARGE_TIMEOUT = (Cause.CANCELLED, Cause.LAUNCH_FAILED), timedelta(minutes=2)


class Packs:
    """One pass over a sweep's packs. `context` is that of the sweep's own record.

    `review` and `fill` return the members that they have given a cause, which need another pass.
    """

    def __init__(self, context: Context, sweep: Sweep, holders: SlotHolders) -> None:
        self._context, self._sweep, self._holders = context, sweep, holders
        self._waiting = Waiting(context, sweep, holders)

    @property
    def handles(self) -> list[Handle]:
        """The packs whose end may leave something to do: the open ones, and those with members."""
        handles = [handle for _, handle in self._sweep.record.state.open_packs]
        handles += filter(None, (each.state.attempt.handle for each in self._holders.keeping_slots))
        handles += (each for one in self._holders.live for each in self._waiting.held_up_by(one))
        return [*dict.fromkeys(handles)]

    def review(self, passed: Iterable[Record]) -> list[Record]:
        """Close the packs that have ended or are lost, and cancel those that are of no more use.

        `passed` are the members that this pass has advanced.
        """
        context, changed, passed = self._context, [], [*passed]
        if context.view.error or not context.view_is_current:
            return []
        for each in (each for each in context.state.packs if each.handle is None):
            if run := context.view.with_token(each.token):
                context.record.commit(Submitted(token=each.token, handle=run.handle, adopted=True))
        tokens = {each.token for each in context.state.packs}
        runs = [r for r in context.view.runs if r.token in tokens and is_pending_or_running(r)]
        queued = [(run.token, run.handle) for run in runs]
        for token, handle in dict.fromkeys((*context.state.open_packs, *queued)):
            pack = SeenPack.of(context, token, handle)
            if not pack.closed and (closed := self._reason_to_close(pack, handle, passed)):
                context.record.commit(closed)
        for run in runs:
            changed += self._review_queued(SeenPack.of(context, run.token, run.handle), run)
        return changed + self._charge()

    def fill(self) -> list[Record]:
        """Submit the packs that the waiting members lack."""
        context, changed = self._context, []
        if context.view.error or context.state.finished or context.host.root.pause_file():
            return []
        for kind in self._waiting.by_kind():
            while (demand := self._waiting.demand(kind)) and (sent := submit_pack(context, demand)):
                if sent.rebuff:
                    context.retry("the next pack is not queued yet")
                    if sent.is_refused and not demand.places:
                        changed += self._note_no_capacity(kind, sent.rebuff.message)
                    break
        return changed

    def _reason_to_close(
        self, pack: SeenPack, handle: Handle, passed: list[Record]
    ) -> PackClosed | None:
        context, run = self._context, pack.run
        if run is None or has_ended(run, pack.started):
            return closing(context, pack.token, handle, run)
        if context.state.outcome is State.CANCELLED:
            reason = "its sweep was cancelled"
        elif _has_lost_first_node(pack, run) or any(_has_lost_lead(m, pack) for m in passed):
            reason = "its first node was lost"
        elif run.phase is Phase.PENDING and not self._is_wanted(pack, run):
            reason = "no member is left for it"
        else:
            return None
        return PackClosed(token=pack.token, handle=handle, reason=reason)

    def _is_wanted(self, pack: SeenPack, run: Run) -> bool:
        """Tell whether a pending pack may yet get a member. An administrator's hold must stand."""
        state, waiting = self._context.state, self._waiting
        if state.finished or run.holder is Actor.ADMINISTRATOR:
            return not state.finished
        return pack.asked.kind in waiting.by_kind() or bool(
            self._holders.live and waiting.has_more()
        )

    def _review_queued(self, pack: SeenPack, run: Run) -> list[Record]:
        """Note an open pack that can never start, and cancel a closed one that would not leave."""
        context, kind = self._context, pack.asked.kind
        if not pack.closed:
            others = (each for each in self._waiting.open_packs() if each.asked.kind == kind)
            is_stuck = run.blocked and not any(each.started for each in others)
            return self._note_no_capacity(kind, run.reason) if is_stuck else []
        # With --no-kill, a pack runs on without its batch script.
        is_given_up = pack.lead is not None and pack.closed.by != pack.lead.by
        has_no_lead = is_given_up or _has_lost_first_node(pack, run)
        orphans = self._end_orphans(pack, run) if has_no_lead else []
        is_useless = (
            has_no_lead or run.phase is Phase.PENDING or context.state.outcome is State.CANCELLED
        )
        is_empty = not any(runs_in(member, run) for member in self._holders.live)
        if is_useless and is_empty and run.handle != context.caller.own:
            context.cancel(run.handle)
        return orphans

    def _end_orphans(self, pack: SeenPack, run: Run) -> list[Record]:
        """Make a pass over each member whose node has lost the pack's process, as a lead would."""
        context, members = self._context, [m for m in self._holders.live if runs_in(m, run)]
        if not (members and pack.lead and pack.asked.nodes > 1):
            return []
        working = context.scheduler.steps(run.handle).get(PACK_STEP, ())
        silent = frozenset(run.nodes) - {pack.lead.node, *working}
        reconcile(context.host, members, replace(context.caller, silent_nodes=silent))
        return members

    def _charge(self) -> list[Record]:
        """End the attempts that waited for a pack that was just cancelled, or failed to launch.

        Their own jobs would have met the same, and a new pack must not undo a cancel.
        """
        state, now, charged = self._context.state, self._context.now(), []
        for closed in state.closed_packs.values():
            ending = closed.ending
            if not (ending and ending.cause in CHARGED and now - closed.at < CHARGE_TIMEOUT):
                continue
            for member in self._waiting.left_out(state.pack(closed.token).kind):
                if member.state.attempt.opened_at < (closed.ended_at or closed.at):
                    charged.append(member)
                    with suppress(OutrunError):
                        context = self._waiting.over(member)
                        commit(context, conclude(context, ending, Evidence()))
        return charged

    def _note_no_capacity(self, kind: str, detail: str) -> list[Record]:
        noted = []
        for member in self._waiting.by_kind().get(kind, []):
            with suppress(OutrunError):
                if event := no_capacity(context := self._waiting.over(member), detail):
                    commit(context, event)
                    noted.append(member)
        return noted


def _has_lost_first_node(pack: SeenPack, run: Run) -> bool:
    """Tell whether the scheduler has taken that node out. Before a start, any may have been it."""
    if run.phase is not Phase.RUNNING or not run.nodes:
        return False
    return pack.lead.node not in run.nodes if pack.lead else len(run.nodes) < pack.asked.nodes


def _has_lost_lead(member: Record, pack: SeenPack) -> bool:
    """Tell whether another process has given up a pack's lead, as this member's supervisor."""
    if (lead := pack.lead) is None:
        return False
    here = (lead.token, lead.handle, lead.restarts, lead.node)
    return any(
        end.ending.cause is Cause.NODE_LOST and end.by != claim.by
        for claim, end in ((each.claim, each.end) for each in member.state.attempts)
        if claim
        and end
        and (claim.token, claim.handle, claim.restarts, claim.supervisor_node) == here
    )
