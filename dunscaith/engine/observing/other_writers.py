"""Find a job that has been told to end, and may still be saving to this job's checkpoint."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

from dunscaith.adapter import Handle, Phase, Run
from dunscaith.engine.context import Context
from dunscaith.records.checkpoints import named_checkpoints, real_places
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.reports import read_reports
from dunscaith.records.sweep import Sweep

# A supervisor reads of a cancel within this time, and then gives its tasks KillWait.
NOTICE_LAG = timedelta(seconds=10)


def ending_writer(context: Context, runs: Iterable[Run]) -> Handle | None:
    """Find a run that the scheduler is ending, of another job or pack with this checkpoint."""
    places = {*real_places([context.job.checkpoint])}
    ending = {run.token.partition("-")[0]: run for run in runs if run.phase is Phase.ENDING}
    own = {context.job.id, *([context.job.member.sweep] if context.job.member else [])}
    for other in read_jobs(context.host.root, ending.keys() - own if places else ())[0]:
        is_follow_up = other.job.sweep and not other.job.sweep.packed
        if not is_follow_up and places.intersection(real_places(named_checkpoints(other))):
            return ending[other.id].handle
    return None


def time_packed_writer_saves(context: Context, runs: Iterable[Run]) -> timedelta:
    """Return how long a cancelled member with this checkpoint may yet save in its pack."""
    waits = [timedelta()]
    for member in _packed_with_checkpoint(context, runs):
        attempt = member.state.attempt
        if attempt.claim and attempt.end and not attempt.end.tasks_dead:
            report = read_reports(member, attempt.number).supervisor
            if not (report and report.tasks_dead):
                over = attempt.end.at + NOTICE_LAG + timedelta(seconds=member.job.kill_wait)
                waits.append(over - context.now())
    return max(waits)


def _packed_with_checkpoint(context: Context, runs: Iterable[Run]) -> Iterator[Record]:
    places, root = {*real_places([context.job.checkpoint])}, context.host.root
    running = {
        run.token.partition("-")[0] for run in runs if run.is_pack and run.phase is Phase.RUNNING
    }
    running -= {context.job.member.sweep} if context.job.member else set()
    for other in read_jobs(root, running if places else ())[0]:
        for index, checkpoint in enumerate(named_checkpoints(other)):
            if places.intersection(real_places([checkpoint])) and (
                member := Sweep(root, other).member(index)
            ):
                yield member
