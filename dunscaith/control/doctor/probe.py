"""Runs a tiny job to learn what only a compute node can show, for `doctor --probe`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import product

from dunscaith.actions import job as job_actions
from dunscaith.adapter import namespaces
from dunscaith.control.doctor.checks import Check, Verdict
from dunscaith.control.doctor.probe_follow_up import TIMEOUT_REMEDY, try_follow_up
from dunscaith.control.wait import wait
from dunscaith.engine.host import Host
from dunscaith.engine.request import first_request
from dunscaith.errors import DunscaithError, WaitTimeoutError
from dunscaith.policy.grade import WATCHER_REMEDY
from dunscaith.query.status import present
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.reports import read_reports
from dunscaith.records.site import Finding, Topic, recall, remember
from dunscaith.spec.load import read_job
from dunscaith.spec.settings import Settings
from dunscaith.spec.words import Cause, State
from dunscaith.submitting import checks, create, enqueue
from dunscaith.submitting.plan import connect, make_plan

# The probe tests the supervisor and the shims, so its command does nothing. It has a rule because
# only then does the supervisor test whether its node can submit jobs.
PROBE = {
    "name": "doctor-probe",
    "command": ["true"],
    "workDir": "/",
    "recovery": {"rules": [{"on": ["non-zero-exit"], "action": "escalate"}]},
}
MOST_CONSTRAINTS = 8
SHARE_REMEDY = (
    "put the root and dunscaith where the nodes share them, or set python in the settings"
)
UDP_REMEDY = "ask the site to allow UDP between a job's nodes; until then only one-node jobs run"
REQUEUED = f"none is needed, since jobs are requeued instead; to be quicker, {WATCHER_REMEDY}"


class Probe:
    """Runs the probe job and then a follow-up job. `timeout` applies to each of the two."""

    def __init__(self, host: Host, settings: Settings, adapter: str, timeout: timedelta) -> None:
        self._host, self._adapter, self._timeout = host, adapter, timeout
        # Keep only the adapter's settings. Defaults for a user's command, such as secrets, must not
        # reach the probe.
        own = {name: each for name, each in settings.sections.items() if name == adapter}
        self._settings = replace(settings, sections=own)
        # Why the site refused the smallest job, and the resources that were last asked for.
        self._refusal = self._asked = ""

    def run(self) -> Iterator[Check]:
        self._host.root.open_to_act()
        if (record := next(filter(None, map(self._submit, self._shapes())), None)) is None:
            remedy = "give the partition and account that you use, in the settings or SBATCH_*"
            yield Check("probe", Verdict.FAILED, self._refusal, remedy)
            return
        try:
            wait(self._host, record, self._timeout)
        except WaitTimeoutError:
            [status] = present(self._host, read_jobs(self._host.root, [record.id])[0])
            detail = f"it did not run in time: {status.reason}"
            yield Check("probe", Verdict.FAILED, detail, TIMEOUT_REMEDY)
            return
        finally:
            job_actions.cancel(self._host, record)
        yield from self._check_nodes(record)
        if record.state.attempt.claim and self._host.scheduler(record).has_site_rules:
            yield from self._check_submitting(record)

    def _shapes(self) -> Iterator[dict[str, object]]:
        """Yield ever larger requests, since some sites demand a GPU, a time or a constraint.

        Requests for two nodes come first, because they show whether UDP passes between nodes.
        """
        for nodes in (2, 1):
            for constraint in self._constraints():
                section = {"namespace": self._adapter, "constraint": constraint}
                for limit, gpus in product(("5m", "1h"), (0, 1)):
                    shape = {"nodes": nodes, "timeLimit": limit, "gpusPerNode": gpus}
                    keys = {**shape, "constraint": constraint}.items()
                    self._asked = ", ".join(f"{key}: {value}" for key, value in keys if value)
                    yield shape | {"extensions": [section] if constraint else []}

    def _constraints(self) -> Iterator[str]:
        yield ""
        _, scheduler = connect(self._host.adapter(self._adapter), self._settings)
        yield from scheduler.constraints()[:MOST_CONSTRAINTS]

    def _submit(self, shape: dict[str, object]) -> Record | None:
        """Submit the probe job with these resources. Return None if the site refuses it."""
        host, text = self._host, json.dumps(PROBE | shape).encode()
        job = read_job(text, "probe.json", namespaces(), self._settings)
        plan = make_plan(host, job, self._settings, None, self._adapter, is_probe=True)
        _, scheduler = connect(host.adapter(self._adapter), self._settings)
        request = first_request(plan.job, host.root.paths)
        try:
            if refusal := scheduler.dry_run(request).refusal:
                raise DunscaithError(refusal)
            enqueue.approve(host.root, plan)
            record = create.open_job(host.root, plan.job, plan.private)
            enqueue.queue(host, record)
        except DunscaithError as error:
            if error.job_id:
                raise
            self._refusal = self._refusal or str(error)
            return None
        return record

    def _check_nodes(self, record: Record) -> Iterator[Check]:
        """Report and cache whether the nodes could start dunscaith and exchange UDP."""
        job, attempt = record.job, record.state.attempt
        if self._refusal:
            detail = f"a plain one fails: {self._refusal}"
            yield Check("least job", Verdict.WARNING, detail, f"ask for {self._asked}, as this did")
        scopes = checks.nodes_topics(self._host, job, self._host.scheduler(record))

        def learn(topic: Topic, trouble: str = "") -> None:
            finding = Finding(topic=topic, about=scopes[topic], trouble=trouble)
            remember(self._host.root, job.cluster, finding)

        ending = attempt.end.ending if attempt.end else None
        detail = f"{ending.cause}: {ending.detail}" if ending else ""
        if attempt.claim and record.state.state is State.SUCCEEDED:
            nodes = " and ".join(attempt.claim.nodes)
            learn(Topic.LAUNCH)
            yield Check("probe", Verdict.OK, f"{nodes} can see the root and run {job.python}")
            if job.nodes > 1:
                learn(Topic.UDP)
                yield Check("udp", Verdict.OK, f"{nodes} can reach each other")
        elif attempt.claim and _is_udp_blocked(record):
            learn(Topic.LAUNCH)
            learn(Topic.UDP, "the compute nodes cannot send each other UDP")
            yield Check("udp", Verdict.FAILED, detail, UDP_REMEDY)
        else:
            if ending and ending.cause is Cause.LAUNCH_FAILED and not attempt.claim:
                learn(Topic.LAUNCH, f"a compute node cannot start dunscaith ({ending.detail})")
            yield Check("probe", Verdict.FAILED, detail, SHARE_REMEDY)

    def _check_submitting(self, record: Record) -> Iterator[Check]:
        """Report whether a compute node can submit, and whether a second job can be queued."""
        root, job, scheduler = self._host.root, record.job, self._host.scheduler(record)
        if (found := recall(root, job.cluster, Topic.SUBMIT)) and found.trouble:
            detail = f"a compute node cannot: {found.trouble}"
            yield Check("submitting", Verdict.WARNING, detail, REQUEUED)
        elif found:
            yield Check("submitting", Verdict.OK, "a compute node can")
        yield try_follow_up(self._host, record, self._timeout)
        request = first_request(job, root.paths)
        if limit := scheduler.second_job_limit(request):
            yield Check("second job", Verdict.WARNING, limit.reason, REQUEUED)


def _is_udp_blocked(record: Record) -> bool:
    return any(task.unanswered for task in read_reports(record, record.state.attempt.number).tasks)
