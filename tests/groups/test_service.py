"""A service: launched, scaled by its owner and by its load, taken down and pruned."""

import json
from datetime import timedelta

import pytest
import yaml

import dunscaith
from dunscaith.adapter import Rebuff, SubmitError
from dunscaith.errors import BadInputError, DunscaithError, SchedulerError, WaitTimeoutError
from dunscaith.groups.service import actions
from dunscaith.groups.service.record import Service, find_service, prune_services, stopped_services
from dunscaith.groups.service.status import await_service, service_pods, service_status
from dunscaith.groups.service.sync import sync_service
from dunscaith.query.endpoint import Answer

REFUSED = SubmitError(Rebuff.REFUSED, "invalid account")


class Chat:
    """A service named chat. Its servers are a table in memory, so no connection is made."""

    def __init__(self, bench, monkeypatch):
        self.bench, self.waiting = bench, {}
        for module in ("query.endpoint", "groups.service.sync"):
            monkeypatch.setattr(f"dunscaith.{module}.ask", self._ask)
        bench.configure(serving={"run": "serve", "models": {"tiny": {"weights": str(bench.home)}}})

    def _ask(self, address, path, key=None):
        return Answer(200, f"vllm:num_requests_waiting {self.waiting[address]}")

    def launch(self, least=1, most=3, **keys):
        serve = {"model": "tiny", "replicas": {"min": least, "max": most}}
        keys = {"kind": "serve", "name": "chat", "resources": {"gpu": "h100"}, **keys}
        (self.bench.home / "chat.yaml").write_text(yaml.safe_dump({"serve": serve, **keys}))
        return self.bench.command("launch", "chat.yaml", "--adapter", "local")

    @property
    def service(self):
        return find_service(self.bench.host.root, "chat")

    def replica(self, number=0):
        return self.service.replica(number).id

    def states(self):
        return " ".join(each.state.state for each in self.service.replicas().values())

    def status(self):
        return service_status(self.bench.host, self.service)

    def serve(self, number=0, waiting=0):
        """Start a replica whose server answers, with this many requests waiting."""
        self.bench.start(job := self.replica(number))
        record, address = self.bench.record(job), f"n{number}.invalid:8000"
        endpoint = record.paths.attempt(record.state.attempt.number).endpoint
        endpoint.parent.mkdir(parents=True, exist_ok=True)
        endpoint.write_text(address)
        self.waiting[address] = waiting

    def scale(self, count):
        actions.scale(self.bench.host, self.service, count)

    def take_down(self):
        actions.take_down(self.bench.host, self.service)

    def sync(self):
        result = sync_service(self.bench.host, self.service)
        assert result.error is None
        return result.changes


@pytest.fixture
def chat(bench, monkeypatch):
    return Chat(bench, monkeypatch)


def test_launch_queues_the_least_count_of_replicas_under_one_key(bench, chat):
    assert chat.launch(least=2).stdout.strip() == chat.service.id
    replicas = [chat.replica(0), chat.replica(1)]
    assert [bench.request(each).name for each in replicas] == ["chat-0", "chat-1"]
    assert bench.secrets(replicas[0]) == bench.secrets(replicas[1]) != {}
    assert [pod.name for pod in service_pods(chat.service)] == ["chat-0", "chat-1"]


def test_a_replica_gets_the_submitters_limits_though_the_root_flickers(bench, chat, monkeypatch):
    chat.launch()
    service = chat.service
    monkeypatch.setattr(service.root.disk, "modified", lambda path: None)
    _, private = service.new_replica(1)
    assert service.template.paths.limits.name in {path.name for path in private}


def test_a_name_is_free_again_only_when_its_service_is_down(chat):
    first = chat.launch().stdout.strip()
    assert f"service {first} is named chat too" in chat.launch().stderr
    chat.take_down()
    assert chat.launch().stdout.strip() == chat.service.id != first


def test_a_launch_that_the_scheduler_refuses_leaves_no_service_up(bench, chat):
    bench.scheduler.answer(submit=REFUSED)
    answer = chat.launch(least=2)
    assert (answer.returncode, answer.stdout, "invalid account" in answer.stderr) == (1, "", True)
    assert (chat.status().state, chat.states()) == ("cancelled", "failed cancelled")


# What happens to a service of one replica; then its state, and its replicas' states.
STORIES = {
    "queued": (lambda chat: None, "pending", "pending"),
    "its server does not answer yet": (
        lambda chat: chat.bench.start(chat.replica()),
        "pending",
        "running",
    ),
    "its server answers": (Chat.serve, "running", "running"),
    "every replica has given up": (
        lambda chat: chat.bench.end(chat.replica(), "escalated"),
        "escalated",
        "escalated",
    ),
    "scaled up": (lambda chat: chat.scale(3), "pending", "pending pending pending"),
    "scaled up and down": (
        lambda chat: (chat.scale(3), chat.scale(2)),
        "pending",
        "pending pending cancelled",
    ),
    "stopped": (lambda chat: chat.scale(0), "stopped", "cancelled"),
    "stopped and started": (lambda chat: (chat.scale(0), chat.scale(1)), "pending", "pending"),
    "taken down": (Chat.take_down, "cancelled", "cancelled"),
}


@pytest.mark.parametrize("name", STORIES)
def test_the_state_of_a_service(bench, chat, name):
    happen, state, replicas = STORIES[name]
    chat.launch()
    happen(chat)
    assert (chat.status().state, chat.states()) == (state, replicas)
    assert bool([*stopped_services(bench.host.root)]) == (state == "stopped")


REFUSALS = {
    "above max": (lambda chat: None, 4, BadInputError, "from 1 to 3, or 0"),
    "paused": (lambda chat: chat.bench.pause(), 2, DunscaithError, "nothing is submitted while"),
    "down": (Chat.take_down, 2, DunscaithError, "is down; launch its manifest again"),
    "past its ttl": (lambda chat: chat.bench.advance(hours=2), 2, DunscaithError, "is down"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_scale_opens_no_replica(chat, name):
    happen, count, error, said = REFUSALS[name]
    chat.launch(ttl="1h")
    happen(chat)
    with pytest.raises(error, match=said):
        chat.scale(count)
    assert [*chat.service.replicas()] == [0]


def test_a_scale_that_the_scheduler_refuses_names_the_replica(bench, chat):
    chat.launch()
    bench.scheduler.answer(submit=REFUSED)
    with pytest.raises(DunscaithError, match=r"chat-1 was not queued: .*invalid account"):
        chat.scale(2)


def test_a_scale_during_an_outage_is_carried_out_by_the_next_reconcile(bench, chat):
    chat.launch()
    bench.scheduler.answer(queue=SchedulerError("no answer"))
    with pytest.raises(SchedulerError, match="it is recorded"):
        chat.scale(2)
    bench.scheduler.restore()
    assert bench.command("reconcile").returncode == 0
    assert bench.is_queued(chat.replica(1))


@pytest.mark.parametrize("end", ["escalated", "cancelled by hand"])
def test_a_replica_that_has_given_up_runs_again_only_when_its_owner_scales(bench, chat, end):
    chat.launch()
    job = chat.replica()
    bench.end(job, end) if end == "escalated" else dunscaith.cancel(job)
    chat.sync()
    assert not bench.is_queued(job)
    bench.advance(seconds=1)
    chat.scale(1)
    assert (chat.replica(), bench.is_queued(job)) == (job, True)


@pytest.mark.parametrize(
    ("action", "said"),
    [
        (dunscaith.resubmit, "is a replica; run `dunscaith scale"),
        (lambda job: dunscaith.update(job, env={"A": "1"}), "is a replica; launch its manifest"),
    ],
    ids=["resubmit", "update"],
)
def test_a_replica_is_not_changed_alone(chat, action, said):
    chat.launch()
    with pytest.raises(BadInputError, match=said):
        action(chat.replica())


def test_waiting_requests_add_a_replica_and_a_lull_takes_it_away(bench, chat):
    chat.launch()
    chat.serve(waiting=7)
    assert chat.sync() == []
    bench.advance(minutes=6)
    assert chat.sync() == ["from 1 replicas to 2: 7 requests are waiting"]
    assert bench.is_queued(chat.replica(1))

    chat.waiting = dict.fromkeys(chat.waiting, 0)
    chat.serve(1)
    bench.advance(minutes=6)
    assert chat.sync() == ["from 2 replicas to 1: no request has waited lately"]
    assert chat.states() == "running cancelled"


@pytest.mark.parametrize("seen_by", ["a sync", "a pass over a replica"])
def test_the_ttl_takes_a_service_down_and_removes_its_key(bench, chat, seen_by):
    chat.launch(ttl="1h")
    [key] = {*bench.secrets(chat.replica()).values()}
    bench.advance(hours=2)
    assert (chat.status().state, chat.service.count().final) == ("cancelled", False)
    chat.sync() if seen_by == "a sync" else bench.reconcile_related(chat.replica())
    assert (chat.service.count().final, chat.states()) == (True, "cancelled")
    assert bench.holders_of(key) == []


def test_take_down_removes_the_key_of_a_failed_replica(bench, chat):
    chat.launch()
    [key] = {*bench.secrets(chat.replica()).values()}
    bench.end(chat.replica(), "failed")
    chat.take_down()
    assert bench.holders_of(key) == []


def test_take_down_stops_the_replicas_even_if_it_cannot_be_recorded(chat, monkeypatch):
    def fail(*arguments, **more):
        raise OSError("Disk quota exceeded")

    chat.launch()
    monkeypatch.setattr(Service, "set_count", fail)
    with pytest.raises(DunscaithError, match="are stopped; take it down again"):
        chat.take_down()
    assert chat.states() == "cancelled"


def test_a_wait_ends_when_a_server_answers(bench, chat):
    def wait(timeout):
        return await_service(bench.host, chat.service, "pending".__eq__, timeout, pytest.fail)

    chat.launch()
    with pytest.raises(WaitTimeoutError, match="is still pending"):
        wait(timedelta())
    bench.on_sleep = chat.serve
    assert [each.url for each in wait(None).replicas] == ["http://n0.invalid:8000"]


@pytest.mark.parametrize(
    ("job_is", "meant"),
    [("older", "service"), ("newer", "job"), ("newer and finished", "service")],
)
def test_a_name_that_a_job_has_too(bench, chat, job_is, meant):
    if job_is != "older":
        chat.launch()
    job = bench.submit(name="chat")
    if job_is == "older":
        chat.launch()
    if job_is == "newer and finished":
        bench.end(job)
    assert ("service" if chat.service else "job") == meant


def test_a_service_is_pruned_only_when_it_is_down_old_and_without_replicas(bench, chat):
    def pruned(age=timedelta()):
        return [*prune_services(bench.host.root, age, dry_run=False)]

    service = chat.launch().stdout.strip()
    assert pruned() == []
    chat.take_down()
    assert pruned() == []
    assert bench.command("prune", chat.replica()).returncode == 0
    assert (pruned(timedelta(days=1)), pruned(), chat.service) == ([], [service], None)


@pytest.mark.parametrize("damage", ["service.json", "counts/1"])
def test_reconcile_reports_a_damaged_service(bench, chat, damage):
    chat.launch()
    (chat.service.paths.directory / damage).write_text("{")
    [row] = json.loads(bench.command("reconcile", "--json").stdout)
    assert f"{damage} is damaged" in row["error"]


@pytest.mark.parametrize(("command", "code"), [("list", 0), ("status fit-a", 0), ("reconcile", 1)])
def test_a_service_that_cannot_be_read_hides_no_job(run, root, scheduler, jobs, command, code):
    loop = root / "services" / ("1" * 26)
    loop.parent.mkdir()
    loop.symlink_to(loop)
    answer = run(*command.split())
    assert answer.returncode == code
    assert any(record.id in answer.stdout for record in jobs.values())
    assert (loop.name in answer.stderr) == bool(code)
