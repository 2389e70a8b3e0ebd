"""What the engine relies on in every scheduler.

It imports no other test code, since it also runs as a program on the cluster:
contract.py ADAPTER TRANSPORT.
"""

import os
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from ulid import ULID

from dunscaith.adapter import Phase, Request, find_adapter
from dunscaith.errors import SchedulerError


def keep_contract(scheduler, directory, sleep):
    job_id = str(ULID())

    def submit(number, **terms):
        paths = {"script": directory / f"{number}.sh", "log": directory / f"{number}.log"}
        request = Request("fit", f"{job_id}-{number}", {}, ("sleep", "600"), work_dir="/", **paths)
        request = replace(request, command=("true",), **terms)
        request.script.write_text(scheduler.script(request))
        return scheduler.submit(request)

    def seen(handle):
        [run] = [r for r in scheduler.queue(None) if r.handle == handle and job_id in r.token]
        return run

    def until(look, what):
        for _ in range(400):
            if found := look():
                return found
            sleep(0.3)
        raise AssertionError(f"never saw {what}")

    def reaches(handle, phase, restarts=0):
        def look():
            run = seen(handle)
            return (run.phase, run.restarts) == (phase, restarts) and run

        return until(look, f"{phase} after {restarts} restarts")

    def refuses(order, *arguments):
        try:
            order(*arguments)
        except SchedulerError:
            return True

    scheduler.confirm()
    first = submit(2, held=True, requeueable=True, nodes=2)
    second = submit(3, after=first)
    run = seen(first)
    assert (run.phase, run.holder, run.token) == (Phase.PENDING, "user", f"{job_id}-2")

    scheduler.hold(second)
    assert seen(second).holder == "user"
    scheduler.release(second)
    scheduler.release(first)
    run = reaches(first, Phase.RUNNING)
    assert (len(run.nodes), run.holder, run.signs) == (2, None, ())

    scheduler.requeue(first)
    reaches(first, Phase.RUNNING, restarts=1)
    assert seen(second).phase is Phase.PENDING, "a requeue must not let a successor start"
    scheduler.forbid_requeue(first)
    assert refuses(scheduler.requeue, first)

    scheduler.cancel(first)
    run = reaches(first, Phase.ENDED, restarts=1)
    assert [sign.cause for sign in run.signs] == ["cancelled"]
    assert run.end
    scheduler.cancel(first)
    reaches(second, Phase.RUNNING)
    assert refuses(scheduler.requeue, second)
    scheduler.cancel(second)
    reaches(second, Phase.ENDED)

    awaited = [submit(number, held=True) for number in (4, 5, 6)]
    waiter = submit(7, after_any=tuple(awaited[:2]))
    scheduler.await_any(waiter, awaited[1:])
    scheduler.cancel(awaited[0])
    reaches(awaited[0], Phase.ENDED)
    # The scheduler has had its turn once a later job has started.
    reaches(later := submit(8), Phase.RUNNING)
    scheduler.cancel(later)
    assert seen(waiter).phase is Phase.PENDING, "it no longer waits for the first"
    scheduler.cancel(awaited[2])
    reaches(waiter, Phase.RUNNING)
    assert refuses(scheduler.await_any, waiter, [awaited[1]])
    for handle in (waiter, awaited[1]):
        scheduler.cancel(handle)

    def history(handles):
        runs = scheduler.accounts(handles, {f"{job_id}-2": "fit"}, timedelta(hours=1))
        return [
            (r.restarts, s.cause, s.actor)
            for r in runs
            if r.token == f"{job_id}-2"
            for s in r.signs
        ]

    expected = [(0, "requeued", None), (1, "cancelled", "user")]
    until(lambda: history([first]) == expected, "both runs by id")
    until(lambda: history([]) == expected, "both runs by token")


def main(name, transport):
    adapter = find_adapter(name)
    connection = adapter.locate(os.environ, adapter.namespace.settings(), transport)
    cluster = adapter.connect(connection, None, os.geteuid()).survey().cluster
    keep_contract(adapter.connect(connection, cluster, os.geteuid()), Path.cwd(), time.sleep)


if __name__ == "__main__":
    main(*sys.argv[1:])
