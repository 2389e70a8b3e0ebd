"""A healthy job is left alone, an unfinished one is no success, and blame goes where it belongs."""

import time

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story, trainer, trainer_line
from tests.cluster.test_causes import preempt

NO_CGROUPS = ["ProctrackType=proctrack/linuxproc"]
GPU_ERROR = "torch.OutOfMemoryError: CUDA out of memory"


def test_a_suspended_job_is_not_warned_by_its_old_limit(me, cluster):
    resilience = {"grace": "105s"}
    job = me.submit(trainer("train"), timeLimit="2m", resilience=resilience)
    old_warning = int(job.await_training()[0]["env"]["DISPATCH_DEADLINE"]) - 105
    cluster.admin("scontrol", "suspend", job.slurm_id)
    wait_for(lambda: time.time() > old_warning + 10)
    cluster.admin("scontrol", "resume", job.slurm_id)
    end = cluster.run("squeue", "-ho", "%e", env={"SLURM_TIME_FORMAT": "%s"}).stdout
    assert story(job.await_end()) == ["failed", "time-limit"]
    [[(_, signalled_at)]] = job.marks(1, "signals")
    assert signalled_at >= int(end) - 105.1


TALKER = """
import os, sys, time
while not os.path.exists("journal/hang"):
    print("step", file=getattr(sys, sys.argv[1]))
    time.sleep(0.2)
    open("journal/talking", "a").close()
time.sleep(600)
"""
MONITOR = "while sleep 0.5; do date; done >monitor &"
REDIRECTED = {
    "torchrun": ["torchrun", "--redirects=3", "--log-dir=out", "talker.py", "stderr"],
    "in a script": ["sh", "-c", "torchrun --redirects=3 talker.py stdout; exit"],
    "shell": ["sh", "-c", f"{MONITOR} {PYTHON} talker.py stdout >out"],
    "pipe": ["sh", "-c", f"{MONITOR} {PYTHON} talker.py stdout | tee out >/dev/null"],
}


@pytest.mark.parametrize("way", REDIRECTED)
def test_redirected_output_counts_and_a_later_hang_is_caught(me, home, way):
    (home / "talker.py").write_text(TALKER)
    seconds = 30 if "torchrun" in " ".join(REDIRECTED[way]) else 8
    job = me.submit(REDIRECTED[way], resilience={"stallAfter": f"{seconds}s"})
    wait_for((me.journal / "talking").exists)
    until = time.monotonic() + seconds + 5
    wait_for(lambda: job.state.finished or time.monotonic() > until)
    assert job.state.state == "running"
    me.tell("hang")
    assert job.await_end()["attempts"][0]["detail"].startswith("stalled")


def test_a_shells_own_loop_is_the_worker_where_no_program_is(me):
    line = "for step in {1..50}; do echo $step; sleep 0.2; done >out"
    job = me.submit(["bash", "-c", line], resilience={"stallAfter": "5s"})
    assert story(job.await_end()) == ["succeeded", "none"]


def test_a_command_that_requeues_itself_at_the_warning_spends_that_rules_budget(me):
    script = f"trap 'scontrol requeue $SLURM_JOB_ID' USR1; {trainer_line('train')} & wait"
    resilience = {"stopSignal": "SIGUSR1", "grace": "35s"}
    rules = rule("requeued", "requeue", 1)
    job = me.submit(["bash", "-c", script], rules, timeLimit="1m", resilience=resilience)
    assert story(job.await_end(180)) == ["escalated", "requeued requeue", "requeued escalate"]
    assert job.marks(1, "saved")
    me.await_empty_queue()


def test_the_node_that_hangs_is_left_out_and_not_its_victim(me):
    timed_out = "RuntimeError: Timed out waiting 1800000ms for recv operation to complete"
    script = f"""
        [ $(hostname) != n2 ] || exec sleep 600
        case $(scontrol show hostnames) in *n2*) echo {timed_out}; exit 1; esac
    """
    status = me.submit(["sh", "-c", script], rule("non-zero-exit", "resubmit"), nodes=2).await_end()
    assert status["state"] == "succeeded"
    assert [each["nodes"] for each in status["attempts"]] == [["n1", "n2"]] * 2 + [["n1", "n3"]]
    assert "n2 gave no error" in status["attempts"][0]["detail"]


FILTERED = "torchrun --nproc-per-node=2 --local-ranks-filter=0 --tee=3 fails.py"
FAILS = f"""
import os, sys, time
time.sleep(float(sys.argv[1]) if os.environ["LOCAL_RANK"] == sys.argv[2] else 600)
sys.exit("Traceback (most recent call last):\\n{GPU_ERROR}")
"""


@pytest.mark.parametrize(
    ("command", "rank"),
    [
        ([*FILTERED.split(), "0", "1"], 1),
        (["sh", "-c", f"{FILTERED} 15 1; exit"], 1),
        (["sh", "-c", f"{PYTHON} fails.py 3 0 >out 2>&1; exit"], 0),
    ],
    ids=["torchrun", "in a script", "shell"],
)
def test_an_error_is_found_where_the_command_sent_it(me, home, command, rank):
    (home / "fails.py").write_text(FAILS)
    status = me.submit(command).await_end(180)
    assert story(status) == ["failed", "out-of-memory"]
    failure = status["attempts"][0]["failure"]
    assert (failure["rank"], failure["lastLines"][-1]) == (rank, GPU_ERROR)


@pytest.mark.parametrize("end", ["preempted", "cancelled", "unknown"])
@pytest.mark.site(conf=NO_CGROUPS)
def test_a_worker_that_has_slurms_signal_long_before_its_shim_has_not_finished(
    me, cluster, home, end
):
    """Slurm is kept from signalling until the worker has left on a signal sent in its stead."""
    job = me.submit(trainer("train"), slurm={"partition": "spot"})
    [place] = job.await_training()
    on_node = {"host": place["node"]}
    cluster.admin("pkill", "-STOP", "-F", "/run/slurmd.pid", **on_node)
    try:
        if end == "preempted":
            preempt(cluster)
            preempted = lambda: cluster.run("squeue", "--me", "-hO", "PreemptTime").stdout  # noqa: E731
            wait_for(lambda: any(map(str.isdigit, preempted())))
        elif end == "cancelled":
            cluster.run("scancel", job.slurm_id)
        else:
            cluster.admin("kill", "-KILL", job.state.attempt.claim.by.pid, **on_node)
            wait_for(lambda: cluster.run("squeue", "--me", "-ht", "COMPLETING").stdout)
        cluster.admin("kill", place["pid"], **on_node)
        wait_for(job.record.paths.attempt(1).task_report(0).exists)
        assert '"signalledAt": null' in job.record.paths.attempt(1).task_report(0).read_text()
    finally:
        cluster.admin("pkill", "-CONT", "-F", "/run/slurmd.pid", **on_node)
    job.run("wait", check=False)
    assert story(job.status())[1:] == [end]


@pytest.mark.site(conf=NO_CGROUPS)
def test_there_a_command_that_finishes_still_succeeds(me):
    assert story(me.submit(trainer("done"), nodes=2).await_end()) == ["succeeded", "none"]


def test_require_done_makes_any_other_exit_0_a_time_limit(me):
    command = ["sh", "-c", '[ $DISPATCH_ATTEMPT$RANK != 20 ] || touch "$DISPATCH_DONE_FILE"']
    rules = rule("time-limit", "resubmit")
    status = me.submit(command, rules, nodes=2, resilience={"requireDone": True}).await_end()
    assert story(status) == ["succeeded", "time-limit resubmit", "none"]
    assert "without creating $DISPATCH_DONE_FILE" in status["attempts"][0]["detail"]


def test_a_command_can_say_by_the_stop_file_that_it_has_not_finished(me):
    job = me.submit(["sh", "-c", 'touch "$DISPATCH_STOP_FILE"'])
    assert story(job.await_end()) == ["failed", "time-limit"]


def test_attempts_that_save_nothing_escalate_within_a_generous_budget(me, home):
    """The second saves, and the fourth never runs."""
    script = '[ $DISPATCH_ATTEMPT != 2 ] || touch "$DISPATCH_CHECKPOINT/weights"; sleep 1; exit 3'
    job = me.submit(
        ["sh", "-c", script],
        rule("non-zero-exit launch-failed", "restart", 100),
        checkpoint=str(home / "saves"),
        launch={"setup": ["[ $DISPATCH_ATTEMPT != 4 ]"]},
        resilience={"attemptsWithoutProgress": 2},
    )
    status, crash = job.await_end(), "non-zero-exit restart"
    last = ["launch-failed restart", "non-zero-exit escalate"]
    assert story(status) == ["escalated", crash, crash, crash, *last]
    assert "2 attempts in a row saved nothing new" in status["reason"]
