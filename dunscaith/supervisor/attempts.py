"""The supervisor's main loop: claim an attempt, run it, report, decide, and go round again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from dunscaith.adapter import Allocation, Phase
from dunscaith.engine.backoff import LONGEST_INTERVAL, tries
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.delivery.upload import is_uploading
from dunscaith.engine.host import Host
from dunscaith.engine.observing.notes import note_ending
from dunscaith.engine.observing.takeover import restarter
from dunscaith.engine.queueing.requeue import prepare_requeue
from dunscaith.engine.reconcile import Result, apply, reconcile
from dunscaith.engine.repeat_passes import until_done
from dunscaith.engine.submit_limit import reason_to_requeue
from dunscaith.errors import DunscaithError, NewerFormatError, SchedulerError
from dunscaith.policy.custody import must_stay
from dunscaith.policy.evidence import Note, SupervisorReport
from dunscaith.records.events import Claimed, TurnedAway
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.reports import write_report
from dunscaith.spec.words import Action, State
from dunscaith.supervisor.claim import NotYet, RollCall, try_claim

# The longest that an allocation stands idle for an outage, or for an earlier run to end.
IDLE_TIMEOUT = timedelta(minutes=10)
# Tries, half a second apart, for the accounts to explain an ending before it is left to others.
UNCLEAR_TRIES = 4
# Seconds for a notifier while the next attempt may be waiting for this job to end.
BRIEF_NOTIFY_TIMEOUT = 2


class Waiter:
    """Sleeps between tries, ever longer, until IDLE_TIMEOUT has been spent in all."""

    def __init__(
        self, host: Host, say: Callable[[str], None], pause: Callable[[float], None]
    ) -> None:
        self._host, self._say, self._pause = host, say, pause
        self.spent = 0.0

    def wait(self, why: NotYet) -> bool:
        """Sleep before the next try. Return False, without sleeping, if it is time to give up."""
        if self.spent >= IDLE_TIMEOUT.total_seconds():
            return False
        if why.reason and why.seconds != 0:
            self._say(f"waiting: {why.reason}")
        seconds = max(self.spent / 2, 1) if why.seconds is None else why.seconds
        began = self._host.monotonic()
        self._pause(min(seconds, LONGEST_INTERVAL))
        # A lease or a back-off ends by itself, however long it is.
        self.spent += self._host.monotonic() - began if why.seconds is None else 0.1
        return True


class Attempts:
    """The attempts of one Slurm job: the first, and each restart.

    `run_attempt` returns when the attempt is over, and `say` writes to the batch log. `pause`
    sleeps, and wakes when the scheduler begins to end the job.
    """

    def __init__(
        self,
        host: Host,
        record: Record,
        allocation: Allocation,
        token: str,
        run_attempt: Callable[[Claimed, bool], SupervisorReport],
        say: Callable[[str], None],
        pause: Callable[[float], None],
        roll_call: RollCall,
    ) -> None:
        self.host, self.record, self.allocation, self.token = host, record, allocation, token
        self.run_attempt, self.say, self.roll_call = run_attempt, say, roll_call
        self._new_waiter = partial(Waiter, host, say, pause)
        self.caller = Caller(own=allocation.handle, on_compute=True, notify_timeout=0)
        # The note of an end that could not be reported.
        self._note: Note | None = None
        self._last: Claimed | None = None
        self._is_prepared = True

    def run(self) -> bool:
        """Run attempts while they restart here. Return whether the job succeeded."""
        while entry := self._claim():
            claim, needs_retry = entry
            self._last = claim
            self.say(f"attempt {claim.attempt} starts on {', '.join(claim.nodes)}")
            self._conclude(claim, self.run_attempt(claim, needs_retry))
            if self.is_replaced:
                return False
            if not self._restarts_here():
                break
        self._conclude_unstarted()
        self._leave()
        noted = self._note is not None and self._note.succeeded
        return noted or self.record.state.outcome is State.SUCCEEDED

    @property
    def is_replaced(self) -> bool:
        """Whether a successor has taken this allocation over."""
        decider = restarter(self.record.state, self._last.attempt) if self._last else None
        return decider not in (None, self.record.author)

    def catch_up(self) -> None:
        """Make passes, in a thread beside the tasks, until nothing is left to retry."""
        caller = Caller(own=self.allocation.handle, on_compute=True)
        own = [self.host.root.record(self.record.id)]

        def make_pass() -> Result:
            [result] = reconcile(self.host, own, caller)
            if not (self._is_prepared or result.error):
                apply(result, self._prepare)
            return result

        until_done(self.host, make_pass, IDLE_TIMEOUT)

    def _prepare(self, context: Context) -> None:
        self._is_prepared = prepare_requeue(context)
        if not self._is_prepared:
            context.retry("the job could not be made requeueable")

    def _claim(self) -> tuple[Claimed, bool] | None:
        """Wait until this run can claim an attempt, or return None if it must not start.

        Return the claim, and whether the pass before it needs a retry.
        """
        # An outage must not use up the time that an earlier run needs to end after it.
        for_outage, for_run = self._new_waiter(), self._new_waiter()
        while True:
            result, answer = self._pass(self.caller), NotYet("the record is changing", 0)
            waiter = for_run
            try:
                if result.error and not (result.context and result.context.caught_up):
                    raise result.error
                if result.context and not result.outrun:
                    match try_claim(result.context, self.allocation, self.token, self.roll_call):
                        case Claimed() as claim:
                            if self.record.state.attempt.via is not Action.RESTART:
                                self._prepare(result.context)
                            return claim, result.needs_retry
                        case TurnedAway() as refusal:
                            self.say(f"not starting: {refusal.reason}")
                            return None
                        case NotYet() as answer:
                            pass
            except OutrunError:
                continue
            except NewerFormatError as error:
                self.say(f"not starting: {error}")
                return None
            except (DunscaithError, OSError) as error:
                answer, waiter = NotYet(str(error)), for_outage
            if not waiter.wait(answer):
                self.say(f"giving up: {answer.reason}")
                return None

    def _conclude(self, claim: Claimed, report: SupervisorReport) -> None:
        """Write the attempt's end report, and make passes until its end is recorded."""
        waiter, unclear = self._new_waiter(), 0
        witness = replace(self.caller, witnessed=claim.attempt)
        if not self._report(claim, report, waiter):
            return
        while True:
            result = self._pass(witness)
            if end := self.record.state.attempts[claim.attempt - 1].end:
                cause = end.ending.cause or "success"
                self.say(f"attempt {claim.attempt} ended: {cause}: {end.ending.detail}")
                return
            if isinstance(result.error, SchedulerError):
                # Never time out on the scheduler: it could not release the nodes meanwhile anyway.
                waiter.spent = min(waiter.spent, LONGEST_INTERVAL)
            elif not result.error and (unclear := unclear + 1) == UNCLEAR_TRIES:
                return
            if not waiter.wait(NotYet(str(result.error)) if result.error else NotYet("", 0.5)):
                return

    def _conclude_unstarted(self) -> None:
        """Requeue a run that the scheduler is ending before its claim, if nobody else can."""
        attempt = self.record.state.attempt if self.record.state.attempts else None
        here = (self.token, self.allocation.handle, self.allocation.restarts)
        if (
            not attempt
            or attempt.claim
            or (attempt.token, attempt.handle, attempt.restarts) != here
        ):
            return
        for _ in tries(self.host):
            context = (result := self._pass(self.caller)).context
            if context and context.run and context.run.phase is Phase.ENDING:
                with suppress(DunscaithError, OSError):
                    if reason_to_requeue(context):
                        result = self._pass(replace(self.caller, witnessed=attempt.number))
            if not result.failed_transiently:
                return

    def _report(self, claim: Claimed, report: SupervisorReport, waiter: Waiter) -> bool:
        """Write the end report, waiting through an outage of the root. Return False on giving up.

        The scheduler may end this process first, so the ending is also stored with the scheduler
        (`engine.observing.notes`).
        """
        while True:
            try:
                write_report(self.record, claim.attempt, report)
            except OSError as error:
                self._note = self._note or note_ending(self.host, self.record, claim, report)
                if not waiter.wait(NotYet(f"the end report cannot be written: {error.strerror}")):
                    return False
            else:
                self._note = None
                return True

    def _restarts_here(self) -> bool:
        state = self.record.state
        ours = state.attempt.token == self.token and state.attempt.claim is None
        return ours and not state.finished and state.attempt.via is Action.RESTART

    def _leave(self) -> None:
        """Stay until the next attempt or a follow-up job is queued, and any upload is done."""
        waiter = self._new_waiter()
        while True:
            pending = self.record.state.state is State.PENDING
            timeout = BRIEF_NOTIFY_TIMEOUT if pending else Caller.notify_timeout
            result = self._pass(replace(self.caller, leaving=True, notify_timeout=timeout))
            reason = str(result.error) if result.error else "the next attempt is not queued yet"
            try:
                uploading, stays = self._is_uploading(result), self._must_stay()
            except OSError:
                uploading, stays = False, True
            if self.record.job.member and self._is_ending(result):
                stays = False  # the time that is left goes to its sweep's follow-up job
            if uploading:
                self.host.sleep(LONGEST_INTERVAL / 6)
            elif not (stays and waiter.wait(NotYet(reason))):
                break
        self._forbid_requeue()

    def _forbid_requeue(self) -> None:
        """Keep the scheduler from running this job again, if it has no attempt left to run.

        Slurm 24.05 and later requeue a job that exits during a preemption's grace.
        """
        job, state = self.record.job, self.record.state
        limit = self.host.submit_limits.get(job.id)
        # With no follow-up job, only a requeue would start what waits if this node were lost now.
        is_needed = (job.same_job or limit) and self._is_awaited()
        is_spent = state.finished or state.attempt.token != self.token
        if (job.requeueable or limit) and is_spent and not is_needed:
            with suppress(DunscaithError, OSError):
                self.host.scheduler(self.record).forbid_requeue(self.allocation.handle)

    def _is_awaited(self) -> bool:
        """Tell whether another job waits for this one. Assume so if the root cannot be read."""
        with suppress(OSError):
            return bool(self.record.job.member or self.host.root.dependents(self.record.id))
        return True

    def _is_ending(self, result: Result) -> bool:
        """Tell whether the scheduler is ending this process's own job."""
        runs = result.context.view.runs if result.context else []
        own = (run for run in runs if run.handle == self.allocation.handle)
        return bool(self.host.made_room_for) or any(run.phase is Phase.ENDING for run in own)

    def _is_uploading(self, result: Result) -> bool:
        """Tell whether another thread of this process is uploading an earlier attempt's outputs."""
        last = self.record.state.upload.last
        mine = last is not None and last.by == self.record.author
        return mine and result.context is not None and is_uploading(result.context)

    def _must_stay(self) -> bool:
        """Tell whether nobody else would be left to queue the next attempt."""
        state = self.record.state
        if state.finished or state.attempt.handle or self.host.root.pause_file():
            return False
        job, is_refused = self.record.job, bool(state.submission and state.submission.is_refused)
        site = job.site(self.host.submit_limits.get(job.id))
        is_alone = must_stay(site, is_refused=is_refused, is_followed=state.is_followed)
        return is_alone and not self.host.root.has_watcher(job.cluster)

    def _pass(self, caller: Caller) -> Result:
        return reconcile(self.host, [self.record], caller)[0]
