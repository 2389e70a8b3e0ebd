"""Runs a training job on a cluster and keeps it running."""

TYPE_CHECKING = False  # nothing is imported here: see `imports`

__all__ = [
    "JobStatus",
    "cancel",
    "errors",
    "hold",
    "load",
    "release",
    "resubmit",
    "status",
    "submit",
    "wait",
]

if TYPE_CHECKING:
    from dunscaith import errors
    from dunscaith.api import cancel, hold, load, release, resubmit, status, submit, wait
    from dunscaith.engine.describe import JobStatus
else:
    # Loaded on first use, since every command and every supervisor imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "errors":
            from importlib import import_module

            return import_module("dunscaith.errors")
        from dunscaith import api

        return getattr(api, name)
