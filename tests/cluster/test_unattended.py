"""With no cron, jobs go on through a refusal, a failed call, a long save and a lost node."""

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story, trainer
from tests.cluster.test_sweeps import MEMBER, node_of, started, states

# Answers the first calls for a follow-up job with the lines of `answers`, and lists all of them.
TROUBLED = """
[[ $* == *follow-up* ]] || exec $real "$@"
echo "$*" >>"$home/calls"
answer=$(sed -n "$(wc -l <"$home/calls")p" "$home/answers")
[[ $answer ]] || exec $real "$@"
echo "sbatch: error: Batch job submission failed: $answer" >&2; exit 1
"""
REFUSED = "Invalid account or account/partition combination specified"
BUSY = "Resource temporarily unavailable"


def test_a_trouble_that_passes_neither_enlarges_a_follow_up_job_nor_loses_it(me, home):
    shell = me.wrap("sbatch", TROUBLED)
    for answers in ([REFUSED], ["", "", REFUSED], ["", "", BUSY, "", BUSY]):
        (home / "answers").write_text("\n".join(answers))
        for stale in (home / "calls", me.root / "sites/test.jsonl"):
            stale.unlink(missing_ok=True)
        me.write(trainer("train"), [rule("node-lost", "resubmit")], gpusPerNode=1)
        answer = me.run("submit", "job.json", env=shell)
        calls = (home / "calls").read_text().splitlines()
        submitted = [each for each in calls if "--test-only" not in each]
        assert len(calls) > len(answers)
        assert answer.stderr == ""
        assert submitted
        assert not any("gpu" in each for each in submitted)
        assert me.job(answer.stdout).state.is_followed
        me.job(answer.stdout).run("cancel")


@pytest.mark.site(profile="one-job")
def test_a_sweep_with_room_for_one_job_outlives_a_long_save_and_a_lost_node(me, cluster):
    saves_for_long = ["sh", "-c", f"trap 'sleep 600' TERM; {MEMBER}", "${x}"]
    sweep = me.submit(
        saves_for_long, flags=["--sweep=x=a,b,c", "--set=extensions.sweep.pack=false"]
    )
    node_of(me, "a")
    [first] = me.queue()
    cluster.run("scancel", first)
    cluster.kill(node_of(me, "b"))
    me.tell("c.1.go")
    wait_for(lambda: sweep.state.finished, "the sweep to end with no reconcile", 240)
    status = sweep.status()
    assert states(status) == ["cancelled", "failed", "succeeded"]
    assert story(me.job(status["jobs"][1]["id"]).status()) == ["failed", "node-lost"]
    assert started(me) == ["a", "b", "c"]
