"""Which causes an attempt may be given, from what befell it and what the world let be known."""

import math

from tests.simulation import excuses
from tests.simulation.execution import CAUSES, HANGS
from tests.simulation.slurm import NOTICES, UID
from tests.simulation.terms import NODE_TIMEOUT

# Slurm gives its times in whole seconds.
SLURM_TICK = 1
# For a supervisor to put an ending beyond loss, and to write down that it has sent a warning.
CHANCE, BRIEF_CHANCE = 5, 1
# Those for which a success passes for a stop, and those for which any end is lost.
STOPS = (
    excuses.signal_just_after_exit,
    excuses.same_second_as_the_end,
    excuses.forgotten_without_cgroups,
)
LOSSES = (excuses.end_unheard, excuses.note_not_kept)
EXCUSES = (*STOPS, *LOSSES, excuses.survivor_blamed, excuses.runs_not_parted)


class Truth:
    """`execution` is None if nothing was launched. `decider` is the process that names a cause.

    Only the `allowed` excuses add causes that are not true.
    """

    def __init__(self, history, runs, execution, decider, allowed):
        self.history, self.runs, self.execution, self.decider = history, runs, execution, decider
        self.allowed = allowed

    def causes(self):
        """All that are true. The command's own end excludes most, if it is first and known."""
        befell = self._befell()
        if (fate := self._known_fate()) == "success":
            return {fate}
        if fate in ("non-zero-exit", "out-of-memory") and self._came_first():
            return {fate} | (befell & {"cancelled", "node-lost"})
        return befell | (self._guesses() if self.is_withheld else set())

    @property
    def is_withheld(self):
        """Whether the attempt is over, and the world has let nobody learn why."""
        is_unled = self.execution is not None and not self.execution.supervisor.alive
        is_over = is_unled or any(run.ended_at is not None for run in self.runs)
        return is_over and not (self._known_fate() or self._slurm_tells())

    def _is_excused(self, among, *subject):
        return any(each in self.allowed and each.fits(self.history, *subject) for each in among)

    def _befell(self):
        truths = {truth for run in self.runs for truth in run.truths}
        for run in self.runs:
            truths |= {"requeued"} if run != run.job.run else set()
            truths |= {"cancelled"} if run.state == f"CANCELLED by {UID}" else set()
            for later in run.job.runs[run.restarts + 1 :] if run.logged_at is None else ():
                if later.announced:
                    break
                if later.logged_at is not None:
                    is_excused = self._is_excused([excuses.runs_not_parted], later)
                    truths |= set(later.truths) if is_excused else set()
        if (execution := self.execution) is None:
            ended = any(run.ended_at is not None for run in self.runs)
            # Slurm does not watch a successor, so one that is killed is a node that fell silent.
            is_silent = any(run.leader in run.successors and run.leader.killed for run in self.runs)
            truths |= {"node-lost"} if is_silent else set()
            return truths | ({"launch-failed"} if ended or self.history.disk.sick.spans else set())
        if execution.met_at is not None and execution.fate != "success":
            truths.add(CAUSES[execution.fate])
            truths |= {"non-zero-exit"} if execution.fate == "out-of-memory" else set()
        truths |= {"success"} if execution.completed_at is not None else set()
        truths |= {"time-limit"} if execution.warned or execution.run.is_near_limit else set()
        truths |= self._of_silence()
        truths |= {"non-zero-exit"} if self._is_excused([excuses.survivor_blamed], self) else set()
        if not all(each.alive or each.died_at is not None for each in execution.programs.values()):
            truths.add("launch-failed")  # some process never started
        return truths

    def _of_silence(self):
        """Without a lease, dropped datagrams end nothing unless something else is wrong too."""
        execution, terms, now = self.execution, self.history.terms, self.history.world.time
        spans = (span for each in execution.run.network.dropped.values() for span in each.spans)
        if not any(
            end - start > NODE_TIMEOUT / 2 and end > execution.launched_at for start, end in spans
        ):
            return set()
        failed = execution.met_at is not None and execution.fate != "success"
        troubled = failed or execution.signalled_at is not None or execution.run.truths
        unheard = execution.started_at is None or now < execution.started_at
        lost = {"node-lost"} if terms.leased or troubled or unheard else set()
        return lost | ({"non-zero-exit"} if terms.stalls else set())

    def _guesses(self):
        """Return the causes that the manual defines by evidence that is missing."""
        programs = self.execution.programs.values() if self.execution else ()
        silent = any(not self._was_read(each.reported_at) for each in programs)
        return {"unknown", "node-lost"} if silent else {"unknown"}

    def _slurm_tells(self):
        """Of several runs that were never claimed, it may have forgotten the one that counts."""
        if self.decider is None or len(self.runs) != 1:
            return False
        [run], decider = self.runs, self.decider
        telling = run.state in NOTICES or run.state.startswith("CANCELLED")
        shown = run in decider.in_queue or run in decider.in_accounts
        return telling and self._was_read(run.ended_at) and (shown or self._was_read(run.logged_at))

    def _known_fate(self):
        """The cause that only the allocation could see, if the world let it come through."""
        execution = self.execution
        if execution is None or self.decider is None:
            return None
        programs = execution.programs
        signalled_at = math.inf if execution.signalled_at is None else execution.signalled_at
        if (at := execution.completed_at) is not None:
            if signalled_at <= at or self._is_excused(STOPS, self):
                return None
            filed = all(self._was_read(each.reported_at) for each in programs.values())
            return "success" if filed or self._had_chance(at) else None
        if (at := execution.met_at) is not None and execution.fate not in ("success", *HANGS):
            if signalled_at <= at:
                return None
            filed = execution.fate == "crash" and self._was_read(
                programs[execution.culprit].reported_at
            )
            return CAUSES[execution.fate] if filed or self._had_chance(at) else None
        if execution.warned and self._was_read((at := execution.signalled_at) + BRIEF_CHANCE):
            upsets = (execution.supervisor.troubles, self.history.disk.sick)
            return (
                None if any(each.touch(at, at + BRIEF_CHANCE) for each in upsets) else "time-limit"
            )
        return None

    def _had_chance(self, at):
        """Whether the supervisor heard of the end, and could tell the root or the scheduler."""
        has_come = self.decider is self.execution.supervisor or self._was_read(at + CHANCE)
        return has_come and not self._is_excused(LOSSES, self, at)

    def _came_first(self):
        execution = self.execution
        others = [*execution.run.truths.values(), execution.signalled_at]
        first = all(at is None or at > execution.met_at + SLURM_TICK for at in others)
        run = execution.run
        near = run.deadline and execution.met_at > run.deadline - run.grace - 2
        return first and not near and not self._of_silence()

    def _was_read(self, at):
        """Whether something that was there from this time on came before the decider looked."""
        return at is not None and self.decider is not None and at < self.decider.looked_at
