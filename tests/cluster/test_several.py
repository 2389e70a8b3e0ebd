"""One command for several jobs, by name or by selector."""

import json

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, trainer

LATER = {"sbatchArgs": ["--begin=now+3600"]}


def states(answer):
    return [(each["name"], each["state"]) for each in json.loads(answer.stdout)]


def test_jobs_are_held_released_and_cancelled_together(me):
    for name in ("fit-a", "fit-b", "other"):
        me.submit(["true"], name=name, slurm=LATER)
    assert me.run("cancel", "fit-a", "mistyped", check=False).returncode == 2
    held = me.run("hold", "--name", "fit-*", "--json")
    assert states(held) == [("fit-a", "held"), ("fit-b", "held")]
    released = me.run("release", "fit-b", "fit-a", "fit-b", "--json")
    assert states(released) == [("fit-b", "pending"), ("fit-a", "pending")]
    assert json.loads(me.run("cancel", "fit-a", "--json").stdout)["state"] == "cancelled"

    partly = me.run("hold", "fit-a", "fit-b", "--json", check=False)
    assert (partly.returncode, states(partly)) == (1, [("fit-b", "held")])
    assert "is already cancelled" in partly.stderr
    timed_out = me.run("wait", "fit-a", "fit-b", "--timeout", "1s", "--json", check=False)
    assert (timed_out.returncode, len(states(timed_out))) == (124, 2)
    assert states(me.run("cancel", "--since", "1d", "--json")) == [
        ("fit-b", "cancelled"),
        ("other", "cancelled"),
    ]
    me.await_empty_queue()
    assert me.run("resubmit", "--since", "1d").stderr == "no job that matches is one to resubmit\n"


def test_a_selector_runs_nothing_again_that_has_succeeded(me):
    good = me.submit(["true"], name="fit-good")
    bad = me.submit(trainer("crash:3", "done"), name="fit-bad")
    flags = ("--sweep", "code=0,3")
    script = "echo ${code} >>runs; [ $DISPATCH_ATTEMPT = 2 ] || exit ${code}"
    me.submit(["sh", "-c", script], name="fit-sweep", flags=flags)
    after = me.submit(["true"], name="next", flags=("--after", bad.id))
    assert me.run("wait", "--name", "fit-*", check=False).returncode == 1
    assert after.await_end()["state"] == "cancelled"
    me.run(
        "resubmit", "--ignore-file", "--since", "1d", "--state", "failed", "--state", "cancelled"
    )
    assert {state for _, state in states(me.run("wait", "--since", "1d", "--json"))} == {
        "succeeded"
    }
    assert len(good.state.attempts) == 1
    assert sorted((me.home / "runs").read_text().split()) == ["0", "3", "3"]


def test_a_selector_leaves_out_a_job_that_was_submitted_afresh(me):
    saves = str(me.home / "saves")
    mistyped = me.submit(["false", "mistyped"], checkpoint=saves)
    repeated, repeat, other = (me.submit(["false", word]) for word in ("same", "same", "other"))
    assert me.run("wait", "--since", "1d", check=False).returncode == 1
    mended = me.submit(["true"], checkpoint=saves, slurm=LATER)
    answer = me.run("resubmit", "--ignore-file", "--state", "failed", "--json")
    assert [each["id"] for each in json.loads(answer.stdout)] == [repeat.id, other.id]
    for old, new in ((mistyped, mended), (repeated, repeat)):
        assert f"{old.id} is left out: job {new.id} has taken its place" in answer.stderr
    repeated.run("resubmit", "--ignore-file")
    assert len(repeated.state.attempts) == 2


def test_wait_looks_after_all_its_jobs_at_once(me, cluster):
    """The first ends only when the second has been recovered, which only a pass can do."""
    me.watch()
    first = me.submit(["sh", "-c", "until [ -e ran ]; do sleep 1; done"])
    second = me.submit(["touch", "ran"], rule("cancelled", "resubmit"), slurm=LATER)
    cluster.run("scancel", second.slurm_id)
    waiter = cluster.start("dunscaith", "wait", first.id, second.id)
    wait_for(lambda: second.state.attempt.number == 2 and second.state.attempt.handle, "a new job")
    cluster.run("scontrol", "update", f"JobId={second.slurm_id}", "StartTime=now")
    waiter.communicate()
    assert waiter.returncode == 0
