"""Reads the logs of a job or a sweep as one text, for the Python API."""

from dunscaith.errors import BadInputError
from dunscaith.query.logs import ALL, Choice, Log, Reader, latest_attempt, launch_logs, task_logs
from dunscaith.records.lookup import refuse_sweep
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.sweep import Sweep


def log_text(
    root: Root, record: Record, attempt: int | str | None, choice: Choice, tail: int | None
) -> str:
    """Return the chosen logs one after another. Unless there is only one, label each line."""
    if isinstance(attempt, int):
        refuse_sweep(record)
        if not 1 <= attempt <= (last := len(record.state.attempts)):
            raise BadInputError(f"the attempts of job {record.id} are 1 to {last}")
    if tail is not None and tail < 0:
        raise BadInputError("tail takes a number of lines that is at least 0")
    jobs, reader, parts = [record], Reader(), list[bytes]()
    if terms := record.job.sweep:
        jobs = list(filter(None, map(Sweep(root, record).member, range(terms.size))))
    for job, number in ((each, n) for each in jobs for n in _numbers(each, attempt)):
        logs = _logs(job, number, choice)
        if not (logs or terms or attempt == ALL) and task_logs(job, number, Choice()):
            raise BadInputError(f"attempt {number} has no log of that node or rank")
        for log in logs:
            names = [*([job.job.name] if terms else []), *([log.label] if logs[1:] else [])]
            prefix = f"[{' '.join(names)}] ".encode() if names else b""
            if tail is not None:
                reader.skip_to_tail(log, tail)
            lines = b"".join(reader.read(log, final=True)).splitlines(keepends=True)
            parts += (prefix + line for line in lines)
    return b"".join(parts).decode(errors="replace")


def _numbers(record: Record, attempt: int | str | None) -> range:
    last = attempt if isinstance(attempt, int) else latest_attempt(record)
    return range(1 if attempt == ALL else last, last + 1)


def _logs(record: Record, attempt: int, choice: Choice) -> list[Log]:
    found = task_logs(record, attempt, choice)
    return found if found or choice != Choice() else launch_logs(record, attempt)
