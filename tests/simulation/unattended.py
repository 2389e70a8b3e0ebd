"""What must hold once the faults stop, in a history in which there is no cron and nobody looks."""

from tests.simulation import excuses
from tests.simulation.world import require

# Seconds in which the jobs must finish by themselves, and between the passes of an owner.
TIMEOUT, INTERVAL = 7200, 15
STALLS = (
    excuses.supervisor_killed,
    excuses.first_second,
    excuses.ended_unsupervised,
    excuses.outage_outlasts_supervisor,
)


def see_out(history):
    """Require that every job finishes or waits for a person, with one excuse at most."""
    history.world.run(TIMEOUT)
    left = [job.run for job in history.slurm.queue.values() if job.run.state == "RUNNING"]
    require(
        all(excuses.pack_deserted.grant(history, run) for run in left), "the nodes stay allocated"
    )
    if _is_stalled(history):
        require(left or _is_excused(history), "nobody carries the job on")
        for _ in range(excuses.RECONCILING // INTERVAL + 1):
            history.reconcile()
            history.world.run(INTERVAL)
        history.world.run(TIMEOUT)
        require(not _is_stalled(history), "a reconcile does not carry the job on")


def _is_excused(history):
    if excuses.submit_failed.grant(history, history.submits[0]):
        return True
    ended = sorted(filter(_has_ended, history.slurm.all), key=lambda job: job.run.ended_at)
    if history.slurm.rule != "one-job":  # only there does a follow-up job end itself to make room
        ended = [job for job in ended if not job.request.follow_up]
    if not history.slurm.rule:
        ended = [job for job in ended if not history.guarantees.wants_follow_up(job)]
    if not ended:
        return False
    # A twin that came late is turned away, and may leave before the job itself has gone.
    known = [job for job in ended if history.guarantees.is_recorded(job)]
    lasts = [job.run for job in (*known[-1:], ended[-1])]
    # A follow-up job that still holds the only place has left no room for one behind the next run.
    if ended[-1].request.follow_up:
        lasts += [job.run for job in ended[-2:-1] if job.run.ended_at > ended[-1].run.started_at]
    return any(each.grant(history, run) for run in lasts for each in STALLS)


def _has_ended(job):
    """Leave out a follow-up job that was cancelled before it had started."""
    return job.is_over and (job.run.script or not job.request.follow_up)


def _is_stalled(history):
    return not all(_waits_for_a_person(history, each) for each in history.open_jobs())


def _waits_for_a_person(history, job_id):
    """Return whether the job is held, or cannot go on before one that is."""
    ledgers, experiment = history.guarantees.ledgers, history.experiment
    if ledgers[job_id].held:
        return True
    if not experiment:
        return False
    job = experiment.jobs[job_id]
    is_full = any(each.hold and not each.is_over for each in history.slurm.queue.values())
    if is_full and history.slurm.rule == "one-job":
        return True
    others = [each for (sweep, _), each in experiment.members.items() if sweep == job_id]
    others += [need["job"] for need in job.get("after", ())]
    others += filter(None, [experiment.earlier(job_id)])
    others = [each for each in others if ledgers[each].open]
    return bool(others) and all(_waits_for_a_person(history, each) for each in others)
