"""The `resilience` extension."""

import json
import os
import time

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer
from tests.cluster.test_causes import preempt

# Slurm's own time-out is far off, so only the heartbeat can notice a node.
slow_slurm = pytest.mark.site(conf=["SlurmdTimeout=300"])
SPARE = {"spareNodes": 1, "nodeTimeout": "6s"}


def test_the_warning_follows_a_limit_that_an_administrator_has_extended(me, cluster):
    resilience = {"stopSignal": "SIGUSR1", "grace": "40s"}
    rules = rule("time-limit", "resubmit")
    job = me.submit(trainer("train", "done"), rules, nodes=2, timeLimit="1m", resilience=resilience)
    deadline = int(job.await_training()[0]["env"]["DISPATCH_DEADLINE"]) + 8
    end = time.strftime("%FT%T", time.gmtime(deadline))
    cluster.admin(
        "scontrol", "update", f"JobId={job.slurm_id}", f"EndTime={end}", env={"TZ": "UTC"}
    )
    assert story(job.await_end()) == ["succeeded", "time-limit resubmit", "none"]
    for [(name, at)] in job.marks(1, "signals"):
        assert name == "SIGUSR1"
        assert at >= deadline - 40.1
    assert len(job.marks(1, "saved")) == 2


@pytest.mark.native
def test_the_stop_signal_comes_at_the_start_of_a_preemptions_grace(me, cluster):
    # The save outlasts KillWait, so it fits only in the grace.
    keys = {"slurm": {"partition": "spot"}, "resilience": {"stopSignal": "SIGUSR1"}}
    job = me.submit(["sh", "-c", " ".join(trainer("save:7")) + "; exit $?"], **keys)
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert job.stop_signals(1, 0) == ["SIGUSR1"]
    assert job.marks(1, "saved")


@slow_slurm
@pytest.mark.parametrize("fault", ["kill", "cut"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_spare_takes_over_in_the_same_allocation(me, cluster, fault, nodes):
    rules = rule("node-lost", "restart")
    job = me.submit(trainer("deaf", "done"), rules, nodes=nodes, resilience=SPARE)
    node = job.await_training()[-1]["node"]
    getattr(cluster, fault)(node)
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert node not in status["attempts"][1]["nodes"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_lost_node_ends_a_job_that_has_a_spare_and_no_rule_for_it(me, cluster, nodes):
    job = me.submit(trainer("train"), nodes=nodes, resilience=SPARE)
    cluster.kill(job.await_training()[-1]["node"])
    assert story(job.await_end()) == ["failed", "node-lost"]


def test_the_allocation_goes_on_when_slurm_takes_the_lost_node_out(me, cluster):
    rules = rule("node-lost non-zero-exit", "restart")
    job = me.submit(trainer("deaf", "trip", "done"), rules, nodes=2, resilience=SPARE)
    cluster.kill(job.await_training()[1]["node"])
    job.await_training(2)
    wait_for(lambda: cluster.run("squeue", "-hj", job.slurm_id, "-o%D").stdout == "2\n")
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "non-zero-exit restart", "none"]
    assert len(set(slurm_ids(status))) == 1


@slow_slurm
def test_a_busy_paused_or_suspended_node_is_not_lost(me, cluster):
    job = me.submit(trainer("train"), rule("node-lost", "restart"), nodes=2, resilience=SPARE)
    node = job.await_training()[1]["node"]
    everything = "pkill -STOP -u hpc; sleep 2; pkill -CONT -u hpc"
    cluster.admin("sh", "-c", everything, host=node)
    cluster.run("timeout", "7", "sh", "-c", "while :; do :; done", host=node, check=False)
    cluster.admin("sh", "-c", "scontrol suspend $0; sleep 10; scontrol resume $0", job.slurm_id)
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "none"]


def test_a_silent_attempt_is_ended_after_its_stacks_are_saved(me):
    resilience = {"stallAfter": "8s"}
    rules = rule("non-zero-exit", "restart")
    job = me.submit(trainer("hang", "done"), rules, nodes=2, resilience=resilience)
    job.await_training()
    assert "last written" in job.run("status").stdout
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert status["attempts"][0]["detail"].startswith("stalled")
    stacks = [path.read_text() for path in job.record.paths.attempt(1).stacks.iterdir()]
    assert len(stacks) == 2
    assert all("main (trainer.py:" in stack for stack in stacks)


def test_one_task_that_prints_is_enough(me):
    job = me.submit(trainer("hang@1"), nodes=2, resilience={"stallAfter": "4s"})
    job.await_training()
    wait_for(lambda: "step 40" in job.run("logs", "--rank", 0, "--tail", 40).stdout)
    assert job.state.state == "running"


@pytest.mark.parametrize(("action", "spares"), [("resubmit", 0), ("restart", 1)])
def test_a_node_that_fails_its_health_check_is_set_aside(me, action, spares):
    check = ["sh", "-c", '[ "$(hostname)" != n2 ] || { echo GPU has fallen off; exit 1; }']
    resilience = {"healthCheck": check, "spareNodes": spares}
    job = me.submit(trainer("done"), rule("launch-failed", action), nodes=2, resilience=resilience)
    status = job.await_end()
    assert story(status) == ["succeeded", f"launch-failed {action}", "none"]
    assert "on n2: healthCheck exited with code 1: GPU has" in status["attempts"][0]["detail"]
    assert status["attempts"][1]["nodes"] == ["n1", "n3"]
    assert job.marks(1, "started") == []


def test_a_node_that_fails_first_twice_is_left_out(me):
    command = ["sh", "-c", '[ "$(hostname)" != n1 ]']
    status = me.submit(command, rule("non-zero-exit", "resubmit", 3)).await_end()
    assert status["state"] == "succeeded"
    assert [attempt["nodes"] for attempt in status["attempts"]] == [["n1"], ["n1"], ["n2"]]


def test_no_node_is_left_out_that_the_job_needs(me):
    job = me.submit(
        trainer("crash:1@0", "crash:1@0", "done"), rule("non-zero-exit", "resubmit"), nodes=3
    )
    assert job.await_end()["state"] == "succeeded"


@pytest.mark.native
def test_memory_grows_after_the_hosts_and_not_after_the_gpus(me):
    job = me.submit(
        trainer("gpu", "eat"),
        rule("out-of-memory", "restart"),
        slurm={"memory": "200M"},
        resilience={"growMemory": {"factor": 4, "max": "700M"}},
    )
    status = job.await_end()
    assert story(status) == ["succeeded", "out-of-memory restart", "out-of-memory resubmit", "none"]
    assert [a["detail"].split()[0] for a in status["attempts"][:2]] == ["GPU", "host"]
    assert "#SBATCH --mem=700M" in job.record.paths.attempt(3).script.read_text()


def test_a_fatal_exit_code_escalates_without_a_retry(me):
    rules = rule("non-zero-exit", "restart")
    job = me.submit(trainer("crash:1", "crash:64"), rules, resilience={"fatalExitCodes": [64]})
    assert story(job.await_end()) == [
        "escalated",
        "non-zero-exit restart",
        "non-zero-exit escalate",
    ]


RECEIVER = """
import http.server
class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer(("", 0), Receiver)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_apprise_tells_a_server_and_its_url_stays_secret(me, cluster):
    server, secret = cluster.start(PYTHON, "-c", RECEIVER), os.urandom(8).hex()
    url = f"json://login:{server.stdout.readline().strip()}/{secret}"
    job = me.submit(trainer("crash:3"), name="fit", resilience={"notify": {"urls": [url]}})
    wait_for(lambda: job.state.changes[-1].delivered)
    message = json.loads(server.stdout.readline())
    assert message["title"] == "fit is failed"
    assert "exited with code 3" in message["message"]
    found = cluster.admin("grep", "-rl", secret, me.root).stdout.split()
    paths = job.record.paths
    assert sorted(found) == [str(paths.notify_urls), str(paths.source)]
    modes = cluster.admin("stat", "-c", "%a", paths.private, *found).stdout.split()
    assert modes == ["700", "600", "600"]


@pytest.mark.parametrize("notifier", [["sleep", "600"], ["false"], ["no-such-program"]])
def test_a_notifier_that_hangs_or_fails_does_not_block_recovery(me, notifier):
    notify = {"command": notifier, "on": ["pending", "running"]}
    rules = rule("non-zero-exit", "resubmit")
    job = me.submit(trainer("crash:1", "done"), rules, resilience={"notify": notify})
    assert story(job.await_end()) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert not any(change.delivered for change in job.state.changes)
