"""Unlike roles in one heterogeneous job."""

import json

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer, trainer_line
from tests.cluster.test_causes import preempt

ROLLOUT = """
import os, socket
server = socket.create_server(("", int(os.environ["BASE"]) + int(os.environ["DISPATCH_REPLICA"])))
who = "{DISPATCH_ROLE} {DISPATCH_REPLICA} {CUDA_VISIBLE_DEVICES}".format(**os.environ)
while True:
    with server.accept()[0] as client:
        client.sendall(who.encode())
"""
TRAINER = """
import os, socket, time
print("I have", os.environ["CUDA_VISIBLE_DEVICES"])
for replica, host in enumerate(os.environ["DISPATCH_HOSTS_ROLLOUT"].split(",")):
    while (client := socket.socket()).connect_ex((host, int(os.environ["BASE"]) + replica)):
        time.sleep(0.1)
    print(client.recv(100).decode())
open(os.environ["DISPATCH_DONE_FILE"], "w").close()
"""


def gang(*acts):
    """Ranks 0, 1 and 2 are trainer-0, rollout-0 and rollout-1."""
    rollout = {"name": "rollout", "replicas": 2, "resources": {"gpu": "h100:2"}}
    roles = [{"name": "trainer"}, rollout | {"env": {"SIDE": "rollout"}}]
    keys = {"run": trainer_line(*acts), "resources": {"gpu": "h100"}, "env": {"SIDE": "job"}}
    return keys | {"roles": roles}


def test_a_trainer_reaches_two_rollouts_that_have_other_gpus_and_ends_them(me, home):
    (home / "rollout.py").write_text(ROLLOUT)
    (home / "learn.py").write_text(TRAINER)
    keys = gang() | {"env": {"BASE": 4100}, "run": f"{PYTHON} rollout.py"}
    keys["roles"][0]["run"] = f"{PYTHON} learn.py"
    job = me.launch(**keys)
    assert story(job.await_end()) == ["succeeded", "none"]
    said = "I have 0\nrollout 0 0,1\nrollout 1 0,1\n"
    assert job.run("logs", "--role", "trainer").stdout == said
    me.await_empty_queue()


def test_one_roles_exit_does_not_pass_for_anothers_completion(me):
    late = 'touch "$DISPATCH_DONE_FILE" journal/go; sleep 5; exit 5'
    roles = [{"name": "late", "run": late}, {"name": "brief"}]
    status = me.launch(run="until [ -e journal/go ]; do sleep 0.1; done", roles=roles).await_end()
    assert story(status) == ["failed", "non-zero-exit"]


def test_pods_are_listed_read_and_entered_by_role_and_replica(me, home):
    job = me.launch(**gang("train"))
    marks = job.await_training()
    assert [mark["env"]["SIDE"] for mark in marks] == ["job", "rollout", "rollout"]
    pods = json.loads(job.run("pods", "--json").stdout)
    names, nodes = ["trainer-0", "rollout-0", "rollout-1"], [mark["node"] for mark in marks]
    expected = list(zip(names, nodes, [1, 2, 2], strict=True))
    assert [(pod["name"], pod["node"], pod["gpus"]) for pod in pods] == expected

    assert "[rollout-0] attempt 1 rank 1 starts\n" in job.run("logs").stdout
    assert "trainer-0" not in job.run("logs", "--role", "rollout").stdout
    raw = job.run("logs", "--role", "rollout", "--replica", 1).stdout
    assert raw.startswith("attempt 1 rank 2 starts\n")
    who = ("--", "sh", "-c", "echo $(hostname) $DISPATCH_ROLE $CUDA_VISIBLE_DEVICES $SIDE")
    assert job.run("exec", *who).stdout == f"{nodes[0]} trainer 0 job\n"
    assert job.run("exec", "--pod", "rollout-1", *who).stdout == f"{nodes[2]} rollout 0,1 rollout\n"
    assert job.run("shell", "--role", "rollout", input="hostname").stdout == f"{nodes[1]}\n"
    me.run("cp", f"{job.id}:/proc/sys/kernel/ostype", "copied", "--pod", "rollout-1")
    assert (home / "copied").exists()
    refusal = job.run("exec", "--role", "critic", "--", "true", check=False)
    assert "there are trainer-0, rollout-0, rollout-1" in refusal.stderr

    job.run("down")
    me.await_empty_queue()
    assert len(job.marks(1, "saved")) == 3


def test_the_death_of_one_member_stops_all_and_a_rule_recovers_all(me):
    job = me.launch(max_restarts=1, **gang("crash:7@2", "done"))
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit resubmit", "none"]
    first = status["attempts"][0]
    assert (first["failure"]["pod"], first["exitCode"]) == ("rollout-1", 7)
    assert len(job.marks(2, "started")) == 3
    me.await_empty_queue()


@pytest.mark.parametrize("action", ["restart", "requeue"])
def test_a_job_file_has_roles_too_and_every_action(me, action):
    roles = [{"name": "head", "gpusPerNode": 0}, {"name": "hand", "replicas": 2}]
    keys = {"nodes": 3, "gpusPerNode": 2, "launch": {"roles": roles}}
    job = me.submit(trainer("crash:3@1", "done"), rule("non-zero-exit", action), **keys)
    status = job.await_end()
    assert story(status) == ["succeeded", f"non-zero-exit {action}", "none"]
    assert len(set(slurm_ids(status))) == 1
    gpus = [mark["env"].get("CUDA_VISIBLE_DEVICES") for mark in job.marks(2, "started")]
    assert gpus == [None, "0,1", "0,1"]
    me.await_empty_queue()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_gang_survives_the_loss_of_a_node(me, cluster, rank):
    job = me.launch(max_restarts=2, **gang("train", "done"))
    node = job.await_training()[rank]["node"]
    cluster.kill(node)
    wait_for(lambda: job.state.attempts[0].end, "the loss to be seen", 120)
    cluster.boot(node)
    assert story(job.await_end(180)) == ["succeeded", "node-lost resubmit", "none"]
    me.await_empty_queue()
    if rank:  # the supervisor has killed its srun, which must not make Slurm cancel the job
        assert "DUE to SIGNAL" not in job.record.paths.attempt(1).batch_log.read_text()


def test_a_gang_survives_a_preemption(me, cluster):
    job = me.launch(max_restarts=2, **gang("train", "done"))
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted resubmit", "none"]
    me.await_empty_queue()


def test_a_gang_with_more_members_than_there_are_nodes_is_refused(me):
    answer = me.try_launch("--set", "roles.rollout.replicas=3", **gang("done"))
    assert (answer.returncode, me.queue()) == (2, [])
    assert "asks for 4 nodes and partition batch has 3" in answer.stderr


def test_a_gang_is_held_and_released_as_one(me, cluster):
    blocker = ("sbatch", "--parsable", "--nodes=3", "--exclusive", "--wrap=sleep 600")
    number = cluster.run(*blocker, user="ops").stdout.strip()
    job = me.launch(**gang("done"))
    job.run("hold")
    cluster.admin("scancel", number)
    assert me.queue("%r") == ["JobHeldUser"] * 2
    job.run("release")
    assert story(job.await_end()) == ["succeeded", "none"]
