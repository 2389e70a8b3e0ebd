"""The errors that a user is meant to read. Each kind has its exit code."""


class DunscaithError(Exception):
    """The operation failed."""

    exit_code = 1
    # Set when a submission fails in a way that leaves its job alive.
    job_id: str | None = None


class BadInputError(DunscaithError):
    """A file, an argument or a rule was refused. Nothing was changed."""

    exit_code = 2


class SchedulerError(DunscaithError):
    """There is no scheduler here, or it gave no usable answer."""

    exit_code = 3


class RecordError(DunscaithError):
    """A record is damaged, or was written by a newer release."""


class WaitTimeoutError(DunscaithError):
    """The job was still unfinished when the wait ran out."""

    exit_code = 124
