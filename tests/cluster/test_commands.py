"""The commands that read, as a user and as an operator use them."""

import json

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story, trainer


def test_submit_prints_the_id_alone_and_follows_on_stderr(me):
    text = json.dumps({"command": trainer("crash:3", "done"), "nodes": 1})
    text = text[:-1] + ", recovery: {rules: [{on: [non-zero-exit], action: restart, budget: 1}]}}"
    answer = me.run("submit", "-", "--follow", input=text)
    assert len(answer.stdout) == len("01ARZ3NDEKTSV4RRFFQ69G5FAV\n")
    lines = ["attempt 1 rank 0 starts", "the loss is not a number", "--- attempt 2 ---"]
    assert answer.stderr.splitlines()[:4] == [*lines, "attempt 2 rank 0 starts"]


def test_status_as_json_keeps_its_contract(me):
    me.write(trainer("crash:3", "done"), [rule("non-zero-exit", "resubmit")], name="demo", nodes=2)
    status = json.loads(me.run("submit", "job.json", "--wait", "--json").stdout)
    assert status.items() >= {"name": "demo", "state": "succeeded", "cause": "none"}.items()
    first = status["attempts"][0]
    expected = {"number": 1, "exitCode": 3, "action": "resubmit", "rule": 0, "nodes": ["n1", "n2"]}
    assert first.items() >= expected.items()
    assert all(first[key].endswith("Z") for key in ("submitted", "started", "ended"))
    for word in (status["id"], status["id"][:12].lower(), "demo", first["schedulerId"]):
        assert json.loads(me.run("status", word, "--json").stdout)["id"] == status["id"]
    events = json.loads(me.run("events", "demo", "--json").stdout)
    assert [event["kind"] for event in events[:2]] == ["opened", "intended"]


def test_a_pending_job_says_why_and_wait_times_out(me, cluster):
    cluster.run("sbatch", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 600", user="ops")
    job = me.submit(trainer("done"))
    wait_for(lambda: "waiting for nodes to come free" in job.run("status").stdout)
    assert job.run("wait", "--timeout", "1s", check=False).returncode == 124
    assert job.run("logs").stdout == ""


def test_logs_by_node_rank_and_tail_and_followed_to_the_end(me, cluster):
    job = me.submit(trainer("train"), nodes=2, procsPerNode=2)
    follower = cluster.start("dunscaith", "logs", "-f", "--rank", 3, job.id)
    assert follower.stdout.readline() == "attempt 1 rank 3 starts\n"
    node = job.await_training()[3]["node"]
    me.tell("finish")
    assert follower.wait(60) == 0
    lines = job.run("logs", "--node", node, "--tail", 1, "--label").stdout.splitlines()
    assert [line.partition("] ")[0] for line in lines] == [f"[{node} rank 2", f"[{node} rank 3"]
    assert job.run("logs", "--rank", 4, check=False).returncode == 2


def test_another_user_can_read_the_root_and_cannot_act_on_it(me, cluster):
    job = me.submit(trainer("train"))
    job.await_training()
    as_operator = {"user": "ops", "env": {"DUNSCAITH_ROOT": me.root}, "check": False}
    status = json.loads(job.run("status", "--json", **as_operator).stdout)
    assert (story(status), status["warning"]) == (["running", "none"], "")
    assert "rank 0 starts" in job.run("logs", **as_operator).stdout
    for argv in (("cancel", job.id), ("hold", job.id), ("reconcile",)):
        assert "who alone can act" in me.run(*argv, **as_operator).stderr
    assert job.state.state == "running"


def test_a_quiet_pass_is_silent_and_asks_slurm_once(me, home):
    for tool in ("squeue", "sacct", "scontrol", "sinfo"):
        shell = me.wrap(tool, f'echo {tool} >>"$home/asked"; exec $real "$@"')
    jobs = [me.submit(trainer("train"), rule("node-lost", "resubmit"), shell=shell) for _ in "abc"]
    wait_for(lambda: len(list(me.journal.glob("once.*"))) == len(jobs))
    (home / "asked").unlink()
    answer = me.run("reconcile")
    assert (answer.stdout, answer.stderr, (home / "asked").read_text()) == ("", "", "squeue\n")


def test_an_operator_lists_several_roots_and_sees_no_secret(me, cluster):
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    held, waiting = (me.submit(trainer("done"), env={"TOKEN": "s3cret"}) for _ in range(2))
    own = cluster.new_home("ops") / "root"
    me.run("submit", me.home / "job.json", "--root", own, user="ops")
    cluster.admin("scontrol", "hold", held.slurm_id)
    listing = ("find", me.root, "-printf", "%p %T@\n")
    before, roots = cluster.run(*listing).stdout, ("--root", me.root, "--root", own)

    _, marked, why, *others = me.run("list", *roots, user="ops").stdout.splitlines()
    assert marked.split()[:5] == ["!", held.id[:17], "hpc", "job", "held"]
    assert why == "    an administrator holds it"
    assert [line.split()[1] for line in others] == ["ops", "hpc"]
    assert len(json.loads(me.run("report", "--json", *roots, user="ops").stdout)["jobs"]) == 3
    me.run("doctor", *roots[:2], user="ops")
    for argv in (("prune", "--older-than", "0s"), ("doctor", "--probe"), ("release", waiting.id)):
        assert me.run(*argv, *roots[:2], user="ops", check=False).returncode == 1
    assert cluster.run("grep", "-r", "s3cret", me.root, user="ops", check=False).stdout == ""
    assert cluster.run(*listing).stdout == before


def test_list_shows_an_end_that_nobody_has_recorded(me, cluster):
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    job = me.submit(trainer("done"))
    assert json.loads(me.run("list", "--json").stdout)[0]["state"] == "pending"
    cluster.run("scancel", job.slurm_id)
    wait_for(lambda: json.loads(me.run("list", "--json").stdout)[0]["state"] == "cancelled")
    assert not job.state.finished


def verdicts(answer):
    return {check["name"]: check["verdict"] for check in json.loads(answer.stdout)}


def test_the_doctors_probe_proves_that_the_nodes_see_the_root(me):
    found = verdicts(me.run("doctor", "--probe", "--json"))
    assert {found[name] for name in ("scheduler", "accounting", "root", "probe")} == {"ok"}
    assert found["watcher"] == "warning"
    unshared = me.run("doctor", "--probe", "--root", "/dev/shm/unshared", check=False)
    assert unshared.returncode == 1
    assert "launch-failed" in unshared.stdout
    assert me.queue() == []


def test_the_transport_is_refused_with_a_remedy_where_pyslurm_does_not_fit(me, cluster, home):
    if not cluster.run("python", "-c", "import pyslurm", check=False).returncode:
        pytest.skip("the pyslurm that is installed fits, and comes before any on PYTHONPATH")
    me.configure("transport: pyslurm")
    me.write(trainer("done"))
    (home / "pyslurm-20.2.0.dist-info").mkdir()
    (home / "pyslurm-20.2.0.dist-info/METADATA").write_text("Name: pyslurm\nVersion: 20.2.0\n")
    answer = me.run("submit", "job.json", env={"PYTHONPATH": home}, check=False)
    assert answer.returncode == 3
    assert "pyslurm 20.2 does not match this site's Slurm" in answer.stderr
    assert "pip install 'pyslurm==" in answer.stderr
    assert "pyslurm is not installed" in me.run("submit", "job.json", check=False).stderr
