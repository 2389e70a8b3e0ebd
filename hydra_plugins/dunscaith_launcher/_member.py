"""Runs one member of a multirun in its job: python -m ..._member DIRECTORY OVERRIDE..."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path

from hydra.core.utils import JobStatus, run_job, setup_globals
from omegaconf import open_dict

from hydra_plugins.dunscaith_launcher._batch import load_batch, save_return
from hydra_plugins.dunscaith_launcher._config import load_config


def main(directory: Path, overrides: list[str]) -> None:
    batch, index = load_batch(directory), int(os.environ["DISPATCH_SWEEP_INDEX"])
    setup_globals()
    member = load_config(batch, directory, index, overrides)
    member.freeze_now()
    with open_dict(config := member.config):
        config.hydra.job.id = os.environ["DISPATCH_JOB_ID"]
    returned = run_job(
        task_function=batch.task,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=batch.context,
    )
    is_first = os.environ.get("RANK", "0") == "0"
    if is_first and returned.status is JobStatus.FAILED:
        with suppress(Exception):  # the task's own error is the one to show
            save_return(directory, index, returned)
    # This raises the task's error, so that the attempt fails and its rules apply.
    value = returned.return_value
    if is_first:
        save_return(directory, index, returned)
        _write_result(value)


def _write_result(value: object) -> None:
    """Write the task's return value for `dunscaith results`, unless the task wrote a result."""
    path = Path(os.environ["DISPATCH_RESULT_FILE"])
    if isinstance(value, Real | Mapping | list | tuple) and not path.exists():
        result = dict(value) if isinstance(value, Mapping) else {"return": value}
        with suppress(TypeError, ValueError):  # Hydra has the value itself
            path.write_text(json.dumps(result, default=float))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
