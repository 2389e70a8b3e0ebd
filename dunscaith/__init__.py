"""Runs a training job on a cluster and keeps it running."""

TYPE_CHECKING = False  # nothing is imported here: see `imports`

__all__ = [
    "Executor",
    "JobFuture",
    "JobStatus",
    "SweepStatus",
    "cancel",
    "errors",
    "future",
    "futures",
    "hold",
    "load",
    "logs",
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
        logs,
        release,
        resubmit,
        results,
        status,
        submit,
        update,
        wait,
    )
    from dunscaith.engine.describe import JobStatus
    from dunscaith.functions.executor import Executor
    from dunscaith.functions.future import JobFuture
    from dunscaith.functions.poller import future, futures
    from dunscaith.query.sweep import SweepStatus
else:
    _HOMES = {
        "Executor": "functions.executor",
        "JobFuture": "functions.future",
        "SweepStatus": "query.sweep",
        "future": "functions.poller",
        "futures": "functions.poller",
    }

    def __dir__() -> list[str]:
        return __all__

    # Loaded on first use, since every command and every supervisor imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        if name == "errors":
            return import_module("dunscaith.errors")
        return getattr(import_module(f"dunscaith.{_HOMES.get(name, 'api')}"), name)
