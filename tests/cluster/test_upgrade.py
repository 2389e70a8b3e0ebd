"""pip replaces dunscaith under queued and running jobs, and two releases share one root."""

import json
from collections import Counter
from functools import cache

import pytest

from dunscaith.engine.host import Host
from dunscaith.records.format import FORMAT
from dunscaith.records.root import Root
from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.installation import (
    CHECKOUT,
    RELEASES,
    Installation,
    Project,
    build_wheel,
    export,
    has_commit,
)
from tests.cluster.researcher import rule, slurm_ids, story, trainer
from tests.cluster.test_causes import preempt
from tests.cluster.test_resilience import RECEIVER
from tests.cluster.test_serve import Service

# One worker runs them all, so that each wheel is built once.
pytestmark = [pytest.mark.native, pytest.mark.xdist_group("upgrade")]

RESTART = rule("non-zero-exit", "restart")
# A job waits in this partition for as long as the test keeps it down.
CLOSED = {"partition": "grace"}
# Seconds for a wait that includes torchrun's start or cron's next minute, on a busy machine.
PATIENCE = 240
# A sweep's member, given its value and the journal. It waits for `go`, and fails once.
MEMBER = """
echo "$0 $DISPATCH_ATTEMPT $(cat word)" >>"$1/order"
until [ -e "$1/go" ]; do sleep 0.2; done
echo "{\\"x\\": \\"$0\\"}" >"$DISPATCH_RESULT_FILE"
[ "$DISPATCH_ATTEMPT" = 2 ]
"""


@pytest.fixture(scope="session")
def wheel_of(slot, tmp_path_factory):
    @cache
    def wheel_of(release):
        if not has_commit(commit := RELEASES[release]):
            pytest.skip(f"git finds no commit {commit[:7]} here to build release {release} from")
        directory = tmp_path_factory.mktemp("old")
        return build_wheel(export(commit, directory), directory)

    return wheel_of


@pytest.fixture(scope="session")
def new_wheel(slot, tmp_path_factory):
    return build_wheel(CHECKOUT, tmp_path_factory.mktemp("new"))


@pytest.fixture
def old(request, wheel_of, cluster, home):
    """Installs release 0.1, or the one that an indirect parameter names."""
    return Installation(cluster, home / "old", wheel_of(getattr(request, "param", "0.1")))


@pytest.fixture
def new(new_wheel, cluster, home):
    return Installation(cluster, home / "new", new_wheel)


def submit(me, installation, name, command, *rules, **keys):
    job = Project(me, name, installation).submit(command, *rules, name=name, **keys)
    assert job.record.job.python == str(installation.python)
    return job


def set_partition(cluster, state):
    cluster.admin("scontrol", "update", f"PartitionName={CLOSED['partition']}", f"State={state}")


def starts(job):
    """For each attempt, how many ranks started. None may have run twice or beside another."""
    assert job.me.violations() == []
    counts = Counter(int(path.name.split(".")[0]) for path in job.me.journal.glob("*.started"))
    return dict(counts)


def supervisors(job):
    """The process that claimed each attempt."""
    return [(each.claim.by.host, each.claim.by.pid) for each in job.state.attempts if each.claim]


def visit(job):
    return job.run("exec", "--", "printenv", "DISPATCH_JOB_ID").stdout.strip()


def test_finished_and_queued_jobs_of_the_first_release_go_on(me, cluster, old, new_wheel):
    set_partition(cluster, "DOWN")
    finished = submit(me, old, "finished", trainer("done"))
    queued = submit(me, old, "queued", trainer("done"), slurm=CLOSED)
    followed = submit(
        me, old, "followed", trainer("done"), rule("cancelled", "resubmit"), slurm=CLOSED
    )
    before = finished.await_end()
    assert followed.state.follow_ups[0].handle.id in me.queue()

    old.install(new_wheel)

    assert story(before) == ["succeeded", "none"]
    assert [finished.status()[key] for key in ("id", "updated")] == [
        before["id"],
        before["updated"],
    ]
    finished.run("resubmit")
    # No supervisor sees the end of a job that never started, so it is the follow-up job's to see.
    cluster.run("scancel", followed.slurm_id)
    set_partition(cluster, "UP")

    assert story(finished.await_end()) == ["succeeded", "none", "none"]
    assert story(queued.await_end()) == ["succeeded", "none"]
    assert story(followed.await_end()) == ["succeeded", "cancelled resubmit", "none"]
    assert followed.state.attempts[0].end.by.role == "follow-up"
    me.await_empty_queue()
    assert [starts(job) for job in (finished, queued, followed)] == [{1: 1, 2: 1}, {1: 1}, {2: 1}]


@pytest.mark.parametrize("old", ["0.2"], indirect=True)
def test_running_jobs_recover_and_end_across_an_upgrade(me, cluster, old, new_wheel):
    receiver = cluster.start(PYTHON, "-c", RECEIVER)
    notify = {"on": ["succeeded"], "urls": [f"json://login:{receiver.stdout.readline().strip()}"]}
    lease, retry = rule("node-lost preempted", "resubmit"), rule("non-zero-exit", "resubmit")

    wired = submit(me, old, "wired", ["torchrun", "trainer.py", "trip", "done"], RESTART)
    leased = submit(me, old, "leased", trainer("trip", "train", "done"), RESTART, lease, nodes=2)
    retried = submit(me, old, "retried", trainer("trip", "done"), retry)
    told = submit(me, old, "told", trainer("train"), resilience={"notify": notify})
    for job in (wired, leased, retried, told):
        job.await_training(timeout=PATIENCE)

    old.install(new_wheel)

    assert visit(leased) == leased.id
    for job in (wired, leased, retried):
        job.me.tell("trip")
    told.me.tell("finish")

    assert story(retried.await_end()) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert story(wired.await_end(PATIENCE)) == ["succeeded", "non-zero-exit restart", "none"]
    assert len(set(supervisors(wired))) == 1
    assert "attempt 2 rank 0 starts" in wired.run("logs", "--rank", 0).stdout
    assert story(told.await_end()) == ["succeeded", "none"]
    wait_for(lambda: told.state.changes[-1].delivered, "the notification")
    assert json.loads(receiver.stdout.readline())["title"] == "told is succeeded"

    # The old supervisor has restarted this job, whose shims hold its lease and pass on its signal.
    leased.await_training(2)
    assert len(set(supervisors(leased))) == 1
    assert visit(leased) == leased.id
    preempt(cluster)
    status = leased.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "preempted resubmit", "none"]
    assert len(set(slurm_ids(status))) == 2
    assert len(leased.marks(2, "saved")) == 2
    assert [budget["left"] for budget in status["budgets"]] == [1, 1]

    me.await_empty_queue()
    assert starts(leased) == {1: 2, 2: 2, 3: 2}
    assert [starts(job) for job in (wired, retried, told)] == [{1: 1, 2: 1}, {1: 1, 2: 1}, {1: 1}]


@pytest.mark.parametrize("old", ["0.2"], indirect=True)
def test_a_sweep_a_chain_and_prepared_jobs_go_on_across_an_upgrade(me, cluster, old, new_wheel):
    set_partition(cluster, "DOWN")
    source = me.directory("source")
    (source / "word").write_text("before")
    member = ["sh", "-c", MEMBER, "${x}", str(me.journal)]
    flags = ["--sweep=x=a,b,c", "--set=extensions.sweep.maxRunning=1"]
    frozen = {"workDir": str(source), "launch": {"snapshot": True}}
    sweep = submit(me, old, "sweep", member, RESTART, flags=flags, **frozen)
    second = submit(me, old, "second", trainer("done"), flags=["--after", sweep.id])
    third = submit(me, old, "third", trainer("done"), flags=["--after-any", second.id])
    stages = ("prepareJob", "prepareNode", "cleanUpNode")
    launch = {stage: [f"echo {stage} >>journal/stages"] for stage in stages}
    queued = submit(me, old, "queued", trainer("done"), slurm=CLOSED, launch=launch)
    queued.run("update", "--env=A=1")
    spare = {"nodes": 2, "launch": launch, "resilience": {"spareNodes": 1}}
    restarts = rule("non-zero-exit node-lost", "restart")
    spared = submit(me, old, "spared", trainer("trip", "deaf", "done"), restarts, **spare)
    spared.await_training(timeout=PATIENCE)
    wait_for((me.journal / "order").exists, "the first member", PATIENCE)
    assert Host(Root(me.root, "test")).known_format(str(old.python)) == 2

    old.install(new_wheel)

    (source / "word").write_text("after")
    assert visit(spared) == spared.id
    me.tell("go")
    spared.me.tell("trip")
    set_partition(cluster, "UP")

    assert story(third.await_end(PATIENCE)) == ["succeeded", "none"]
    assert story(second.status()) == ["succeeded", "none"]
    members = sweep.status()["jobs"]
    assert [(each["state"], each["result"]) for each in members] == [
        ("succeeded", {"x": x}) for x in "abc"
    ]
    order = (me.journal / "order").read_text().splitlines()
    assert order == [f"{x} {attempt} before" for x in "abc" for attempt in (1, 2)]
    assert sweep.state.updated_at <= second.state.attempt.claim.at <= third.state.attempt.claim.at
    assert story(queued.await_end()) == ["succeeded", "none"]
    assert queued.marks(1, "started")[0]["env"]["A"] == "1"
    ran = queued.me.journal / "stages"
    wait_for(lambda: ran.read_text().split() == list(stages), "the clean-up")

    # The old supervisor has restarted this job, and its shims now start a new one in its place.
    spared.await_training(2)
    assert len(set(supervisors(spared))) == 1
    cluster.kill(spared.state.attempt.claim.supervisor_node)
    status = spared.await_end(PATIENCE)
    assert story(status) == ["succeeded", "non-zero-exit restart", "node-lost restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert [each.claim.format for each in spared.state.attempts] == [2, 2, FORMAT]
    me.await_empty_queue()
    ran = Counter((spared.me.journal / "stages").read_text().split())
    assert ran == {"prepareJob": 1, "prepareNode": 3, "cleanUpNode": 2}
    assert starts(spared) == {1: 2, 2: 2, 3: 2}
    assert [starts(job) for job in (queued, second, third)] == [{1: 1}] * 3


@pytest.mark.parametrize("old", ["0.2"], indirect=True)
def test_a_cron_entry_and_a_service_go_on_across_an_upgrade(me, cluster, old, new_wheel):
    set_partition(cluster, "DOWN")
    project = Project(me, "serving", old)
    project.run("cron", "install")
    table = cluster.run("crontab", "-l").stdout
    assert str(old.python) in table
    project.watch()
    watched = submit(me, old, "watched", trainer("done"), rule("held", "escalate"), slurm=CLOSED)
    service = Service(project, 1, 2)
    [url], key, replica = service.await_urls(1), service.run("key").stdout, service.replica()

    old.install(new_wheel)

    cluster.admin("scontrol", "hold", watched.slurm_id)
    assert (service.run("url").stdout, service.run("key").stdout) == (f"{url}\n", key)
    assert service.ask(url)["DISPATCH_ATTEMPT"] == "1"
    service.run("scale", 2)
    assert service.await_urls(2)[0] == url
    service.ask(url, "/crash")
    wait_for(replica.record.paths.attempt(2).endpoint.exists, "a new server", PATIENCE)
    assert [service.ask(each)["DISPATCH_ATTEMPT"] for each in service.await_urls(2)] == ["2", "1"]
    assert story(replica.status()) == ["running", "non-zero-exit resubmit", "none"]
    service.run("down")
    assert service.status()["state"] == "cancelled"

    # Only a pass over the whole root sees that hold, and the test has made none since.
    assert story(watched.await_end(PATIENCE)) == ["escalated", "held escalate"]
    assert watched.state.attempts[0].end.by.role == "reconcile"
    me.await_empty_queue()
    assert starts(watched) == {}
    assert json.loads(project.run("cron", "show", "--json").stdout)["table"] == "crontab"
    project.run("cron", "install")
    assert cluster.run("crontab", "-l").stdout == table
    project.run("cron", "remove")
    assert cluster.run("crontab", "-l", check=False).stdout == ""


@pytest.mark.parametrize("submitter", ["old", "new"])
def test_one_release_looks_after_the_jobs_of_the_other(me, cluster, old, new, submitter):
    theirs, mine = (old, new) if submitter == "old" else (new, old)
    other = Project(me, "other", mine)
    set_partition(cluster, "DOWN")
    me.watch()
    Project(me, "cron", old).watch()  # release 0.1 counts only its own cron entry
    finished = submit(me, theirs, "finished", trainer("crash:3", "done"), RESTART)
    running = submit(me, theirs, "running", trainer("train"), rule("node-lost", "resubmit"))
    queued = submit(
        me, theirs, "queued", trainer("done"), rule("cancelled", "resubmit"), slurm=CLOSED
    )
    finished.await_end()
    running.await_training()

    def answer(*argv):
        return json.loads(other.run(*argv, "--json").stdout)

    states = {"finished": "succeeded", "running": "running", "queued": "pending"}
    assert {row["name"]: row["state"] for row in answer("list")} == states
    report = answer("report")
    assert {row["name"]: row["state"] for row in report["jobs"]} == states
    assert report["total"]["failures"] == 1
    assert story(answer("status", "finished")) == ["succeeded", "non-zero-exit restart", "none"]
    assert visit(other.job(running.id)) == running.id

    # The other release submits attempt 2, which the submitter's Python then runs.
    cluster.run("scancel", queued.slurm_id)
    set_partition(cluster, "UP")
    other.job(queued.id).reconcile_until(lambda state: state.attempts[0].end)
    other.run("cancel", "running")
    assert story(queued.await_end()) == ["succeeded", "cancelled resubmit", "none"]
    me.await_empty_queue()
    assert running.status()["state"] == "cancelled"
    assert running.marks(1, "saved")
    assert [starts(job) for job in (finished, running, queued)] == [{1: 1, 2: 1}, {1: 1}, {2: 1}]
    for project in (other, running.me):
        checks = json.loads(project.run("doctor", "--json").stdout)
        assert [each["verdict"] for each in checks if each["name"] == "records"] == ["ok"]


def test_a_restart_needs_nothing_of_the_shim_that_is_installed_by_then(me, new):
    job = submit(me, new, "wired", ["torchrun", "trainer.py", "trip", "done"], RESTART)
    job.await_training(timeout=PATIENCE)

    package = new.packages / "dunscaith"
    for module in package.glob("node/**/*.py"):
        module.write_text("raise SystemExit('this shim is of another release')\n")
    (package / "runtime/worker.sh").write_text("#!/bin/sh\nexit 97\n")
    job.me.tell("trip")

    # The tests' own dunscaith asks, since this one is broken.
    status = me.job(job.id).await_end(PATIENCE)
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert len(set(supervisors(job))) == 1
    assert starts(job) == {1: 1, 2: 1}
    assert len(list(job.record.paths.directory.glob("code/*"))) == 1


def test_a_job_of_the_old_release_can_be_waited_for_and_changed(me, old, new, new_wheel):
    first = submit(me, old, "first", trainer("train", "done"))
    first.await_training()
    second = submit(me, new, "second", trainer("done"), flags=["--after", first.id])
    old.install(new_wheel)
    refused = first.run("update", "--env=A=1", check=False)
    assert (refused.returncode, "its supervisor knows format 1" in refused.stderr) == (1, True)
    first.me.tell("finish")
    assert story(second.await_end()) == ["succeeded", "none"]

    first.run("resubmit", "--set=nodes=2", "--env=A=1")
    assert story(first.await_end()) == ["succeeded", "none", "none"]
    assert [each["env"]["A"] for each in first.marks(2, "started")] == ["1", "1"]


def test_a_job_never_runs_under_a_python_that_is_too_old_for_it(me, home, old):
    needs_format_2 = {"resilience": {"requireDone": True}}
    me.configure(python=str(old.python))
    me.write(trainer("done"), **needs_format_2)
    refused = me.run("submit", "job.json", check=False)
    assert (refused.returncode != 0, "knows format 1; upgrade" in refused.stderr) == (True, True)

    (wrapper := home / "python").write_text(
        f'#!/bin/sh\n[ "$(uname -n)" != login ] && exec {old.python} "$@"\n'
    )
    wrapper.chmod(0o755)
    me.configure(python=str(wrapper))
    job = me.submit(trainer("done"), **needs_format_2)
    job.reconcile_until(lambda state: state.finished)
    assert (story(job.status()), starts(job)) == (["failed", "launch-failed"], {})


@pytest.mark.parametrize("old", ["0.2"], indirect=True)
def test_a_hydra_multirun_gets_its_value_across_an_upgrade(me, cluster, home, old, new_wheel):
    app = "import hydra\nhydra.main(version_base=None)(lambda config: config.x * 2)()"
    (home / "app.py").write_text(app)
    closed = f"hydra.launcher.extensions=[{{namespace:slurm,partition:{CLOSED['partition']}}}]"
    set_partition(cluster, "DOWN")
    program = cluster.start(old.python, "app.py", "-m", "hydra/launcher=dunscaith", "+x=4", closed)
    assert any("has 1 members" in line for line in program.stdout), program.stderr.read()
    old.install(new_wheel)
    set_partition(cluster, "UP")
    assert program.wait(PATIENCE) == 0, program.stderr.read()
    [member] = json.loads(me.run("results", "app", "--json").stdout)
    assert (member["state"], member["result"]) == ("succeeded", {"return": 8})
