"""Sweeps and chains, with no cron and with no pass but those of their own jobs."""

import json

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story

# Notes its start, its node and its end in `journal`, waits for journal/go, and fails once if told.
MEMBER = """
me=journal/$0.$DISPATCH_ATTEMPT
echo "+ $0 $DISPATCH_SWEEP_INDEX $DISPATCH_SWEEP_ID" >>journal/order; hostname >$me.node
until [ -e journal/go ] || [ -e $me.go ]; do sleep 0.1; done
echo "hello from $0 $1"; echo "{\\"x\\": \\"$0\\"}" >$DISPATCH_RESULT_FILE
echo "- $0" >>journal/order; [ ! -e $me.fail ]
"""


def command(name):
    return ["sh", "-c", MEMBER, name]


def submit_sweep(me, values, *rules, flags=(), shell=None, prefix="", **limits):
    sets = [f"--set=extensions.sweep.{key}={value}" for key, value in limits.items()]
    flags = [f"--sweep=x={','.join(values)}", *sets, *flags]
    return me.submit(command(prefix + "${x}"), *rules, flags=flags, shell=shell)


def order(me):
    path = me.journal / "order"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def started(me):
    return [line[1] for line in order(me) if line[0] == "+"]


def most_at_once(me):
    signs = [1 if line[0] == "+" else -1 for line in order(me)]
    return max(sum(signs[: at + 1]) for at in range(len(signs)))


def node_of(me, name, attempt=1):
    path = me.journal / f"{name}.{attempt}.node"
    return wait_for(lambda: path.exists() and path.read_text().strip(), f"{name} to start", 120)


def states(status):
    return [member["state"] for member in status["jobs"]]


def test_a_sweep_and_what_comes_after_it_run_by_themselves(me):
    me.tell("b.1.fail")
    rules = rule("non-zero-exit node-lost", "resubmit")
    flags = ["--key=k", "--", "an argument"]
    sweep = submit_sweep(me, "abcde", rules, flags=flags, maxRunning=2)
    assert me.run("submit", "job.json", "--sweep=x=z", "--key=k").stdout.strip() == sweep.id
    after = me.submit(command("after"), flags=["--after", sweep.id])
    last = me.submit(command("last"), flags=["--after", after.id])
    wait_for(lambda: len(started(me)) == 2)

    assert sorted(name.partition(".")[0] for name in me.queue("%j")) == ["job", "job-0", "job-1"]
    status = sweep.status()
    assert (status["state"], states(status)) == ("running", ["running"] * 2 + ["pending"] * 3)
    waiting = after.status()
    assert (waiting["state"], waiting["waitsFor"][0]["id"]) == ("pending", sweep.id)
    assert sweep.id in waiting["reason"]
    me.tell("go")

    assert story(last.await_end()) == ["succeeded", "none"]
    assert sorted(started(me)[:-2]) == [*"abbcde"]
    assert (started(me)[-2:], most_at_once(me)) == (["after", "last"], 2)
    assert ["+", "e", "4", sweep.id] in order(me)
    status = sweep.status()
    assert (status["state"], status["counts"]) == ("succeeded", {"succeeded": 5})
    assert [(m["index"], m["params"], m["result"]) for m in status["jobs"]] == [
        (index, {"x": x}, {"x": x}) for index, x in enumerate("abcde")
    ]
    second = me.job(status["jobs"][1]["id"])
    assert story(second.status()) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert second.state.follow_ups == []
    assert "[job-4] hello from e an argument\n" in sweep.run("logs").stdout
    me.await_empty_queue()

    assert "hold a key" in sweep.run("prune").stderr
    assert sweep.run("prune", "--with-keys").stdout.split() == [sweep.id]
    assert {path.name for path in me.root.glob("jobs/*")} == {after.id, last.id}
    assert not list(me.root.glob("active/*"))


def test_a_lost_node_stops_neither_a_sweep_nor_a_chain(me, cluster):
    sweep = submit_sweep(me, "ab", maxRunning=1)
    first = me.submit(command("first"), rule("node-lost", "resubmit"))
    second = me.submit(command("second"), flags=["--after", first.id])
    for node in {node_of(me, "a"), node_of(me, "first")}:
        cluster.kill(node)
    me.tell("go")

    assert story(second.await_end(180)) == ["succeeded", "none"]
    assert story(first.status()) == ["succeeded", "node-lost resubmit", "none"]
    status = sweep.await_end(180)
    assert (status["state"], status["cause"]) == ("failed", "node-lost")
    assert states(status) == ["failed", "succeeded"]
    assert sorted(started(me)) == ["a", "b", "first", "first", "second"]
    me.await_empty_queue()


def test_the_node_dies_just_as_it_would_have_started_the_next_job(me, cluster):
    """The first real sbatch of each job that comes second hangs, until its node is powered off."""
    script = """
    for name in job-1 second; do
      [[ $* = *--job-name=$name.0* && $* != *--test-only* ]] &&
        mkdir $home/journal/hung.$name && sleep 600
    done
    exec $real "$@"
    """
    shell = me.wrap("sbatch", script)
    sweep = submit_sweep(me, "ab", maxRunning=1, shell=shell)
    flags = ["--after", me.submit(command("first")).id]
    second = me.submit(command("second"), flags=flags, name="second", shell=shell)
    nodes = {node_of(me, "a"), node_of(me, "first")}
    me.tell("go")
    wait_for(lambda: len(list(me.journal.glob("hung.*"))) == 2, "both supervisors to call sbatch")
    for node in nodes:
        cluster.kill(node)

    assert [job.await_end(240)["state"] for job in (sweep, second)] == ["succeeded"] * 2
    assert sorted(started(me)) == ["a", "b", "first", "second"]


@pytest.mark.site(profile="one-job")
def test_members_and_dependents_wait_outside_for_the_sites_limit(me, cluster):
    one = submit_sweep(me, "abc", rule("non-zero-exit", "resubmit", 1))
    answer = me.run("submit", "job.json", "--sweep=x=d,e")
    assert "takes no job of yours now" in answer.stderr
    other = me.job(answer.stdout)
    after = me.submit(command("after"), flags=["--after", one.id])
    me.tell("go")

    assert {job.await_end(180)["state"] for job in (one, other, after)} == {"succeeded"}
    assert sorted(started(me)) == ["a", "after", "b", "c", "d", "e"]
    for member in one.status()["jobs"]:
        status = me.job(member["id"]).status()
        assert (story(status), status["budgets"][0]["left"]) == (["succeeded", "none"], 1)


def test_too_many_failures_stop_a_sweep_and_the_failed_can_run_again(me):
    for word in ("go", "a.1.fail", "c.1.fail"):
        me.tell(word)
    sweep = submit_sweep(me, "abcd", maxRunning=1, maxFailed=1)
    doomed = me.submit(command("doomed"), flags=["--after", sweep.id])
    further = me.submit(command("further"), flags=["--after", doomed.id])
    anyway = me.submit(command("anyway"), flags=["--after-any", sweep.id])

    assert story(anyway.await_end()) == ["succeeded", "none"]
    status = sweep.status()
    assert states(status) == ["failed", "succeeded", "failed", "cancelled"]
    assert "maxFailed" in status["reason"]
    assert sweep.run("wait", check=False).returncode == 1
    assert f"{sweep.id} (job), which failed (non-zero-exit)" in doomed.await_end()["reason"]
    assert f"{doomed.id} (job), which was cancelled" in further.await_end()["reason"]

    sweep.run("resubmit", "--ignore-file", "--failed", "--set=command.-=${x}-again")
    doomed.run("resubmit", "--ignore-file")
    assert doomed.run("wait").returncode == 0
    assert started(me) == [*"abc", "anyway", *"acd", "doomed"]
    said = [line.partition("from ")[2] for line in sweep.run("logs").stdout.splitlines()]
    assert said == ["a a-again", "b ", "c c-again", "d d-again"]


def test_a_member_runs_again_beside_the_others_and_a_dropped_turn_is_no_success(me):
    sweep = submit_sweep(me, "ab", maxRunning=2)
    me.tell("a.1.go")
    first = me.job(wait_for(lambda: sweep.status()["jobs"][0]["id"]))
    first.await_end()
    first.run("resubmit", "--ignore-file")
    assert node_of(me, "a", attempt=2)
    for word in ("a.2.go", "b.1.go"):
        me.tell(word)
    assert sweep.await_end()["state"] == "succeeded"

    sweep.run("resubmit", "--ignore-file", "--set=extensions.sweep.maxRunning=1")
    clean_up = me.submit(command("clean"), flags=["--after-any", sweep.id])
    node_of(me, "a", attempt=3)
    sweep.run("cancel")
    assert [(m["state"], m["result"]) for m in sweep.status()["jobs"]] == [("cancelled", None)] * 2
    assert clean_up.state.submission.intent.delay_seconds > 0
    clean_up.run("cancel")
    me.tell("go")
    sweep.run("resubmit", "--ignore-file", "--failed")
    assert sweep.await_end()["counts"] == {"succeeded": 2}
    assert [started(me).count(name) for name in "ab"] == [4, 2]


def test_an_administrators_cancel_stops_a_sweep_until_it_is_resubmitted(me, cluster):
    sweep = submit_sweep(me, "abcd", maxRunning=2)
    wait_for(lambda: len(started(me)) == 2)
    cluster.admin("scancel", *me.queue())
    status = sweep.await_end()
    assert (status["state"], "an administrator" in status["reason"]) == ("escalated", True)
    me.await_empty_queue()
    assert [bool(member["id"]) for member in status["jobs"]] == [True, True, False, False]

    sweep.run("resubmit", "--failed", "--set=extensions.sweep.maxRunning=1")
    second = me.job(status["jobs"][1]["id"])
    assert second.status()["state"] == "pending"
    after = me.submit(command("after"), flags=["--after", second.id])
    me.tell("go")
    assert (after.await_end()["state"], sweep.await_end()["state"]) == ("succeeded",) * 2
    assert [name for name in started(me)[2:] if name not in "cd"] == ["a", "b", "after"]


def test_hold_release_update_and_cancel_reach_the_members(me):
    sweep = submit_sweep(me, "abcd", maxRunning=1)
    node_of(me, "a")
    sweep.run("hold")
    me.tell("a.1.go")
    me.await_empty_queue()
    status = sweep.status()
    assert (status["state"], states(status)) == ("held", ["succeeded", "held", "held", "held"])

    sweep.run("update", "--set=extensions.sweep.maxRunning=2", "--set=command.3=new-${x}")
    sweep.run("release")
    wait_for(lambda: len(started(me)) == 3)
    terminal = me.cluster.run(
        "script", "-qc", f"dunscaith wait {sweep.id} --timeout 1s", "/dev/null"
    )
    assert "[######..................] 1 of 4 finished, 2 in the queue" in terminal.stdout
    sweep.run("cancel")
    me.await_empty_queue()
    status = sweep.status()
    assert (status["state"], states(status)) == ("cancelled", ["succeeded"] + ["cancelled"] * 3)
    assert sorted(started(me)) == ["a", "new-b", "new-c"]
    assert not list(me.root.glob("active/*"))


@pytest.mark.site(profile="accounts")
def test_under_a_limit_of_three_jobs_the_follow_up_keeps_its_place(me, cluster):
    limit = ("sacctmgr", "-i", "modify", "user", "hpc", "set")
    cluster.admin(*limit, "MaxSubmitJobs=3")
    try:
        wait_for(lambda: "MaxSubmitJobs=3" in cluster.admin("scontrol", "show", "assoc_mgr").stdout)
        sweep = submit_sweep(me, "abcde", pack="false")
        node_of(me, "a")
        me.tell("a.1.go")
        node_of(me, "c")
        names = {name.rpartition(".")[0] for name in me.queue("%j")} - {"job-0"}
        assert names == {"job.follow-up", "job-1", "job-2"}
        me.tell("go")
        assert sweep.await_end(180)["counts"] == {"succeeded": 5}
        assert sorted(started(me)) == [*"abcde"]
    finally:
        cluster.admin(*limit, "MaxSubmitJobs=-1")


def test_a_dependent_waits_for_a_job_that_has_escalated(me):
    me.tell("first.1.fail")
    rules = (rule("non-zero-exit", "escalate"), rule("preempted", "resubmit"))
    first = me.submit(command("first"), *rules)
    second = me.submit(command("second"), flags=["--after", first.id])
    me.write(["true"], slurm={"sbatchArgs": [f"--dependency=afterok:{first.slurm_id}"]})
    refused = me.run("submit", "job.json", check=False)
    assert refused.returncode
    assert f"pass --after {first.id}" in refused.stderr
    me.tell("go")
    first.await_end()
    me.await_empty_queue()
    assert (second.status()["state"], "escalated" in second.status()["reason"]) == ("pending", True)
    assert "an unfinished job comes after" in first.run("prune").stderr

    first.run("resubmit", "--ignore-file")
    assert story(second.await_end()) == ["succeeded", "none"]
    assert started(me) == ["first", "first", "second"]


def test_every_member_is_checked_before_any_is_queued(me, cluster):
    me.write(["true"], slurm={"memory": "${memory}"})
    refused = me.run("submit", "job.json", "--sweep=memory=1G,100G", check=False)
    assert (refused.returncode, "would refuse" in refused.stderr) == (2, True)
    assert me.run("submit", "job.json", "other.json", check=False).returncode == 2
    assert (me.queue(), list(me.root.glob("jobs/*"))) == ([], [])

    # Nodes that are down are no reason to refuse it.
    cluster.admin("scontrol", "update", "NodeName=n[1-3]", "State=DRAIN", "Reason=test")
    planned = me.run("submit", "job.json", "--sweep=memory=1G,2G", "--dry-run", "--json")
    assert [each["params"] for each in json.loads(planned.stdout)["jobs"]] == [
        {"memory": "1G"},
        {"memory": "2G"},
    ]
    assert (
        "# member 1 (memory=2G): true"
        in me.run("submit", "job.json", "--sweep=memory=1G,2G", "--dry-run").stdout
    )


# Waits for its turn, and then crashes for a value that starts with 9.
FIT = """
until [ -e journal/$0.go ]; do sleep 0.1; done
case $0 in 9*) echo "ValueError: loss is $0 in $PWD/$0 on $(hostname)"; exit 1;; esac
mkdir -p runs/$0; echo "{\\"loss\\": $0}" >runs/$0/all_results.json
"""


@pytest.mark.parametrize("pack", ["false", "true"])
def test_a_sweep_grows_and_a_script_follows_each_of_its_members(me, pack):
    def results(job, key):
        return [(each["result"] or {}).get(key) for each in job.status()["jobs"]]

    launch = {"resultFile": "runs/${lr}/all_results.json"}
    packing = [f"--set=extensions.sweep.pack={pack}", "--set=timeLimit=10m"]
    fit = me.submit(
        ["sh", "-c", FIT, "${lr}"], flags=["--sweep=lr=1,2,91,92", *packing], launch=launch
    )
    # For lr=2 it writes nothing, so the file that it finds is the other sweep's.
    line = '[ $1 = 2 ] || echo "{\\"score\\": ${1}0}" >runs/$1/all_results.json'
    flags = [f"--after-each={fit.id}", f"--set=extensions.launch.resultFile={launch['resultFile']}"]
    flags += ["--set=extensions.sweep.maxRunning=1", *packing, "--", "${lr}"]
    score = me.submit_script(line, flags=flags)
    (me.home / "job.json").unlink()
    (me.home / "job.sbatch").unlink()
    for sweep in (fit, score, fit):
        sweep.run("resubmit", "--sweep=lr=3,1.0")

    for word in ("3.go", "91.go", "92.go"):
        me.tell(word)
    expected = ["pending", "pending", "cancelled", "cancelled", "succeeded"]
    wait_for(lambda: states(score.status()) == expected, "the last member to be followed", 90)
    for word in ("1.go", "2.go"):
        me.tell(word)

    status = score.await_end()
    assert states(status) == ["succeeded", "succeeded", "cancelled", "cancelled", "succeeded"]
    assert results(score, "score") == [10, None, None, None, 30]
    assert "left from an earlier run" in status["jobs"][1]["resultError"]
    [group] = fit.await_end()["failures"]
    assert (group["members"], group["error"][:22]) == ([2, 3], "ValueError: loss is 91")
    assert results(fit, "loss") == [1, 2, None, None, 3]
    me.await_empty_queue()


def test_an_array_follows_an_array_task_by_task(me):
    def ran():
        return path.read_text().split() if (path := me.journal / "ran").exists() else []

    def submit(name, *flags):
        line = f"echo {name}$SLURM_ARRAY_TASK_ID >>journal/ran"
        wait = f"until [ {name} = b -o -e journal/$SLURM_ARRAY_TASK_ID.go ]; do sleep 0.1; done"
        return me.submit_script("#SBATCH --array=0-1", wait, line, flags=flags)

    first = submit("a")
    second = submit("b", f"--after-each={first.id}")
    for sweep in (first, second):
        sweep.run("resubmit", "--ignore-file", "--sweep=SLURM_ARRAY_TASK_ID=5")
    for number in (5, 1, 0):
        me.tell(f"{number}.go")
        wait_for(lambda task=f"b{number}": task in ran(), "the task that follows it")
    assert second.await_end()["state"] == "succeeded"
    assert ran() == ["a5", "b5", "a1", "b1", "a0", "b0"]
