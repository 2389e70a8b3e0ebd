"""`launch.logDir`"""

from tests.cluster.researcher import rule, story, trainer


def test_every_attempts_logs_lie_there_and_outlive_prune(me, home):
    keys = {"name": "../a b", "nodes": 2, "launch": {"logDir": "out/logs"}}
    job = me.submit(trainer("crash:3@1", "train"), rule("non-zero-exit", "restart"), **keys)
    nodes = [each["node"] for each in job.await_training(2)]
    me.tell("finish")
    status = job.await_end()
    own = home / f"out/logs/_._a_b-{job.id}"
    logs = [own / f"attempt-{a}/{nodes[rank]}.task-{rank}.log" for a in (1, 2) for rank in (0, 1)]
    assert status["logDir"] == str(own)
    assert status["attempts"][0]["failure"]["log"] == str(logs[1])
    assert "the loss is not a number" in status["attempts"][0]["failure"]["lastLines"]
    assert "attempt 2 rank 1 starts" in job.run("logs").stdout
    me.await_empty_queue()
    me.run("reconcile")
    job.run("prune")
    assert not job.record.paths.directory.exists()
    firsts = [path.read_text().partition("\n")[0] for path in logs]
    assert firsts == [f"attempt {a} rank {rank} starts" for a in (1, 2) for rank in (0, 1)]


def test_a_log_dir_that_cannot_be_written_costs_no_job_and_no_log(me):
    me.write(trainer("done"), launch={"logDir": "/etc/hostname/logs"})
    answer = me.run("submit", "job.json")
    assert "warning: logDir /etc/hostname/logs cannot be written here" in answer.stderr
    job = me.job(answer.stdout)
    assert story(job.await_end()) == ["succeeded", "none"]
    assert "attempt 1 rank 0 starts" in job.run("logs").stdout
    assert "logDir cannot be written" in job.record.paths.attempt(1).batch_log.read_text()


def test_logs_that_their_owner_has_deleted_break_no_command(me, cluster):
    job = me.submit(trainer("crash:3"), launch={"logDir": "logs"})
    job.await_end()
    cluster.run("rm", "-r", "logs")
    assert job.status()["attempts"][0]["failure"]["lastLines"] == []
    assert "not a number" not in job.run("logs").stdout


def test_logs_under_the_checkpoint_are_no_progress(me, home):
    keys = {"checkpoint": str(home / "run"), "launch": {"logDir": "run/logs"}}
    rules = rule("non-zero-exit", "restart", 5)
    job = me.submit(trainer("crash:3"), rules, resilience={"attemptsWithoutProgress": 2}, **keys)
    assert story(job.await_end()) == [
        "escalated",
        "non-zero-exit restart",
        "non-zero-exit escalate",
    ]
