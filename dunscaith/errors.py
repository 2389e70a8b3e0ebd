"""The errors that a user is meant to read. Each kind has its exit code."""


class DunscaithError(Exception):
    """The operation failed."""

    exit_code = 1
    # Set when a submission fails in a way that leaves its job alive, and in a JobFailedError.
    job_id: str | None = None


class BadInputError(DunscaithError):
    """A file, an argument or a rule was refused. Nothing was changed."""

    exit_code = 2


class SchedulerError(DunscaithError):
    """There is no scheduler here, or it gave no usable answer."""

    exit_code = 3


class OtherClusterError(SchedulerError):
    """The job is on a cluster that shares the record root, and that this host does not reach."""


class RecordError(DunscaithError):
    """A record is damaged, or was written by a newer release."""


class NewerFormatError(RecordError):
    """A job needs a newer release, and this one leaves it alone."""

    # The job's name, if this release can tell it.
    job_name: str | None = None


class InternalError(DunscaithError):
    """One job met a fault in dunscaith itself."""


class WaitTimeoutError(DunscaithError):
    """The job was still unfinished when the wait ran out."""

    exit_code = 124


class JobFailedError(DunscaithError):
    """A function's job has finished with no value, and with no exception that can be raised."""

    # As `status` names it.
    cause = "none"


class RemoteError(Exception):
    """The `__cause__` of an exception that a job raised, with its traceback there as text."""


def readable(error: Exception) -> DunscaithError:
    """Convert any exception to a DunscaithError, to be reported while the other jobs go on."""
    if isinstance(error, DunscaithError):
        return error
    if isinstance(error, OSError):
        parts = (error.filename, error.strerror or error)
        return DunscaithError(": ".join(str(part) for part in parts if part))
    return InternalError(f"a fault in dunscaith: {error!r}")
