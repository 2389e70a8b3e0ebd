"""The least that a follow-up job must ask for at this site."""

from hashlib import sha256

from dunscaith.adapter import DryRun, Scheduler, Size
from dunscaith.engine.queueing.request import first_request, trial_follow_up
from dunscaith.errors import SchedulerError
from dunscaith.records.job import ResolvedJob
from dunscaith.records.root import Root
from dunscaith.records.site import Finding, Topic, recall

# The size in a finding that the site takes none.
NO_SIZE = -1
WORDS = {
    Size.SMALL: "one CPU",
    Size.ONE_GPU: "the job's constraint and one of its GPUs",
    Size.ONE_NODE: "one node like the job's",
    Size.ALL_NODES: "all that the job asks for",
}


def least_size(root: Root, job: ResolvedJob, scheduler: Scheduler) -> Finding:
    """As it was last seen for a job of this shape, or else the first that the scheduler takes."""
    shapes = [
        (p.options, p.nodes, p.gpus_per_node, p.workers_per_node, p.memory) for p in job.parts
    ]
    about = sha256(repr((shapes, job.time_limit)).encode()).hexdigest()[:16]
    finding = Finding(topic=Topic.FOLLOW_UP, about=about)
    floor = recall(root, job.cluster, Topic.LEAST_FOLLOW_UP, partition(root, job, scheduler))
    if floor and floor.size in [*Size]:
        finding = finding.model_copy(update={"size": floor.size, "trouble": floor.trouble})
    known = recall(root, job.cluster, Topic.FOLLOW_UP, about)
    if known and finding.size <= known.size <= Size.ALL_NODES:
        return known
    return first_taken(root, job, scheduler, finding)


def first_taken(root: Root, job: ResolvedJob, scheduler: Scheduler, finding: Finding) -> Finding:
    """Return the least size, from the finding's own on, that passes the scheduler's test.

    A refusal can be for a trouble that passes, so it counts only if it is given again after a
    larger size has passed.
    """

    def test(size: Size) -> DryRun:
        try:
            return scheduler.dry_run(trial_follow_up(job, root.paths, size))
        except SchedulerError:
            return DryRun()  # sending it will tell

    sizes = [*Size][finding.size :]
    passed = next(((size, each) for size in sizes if not (each := test(size)).refusal), None)
    trouble = finding.trouble
    for size in sizes:
        forecast = passed[1] if passed and passed[0] == size else test(size)
        if not forecast.refusal:
            found = {"size": size, "whole_nodes": forecast.whole_nodes, "trouble": trouble}
            return finding.model_copy(update=found)
        trouble = trouble or forecast.refusal
    return finding.model_copy(update={"size": NO_SIZE, "trouble": trouble})


def partition(root: Root, job: ResolvedJob, scheduler: Scheduler) -> str:
    """What a probe's findings must be about, to hold for this job."""
    return scheduler.partition(first_request(job, root.paths))


def larger(finding: Finding, trouble: str) -> Finding | None:
    """The next to try, after one that was refused or could not start."""
    if finding.size in (NO_SIZE, Size.ALL_NODES):
        return None
    return finding.model_copy(
        update={"size": finding.size + 1, "trouble": finding.trouble or trouble}
    )
