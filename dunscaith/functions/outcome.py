"""Writes what a call returned or raised into its job's record, and reads it back."""

import io
import os
import pickle
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from dunscaith.errors import DunscaithError, JobFailedError, RemoteError
from dunscaith.functions.pickling import dump_for_submitter
from dunscaith.records.disk import Disk
from dunscaith.spec.words import Cause, State

if TYPE_CHECKING:
    from dunscaith.records.record import Record


def write_value(path: Path, value: object) -> None:
    with _replacing(path) as file:
        try:
            dump_for_submitter(value, file)
        except Exception as error:
            error.add_note("The function returned, but its value could not be pickled and stored.")
            raise


def write_exception(path: Path, error: BaseException) -> None:
    """Write an exception's traceback, and after it the exception if that can be pickled.

    SystemExit and KeyboardInterrupt are left out, since they would end the program that waits.
    """
    last_line = "".join(traceback.format_exception_only(error)).strip()
    with _replacing(path) as file:
        pickle.dump((last_line, "".join(traceback.format_exception(error))), file)
        if isinstance(error, Exception):
            with suppress(Exception):
                dump_for_submitter(error, whole := io.BytesIO())
                file.write(whole.getvalue())


def read_value(record: "Record") -> tuple[object, Exception | None]:
    """Return the value of a finished job's last attempt, or else the exception to raise for it.

    Raise OSError if the root is out of reach.
    """
    state = record.state
    if state.state is not State.SUCCEEDED:
        return None, _exception(record)
    if (file := _open(record, record.paths.returned(state.attempt.number))) is None:
        return None, _failure(record, "its function exited with code 0, and did not return")
    with file:
        try:
            return pickle.load(file), None
        except (Exception, SystemExit) as error:  # as from a module that it imports
            failure = _failure(record, f"its value cannot be unpickled here: {error!r}")
            failure.__cause__ = error
            return None, failure


def _exception(record: "Record") -> Exception:
    """Return the exception of the rank that failed first, if that is what ended the job."""
    state = record.state
    ending = state.attempt.end.ending if state.attempt.end else None
    if ending is None or state.state is State.CANCELLED:
        return _failure(record, state.note or (ending.detail if ending else ""))
    first = ending.failure
    is_own = first and (ending.cause is Cause.NON_ZERO_EXIT or first.gpu_out_of_memory)
    if not (first and is_own):
        return _failure(record, ending.detail)
    if (file := _open(record, record.paths.raised(state.attempt.number, first.rank))) is None:
        return _failure(record, ending.detail)
    with file:
        last_line, text = pickle.load(file)
        error: Exception = _failure(record, f"{ending.detail}, after {last_line}")
        with suppress(Exception, SystemExit):
            error = own if isinstance(own := pickle.load(file), Exception) else error
    where = f"job {record.id}, attempt {state.attempt.number}, rank {first.rank} on {first.node}"
    error.__cause__ = RemoteError(f"in {where}\n{text.rstrip()}")
    return error


def _failure(record: "Record", reason: str) -> JobFailedError:
    state = record.state
    cause = str(state.cause or "none")
    how = f"state is {state.state}" + (f", and its cause {cause}" if state.cause else "")
    error = JobFailedError(
        f"job {record.id} gave no value: its {how}{'; ' if reason else ''}{reason}; see "
        f"`dunscaith status {record.id}`"
    )
    error.job_id, error.cause = record.id, cause
    return error


def open_own(path: Path) -> IO[bytes]:
    """Open a pickle. Refuse another user's, since unpickling runs code of its writer's choice."""
    if Disk().owner(path) not in (None, os.geteuid()):
        raise DunscaithError(f"{path} belongs to another user, and is not read")
    return path.open("rb")


def _open(record: "Record", path: Path) -> IO[bytes] | None:
    try:
        return open_own(path)
    except FileNotFoundError:
        if path.name in record.listing(path.parent):
            raise
        return None


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a private file that takes the place of `path` once it is whole.

    Unlike `Disk.write`, this needs no second copy of a large value in memory.
    """
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Disk().rename(Path(draft), path)
    finally:
        Disk().discard(Path(draft))
