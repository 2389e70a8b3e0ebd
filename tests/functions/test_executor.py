"""An Executor and its futures do what those of `concurrent.futures` do. These run locally."""

import asyncio
import concurrent.futures
import os
import signal
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest

import dunscaith
from dunscaith.errors import BadInputError, DunscaithError, JobFailedError, RecordError
from tests.cluster.handle import wait_for

pytestmark = pytest.mark.timeout(300)
# So that no job has to import pytest.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

ONE_AT_A_TIME = {"extensions": [{"namespace": "sweep", "maxRunning": 1}]}


def local(job=None, **keywords):
    return dunscaith.Executor(job, adapter="local", **keywords)


def when_told(word):
    Path(f"ran-{word}").touch()
    while not os.path.exists(word):
        time.sleep(0.05)
    return word


def test_a_future_is_a_real_one(root):
    called = threading.Event()
    with local() as executor:
        slow, quick = executor.submit(when_told, "go"), executor.submit(int, "ff", base=16)
        slow.add_done_callback(lambda future: time.sleep(0.3) or called.set())
        assert next(concurrent.futures.as_completed([slow, quick])).result() == 255
        wait_for(slow.running)
        with pytest.raises(TimeoutError):
            slow.result(0)
        assert (slow.cancel(), repr(slow)) == (False, f"<JobFuture {slow.id} running>")
        assert dunscaith.status(slow).name == "when_told"
        Path("go").touch()
    assert (slow.result(0), called.is_set()) == ("go", True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    pickles = [*root.glob("jobs/*/*/*.pickle"), *root.glob("jobs/*/*/*.zip")]
    modes = [(each.stat().st_mode & 0o777, each.parent.stat().st_mode & 0o777) for each in pickles]
    assert modes == [(0o600, 0o700)] * 4


def test_asyncio_awaits_a_large_value_from_a_job_file(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "job.yaml").write_text("{name: big, workDir: work, env: {A: b}}")
    data = os.urandom(30_000_000)
    executor = local("job.yaml", set={"env.C": "d"}, root=tmp_path / "other")

    def function():
        return data * 2, os.getcwd(), os.environ["A"] + os.environ["C"], sys.argv[1:]

    async def main():
        return await asyncio.get_running_loop().run_in_executor(executor, function)

    assert asyncio.run(main()) == (data * 2, str(tmp_path / "work"), "bd", [])
    assert dunscaith.status("big", root=tmp_path / "other").state == "succeeded"


def test_map_keeps_the_order_in_chunks_and_beyond_a_sweeps_size(monkeypatch):
    warned = []
    executor = local(warn=warned.append)
    assert list(executor.map(pow, [], [1])) == []
    values = executor.map(lambda a, b: time.sleep(a == 2) or a**b, [2, 3, 4], iter([3, 2]))
    assert (list(values), len(dunscaith.results(values))) == ([8, 9], 2)
    assert [each.result(0) for each in dunscaith.futures(values.id)] == [8, 9]
    assert dunscaith.future(values.futures[1].id).result(0) == 9
    with pytest.raises(BadInputError, match="is a sweep"):
        dunscaith.future(values)

    chunks = executor.map(str, range(3), chunksize=2)
    assert (list(chunks), chunks.futures[0].result(), warned) == (["0", "1", "2"], ["0", "1"], [])
    monkeypatch.setattr("dunscaith.functions.executor.MOST_MEMBERS", 2)
    assert list(executor.map(abs, range(-5, 0))) == [5, 4, 3, 2, 1]
    assert warned == ["a sweep has at most 2 members, so chunksize is 3"]


def test_each_call_can_have_a_checkpoint_of_its_own(tmp_path):
    executor = local({"checkpoint": f"{tmp_path}/runs/${{call}}"})
    one = executor.submit(os.getenv, "DISPATCH_CHECKPOINT")
    places = {*executor.map(os.getenv, ["DISPATCH_CHECKPOINT"] * 2), one.result()}
    assert (len(places), places) == (3, set(map(str, tmp_path.glob("runs/*"))))


def test_a_member_is_cancelled_before_its_turn_and_the_others_run(root):
    values = local(ONE_AT_A_TIME).map(when_told, "abc")
    a, b, c = values.futures
    assert (b.id, b.cancel(), b.cancel()) == (None, True, True)
    assert concurrent.futures.wait([b], 0).done == {b}
    for word in "abc":
        Path(word).touch()
    assert (a.result(), c.result(), Path("ran-b").exists()) == ("a", "c", False)
    assert dunscaith.wait(values).counts == {"succeeded": 2, "cancelled": 1}
    wait_for(lambda: not list(root.glob("active/*")))


def test_shutdown_cancels_only_what_has_not_started_and_resubmit_runs_that():
    values = (executor := local(ONE_AT_A_TIME)).map(when_told, "abc")
    wait_for(values.futures[0].running)
    executor.shutdown(wait=False, cancel_futures=True)
    assert [each.cancelled() for each in values.futures] == [False, True, True]
    for word in "abc":
        Path(word).touch()
    assert next(values) == "a"
    assert dunscaith.wait(values).counts == {"succeeded": 1, "cancelled": 2}
    assert "cancelled before its turn" in str(dunscaith.futures(values)[2].exception(0))
    dunscaith.resubmit(values, failed=True)
    assert [each.result() for each in dunscaith.futures(values)] == ["a", "b", "c"]


def test_a_timeout_or_an_exception_ends_a_map():
    executor = local(ONE_AT_A_TIME)
    values = executor.map(when_told, "ab", timeout=0)
    with pytest.raises(TimeoutError):
        next(values)
    assert (values.futures[1].cancelled(), list(values)) == (True, [])
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(executor.map(next, [iter(())]))


class TwoPartError(Exception):
    def __init__(self, code, *, place):
        super().__init__(f"{code} at {place}")
        self.code = code


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def throw(error):
    raise error


def test_a_future_raises_the_functions_own_exception():
    future = local().submit(lambda: throw(TwoPartError(7, place="home")))
    with pytest.raises(TwoPartError, match=r"^7 at home$") as raised:
        future.result()
    assert raised.value.code == 7
    assert f"in job {future.id}, attempt 1, rank 0" in str(raised.value.__cause__)
    assert "in throw\n    raise error" in str(raised.value.__cause__)
    assert (dunscaith.status(future).cause, "7 at home" in dunscaith.logs(future)) == (
        "non-zero-exit",
        True,
    )


NO_VALUE = {
    "after ValueError: <unlocked": lambda: throw(ValueError(threading.Lock())),
    "after KeyError: <": lambda: throw(KeyError(Unreadable())),
    "cannot be unpickled here: ValueError": Unreadable,
    "non-zero-exit; .* exited with code 3, after SystemExit: 3": lambda: sys.exit(3),
    "exited with code 0, and did not return": sys.exit,
    "non-zero-exit; .*SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@pytest.mark.parametrize("said", NO_VALUE)
def test_a_job_with_no_value_says_why(said):
    future = local().submit(NO_VALUE[said])
    with pytest.raises(JobFailedError, match=f"job {future.id} gave no value: .*{said}") as raised:
        future.result()
    assert raised.value.job_id == future.id


def test_a_value_that_cannot_be_pickled_fails_the_job():
    future = local().submit(lambda: threading.Lock())
    assert "could not be pickled" in future.exception().__notes__[0]
    assert dunscaith.status(future).state == "failed"


def test_only_the_last_attempt_counts():
    def by_attempt():
        match int(os.environ["DISPATCH_ATTEMPT"]), int(os.environ["RANK"]):
            case 1, 1:
                wait = Path(os.environ["DISPATCH_STOP_FILE"]).parents[2] / "private"
                while not list(wait.glob("returned-1*")):
                    time.sleep(0.05)
                raise ValueError("only in the first attempt")
            case 2, 1:
                os._exit(1)
            case 3, 0:
                os._exit(0)
            case place:
                return place

    first = local({"procsPerNode": 2}, retry=["non-zero-exit:1"]).submit(by_attempt)
    assert (type(first.exception()), first.exception().cause) == (JobFailedError, "non-zero-exit")
    dunscaith.resubmit(first)
    assert "did not return" in str(dunscaith.future(first).exception())
    dunscaith.resubmit(first)
    assert dunscaith.future(first).result() == (4, 0)


def test_a_cancel_from_outside_is_an_error_with_its_cause():
    future = local().submit(when_told, "never")
    wait_for(future.running)
    dunscaith.cancel(future)
    assert (future.exception().cause, future.cancelled()) == ("cancelled", False)


def test_a_removed_record_ends_the_wait(root):
    values = local(ONE_AT_A_TIME).map(when_told, "ab")
    wait_for(values.futures[0].running)
    (root / "jobs" / values.id).rename("removed")  # at once, since its supervisor is writing
    assert isinstance(values.futures[1].exception(), RecordError)
    Path("a").touch()
    (root / "active").rename("inactive")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_pickle_is_not_read(root):
    (future := local().submit(int)).result()
    os.chown(next(root.glob("jobs/*/private/returned-1.pickle")), 12345, -1)
    with pytest.raises(DunscaithError, match="belongs to another user"):
        dunscaith.future(future).result()


def script():
    Path("job.sbatch").write_text("#!/bin/bash\ntrue\n")
    return "job.sbatch"


WRONG = {
    "the function is the command": lambda: local({"command": ["true"]}),
    "is a script": lambda: local(script()),
    "or a mapping, not int": lambda: local(4),
    'did you mean "nodes"': lambda: local({"node": 2}),
    "remove image": lambda: local(set={"extensions.launch.image": "./a.sif"}),
    "remove grid": lambda: local({"name": "${x}"}, set={"extensions.sweep.grid.x": [1]}),
    "cannot be pickled": lambda: local().submit(print, threading.Lock()),
    r"put \${call} in it": lambda: local({"checkpoint": "/a"}).map(int, "12"),
    "would share its checkpoint": lambda: local({"checkpoint": "/a"}).map(int, "1", chunksize=2),
    "runs no function": lambda: dunscaith.future(
        dunscaith.submit({"command": ["true"], "nodes": 1}, adapter="local")
    ),
}


@pytest.mark.parametrize("said", WRONG)
def test_a_mistake_is_refused(said):
    with pytest.raises(BadInputError, match=said):
        WRONG[said]()
