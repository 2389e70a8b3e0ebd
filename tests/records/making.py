"""Records on a real disk, made without a scheduler."""

from datetime import UTC, datetime, timedelta

from ulid import ULID

from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.records import events as e
from dunscaith.records.job import ResolvedJob
from dunscaith.records.root import Root
from dunscaith.submitting.create import open_job

RUNNING = (0, 0, None, None)
SUCCESS = (10, 3590, None, "succeeded")
HOSTILE = '<script>x</script>"\\\n\x1b[2J訓練訓練訓練訓練訓練訓練'


def ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def resolved(**changes):
    job = {"id": str(ULID()), "name": "fit", "created": datetime.now(UTC), "command": ["fit"]}
    job |= {"workDir": "/", "nodes": 1, "timeLimit": "0s", "launch": {}, "resilience": {}}
    job |= {"adapter": "slurm", "cluster": "test", "options": {}, "python": "python"}
    return ResolvedJob.model_validate(job | changes)


def opened(directory, disk=None, **changes):
    return _open(Root(directory, "test", disk).open_to_act(), resolved(**changes))


def _open(root, job):
    private = {root.paths.job(job.id).connection: {"PATH": "/no/slurm"}}
    return open_job(root, job, private)


def lived(directory, *attempts, start=None, **changes):
    """Make a job whose attempts each waited and ran for some seconds, then ended with a cause.

    An attempt is (wait, run, cause, state). With no state it is still running.
    """
    now = [start or datetime.now(UTC)]
    root = Root(directory, "test")
    if not root.exists:
        root.open_to_act()
    root.now = lambda: now[0]
    job = resolved(id=str(ULID.from_datetime(now[0])), created=now[0], **changes)
    record = _open(root, job)
    for number, (wait, run, cause, state) in enumerate(attempts, 1):
        token, handle = f"{job.id}-{record.state.version + 1}", e.Handle(id=str(number))
        record.commit(e.Intended(token=token))
        record.commit(e.Submitted(token=token, handle=handle))
        now[0] += timedelta(seconds=wait)
        place = {"supervisor_node": "n1", "nodes": ("n1", "n2")[: job.nodes]}
        record.commit(e.Claimed(attempt=number, token=token, handle=handle, restarts=0, **place))
        now[0] += timedelta(seconds=run)
        if state:
            ending = Ending(
                cause=cause, detail="<b>why</b>", bad_nodes=["n2"] if cause == "node-lost" else []
            )
            action = {"pending": "resubmit", "held": "hold"}.get(state)
            decision = Decision(state=state, action=action)
            record.commit(e.Ended(attempt=number, ending=ending, decision=decision))
    if record.state.finished:
        root.unmark(record)
    return record


def contents(directory):
    """Map every path under a directory to its bytes and its mtime."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in directory.rglob("*")
    }
