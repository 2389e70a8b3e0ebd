"""Find the smallest follow-up job that the site lets start, and submit it.

One CPU is enough for the work, but a site may demand a GPU, a constraint or whole nodes.
"""

from contextlib import suppress
from hashlib import sha256

from dunscaith.adapter import DryRun, Scheduler, Size
from dunscaith.engine.context import Context
from dunscaith.engine.queueing.submission import new_token, send
from dunscaith.engine.request import first_request, trial_follow_up
from dunscaith.errors import SchedulerError
from dunscaith.records.events import Intended
from dunscaith.records.job import ResolvedJob
from dunscaith.records.root import Root
from dunscaith.records.site import Finding, Topic, recall, remember
from dunscaith.records.state import Submission

# In a finding, this says that the site refuses every size.
NO_SIZE = -1
SIZE_NAMES = {
    Size.SMALL: "one CPU",
    Size.ONE_GPU: "the job's constraint and one of its GPUs",
    Size.ONE_NODE: "one node like the job's",
    Size.ALL_NODES: "all that the job asks for",
}
# A size that passes the dry run is submitted this many times before a larger one is tried.
MOST_REFUSALS = 3


def submit_smallest(context: Context, terms: Intended) -> Submission:
    """Submit a follow-up job, asking for more while the scheduler refuses it.

    Return the last submission.
    """
    root, job, scheduler = context.host.root, context.job, context.scheduler
    finding, refusals = least_size(root, job, scheduler), 0
    while True:
        intent = terms.model_copy(update={"token": new_token(context), "follow_up": True})
        send(context, intent, Size(max(finding.size, Size.SMALL)))
        sent = context.state.submissions[intent.token]
        if sent.handle and finding.size == NO_SIZE:  # the dry run failed only for a lack of nodes
            finding = finding.model_copy(update={"size": Size.SMALL, "trouble": ""})
        if not (reason := _why_too_small(scheduler, sent)):
            break
        if sent.rebuff and finding.size != NO_SIZE and (refusals := refusals + 1) < MOST_REFUSALS:
            finding = _first_accepted(root, job, scheduler, finding)
            continue
        if not (bigger := larger(finding, reason)):
            break
        if sent.handle:
            with suppress(SchedulerError):  # a later pass finds it replaced
                scheduler.cancel(sent.handle)
        finding, refusals = bigger, 0
    if sent.handle:
        remember(root, job.cluster, finding)
    return sent


def least_size(root: Root, job: ResolvedJob, scheduler: Scheduler) -> Finding:
    """Find the size that last worked for a job of this shape, or else the least by dry runs.

    The `Finding` also says why it cannot be smaller. Its size is NO_SIZE if all are refused.
    """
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
    return _first_accepted(root, job, scheduler, finding)


def partition(root: Root, job: ResolvedJob, scheduler: Scheduler) -> str:
    """Return the job's partition, under which `doctor --probe` stores what it finds."""
    return scheduler.partition(first_request(job, root.paths))


def larger(finding: Finding, reason: str) -> Finding | None:
    """Return the size to try after one that failed for this reason, if there is a larger one."""
    if finding.size in (NO_SIZE, Size.ALL_NODES):
        return None
    return finding.model_copy(
        update={"size": finding.size + 1, "trouble": finding.trouble or reason}
    )


def _first_accepted(root: Root, job: ResolvedJob, scheduler: Scheduler, start: Finding) -> Finding:
    """Return the smallest size, from that of `start` up, that passes a dry run.

    A refusal can be a transient error, so it counts only if it is repeated after a larger size has
    passed.
    """

    def dry_run(size: Size) -> DryRun:
        try:
            return scheduler.dry_run(trial_follow_up(job, root.paths, size))
        except SchedulerError:
            return DryRun()  # the real submission will tell

    sizes = [*Size][start.size :]
    passed = next(((size, each) for size in sizes if not (each := dry_run(size)).refusal), None)
    trouble = start.trouble
    for size in sizes:
        answer = passed[1] if passed and passed[0] == size else dry_run(size)
        if not answer.refusal:
            found = {"size": size, "whole_nodes": answer.whole_nodes, "trouble": trouble}
            return start.model_copy(update=found)
        trouble = trouble or answer.refusal
    return start.model_copy(update={"size": NO_SIZE, "trouble": trouble})


def _why_too_small(scheduler: Scheduler, follow_up: Submission) -> str | None:
    """Return why a follow-up job was refused or cannot start, where a larger one might."""
    with suppress(SchedulerError):
        if follow_up.handle and (short := scheduler.shortfall(follow_up.handle)):
            return short.reason
    return follow_up.rebuff.message if follow_up.rebuff and follow_up.is_refused else None
