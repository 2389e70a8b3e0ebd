"""Keeps as many packs in the queue as a sweep's members need.

A packed member is never submitted. It waits until a pack claims it, and the record allows one
claim for each attempt, so a pack too many wastes a moment and runs nothing twice.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from dunscaith.adapter import PACK_STEP, Handle, Pack, Phase, Run
from dunscaith.engine.advance import commit
from dunscaith.engine.context import Context
from dunscaith.engine.observing.ending import conclude
from dunscaith.engine.observing.observe import no_capacity
from dunscaith.engine.observing.tasks_alive import alive_for
from dunscaith.engine.queue_view import QueueView, is_pending_or_running, packs_of
from dunscaith.engine.reconcile import reconcile
from dunscaith.groups.sweep.counterparts import has_due_turn
from dunscaith.groups.sweep.holders import SlotHolders
from dunscaith.groups.sweep.pack_ends import pack_ending
from dunscaith.groups.sweep.pack_sizes import Demand, submit_pack
from dunscaith.groups.sweep.ready import as_it_runs, is_in_time, is_ready, runs_in
from dunscaith.policy.evidence import Actor, Ending, Evidence
from dunscaith.records import events as e
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.state import Submission
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import Cause, State

# The causes of a pack's end that the members which waited for it are given, and for how long.
CHARGED, CHARGE_TIMEOUT = (Cause.CANCELLED, Cause.LAUNCH_FAILED), timedelta(minutes=2)
MOST_UNEXPLAINED = 3


class Packs:
    """One pass over a sweep's packs. `context` is that of the sweep's own record."""

    def __init__(self, context: Context, sweep: Sweep, holders: SlotHolders) -> None:
        self._context, self._sweep, self._holders = context, sweep, holders

    @property
    def handles(self) -> list[Handle]:
        """The packs whose end may leave something to do: the open ones, and those with members."""
        attempts = (each.state.attempt for each in self._holders.keeping_slots)
        busy = [each.handle for each in attempts if each.handle]
        busy += [each for member in self._holders.live for each in self._may_run_on(member)]
        return [*dict.fromkeys((*(each for _, each in self._sweep.record.state.open_packs), *busy))]

    def review(self, passed: Iterable[Record]) -> list[Record]:
        """Close the packs that have ended or are lost, and cancel those that are of no more use.

        `passed` are the members that this pass has advanced. Return the members that were given a
        cause, and so need another pass.
        """
        context, charged = self._context, []
        if context.view.error or not context.view_is_current:
            return []
        for each in (each for each in context.state.packs if each.handle is None):
            if run := context.view.with_token(each.token):
                context.record.commit(
                    e.Submitted(token=each.token, handle=run.handle, adopted=True)
                )
        tokens = {each.token for each in context.state.packs}
        runs = [run for run in context.view.runs if run.token in tokens]
        twins = [(run.token, run.handle) for run in runs if is_pending_or_running(run)]
        lost = {*_lost_supervisors(passed)}
        for token, handle in dict.fromkeys((*context.state.open_packs, *twins)):
            if (token, handle) not in context.state.closed_packs:
                charged += self._review(token, handle, lost)
        for run in filter(self._has_no_lead, runs):
            charged += self._end_orphans(run)
        for run in filter(self._is_left_over, runs):
            context.cancel(run.handle)
        return charged + self._charge()

    def fill(self) -> list[Record]:
        """Submit the packs that the ready members lack. Return the members as `review` does."""
        context, charged = self._context, []
        if context.view.error or context.state.finished or context.host.root.pause_file():
            return []
        for kind in self._ready():
            while (demand := self._demand(kind)) and (sent := submit_pack(context, demand)):
                if sent.rebuff:
                    context.retry("the next pack is not queued yet")
                    if sent.is_refused and not demand.places:
                        charged += self._note_no_capacity(kind, sent.rebuff.message)
                    break
        return charged

    # The packs that there are

    def _review(self, token: str, handle: Handle, lost: set[tuple[object, ...]]) -> list[Record]:
        context, run = self._context, self._context.view.run(handle, token)
        started, pack = context.state.started_packs.get((token, handle)), self._pack(token)
        if run is None or _has_ended(run, started):
            if (ending := pack_ending(context, token, handle, run)) is None:
                context.retry("the cause of a pack's end is not certain yet")
                return []
            self._close_ended(token, handle, ending, run)
            return []
        if context.state.outcome is State.CANCELLED:
            self._close(token, handle, "its sweep was cancelled")
        elif started and _is_running(run, started):
            if _lacks_node(run, started) or (token, handle, run.restarts, started.node) in lost:
                self._close(token, handle, f"{started.node}, its first node, was lost")
        elif run.phase is Phase.RUNNING and 0 < len(run.nodes) < pack.nodes:
            self._close(token, handle, "it has lost a node before it started")
        elif run.phase is Phase.PENDING and not self._is_wanted(pack, run):
            self._close(token, handle, "no member is left for it")
        elif run.blocked and not self._places(pack.kind, only_running=True):
            return self._note_no_capacity(pack.kind, run.reason)
        return []

    def _is_wanted(self, pack: Pack, run: Run) -> bool:
        """Tell whether a pending pack may yet get a member. An administrator's hold must stand."""
        state = self._context.state
        if state.finished or run.holder is Actor.ADMINISTRATOR:
            return not state.finished
        return pack.kind in self._ready() or bool(self._unopened and self._holders.live)

    def _is_left_over(self, run: Run) -> bool:
        """Tell whether a closed pack has no members, and will not leave the queue by itself."""
        context = self._context
        closed = context.state.closed_packs.get((run.token, run.handle))
        if closed is None or not is_pending_or_running(run) or run.handle == context.caller.own:
            return False
        if any(runs_in(member, run) for member in self._holders.live):
            return False
        is_cancelled = context.state.outcome is State.CANCELLED
        return run.phase is Phase.PENDING or is_cancelled or self._has_no_lead(run)

    def _has_no_lead(self, run: Run) -> bool:
        """Tell whether a closed pack runs on without its batch script, as --no-kill lets it."""
        state, key = self._context.state, (run.token, run.handle)
        closed, started = state.closed_packs.get(key), state.started_packs.get(key)
        if closed is None or run.phase is not Phase.RUNNING:
            return False
        if started and _is_running(run, started):
            return closed.by != started.by or _lacks_node(run, started)
        return 0 < len(run.nodes) < self._pack(run.token).nodes

    def _end_orphans(self, run: Run) -> list[Record]:
        """Make a pass over each member whose node has lost the pack's process, as a lead would."""
        context, members = self._context, [m for m in self._holders.live if runs_in(m, run)]
        if not members or self._pack(run.token).nodes == 1:
            return []
        silent = frozenset(run.nodes).difference(
            context.scheduler.steps(run.handle).get(PACK_STEP, ())
        )
        started = context.state.started_packs.get((run.token, run.handle))
        silent -= {started.node} if started else set()
        orphans = [
            m
            for m in members
            if (claim := m.state.attempt.claim) and claim.supervisor_node in silent
        ]
        reconcile(context.host, orphans, replace(context.caller, silent_nodes=silent))
        return orphans

    def _close(self, token: str, handle: Handle, reason: str) -> None:
        self._context.record.commit(e.PackClosed(token=token, handle=handle, reason=reason))

    def _close_ended(self, token: str, handle: Handle, ending: Ending, run: Run | None) -> None:
        """Record a pack's end. Packs that keep ending for no known reason have failed to launch."""
        state = self._context.state
        endings = [ending, *(each.ending for each in reversed(state.closed_packs.values()))]
        if [each and each.cause for each in endings[:MOST_UNEXPLAINED]] == [
            Cause.UNKNOWN
        ] * MOST_UNEXPLAINED:
            log = self._context.record.paths.pack(token).batch_log
            detail = f"{MOST_UNEXPLAINED} packs in a row ended, and nothing says why; see {log}"
            ending = Ending(cause=Cause.LAUNCH_FAILED, detail=detail)
        has_run = ending.cause is Cause.CANCELLED and (token, handle) in state.started_packs
        ended_at = run.end if run and has_run else None
        self._context.record.commit(
            e.PackClosed(
                token=token, handle=handle, reason=ending.detail, ending=ending, ended_at=ended_at
            )
        )

    def _charge(self) -> list[Record]:
        """End the attempts that waited for a pack that was just cancelled, or failed to launch.

        Their own jobs would have met the same, and a new pack must not undo a cancel.
        """
        charged, now = [], self._context.now()
        for closed in self._context.state.closed_packs.values():
            ending, kind = closed.ending, self._pack(closed.token).kind
            if not (ending and ending.cause in CHARGED and now - closed.at < CHARGE_TIMEOUT):
                continue
            members = self._ready().get(kind, [])
            for member in members[self._free(kind, members) :]:
                if member.state.attempt.opened_at < (closed.ended_at or closed.at):
                    with suppress(OutrunError):
                        commit(context := self._over(member), conclude(context, ending, Evidence()))
                    charged.append(member)
        return charged

    def _note_no_capacity(self, kind: str, detail: str) -> list[Record]:
        noted = []
        for member in self._ready().get(kind, []):
            with suppress(OutrunError):
                if event := no_capacity(context := self._over(member), detail):
                    commit(context, event)
                    noted.append(member)
        return noted

    # The packs that are lacking

    def _demand(self, kind: str) -> Demand | None:
        ready = self._ready()
        members = ready.get(kind, [])
        if (left_out := len(members) - self._free(kind, members)) < 1:
            return None
        places, coming = self._places(kind, members), 0
        # The members that have no slot yet are taken to be like these, if all of these are alike.
        if are_alike := all(as_it_runs(each).pack_kind == kind for each in self._holders.live):
            coming = self._unopened
        wanted = max(left_out, min(self._sweep.terms.max_running - places, left_out + coming))
        first = self._over(members[-left_out])
        later = self._sweep.count_coming(self._holders.slots) if are_alike else 0
        return Demand(first, wanted, places, len(members) + later, len(self._open()))

    def _ready(self) -> dict[str, list[Record]]:
        """Return the members that a pack could start, by kind, with the least delayed first."""
        ready = defaultdict(list)
        for member in filter(is_ready, self._holders.live):
            if not self._may_run_on(member):
                ready[as_it_runs(member).pack_kind].append(member)
        return {
            kind: sorted(members, key=lambda each: each.state.attempt.delay)
            for kind, members in ready.items()
        }

    def _may_run_on(self, member: Record) -> list[Handle]:
        """Return the running packs in which an earlier attempt may be alive until they end."""
        context = self._over(member)
        runs = ((each, context.view.run(each.handle, each.token)) for each in member.state.attempts)
        return [
            run.handle
            for attempt, run in runs
            if run and run.phase is Phase.RUNNING and run.handle != context.caller.own
            if attempt.end and alive_for(context, attempt) is None
        ]

    def _free(self, kind: str, members: Sequence[Record]) -> int:
        busy = Counter(each.state.attempt.token for each in self._holders.live)
        usable = self._usable(kind, members)
        return sum(max(self._pack(each.token).size - busy[each.token], 0) for each in usable)

    def _places(self, kind: str, members: Sequence[Record] = (), only_running: bool = False) -> int:
        started = {token for token, _ in self._context.state.started_packs}
        usable = (each for each in self._usable(kind, members))
        return sum(
            self._pack(s.token).size for s in usable if s.token in started or not only_running
        )

    def _usable(self, kind: str, members: Sequence[Record]) -> Iterator[Submission]:
        """Yield the open packs that could start any of these members, now or once they run."""
        context, now = self._context, self._context.now()
        for each in (each for each in self._open() if self._pack(each.token).kind == kind):
            run = context.view.run(each.handle, each.token)
            started = each.handle and context.state.started_packs.get((each.token, each.handle))
            if run and started and members and _is_running(run, started):
                if any(is_in_time(member, run, started, now) for member in members):
                    yield each
            else:
                yield each

    def _open(self) -> list[Submission]:
        """Return the submissions of the open packs, and those that another process is making."""
        context, still_open = self._context, self._context.state.open_packs
        sending = [
            each
            for each in context.state.packs
            if not (each.handle or each.rebuff) and context.in_flight(each.intent)
        ]
        if sending:
            context.retry("another process is submitting a pack")
        return [
            each for each in context.state.packs if (each.token, each.handle) in still_open
        ] + sending

    @property
    def _unopened(self) -> int:
        sweep, slots = self._sweep, self._holders.slots
        is_due = not sweep.record.state.hold and has_due_turn(sweep, slots)
        return sweep.count_coming(slots) if is_due else 0

    def _pack(self, token: str) -> Pack:
        pack = self._context.state.submissions[token].intent.pack
        assert pack is not None
        return pack

    def _over(self, member: Record) -> Context:
        context = self._context
        view = QueueView(packs_of(member, context.view.runs))
        return Context(context.host, member, view, context.caller)


def _has_ended(run: Run, started: e.PackStarted | None) -> bool:
    """Tell whether a pack is over, as opposed to waiting, running or being requeued."""
    is_requeued = started is not None and run.restarts > started.restarts
    is_ending = run.phase is Phase.ENDING and not is_requeued
    return is_ending or run.phase is Phase.ENDED or run.holder is Actor.SCHEDULER


def _is_running(run: Run, started: e.PackStarted) -> bool:
    return (run.phase, run.restarts) == (Phase.RUNNING, started.restarts)


def _lacks_node(run: Run, started: e.PackStarted) -> bool:
    return bool(run.nodes) and started.node not in run.nodes


def _lost_supervisors(members: Iterable[Record]) -> Iterator[tuple[object, ...]]:
    """Yield the run and the node of each supervisor that another process has given up."""
    for attempt in (each for member in members for each in member.state.attempts):
        claim, end = attempt.claim, attempt.end
        if claim and end and end.ending.cause is Cause.NODE_LOST and end.by != claim.by:
            yield claim.token, claim.handle, claim.restarts, claim.supervisor_node
