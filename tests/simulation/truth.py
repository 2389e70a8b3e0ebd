"""Which causes an attempt may be given, from what befell it and what the world let be known."""

import math

from tests.simulation.execution import CAUSES, HANGS
from tests.simulation.slurm import NOTICES, UID
from tests.simulation.terms import NODE_TIMEOUT

# Seconds. A signal that comes this soon after an exit 0 may have been its reason.
LATE_SIGNAL = 0.4
# Slurm gives its times in whole seconds.
SLURM_TICK = 1
# For a supervisor to put an ending beyond loss, and to write down that it has sent a warning.
CHANCE, BRIEF_CHANCE = 5, 1


class Truth:
    """`execution` is None if nothing was launched. `decider` is the process that names a cause."""

    def __init__(self, history, runs, execution, decider=None):
        self.history, self.runs, self.execution, self.decider = history, runs, execution, decider

    def causes(self):
        """All that are true. The command's own end excludes most, if it is first and known."""
        befell = self._befell()
        if (fate := self._known_fate()) == "success":
            return {fate}
        if fate in ("non-zero-exit", "out-of-memory") and self._came_first():
            return {fate} | (befell & {"cancelled", "node-lost"})
        return befell | (set() if fate or self._slurm_tells() else self._guesses())

    def _befell(self):
        truths = {truth for run in self.runs for truth in run.truths}
        for run in self.runs:
            truths |= {"requeued"} if run is not run.job.run else set()
            truths |= {"cancelled"} if run.state == f"CANCELLED by {UID}" else set()
            # The manual's limit: nothing in the batch log parts this run from the next.
            for later in run.job.runs[run.restarts + 1 :] if run.logged_at is None else ():
                if later.announced:
                    break
                truths |= set(later.truths) if later.logged_at is not None else set()
        if (execution := self.execution) is None:
            ended = any(run.ended_at is not None for run in self.runs)
            return truths | ({"launch-failed"} if ended or self.history.disk.sick.spans else set())
        if execution.met_at is not None and execution.fate != "success":
            truths.add(CAUSES[execution.fate])
            truths |= {"non-zero-exit"} if execution.fate == "out-of-memory" else set()
        truths |= {"success"} if execution.completed_at is not None else set()
        truths |= {"time-limit"} if execution.warned or execution.run.is_near_limit else set()
        truths |= self._of_silence()
        # The manual's limit: nothing says that Slurm's signal ended the worker.
        unnoticed = execution.run.state == "FAILED" or execution.run.script.cut_off
        if not self.history.slurm.cgroups and unnoticed:
            truths |= {"non-zero-exit"} if self.history.stopped_code else set()
        if not all(each.alive or each.died_at is not None for each in execution.programs.values()):
            truths.add("launch-failed")  # some process never started
        if execution.run.dead_nodes and "node-lost" in truths and self.history.terms.stalls:
            truths.add("non-zero-exit")  # the survivors stall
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
        """What is left when the world has withheld the evidence."""
        execution = self.execution
        is_unled = execution is not None and not execution.supervisor.alive
        if not (is_unled or any(run.ended_at is not None for run in self.runs)):
            return set()
        programs = execution.programs.values() if execution else ()
        silent = any(not self._was_read(each.reported_at) for each in programs)
        guesses = {"unknown", "node-lost"} if silent else {"unknown"}
        # With no word of the lost node, a survivor's broken connection is the first failure.
        return guesses | ({"non-zero-exit"} if any(each.text for each in programs) else set())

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
            if signalled_at <= at + LATE_SIGNAL or self._passes_for_stopped(at):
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

    def _passes_for_stopped(self, at):
        """The manual's limit, where Slurm has no cgroups or cannot be asked whether it has."""
        run, slurm, decider = self.execution.run, self.history.slurm, self.decider
        times = [each for each in (run.preempted_at, run.ended_at) if each is not None]
        unasked = decider is self.execution.supervisor and slurm.troubles.touch(
            at, self.history.world.time
        )
        forgotten = times and run not in (*decider.in_queue, *decider.in_accounts)
        # Slurm gives no time for taking a node out.
        close = any(int(each) <= at for each in times) or {*self.execution.nodes} - {*run.nodes}
        # Nor does its log, which may be all that the decider has seen of the end.
        close = close or any(decider.looked_at <= each <= at + SLURM_TICK for each in times)
        return (unasked or not slurm.cgroups) and (close or forgotten)

    def _had_chance(self, at):
        """Whether the supervisor heard of the end, and could tell the root or the scheduler."""
        run, history, window = self.execution.run, self.history, (at - NODE_TIMEOUT, at + CHANCE)
        supervisor = self.execution.supervisor
        deaf = any(each.touch(*window) for each in run.network.dropped.values())
        if deaf or run.dead_nodes or supervisor.troubles.touch(*window):
            return False
        if self.decider is supervisor or not history.disk.sick.touch(at, at + CHANCE):
            return self.decider is supervisor or self._was_read(at + CHANCE)
        ended = run.ended_at is not None and run.ended_at <= at + CHANCE
        shown = run in self.decider.in_queue or run in self.decider.in_accounts
        told = not (ended or history.slurm.troubles.touch(at, at + CHANCE))
        return told and shown and self._was_read(at + CHANCE) and "Owner" not in run.job.note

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
