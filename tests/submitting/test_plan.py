"""What a submit refuses, warns of and resolves, before anything is recorded."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

import pytest

from dunscaith import api
from dunscaith.adapter import DryRun, Gpus, SubmitLimit
from dunscaith.errors import BadInputError, SchedulerError
from dunscaith.records.site import Finding, Topic, remember
from dunscaith.submitting import checks

NODE_LOST = [{"on": ["node-lost"], "action": "resubmit", "budget": 1}]
OUT_OF_MEMORY = [{"on": ["out-of-memory"], "action": "resubmit", "budget": 1}]
NO_SPARE = [{"on": ["node-lost"], "action": "restart", "budget": 1}]
ONE_JOB = {"second_job_limit": SubmitLimit("one job at a time", is_count=True)}


@dataclass
class Case:
    """A job on a site. `said` is part of what the submit says, or None if it says nothing."""

    said: str | None
    job: dict = field(default_factory=dict)
    answers: dict = field(default_factory=dict)
    survey: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    found: Finding | None = None
    can_requeue: bool = False
    watcher: bool = False

    def submit(self, bench):
        bench.scheduler.answer(**self.answers)
        bench.scheduler.site = replace(bench.scheduler.site, **self.survey)
        bench.scheduler.has_site_rules = self.can_requeue
        if self.settings:
            bench.configure(**self.settings)
        if self.found:
            remember(bench.host.root, "test", self.found)
        if self.watcher:
            bench.install_watcher()
        return bench.submit(**self.job)


REFUSED = {
    "no node fits": Case("no node has 9 GPUs", answers={"obstacle": "no node has 9 GPUs"}),
    "a sweep that sbatch would refuse later": Case(
        "would refuse the job: invalid account", {"values": "ab"}, {"refusal": "invalid account"}
    ),
    "growMemory with no memory": Case(
        "growMemory needs an amount", {"resilience": {"growMemory": {"factor": 2, "max": "64G"}}}
    ),
    "a rule that needs a spare": Case(
        "rule 0 is unenforced: .* needs a spare node", {"rules": NO_SPARE}
    ),
    "a cause that the site never reports": Case(
        "rule 0 is unverified: .* or pass --accept-unverified 0", {"rules": OUT_OF_MEMORY}
    ),
    "the wrong kind of flaw accepted": Case(
        "rule 0 is unverified", {"rules": OUT_OF_MEMORY, "flags": {"accept_unenforced": [0]}}
    ),
    "an accepted rule that does not exist": Case(
        "--accept-unverified 3: there is no rule 3", {"flags": {"accept_unverified": [3]}}
    ),
    "no follow-up job by the settings": Case(
        "this site allows no follow-up job", {"rules": NODE_LOST}, settings={"followUps": False}
    ),
    "no follow-up job by a limit": Case(
        "would refuse a follow-up job: one job at a time", {"rules": NODE_LOST}, ONE_JOB
    ),
    "no follow-up job of any size": Case(
        "would refuse a follow-up job: bad qos",
        {"rules": NODE_LOST},
        {"dry_run": DryRun("bad qos")},
    ),
    "no sbatch on the nodes": Case(
        r"from a compute node \(no sbatch, as found on",
        {"rules": NODE_LOST},
        found=Finding(topic=Topic.SUBMIT, trouble="no sbatch"),
    ),
    "neither a follow-up job nor a requeue": Case(
        "and no job can be requeued",
        {"rules": NODE_LOST},
        ONE_JOB,
        found=Finding(topic=Topic.REQUEUE, trouble="disabled"),
        can_requeue=True,
    ),
    "two nodes with no UDP between them": Case(
        "UDP is blocked", {"nodes": 2}, found=Finding(topic=Topic.UDP, trouble="UDP is blocked")
    ),
    "an empty key": Case("--key takes printable text", {"key": ""}),
    "again with no key": Case("--again needs --key", {"flags": {"again": True}}),
}

ACCEPTED = {
    "an ordinary job": Case(None, {"rules": NODE_LOST}),
    "an accepted flaw": Case(None, {"rules": NO_SPARE, "flags": {"accept_unenforced": [0]}}),
    "one node needs no UDP": Case(None, found=Finding(topic=Topic.UDP, trouble="UDP is blocked")),
    "a watcher needs no follow-up job": Case(None, {"rules": NODE_LOST}, ONE_JOB, watcher=True),
    "a sweep whose trial gets no answer": Case(
        None, {"values": "a"}, {"refusal": SchedulerError("no answer")}
    ),
    "no accounting": Case("keeps no accounts", survey={"accounting": False}),
    "a requeue in place of a follow-up job": Case(
        "recovered by requeueing it", {"rules": NODE_LOST}, ONE_JOB, can_requeue=True
    ),
    "a follow-up job takes a whole node": Case(
        "gives a follow-up job a whole node",
        {"rules": NODE_LOST},
        {"dry_run": DryRun(whole_nodes=True)},
    ),
    "preload with no restart": Case("preload has no effect", {"resilience": {"preload": ["os"]}}),
    "an absent workDir": Case("workDir /absent does not exist here", {"workDir": "/absent"}),
    "a logDir under a file": Case(
        "cannot be written here", {"launch": {"logDir": f"{__file__}/logs"}}
    ),
    "a sweep with no sbatch on the nodes": Case(
        "from a compute node, so only a reconcile starts what waits",
        {"values": "ab"},
        settings={"submitFromCompute": False},
    ),
    "a sweep with no follow-up job": Case(
        "after the loss of a node only a reconcile", {"values": "ab"}, settings={"followUps": False}
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_job_leaves_nothing_behind(bench, name):
    with pytest.raises(BadInputError, match=REFUSED[name].said):
        REFUSED[name].submit(bench)
    assert (bench.host.root.job_ids(), bench.scheduler.orders) == ([], [])


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_accepted_job_is_queued_with_its_warning(bench, name):
    case = ACCEPTED[name]
    case.submit(bench)
    assert len(bench.warnings) == (1 if case.said else 0)
    assert all(case.said in each for each in bench.warnings)
    assert bench.scheduler.orders[0][0] == "submit"


def test_an_unknown_type_of_gpu_is_refused_with_the_known_ones(bench):
    bench.scheduler.answer(gpus=[Gpus("a100", 8, 8, 8, ())])
    (bench.home / "m.yaml").write_text("{kind: job, run: fit, resources: {gpu: h100}}")
    answer = bench.command("launch", "m.yaml", "--adapter", "local")
    assert 'no GPU of type "h100"; it has a100' in answer.stderr


def test_notify_is_refused_without_its_library(bench, monkeypatch):
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    with pytest.raises(BadInputError, match=r"pip install 'dunscaith\[apprise\]'"):
        bench.submit(resilience={"notify": {"urls": ["json://host.invalid"]}})


def test_only_a_watcher_can_wait_for_a_job_on_another_cluster(bench):
    earlier = bench.submit()
    bench.scheduler.site = replace(bench.scheduler.site, cluster="other")
    with pytest.raises(BadInputError, match=f"job {earlier} is on test, out of reach"):
        bench.submit(after=earlier)
    bench.install_watcher()
    assert bench.record(bench.submit(after=earlier)).is_waiting


def test_the_schedulers_dependency_is_refused_only_on_a_job_with_rules(bench, monkeypatch):
    def depend_on(job):
        ids = [bench.record(job).state.last_handle.id]
        monkeypatch.setattr("dunscaith_local.adapter.LocalAdapter.dependencies", lambda *_: ids)
        return bench.submit()

    plain, recovered = bench.submit(), bench.submit(rules=NODE_LOST)
    assert bench.is_queued(depend_on(plain))
    with pytest.raises(BadInputError, match=f"pass --after {recovered}"):
        depend_on(recovered)


@pytest.mark.parametrize(
    ("keys", "minutes"),
    [
        pytest.param({"launch": {"ttl": "1h"}}, 61, id="a little more than the ttl"),
        pytest.param({"launch": {"ttl": "72h"}}, 24 * 60, id="at most the site's longest"),
        pytest.param({"launch": {"ttl": "1h"}, "timeLimit": "10m"}, 10, id="its own comes first"),
    ],
)
def test_the_time_limit_of_a_job_with_a_ttl(bench, keys, minutes):
    assert bench.record(bench.submit(**keys)).job.time_limit == timedelta(minutes=minutes)


def test_a_job_inherits_no_variable_of_the_login_host_and_no_copy_of_a_secret(bench, monkeypatch):
    local = ["TMPDIR", "RANK", "SSH_TTY", "DISPATCH_ATTEMPT", "DUNSCAITH_LOCAL_JOB", "TOKEN"]
    for name in (*local, "KEPT", "REPLACED"):
        monkeypatch.setenv(name, "shell")
    record = bench.record(
        bench.submit(env={"REPLACED": "file"}, launch={"secrets": {"TOKEN": "t"}})
    )
    variables = record.read_private(record.paths.environment)
    assert (variables["KEPT"], variables["REPLACED"]) == ("shell", "file")
    assert variables.keys() & local == set()


def test_a_plan_asks_once_for_each_shape_of_member_and_writes_nothing(bench):
    asked = []
    bench.scheduler.obstacle = asked.append
    job = bench.load("abcd")
    plan = api.plan(job, root=None, key=None, adapter="local", warn=pytest.fail)
    assert [each.command for each in plan.members] == [("fit", x) for x in "abcd"]
    assert (len(asked), (bench.home / "DUNSCAITH_ROOT").exists()) == (1, False)
