"""A stop with default settings loses no save, ends nothing early and passes for no success."""

import time

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story, trainer
from tests.cluster.test_causes import preempt
from tests.cluster.test_judging import NO_CGROUPS

SPOT = {"partition": "spot"}
# For each attempt it takes the seconds that a save takes, "none" for no handler, or "done".
# With "never" it leaves without saving. Unless it is stopped, it finishes just before its limit.
TIMED = """
import os, signal, sys, time
attempt, deadline = int(os.environ["DISPATCH_ATTEMPT"]), int(os.environ["DISPATCH_DEADLINE"])
save = sys.argv[attempt]
def stop(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if save != "never":
        left = deadline - time.time()
        time.sleep(float(save))
        open(os.environ["DISPATCH_CHECKPOINT"] + "/left", "w").write(str(left))
    sys.exit(0)
if save != "none":
    signal.signal(signal.SIGTERM, stop)
time.sleep(0 if save == "done" else deadline - time.time() - 5)
"""


@pytest.mark.native
def test_a_rule_for_the_time_limit_warns_what_can_save_and_lets_the_rest_finish(me, home):
    (home / "timed.py").write_text(TIMED)

    def submit(name, *saves, wrapper=()):
        keys = {"timeLimit": "1m", "checkpoint": str(home / name), "slurm": {"memory": "300M"}}
        command = [*wrapper, PYTHON, "timed.py", *saves]
        return me.submit(command, rule("time-limit", "resubmit", 1), **keys)

    slower = submit("slower", "600", "0")
    wasteful = submit("wasteful", "never", "never")
    slow = submit("slow", "8", "done")  # the save outlasts KillWait
    in_a_step = submit("step", "8", "done", wrapper=["bash", "-c", 'srun "$@" | cat; :', "script"])
    stock = submit("stock", "none", wrapper=["timeout", "1h"])
    again = "time-limit resubmit"
    assert story(stock.await_end()) == ["succeeded", "none"]
    assert story(slow.await_end()) == ["succeeded", again, "none"]
    assert 8 < float((home / "slow/left").read_text()) <= 15
    assert story(in_a_step.await_end()) == ["succeeded", again, "none"]
    assert 8 < float((home / "step/left").read_text()) <= 15
    assert story(wasteful.await_end()) == ["succeeded", again, "none"]
    assert story(slower.await_end(180)) == ["escalated", again, "time-limit escalate"]
    assert 15 < float((home / "slower/left").read_text()) <= 30


SERVER = """
import os, signal, socket, sys
name = sys.argv[1]
if name == "handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
if name == "ignorer":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
server = socket.create_server(("", 0))
open(f"journal/.{name}", "w").write(f"{socket.gethostname()} {server.getsockname()[1]}")
os.rename(f"journal/.{name}", f"journal/{name}.address")
while True:
    with server.accept()[0] as client:
        client.sendall(name.encode())
"""
# It needs both servers for its last step. A trainer can listen on a port too.
LEARNER = """
import glob, signal, socket, sys, time
if sys.argv[1] == "callbacks":
    from dunscaith.callbacks import should_stop
    metrics = socket.create_server(("", 0))
else:
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    should_stop = lambda: signals
while not should_stop():
    if len(addresses := glob.glob("journal/*.address")) == 2:
        open("journal/training", "a").close()
    time.sleep(0.1)
time.sleep(1)
answers = [socket.create_connection(open(each).read().split()).recv(99) for each in addresses]
open("journal/saved", "wb").write(b" ".join(sorted(answers)))
"""


def serving(me, home, shape, learner, other, **keys):
    """Submit a learner with two servers, in roles, a setup or a script, and see it train."""
    (home / "serve.py").write_text(SERVER)
    (home / "learn.py").write_text(LEARNER)
    lines = [f"{PYTHON} serve.py handler", f"{PYTHON} serve.py {other}"]
    lines.append(f"{PYTHON} learn.py {learner}")
    if shape == "roles":
        roles = [{"name": f"role{at}", "command": each.split()} for at, each in enumerate(lines)]
        job = me.submit(["true"], nodes=3, launch={"roles": roles}, **keys)
    elif shape == "setup":
        job = me.submit(lines[2].split(), launch={"setup": [f"{x} &" for x in lines[:2]]}, **keys)
    else:
        job = me.submit(["bash", "-c", " & ".join(lines) + "; wait"], **keys)
    wait_for((me.journal / "training").exists, "the learner to train", 120)
    return job


@pytest.mark.native
@pytest.mark.parametrize(
    ("shape", "learner", "other"),
    [
        ("roles", "callbacks", "ignorer"),
        ("script", "handler", "plain"),
        ("setup", "handler", "plain"),
    ],
)
def test_at_the_warning_servers_outlast_the_save_and_the_nodes_are_then_freed(
    me, home, shape, learner, other
):
    job = serving(me, home, shape, learner, other, timeLimit="10m", resilience={"grace": "585s"})
    assert story(job.await_end()) == ["failed", "time-limit"]
    assert (me.journal / "saved").read_text() == f"handler {other}"
    me.await_empty_queue()


@pytest.mark.native
@pytest.mark.parametrize(
    ("shape", "learner", "end"),
    [
        ("roles", "handler", "preempted"),
        ("roles", "callbacks", "cancelled"),
        ("script", "callbacks", "cancelled"),
    ],
)
def test_when_slurm_stops_the_job_servers_outlast_the_save(me, cluster, home, shape, learner, end):
    job = serving(me, home, shape, learner, "plain", slurm=SPOT)
    preempt(cluster) if end == "preempted" else cluster.run("scancel", job.slurm_id)
    # With no rule there is no follow-up job, to record a cancel that the accounts show late.
    job.run("wait", check=False)
    assert story(job.status())[1:] == [end]
    me.await_empty_queue()
    assert (me.journal / "saved").read_text() == "handler plain"
    assert len(list(job.record.paths.attempt(1).ends.glob("task-*"))) == job.record.job.nodes


def test_a_role_that_finishes_during_a_stop_has_succeeded(me):
    roles = [{"name": "learner", "command": trainer("finish")}, {"name": "server"}]
    keys = {"timeLimit": "10m", "resilience": {"grace": "590s"}, "launch": {"roles": roles}}
    job = me.submit(trainer("stock"), nodes=2, **keys)
    assert story(job.await_end()) == ["succeeded", "none"]


def test_a_signal_by_hand_to_a_worker_with_the_callbacks_is_no_success(me, cluster):
    code = """if True:
        import os, socket, time
        from dunscaith.callbacks import should_stop
        while not should_stop():
            open("journal/place", "a").write(f"{socket.gethostname()} {os.getpid()} ")
            time.sleep(0.1)
    """
    job = me.submit([PYTHON, "-c", code])
    wait_for((place := me.journal / "place").exists)
    node, pid, *_ = wait_for(lambda: place.read_text().split())
    cluster.run("kill", pid, host=node)
    assert job.await_end()["state"] == "failed"


@pytest.mark.site(conf=["ProctrackType=proctrack/pgid"])
def test_where_slurm_signals_a_process_group_only_our_signal_reaches_the_worker(me, cluster):
    job = me.submit(trainer("save:1"), slurm=SPOT, resilience={"stopSignal": "SIGUSR1"})
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert [name for name, _ in job.marks(1, "signals")[0]] == ["SIGUSR1"]


# Python drops its handlers as it exits, which takes seconds with torch loaded.
LEAVER = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
open("journal/training", "a").close()
signal.sigwait([signal.SIGTERM])
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
open(os.environ["DISPATCH_DONE_FILE"], "a").close()
time.sleep(2)
"""


@pytest.mark.site(conf=NO_CGROUPS)
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_worker_that_leaves_on_slurms_signal_is_not_killed_by_ours(me, cluster, name):
    job = me.submit([PYTHON, "-c", LEAVER], slurm=SPOT, resilience={"stopSignal": name})
    wait_for((me.journal / "training").exists)
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "none"]


@pytest.mark.site(conf=NO_CGROUPS)
def test_an_exit_0_on_slurms_signal_is_no_success_while_the_controller_is_away(me, cluster):
    """Slurm is kept from signalling until the worker has left on a signal sent in its stead."""
    job = me.submit(trainer("train"), slurm=SPOT)
    [place], paths = job.await_training(), job.record.paths.attempt(1)

    def signal(name, pid="$(cat /run/slurmd.pid)"):
        cluster.admin("sh", "-c", f"kill -{name} {pid}", host=place["node"])

    signal("STOP")
    try:
        preempt(cluster)
        preempted = lambda: cluster.run("squeue", "--me", "-hO", "PreemptTime").stdout  # noqa: E731
        wait_for(lambda: any(map(str.isdigit, preempted())))
        cluster.stop_controller()
        signal("TERM", place["pid"])
        wait_for(paths.supervisor_report.exists)
    finally:
        signal("CONT")
    assert '"signalledAt": null' in paths.task_report(0).read_text()
    wait_for(lambda: time.time() > paths.supervisor_report.stat().st_mtime + 4)
    me.run("reconcile", check=False)
    assert job.state.state == "running"
    cluster.start_controller()
    job.run("wait", check=False)
    assert story(job.status()) == ["failed", "preempted"]
