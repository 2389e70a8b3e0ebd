"""Checks jobs against their cluster: one job at a submit, or all the members of a sweep."""

import os
from datetime import timedelta

from dunscaith.adapter import Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.request import first_request
from dunscaith.policy.custody import Custodian, custodian
from dunscaith.policy.grade import Capabilities, Grading, grade
from dunscaith.records.job import ResolvedJob
from dunscaith.spec.job import Job
from dunscaith.spec.shell.literals import literal_warnings
from dunscaith.submitting import checks

# Added to a time limit that is made from a ttl, so that the ttl ends the job first.
TTL_MARGIN = timedelta(minutes=1)


class Examiner:
    """Collects obstacles, warnings and gradings, each once and in order.

    The scheduler is asked once for each shape of job, however many members have that shape.
    """

    def __init__(self, host: Host, scheduler: Scheduler, is_probe: bool = False) -> None:
        self._host, self._scheduler, self._is_probe = host, scheduler, is_probe
        self.survey = scheduler.survey()
        self.gradings: dict[Grading, None] = {}
        self.obstacles: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self._shapes: dict[str, tuple[dict[str, object], Capabilities]] = {}

    def examine(self, job: Job, resolved: ResolvedJob) -> tuple[ResolvedJob, Capabilities]:
        """Check a job. Return it as fitted to this cluster, and what the cluster can do for it."""
        roles = [role.model_copy(update={"command": ()}) for role in resolved.roles]
        shape = repr((resolved.allocation, roles, resolved.policy, resolved.ttl))
        if shape not in self._shapes:
            fitted, here = self._examine(job, resolved)
            self._shapes[shape] = (
                {"time_limit": fitted.time_limit, "same_job": fitted.same_job},
                here,
            )
        self.warnings |= dict.fromkeys(literal_warnings(job, os.environ))
        update, here = self._shapes[shape]
        return resolved.model_copy(update=update), here

    def _examine(self, job: Job, resolved: ResolvedJob) -> tuple[ResolvedJob, Capabilities]:
        host, scheduler, paths = self._host, self._scheduler, self._host.root.paths
        if resolved.ttl and not resolved.time_limit:
            longest = scheduler.longest_time(first_request(resolved, paths)) or timedelta.max
            limit = min(resolved.ttl + TTL_MARGIN, longest)
            resolved = resolved.model_copy(update={"time_limit": limit})
        follow_up = checks.follow_up_need(host, resolved, scheduler)
        here = checks.capabilities(host, resolved, scheduler, self.survey, follow_up)
        owed = resolved.duties(is_deferred=resolved.is_deferred)
        if custodian(owed, here.site) is Custodian.REQUEUE:
            resolved = resolved.model_copy(update={"same_job": True})
        gradings = grade(resolved.policy, here)
        flaws = [flaw for each in gradings[: job.implied_rules] for flaw in each.flaws]
        doubts = [f"a failure may go unrecovered: {flaw.reason}" for flaw in flaws]
        obstacles = checks.obstacles(host, job, resolved, scheduler, first_request(resolved, paths))
        probed = () if self._is_probe else checks.probe_obstacles(host, resolved, scheduler)
        warnings = checks.warnings(host, resolved, self.survey, here, follow_up)
        self.gradings |= dict.fromkeys(gradings)
        self.obstacles |= dict.fromkeys((*obstacles, *probed))
        self.warnings |= dict.fromkeys((*warnings, *doubts))
        return resolved, here
