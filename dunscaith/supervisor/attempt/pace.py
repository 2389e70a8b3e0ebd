"""Gives `policy.hangs` the ranks' pulses and the job's history."""

from dunscaith.policy import hangs
from dunscaith.policy.hangs import Hang, History, Pulse
from dunscaith.policy.training import Counts, Phase
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.words import Cause
from dunscaith.supervisor.attempt.heartbeat import Heartbeat


class Pace:
    def __init__(self, record: Record, claim: Claimed, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._claim, job = heartbeat, claim, record.job
        retries = job.policy.retries(Cause.NON_ZERO_EXIT)
        self._judges = retries and not (job.resilience.stall_after or job.debug)
        self._most_ranks = 2

    def hang(self, earlier: list[Counts], hung: list[Hang]) -> Hang | None:
        """Return the hang that ends the attempt, if any, given those before it."""
        counts, pulses = self._heartbeat.counts, self._pulses()
        if not (self._judges and pulses and (now := counts.latest)):
            return None
        if any(pulse.quiet < hangs.SHORTEST_STEP for _, pulse in pulses):
            return None
        same = [each.longest for run in earlier for each in run.trainings if each.name == now.name]
        history = History(
            step=now.last,
            longest={p: max(s) for p in Phase if (s := [each[p] for each in same if p in each])},
            start_up=((counts.first_step_at or now.active_at) - self._claim.at).total_seconds(),
            unsaved=(now.last - now.safe) * (now.seconds_per_step or 0),
            hangs_here=sum(each.step == now.last for each in hung),
        )
        return hangs.find_hang(pulses, history)

    def is_quiet(self) -> bool:
        """Tell whether a hang may soon be found."""
        quiet = (pulse.still > hangs.SHORTEST_STEP / 4 for _, pulse in self._pulses())
        return self._judges and next(quiet, False) and all(quiet)

    def culprit(self) -> Hang | None:
        """Describe a stall that `stallAfter` has found, if some rank stands out."""
        pulses, now = self._pulses(), self._heartbeat.counts.latest
        hang = hangs.describe_hang(pulses, now.last) if pulses and now else None
        return hang if hang and hang.ranks else None

    def note_slow_rank(self) -> None:
        """Put the slow rank into the counts, where it stays once ranks begin to exit."""
        counts, pulses = self._heartbeat.counts, self._pulses()
        self._most_ranks = max(self._most_ranks, len(pulses))
        if len(pulses) == self._most_ranks and (now := counts.latest):
            slow = hangs.find_slow(pulses, now.seconds_per_step or 0)
            self._heartbeat.counts = counts.model_copy(update={"slow": slow})

    def _pulses(self) -> list[tuple[str, Pulse]]:
        shims = self._heartbeat.shims.values()
        return [(shim.node, pulse) for shim in shims for pulse in shim.pulses]
