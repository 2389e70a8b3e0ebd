"""setup, prepareJob, prepareNode and cleanUpNode."""

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story, trainer, trainer_line
from tests.cluster.test_causes import preempt

SPARE = {"spareNodes": 1, "nodeTimeout": "6s"}


def note(word):
    return f"echo {word} $(hostname) >>diary"


STAGES = {
    "prepareJob": [note("job")],
    "prepareNode": [note("node")],
    "cleanUpNode": [note("clean")],
}


def diary(home):
    path = home / "diary"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def words(home):
    return [word for word, _ in diary(home)]


def nodes_of(home, wanted):
    return sorted(node for word, node in diary(home) if word == wanted)


def test_a_sourced_file_and_a_function_run_as_in_any_shell(me, home):
    (home / "activate").write_text("old=$(command -v no-such-tool)\nexport ACTIVE=yes\n")
    setup = "source ./activate\nload() { false; export LOADED=yes; }\nif true; then\n  load\nfi"
    env = me.submit(trainer("done"), launch={"setup": setup}).await_training()[0]["env"]
    assert (env["ACTIVE"], env["LOADED"]) == ("yes", "yes")


@pytest.mark.parametrize(
    ("setup", "state"),
    [
        (["source missing", "true"], "failed"),
        (["for each in 1 2; do", "false", "done", "true"], "failed"),
        (["trap 'echo oh' ERR", "false", "true"], "failed"),
        (["set +e", "false"], "succeeded"),
    ],
    ids=["missing", "loop", "own-trap", "set+e"],
)
def test_a_line_that_itself_fails_still_fails_the_launch(me, setup, state):
    status = me.submit(trainer("done"), launch={"setup": setup}).await_end()
    assert story(status) == [state, "launch-failed" if state == "failed" else "none"]


def test_the_setups_exit_trap_runs_after_the_command_however_that_ends(me, home):
    setup = [
        "mkdir scratch.$HOSTNAME",
        "trap 'echo $? $RANK >>diary; sleep 1; rmdir scratch.$HOSTNAME' EXIT",
    ]
    job = me.submit(trainer("trip@0"), nodes=2, launch={"setup": setup})
    job.await_training()
    assert job.run("exec", "--", "true", check=False).returncode  # its mkdir fails
    assert len(list(home.glob("scratch.*"))) == 2
    me.tell("trip")
    assert job.await_end()["attempts"][0]["exitCode"] == 3
    assert sorted(diary(home)) == [["137", "1"], ["3", "0"]]
    assert list(home.glob("scratch.*")) == []


@pytest.mark.native
def test_the_setups_exit_trap_waits_for_the_save(me, cluster, home):
    launch = {"setup": ["trap 'cp journal/1.0.saved copied' EXIT"]}
    job = me.submit(trainer("save:2"), launch=launch, slurm={"partition": "spot"})
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert (home / "copied").exists()


def test_each_stage_runs_once_in_its_turn_on_the_spare_too(me, home):
    command = ["sh", "-c", f"{note('task')}; exec {trainer_line('crash:3', 'crash:4', 'done')}"]
    rules = rule("non-zero-exit", "restart")
    status = me.submit(command, rules, nodes=2, launch=STAGES, resilience=SPARE).await_end()
    assert story(status) == ["succeeded", *["non-zero-exit restart"] * 2, "none"]
    assert words(home) == ["job", *["node"] * 3, *["task"] * 6, *["clean"] * 3]
    assert nodes_of(home, "node") == nodes_of(home, "clean") == ["n1", "n2", "n3"]


def test_a_new_allocation_prepares_its_nodes_and_not_the_job(me, home):
    rules = rule("non-zero-exit", "resubmit", 1)
    job = me.submit(trainer("crash:3", "crash:3", "done"), rules, launch=STAGES, procsPerNode=2)
    assert job.await_end()["state"] == "escalated"
    me.await_empty_queue()
    job.run("resubmit")
    assert job.await_end()["state"] == "succeeded"
    assert words(home) == ["job", *["node", "clean"] * 3]
    assert "prepareJob has succeeded" in job.run("events").stdout
    assert not list(job.record.paths.private.glob("*[eJ][do]*-*-*.json"))


@pytest.mark.parametrize("stage", ["prepareJob", "prepareNode"])
def test_a_failed_preparation_is_run_again_where_it_failed(me, home, stage):
    flaky = '[ $DISPATCH_ATTEMPT$(hostname) != 1n1 ] || { echo "no $WHAT"; false; }'
    launch = STAGES | {stage: [flaky, *STAGES[stage]], "secrets": {"WHAT": "data"}}
    job = me.submit(trainer("done"), rule("launch-failed", "restart"), nodes=2, launch=launch)
    status = job.await_end()
    assert story(status) == ["succeeded", "launch-failed restart", "none"]
    assert status["attempts"][0]["detail"] == f"on n1: {stage} exited with code 1: no data"
    assert "no data" in job.run("logs", "--attempt", 1).stdout
    assert job.marks(1, "started") == []
    assert words(home) == ["job", "node", "node", "clean", "clean"]


@pytest.mark.parametrize("end", ["preempt", "cancel"])
def test_nodes_are_cleaned_up_after_the_save_when_slurm_ends_the_job(me, cluster, home, end):
    clean = ["test -e journal/1.$SLURM_NODEID.saved", note("clean")]
    job = me.submit(trainer("save:1"), nodes=2, launch={"cleanUpNode": clean})
    job.await_training()
    preempt(cluster) if end == "preempt" else job.run("cancel")
    me.await_empty_queue()
    assert nodes_of(home, "clean") == ["n1", "n2"]


def test_a_preemption_in_a_long_preparation_is_a_preemption(me, cluster, home):
    stages = STAGES | {"prepareJob": [note("job"), "[ $DISPATCH_ATTEMPT = 2 ] || sleep 600"]}
    keys = {"launch": stages, "slurm": {"partition": "spot"}}
    job = me.submit(trainer("done"), rule("preempted", "resubmit"), **keys)
    wait_for(lambda: diary(home))
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted resubmit", "none"]
    assert words(home) == ["job", "job", "node", "clean"]


def test_a_spare_is_ready_and_what_its_preparation_started_still_runs(me, cluster, home):
    daemon = "sleep 600 & echo $! >pid.$(hostname)"
    stages = STAGES | {"prepareNode": [daemon, note("node")]}
    command = ["sh", "-c", f"kill -0 $(cat pid.$(hostname)) && exec {trainer_line('deaf', 'done')}"]
    rules = rule("node-lost", "restart")
    job = me.submit(command, rules, nodes=2, launch=stages, resilience=SPARE)
    cluster.kill(job.await_training()[1]["node"])
    assert story(job.await_end()) == ["succeeded", "node-lost restart", "none"]
    assert (nodes_of(home, "node"), nodes_of(home, "clean")) == (["n1", "n2", "n3"], ["n1", "n3"])


@pytest.mark.parametrize(
    ("stage", "lost", "endings"),
    [
        ("prepareJob", "n2", ["node-lost restart"]),
        ("prepareJob", "n3", []),
        ("prepareNode", "n2", ["node-lost restart"]),
    ],
)
def test_a_node_that_is_lost_while_another_prepares(me, cluster, home, stage, lost, endings):
    wait = "touch $(hostname); until [ $(hostname) != n1 -o -e go ]; do sleep 0.1; done"
    launch, rules = STAGES | {stage: [wait]}, rule("node-lost", "restart")
    job = me.submit(trainer("done", "done"), rules, nodes=2, launch=launch, resilience=SPARE)
    wait_for((home / ("n1" if stage == "prepareJob" else lost)).exists)
    cluster.kill(lost)
    wait_for(lambda: cluster.run("squeue", "-hj", job.slurm_id, "-o%D").stdout == "2\n")
    (home / "go").touch()
    assert story(job.await_end()) == ["succeeded", *endings, "none"]


def test_members_share_a_nodes_data_and_the_next_job_waits_for_its_clean_up(me, cluster, home):
    data, keys = "/dev/shm/${DISPATCH_SWEEP_ID}", {"slurm": {"sbatchArgs": ["--nodelist=n1"]}}
    (me.directory("data") / "part").touch()
    gate = "until [ -e go.$0 ]; do sleep 0.1; done"
    launch = {
        "prepareNode": [f"cp -r data {data}"],
        "cleanUpNode": [f"{note('cleaning')}; sleep 3; rm -r {data}", note("clean")],
    }
    command = ["sh", "-c", f"touch up.$0; {gate}; ls {data} >saw.$0; false", "${x}"]
    sweep = me.submit(command, launch=launch, flags=["--sweep=x=a,b"], **keys)
    after = me.submit(["sh", "-c", note("after")], flags=["--after-any", sweep.id])
    wait_for(lambda: len(list(home.glob("up.*"))) == 2, "both members to run on one node")
    (home / "go.a").touch()
    wait_for(lambda: not any(name.startswith("job-0") for name in me.queue("%j")))
    assert diary(home) == []
    (home / "go.b").touch()
    assert after.await_end()["state"] == "succeeded"
    assert [(home / f"saw.{x}").read_text() for x in "ab"] == ["part\n"] * 2
    assert words(home) == ["cleaning", "clean", "after"]


def test_a_job_with_no_clean_up_keeps_its_data_from_anothers_script(me, home):
    (me.directory("data") / "part").touch()
    (home / "tidy.sh").write_text(f"rm -r local/data; {note('clean')}")
    me.directory("local")
    prepare = {"prepareNode": ["cp -rT data local/data"]}
    waits = "touch up.$0; until [ -e go.$0 ]; do sleep 0.1; done; ls local/data/part"
    jobs = {}
    for name, launch in (("a", prepare | {"cleanUpNode": ["sh tidy.sh"]}), ("b", prepare)):
        slurm = {"sbatchArgs": ["--nodelist=n1"]}
        jobs[name] = me.submit(["sh", "-c", waits, name], launch=launch, slurm=slurm)
        wait_for((home / f"up.{name}").exists)
    for name, job in jobs.items():
        assert diary(home) == []
        (home / f"go.{name}").touch()
        assert story(job.await_end()) == ["succeeded", "none"]
    assert words(home) == ["clean"]


def test_each_role_has_its_nodes_prepared(me, home):
    roles = [{"name": "trainer"}, {"name": "rollout", "replicas": 2}]
    assert me.submit(["true"], nodes=3, launch=STAGES | {"roles": roles}).await_end()
    assert words(home) == ["job", *["node"] * 3, *["clean"] * 3]
    assert nodes_of(home, "node") == ["n1", "n2", "n3"]
