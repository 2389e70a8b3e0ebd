"""The local queue, which is a directory. Each job's keeper runs it and writes its state."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dunscaith.adapter import (
    Connection,
    ExecStep,
    Handle,
    Phase,
    Rebuff,
    Request,
    Run,
    Scheduler,
    SubmitError,
    Survey,
)
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Actor, Sign
from dunscaith.spec.words import Cause
from dunscaith_local import keeper

SPOOL = "DUNSCAITH_LOCAL_SPOOL"
# A job's nodes are only names for groups of processes.
NODES = tuple(f"local{number}" for number in range(1, 17))
RETENTION = timedelta(days=7)
REQUEST_TIMEOUT = 10
FOLLOW_UP_TRIES = 120

_SIGNS = {
    "cancelled": Sign(cause=Cause.CANCELLED, detail="its owner cancelled it", actor=Actor.USER),
    "timed-out": Sign(cause=Cause.TIME_LIMIT, detail="the job reached its time limit"),
    "requeued": Sign(cause=Cause.REQUEUED, detail="the job was requeued"),
}
_NEVER = (Cause.PREEMPTED, Cause.NODE_LOST, Cause.NO_CAPACITY, Cause.HELD, Cause.RELEASED)


class LocalScheduler(Scheduler):
    def __init__(self, connection: Connection, cluster: str | None, uid: int) -> None:
        self._connection, self._cluster, self._uid = connection, cluster, uid
        self._spool = Path(connection[SPOOL])

    def survey(self) -> Survey:
        return Survey(
            cluster=os.uname().nodename,
            accounting=True,
            memory_enforced=False,
            kill_wait=keeper.KILL_WAIT,
            version="this machine",
            never=frozenset({*_NEVER, Cause.REQUEUED}),
        )

    def confirm(self) -> None:
        if self._cluster not in (None, os.uname().nodename) or self._uid != os.geteuid():
            raise SchedulerError(f"only its owner can see this job, and only on {self._cluster}")

    def obstacle(self, request: Request) -> str | None:
        if request.nodes + request.spare_nodes > len(NODES):
            return f"this machine stands in for {len(NODES)} nodes at most; lower nodes"
        return None

    def usable_nodes(self, request: Request) -> list[str]:
        return list(NODES)

    def exec_step(self, step: ExecStep) -> tuple[list[str], dict[str, str]]:
        self.confirm()
        if step.image:
            raise SchedulerError("this machine has no Pyxis; set the settings' images to apptainer")
        return [], dict(self._connection)

    def script(self, request: Request) -> str:
        if request.follow_up:
            once = f"{shlex.join(request.runtime)} && exit"
            return f"#!/bin/bash\nfor _ in {{1..{FOLLOW_UP_TRIES}}}; do {once}; sleep 5; done\n"
        step = [sys.executable, "-I", "-S", str(Path(__file__).with_name("step.py"))]
        parts = ([*step, str(part.tasks_per_node), "--", *part.command] for part in request.parts)
        launch = shlex.join(each for argv in parts for each in (str(len(argv)), *argv))
        return f"#!/bin/bash\nexec {shlex.join(request.runtime)} < <(printf '%s\\0' {launch})\n"

    def submit(self, request: Request) -> Handle:
        usable = [node for node in NODES if node not in request.exclude]
        submission = keeper.Submission(
            token=request.token,
            script=str(request.script),
            log=str(request.log),
            nodes=usable[: request.nodes + request.spare_nodes],
            seconds=0 if request.follow_up else request.time_limit.total_seconds(),
            begin=time.time() + request.delay_seconds,
            after=request.after.id if request.after else None,
        )
        try:
            self.confirm()
            job = self._new_job()
            for name, wanted in (("held", request.held), ("requeueable", request.requeueable)):
                if wanted:
                    (job / name).touch()
            _set_awaited(job, request.after_any)
            self._start_keeper(job, submission)
        except (OSError, SchedulerError, subprocess.CalledProcessError) as error:
            raise SubmitError(Rebuff.UNCLEAR, str(error)) from None
        return Handle(id=job.name)

    def queue(self, cluster: str | None) -> list[Run]:
        self.confirm()
        return [runs[-1] for job in self._jobs() if (runs := list(_runs(job)))]

    def accounts(
        self, handles: Collection[Handle], names: Mapping[str, str], age: timedelta
    ) -> list[Run]:
        return [run for job in self._jobs() for run in _runs(job) if run.token in names]

    def cancel(self, handle: Handle) -> None:
        with suppress(FileNotFoundError):
            self._request_state(handle, "cancelled")

    def hold(self, handle: Handle) -> None:
        (self._spool / handle.id / "held").touch()

    def release(self, handle: Handle) -> None:
        (self._spool / handle.id / "held").unlink(missing_ok=True)

    def requeue(self, handle: Handle) -> None:
        job = self._spool / handle.id
        if not (job / "requeueable").exists() or not self._request_state(handle, "requeued"):
            raise SchedulerError(f"job {handle.id} cannot be requeued")

    def forbid_requeue(self, handle: Handle) -> None:
        (self._spool / handle.id / "requeueable").unlink(missing_ok=True)

    def await_any(self, handle: Handle, others: Sequence[Handle]) -> None:
        _set_awaited(job := self._spool / handle.id, others)
        if [run.phase for run in _runs(job)][-1:] != [Phase.PENDING]:
            raise SchedulerError(f"job {handle.id} has started")

    def _jobs(self) -> list[Path]:
        return sorted(self._spool.glob("[0-9]*"), key=lambda job: int(job.name))

    def _new_job(self) -> Path:
        """Create the next job's directory, and remove those of jobs that ended long ago."""
        self._spool.mkdir(0o700, parents=True, exist_ok=True)
        *older, newest = self._jobs() or [self._spool / "0"]
        for job in older:
            with suppress(FileNotFoundError):
                old = job.stat().st_mtime < time.time() - RETENTION.total_seconds()
                if old and not keeper.is_locked(job):
                    shutil.rmtree(job)
        number = int(newest.name)
        while True:
            with suppress(FileExistsError):
                (job := self._spool / str(number := number + 1)).mkdir()
                return job

    def _start_keeper(self, job: Path, submission: keeper.Submission) -> None:
        with (job / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            keeper.write(job, submission, [keeper.RunState("pending")])
            subprocess.run(
                [sys.executable, "-I", "-S", keeper.__file__, str(job)],
                stdin=subprocess.DEVNULL,
                stdout=lock,
                stderr=lock,
                env=self._connection,
                cwd="/",
                start_new_session=True,
                check=True,
            )

    def _request_state(self, handle: Handle, state: str) -> bool:
        """Ask a job's keeper to move it to `state`, and tell whether the keeper has done so."""
        job, deadline = self._spool / handle.id, time.monotonic() + REQUEST_TIMEOUT
        (job / state).touch()
        while (job / state).exists() and keeper.is_locked(job) and time.monotonic() < deadline:
            time.sleep(0.02)
        return not (job / state).exists()


def _set_awaited(job: Path, others: Sequence[Handle]) -> None:
    (draft := job / f"draft-{os.getpid()}").write_text(" ".join(each.id for each in others))
    draft.replace(job / keeper.AFTER_ANY)


def _runs(job: Path) -> Iterator[Run]:
    # In this order, so that a keeper that has just finished is not taken for one that died.
    is_alive = keeper.is_locked(job)
    try:
        submission, runs = keeper.read(job)
    except (FileNotFoundError, json.JSONDecodeError):
        return
    signs: tuple[Sign, ...] = ()
    for restarts, run in enumerate(runs):
        earlier, signs = signs, (_SIGNS[run.state],) if run.state in _SIGNS else ()
        phases = {"pending": Phase.PENDING, "running": Phase.RUNNING}
        phase = phases.get(run.state, Phase.ENDED)
        if is_alive and run is runs[-1] and any(each.busy for each in runs):
            phase = Phase.RUNNING if phase is Phase.RUNNING else Phase.ENDING
        yield Run(
            Handle(id=job.name),
            submission.token,
            phase if is_alive else Phase.ENDED,
            run.state if is_alive or run.state not in phases else "lost",
            restarts=restarts,
            nodes=tuple(submission.nodes),
            reason="it waits for its turn" if phase is Phase.PENDING else "",
            holder=Actor.USER if (job / "held").exists() else None,
            signs=signs,
            earlier_signs=earlier,
            end=datetime.fromtimestamp(run.end, UTC) if run.end else None,
        )
