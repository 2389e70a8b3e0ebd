"""dunscaith pull"""

import shutil
from pathlib import Path

import click

from dunscaith.cli import options
from dunscaith.cli.text import show, tell
from dunscaith.errors import BadInputError
from dunscaith.records.lookup import find_job, refuse_sweep


@click.command()
@options.job_argument
@click.argument("directory", required=False, type=click.Path(file_okay=False, readable=False))
@options.root_option
def pull(job: str, directory: str | None) -> None:
    """Copy a job's outputs into a directory.

    That is outputs-ID by default. The job may have ended.

    \b
    Example: dunscaith pull llama results
    """
    refuse_sweep(record := find_job(options.host().root, job))
    if not (record.job.containers and record.job.containers.outputs):
        raise BadInputError(f"job {record.id} was given no outputs")
    target = Path(directory or f"outputs-{record.id}")
    if target.resolve().is_relative_to(record.paths.outputs.resolve()):
        raise BadInputError(f"{target} is among the outputs themselves; give another directory")
    count = _copy(record.paths.outputs, target)
    show(str(target))
    growing = "" if record.state.finished else f"; the job is still {record.state.state}"
    tell(f"copied {count} files{growing}")


def _copy(source: Path, target: Path) -> int:
    """Over an earlier pull too. A link is copied as a link, and never written through."""
    target.mkdir(parents=True, exist_ok=True)
    count = 0
    for path in source.iterdir():
        copy = target / path.name
        if copy.is_symlink() or copy.is_file():
            copy.unlink()
        if path.is_symlink() or path.is_file():
            shutil.copy2(path, copy, follow_symlinks=False)
            count += 1
        elif path.is_dir():
            count += _copy(path, copy)
    return count
