"""Keeps each run of W&B, MLflow and TensorBoard the same in all of a job's attempts.

A run that the script has chosen itself, by an id or a directory, is left alone.
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from dunscaith.hooks import channel, ranks, settings, traits
from dunscaith.hooks.ledger import Entry, Ledger
from dunscaith.hooks.traits import Traits
from dunscaith.hooks.wrapping import wrap, wrap_all

WANDB_CHOICES = ("id", "resume_from", "fork_from")
WANDB_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")
# How the name of a directory ends that torch or Trainer has made up: the time and the host.
MADE_UP = re.compile(r"(.*[/\\])?[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_[^/]*(/.*)?")

# For each MLflow run that has been resumed, the names of the parameters that it had.
_logged: dict[str, set[str]] = {}


def _find(tracker: str, name: object, config: object = None) -> Entry | None:
    """Take the entry for a run that is being opened, whose `kept` has the run's id if it is old.

    A run is known by its name, its program and its config. Only the last run's config may change.
    """
    with channel.standing_aside(tracker):
        if found := settings.read():
            entries = Ledger(found, f"{tracker.lower().replace('&', '')}{ranks.launched_rank()}")
            own = Traits(place=str(name), settings=traits.digest(traits.glance(config, 3)))
            due = entries.next_unfinished()
            is_changed = due and due.edition != found.edition
            is_due = (
                due and due.is_last and (is_changed or due.traits.agree(own, "place", "program"))
            )
            return entries.take(entries.exact(own) or (due if is_due else None), own)
    return None


def flush() -> None:
    """Have the trackers write what they hold, as they would at the exit."""
    if getattr(sys.modules.get("wandb"), "run", None):
        sys.modules["wandb"].finish(exit_code=1)
    if mlflow := sys.modules.get("mlflow"):
        getattr(mlflow, "flush_async_logging", list)()


def _keep(entry: Entry | None, run: object) -> None:
    if entry:
        entry.kept["run"] = run
        entry.write()


def adapt_wandb(wandb: Any) -> None:
    wrap(wandb, "init", _init_wandb)


def _init_wandb(init: Any, *args: Any, **kwargs: Any) -> Any:
    given = kwargs.get("settings") or {}
    chosen = given if isinstance(given, dict) else vars(given)
    resume = kwargs.get("resume") or os.environ.get("WANDB_RESUME") or "allow"
    is_chosen = resume != "allow" or any(map(os.environ.get, WANDB_VARIABLES))
    if is_chosen or chosen.get("run_id") or any(map({**chosen, **kwargs}.get, WANDB_CHOICES)):
        return init(*args, **kwargs)
    active, config = sys.modules["wandb"].run, kwargs.get("config")
    name = [kwargs.get(each) for each in ("project", "group", "name")]
    entry = _find("W&B", name, config)
    if entry and (earlier := entry.kept.get("run")):
        with channel.standing_aside("W&B"):  # as when its owner has deleted the run
            wrap(sys.modules["wandb"].sdk.wandb_config.Config, "_sanitize", _allow_change)
            return init(*args, **{**kwargs, "id": earlier, "resume": "allow"})
    run = init(*args, **kwargs)
    if run is not active:
        _keep(entry, run.id)
    return run


def _allow_change(sanitize: Any, config: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    """A resumed run has its config already, and W&B would refuse a value that differs from it."""
    return sanitize(config, key, value, True)


def adapt_mlflow(module: Any) -> None:
    client = module.MlflowClient
    wrap_all(
        (client, "create_run", _create_run),
        (client, "log_param", _log_param),
        (client, "log_batch", _log_batch),
    )


def _create_run(create: Any, client: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("experiment_id", "start_time", "tags", "run_name"), args), **kwargs)
    name = given.get("run_name") or (given.get("tags") or {}).get("mlflow.runName")
    entry = _find("MLflow", [given.get("experiment_id"), name])
    if entry and (earlier := entry.kept.get("run")):
        with channel.standing_aside("MLflow"):
            client.update_run(earlier, status="RUNNING")
            run = client.get_run(earlier)
            _logged[earlier] = set(run.data.params)
            return run
    run = create(client, *args, **kwargs)
    _keep(entry, run.info.run_id)
    return run


def _log_param(log: Any, client: Any, run_id: Any, key: Any, value: Any, *a: Any, **k: Any) -> Any:
    """Keep the first value of a parameter, since MLflow refuses another."""
    if key in _logged.get(run_id, ()):
        value = client.get_run(run_id).data.params[key]
    return log(client, run_id, key, value, *a, **k)


def _log_batch(
    log: Any, client: Any, run_id: Any, metrics: Any = (), params: Any = (), *a: Any, **k: Any
) -> Any:
    if old := _logged.get(run_id):
        params = [each for each in params if each.key not in old]
    return log(client, run_id, metrics, params, *a, **k)


def adapt_tensorboard(module: Any) -> None:
    wrap(module.SummaryWriter, "__init__", _init_writer)


def _init_writer(init: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
    key = next((each for each in ("logdir", "log_dir") if kwargs.get(each)), "log_dir")
    given = args[0] if args else kwargs.get(key)
    if given and not MADE_UP.fullmatch(str(given)):
        init(writer, *args, **kwargs)
        return
    entry = _find(
        "TensorBoard", MADE_UP.sub(r"\1\2", str(given)) if given else kwargs.get("comment")
    )
    if entry and (earlier := entry.kept.get("run")):
        args, kwargs = ((earlier, *args[1:]), kwargs) if args else ((), {**kwargs, key: earlier})
    init(writer, *args, **kwargs)
    with channel.standing_aside("TensorBoard"):
        _keep(entry, os.path.abspath(getattr(writer, "log_dir", None) or writer.logdir))


def adapt_lightning(package: Any) -> None:
    logger = package.loggers.TensorBoardLogger
    wrap_all((logger, "__init__", _init_logger), (logger, "_get_next_version", _next_version))


def _init_logger(init: Any, logger: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning gives its default logger the scheduler's id as the version."""
    init(logger, *args, **kwargs)
    version, found = logger._version, settings.read()
    if found and isinstance(version, int) and str(version) == found.job:
        logger._version = _next_version(lambda _: version, logger)


def _next_version(find: Any, logger: Any) -> int:
    """Stand in for the method by which Lightning's TensorBoardLogger numbers its directory."""
    entry = _find("TensorBoard", logger.root_dir) if ranks.launched_rank() == 0 else None
    version = entry.kept.get("run") if entry else None
    if not isinstance(version, int):
        _keep(entry, version := find(logger))
    return int(version)
