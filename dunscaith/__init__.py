"""Runs a training job on a cluster and keeps it running."""

TYPE_CHECKING = False  # nothing is imported here: see `imports`

__all__ = [
    "JobStatus",
    "SweepStatus",
    "cancel",
    "errors",
    "hold",
    "load",
    "release",
    "resubmit",
    "results",
    "status",
    "submit",
    "update",
    "wait",
]

if TYPE_CHECKING:
    from dunscaith import errors
    from dunscaith.api import (
        cancel,
        hold,
        load,
        release,
        resubmit,
        results,
        status,
        submit,
        update,
        wait,
    )
    from dunscaith.engine.describe import JobStatus
    from dunscaith.query.sweep import SweepStatus
else:
    # Loaded on first use, since every command and every supervisor imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        if name == "errors":
            return import_module("dunscaith.errors")
        home = "query.sweep" if name == "SweepStatus" else "api"
        return getattr(import_module(f"dunscaith.{home}"), name)
