"""The function that each member of a multirun calls in its job."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, run_job, setup_globals
from omegaconf import open_dict

from dunscaith.functions.worker import own_paths
from hydra_plugins.dunscaith_launcher._batch import Batch
from hydra_plugins.dunscaith_launcher._config import MemberConfig, decode, recomposed

# The attribute in which a task's exception carries the rest of its JobReturn to the sweeper.
FAILED_RETURN = "_dunscaith_job_return"


def run_member(batch: Batch, singletons: object, overrides: list[str], config: bytes) -> JobReturn:
    """Run the task with its submitted config, unless the command's overrides have been changed."""
    restore(singletons)
    is_changed = sys.argv[1:] != overrides
    member = recomposed(batch, own_paths().private, sys.argv[1:]) if is_changed else decode(config)
    returned = run_task(batch, member)
    try:
        report(returned)
    except Exception as error:
        vars(error)[FAILED_RETURN] = replace(returned, _return_value=None)
        raise
    return returned


def restore(singletons: object) -> None:
    Singleton.set_state(singletons)
    setup_globals()


def run_task(batch: Batch, member: MemberConfig) -> JobReturn:
    member.freeze_now()
    with open_dict(config := member.config):
        config.hydra.job.id = os.environ["DISPATCH_JOB_ID"]
    return run_job(
        task_function=batch.task,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=batch.context,
    )


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def report(returned: JobReturn) -> None:
    """Raise the task's error, or write its value for `dunscaith results` if it wrote no result."""
    value, path = returned.return_value, Path(os.environ["DISPATCH_RESULT_FILE"])
    if is_first_rank() and isinstance(value, Real | Mapping | list | tuple) and not path.exists():
        result = dict(value) if isinstance(value, Mapping) else {"return": value}
        with suppress(TypeError, ValueError):  # Hydra has the value itself
            path.write_text(json.dumps(result, default=float))
