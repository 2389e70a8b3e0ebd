"""A secret reaches the job and nothing else."""

from hashlib import sha256
from uuid import uuid4

import pytest

from tests.cluster.handle import KIND, NODES, wait_for
from tests.cluster.researcher import story

PROOF = 'printf %s "$TOKEN" | sha256sum'
SECRET_FILES = "private/secrets*"
DATABASE = "login" if KIND == "native" else "mariadb"


def digest(secret):
    return f"{sha256(secret.encode()).hexdigest()}  -\n"


def holders(cluster, value, *paths, host="login"):
    """The files that hold the value. It goes by stdin, so that the search itself holds none."""
    search = ("sh", "-c", f"grep -rlsaFf - {' '.join(map(str, paths))}")
    return cluster.admin(*search, host=host, input=value, check=False).stdout.split()


def traces(me, *values):
    """Every place that holds a value, of those that Slurm and other users can read."""
    cluster, value = me.cluster, "\n".join(values)
    found = holders(cluster, value, "/var/spool", cluster.logs, "/var/log", host="slurmctld")
    found += holders(cluster, value, "/var/spool/mariadb", host=DATABASE)
    for host in ("login", *NODES):
        found += holders(cluster, value, "/proc/[0-9]*/cmdline", "/var/spool/slurmd", host=host)
    return found + [path for path in holders(cluster, value, me.root) if "/private/" not in path]


def outputs(me, job, *more):
    commands = [(word, job, *flags) for word in ("status", "events") for flags in ((), ["--json"])]
    commands += [("logs", job), ("pods", job), ("list",), ("list", "--json"), ("doctor",)]
    commands += [("report", "--json"), ("reconcile", "--json"), *more]
    answers = [me.run(*command, check=False) for command in commands]
    return "".join(answer.stdout + answer.stderr for answer in answers)


@pytest.mark.site(conf=["AccountingStoreFlags=job_comment,job_env,job_script"])
def test_a_secret_is_nowhere_but_in_the_job(me, cluster, home):
    values = {name: uuid4().hex for name in ("TOKEN", "FILED", "EXPORTED")}
    (home / "secret.env").write_text(f"FILED={values['FILED']}\n")
    run = f'{PROOF}; [ "$FILED" -a "$EXPORTED" ] && touch journal/running && sleep 600'
    (home / "job.yaml").write_text(
        f"kind: job\nnodes: 2\nsecrets: {{TOKEN: x{values['TOKEN']}}}\nrun: |\n  {run}\n"
    )
    launch = ("launch", "job.yaml", "--secrets-file", "secret.env", "--secret", "EXPORTED")
    shell = {"EXPORTED": values["EXPORTED"]}
    answers = [me.run(*launch, *flags, env=shell) for flags in (["--dry-run"], [])]
    job = me.job(answers[1].stdout)
    wait_for(lambda: job.run("logs").stdout == digest(f"x{values['TOKEN']}") * 2)
    wait_for((me.journal / "running").exists)
    # The search can find what Slurm does keep.
    wait_for(lambda: holders(cluster, job.id, "/var/spool/mariadb", host=DATABASE), "the accounts")
    assert any("slurmctld" in path for path in traces(me, job.id))

    text = outputs(me, job.id, ("check", "job.yaml"))
    text += "".join(answer.stdout + answer.stderr for answer in answers)
    for kept in ("--env-vars", "--batch-script"):
        text += cluster.run("sacct", "-j", job.slurm_id, kept).stdout
    assert "dunscaith.runtime supervise" in text
    assert [value for value in values.values() if value in text] == []
    assert traces(me, *values.values()) == []
    [kept] = job.record.paths.directory.glob(SECRET_FILES)
    assert "denied" in cluster.run("cat", kept, user="ops", check=False).stderr

    job.run("cancel")
    me.await_empty_queue()
    assert [holders(cluster, value, me.root) for value in values.values()] == [[], [], []]


def test_a_failed_job_keeps_its_secrets_and_one_that_succeeded_asks_again(me):
    command = ["sh", "-c", f'{PROOF}; [ "$DISPATCH_ATTEMPT" != 1 ]']
    job = me.submit(command, launch={"secrets": {"TOKEN": "first"}})
    assert job.await_end()["state"] == "failed"
    job.run("resubmit")
    assert job.await_end()["state"] == "succeeded"
    assert job.run("logs").stdout == digest("first")
    wait_for(lambda: not list(job.record.paths.directory.glob(SECRET_FILES)))

    refusal = job.run("resubmit", check=False)
    assert refusal.returncode == 2
    assert "give TOKEN again" in refusal.stderr
    assert "give TOKEN again" in job.run("resubmit", "--secret", "TOKN=x", check=False).stderr
    job.run("resubmit", "--secret", "TOKEN", env={"TOKEN": "second"})
    assert story(job.await_end()) == ["succeeded", "non-zero-exit", "none", "none"]
    assert job.run("logs").stdout == digest("second")
