"""Jobs on a cluster whose hosts each have the home, and so the record root, on real NFS.

The tests themselves read and write the server's copy.
"""

import pytest

from tests.cluster.researcher import rule, slurm_ids, story, trainer, trainer_line

# The guest has one slow processor, and its cgroups cannot limit swap.
pytestmark = pytest.mark.site(accounting=False, memory_limits=False, conf=["SlurmdTimeout=300"])
TIMEOUT = 300

# Rank 1 sees that there is no checkpoint. Rank 0 then saves one and crashes, and both look again.
RESUMING = """
for file in here.pt "$DISPATCH_CHECKPOINT/there.pt"; do
  [ ! -e "$file" ] || echo "$DISPATCH_ATTEMPT $RANK ${file##*/}" >>journal/found
done
touch journal/looked.$RANK
[ $DISPATCH_ATTEMPT = 1 ] || exec %s
[ $RANK = 0 ] || exec sleep 600
until [ -e journal/looked.1 ]; do sleep 0.2; done
touch here.pt "$DISPATCH_CHECKPOINT/there.pt"
exit 3
"""
# Reads what the member or job before it wrote, on whichever node that ran.
STEP = """
cat made.* >journal/$0.saw 2>/dev/null
echo $0 >made.$0
echo "{\\"x\\": \\"$0\\"}" >$DISPATCH_RESULT_FILE
touch $DISPATCH_DONE_FILE
"""


def test_a_restart_finds_the_checkpoint_on_both_nodes_and_the_stop_file_stops_them(me):
    command = ["sh", "-c", RESUMING % trainer_line("poll")]
    keys = {"nodes": 2, "checkpoint": str(me.home / "out"), "resilience": {"stopSignal": "none"}}
    job = me.submit(command, rule("non-zero-exit", "restart"), **keys)
    assert len({each["node"] for each in job.await_training(2, TIMEOUT)}) == 2
    found = sorted((me.journal / "found").read_text().splitlines())
    assert found == ["2 0 here.pt", "2 0 there.pt", "2 1 here.pt", "2 1 there.pt"]
    job.run("cancel")
    me.await_empty_queue()
    assert story(job.await_end(TIMEOUT))[:2] == ["cancelled", "non-zero-exit restart"]
    assert len(job.marks(2, "saved")) == 2


def test_a_sweep_and_the_job_after_it_run_in_turn_and_their_results_are_seen(me):
    flags = ["--sweep=x=a,b", "--set=extensions.sweep.maxRunning=1"]
    done = {"requireDone": True}
    sweep = me.submit(["sh", "-c", STEP, "${x}"], flags=flags, resilience=done)
    flags, elsewhere = ["--after", sweep.id], {"exclude": ["n1"]}
    last = me.submit(["sh", "-c", STEP, "last"], flags=flags, resilience=done, slurm=elsewhere)
    assert sweep.status()["jobs"][1].get("result") is None
    last.run("wait", timeout=TIMEOUT)
    status = sweep.status()
    assert [(each["state"], each["result"]) for each in status["jobs"]] == [
        ("succeeded", {"x": x}) for x in "ab"
    ]
    assert story(last.status()) == ["succeeded", "none"]
    saw = [(me.journal / f"{name}.saw").read_text().split() for name in ("a", "b", "last")]
    assert saw == [[], ["a"], ["a", "b"]]
    me.await_empty_queue()


def test_a_script_learns_which_rank_failed_on_another_node(me):
    line = f"srun -K {trainer_line('crash:3@1', 'done')} | tee log"
    job = me.submit_script("#SBATCH --nodes=2", line, flags=["--retry=non-zero-exit"])
    status = job.await_end(TIMEOUT)
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    failure = status["attempts"][0]["failure"]
    assert (failure["node"], failure["lastLines"][-1]) == ("n2", "the loss is not a number")
    me.await_empty_queue()


def test_another_node_takes_over_from_the_first(me, cluster):
    resilience = {"spareNodes": 1, "nodeTimeout": "20s"}
    restart = rule("node-lost", "restart")
    job = me.submit(trainer("deaf", "done"), restart, nodes=2, resilience=resilience)
    job.await_training(timeout=TIMEOUT)
    cluster.kill(first := job.state.attempt.claim.supervisor_node)
    status = job.await_end(TIMEOUT)
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert job.state.attempt.claim.supervisor_node != first
