"""A crash behind a shell fails the job. tests/node/test_shell.py has the rule's cases."""

import pytest

from tests.cluster.researcher import story, trainer_line

PIPE = "sh -c 'echo the loss is not a number; exit 7' 2>&1 | tee -a /dev/null"


def ends(jobs):
    """The cause and the exit code of each job's only attempt."""
    attempts = [job.await_end()["attempts"][0] for job in jobs]
    return [(each["cause"], each["exitCode"]) for each in attempts]


def test_a_crash_behind_a_pipe_or_before_a_later_line_is_a_failure(me, home):
    (home / "train.sh").write_text(f"#!/bin/sh\n{PIPE}\necho done\n")
    (home / "train.sh").chmod(0o755)
    roles = [{"name": "well", "run": "true"}, {"name": "ill", "run": PIPE}]
    jobs = [
        me.submit(["bash", "-c", f"{trainer_line('crash:7')} 2>&1 | tee log"]),
        me.submit(["./train.sh"], launch={"setup": ["true | head -1"]}),
        me.submit(["sh", "-c", PIPE], launch={"launcher": "torchrun"}),
        me.launch(run="sh -c 'exit 7'\ntouch later"),
        me.launch(roles=roles),
    ]
    assert ends(jobs) == [("non-zero-exit", 7)] * len(jobs)
    assert jobs[0].status()["attempts"][0]["failure"]["lastLines"][-1] == "the loss is not a number"
    assert not (home / "later").exists()


def test_a_crash_behind_a_pipe_fails_a_setup_a_preparation_and_a_health_check(me):
    jobs = [me.submit(["true"], launch={key: [PIPE]}) for key in ("setup", "prepareNode")]
    jobs.append(me.submit(["true"], resilience={"healthCheck": ["sh", "-c", PIPE]}))
    for status in (job.await_end() for job in jobs):
        assert story(status) == ["failed", "launch-failed"]
        assert "exited with code 7" in status["attempts"][0]["detail"]


@pytest.mark.native
def test_another_shell_stops_at_a_crash_and_runs_a_healthy_text(me, home, tools):
    shells = tools / "shells/bin"
    (no_bash := home / "bin").mkdir()
    for name in ("sh", "cat", "head", "tr"):
        (no_bash / name).symlink_to(shells / "busybox")
    starts = [[str(shells / name), "-c"] for name in ("zsh", "ksh", "tcsh")]
    starts.append(["env", f"PATH={no_bash}", "sh", "-c"])
    texts = [f"sh -c 'exit {code}' | cat; echo done" for code in (7, 0)]
    jobs = [me.submit([*start, text]) for text in texts for start in starts]
    assert ends(jobs) == [("non-zero-exit", 7)] * len(starts) + [("none", 0)] * len(starts)


@pytest.mark.native
@pytest.mark.usefixtures("images")
def test_a_crash_behind_a_shell_in_an_image_is_a_failure(me):
    jobs = [
        me.submit(["sh", "-c", PIPE], launch={"image": "small"}),
        me.launch(run=f"{PIPE}\necho done", image="small"),
    ]
    assert ends(jobs) == [("non-zero-exit", 7)] * 2
    absent = me.submit(["./absent.sh"], launch={"image": "small"})
    assert story(absent.await_end()) == ["failed", "launch-failed"]
