"""dunscaith pull"""

import shutil
from pathlib import Path

import click

from dunscaith.cli import options
from dunscaith.cli.text import show, tell
from dunscaith.errors import BadInputError
from dunscaith.records.lookup import find_job, refuse_sweep
from dunscaith.records.snapshot import written_files


@click.command()
@options.job_argument
@click.argument("directory", required=False, type=click.Path(file_okay=False, readable=False))
@options.root_option
def pull(job: str, directory: str | None) -> None:
    """Copy the files that a job wrote into a directory.

    They are its outputs, and what it wrote in its snapshot. The directory is
    outputs-ID by default. The job may have ended.

    \b
    Example: dunscaith pull llama results
    """
    refuse_sweep(record := find_job(options.host().root, job))
    paths, has_outputs = record.paths, bool(record.job.containers and record.job.containers.outputs)
    if not (has_outputs or record.job.snapshot):
        raise BadInputError(f"job {record.id} was given no outputs, and no snapshot")
    target = Path(directory or f"outputs-{record.id}")
    if any(target.resolve().is_relative_to(e.resolve()) for e in (paths.outputs, paths.snapshot)):
        raise BadInputError(f"{target} is among the outputs themselves; give another directory")
    target.mkdir(parents=True, exist_ok=True)
    count = _copy(paths.outputs, target) if has_outputs else 0
    written = {*written_files(record)}
    if wanted := written.union(*(path.parents for path in written)):
        count += _copy(paths.snapshot, target / "snapshot" if has_outputs else target, wanted)
    show(str(target))
    growing = "" if record.state.finished else f"; the job is still {record.state.state}"
    tell(f"copied {count} files{growing}")


def _copy(source: Path, target: Path, only: set[Path] | None = None) -> int:
    """Copy a tree over any earlier pull, and return the number of files.

    A symbolic link is copied as a link, and is never written through.
    """
    target.mkdir(parents=True, exist_ok=True)
    count = 0
    for path in source.iterdir():
        if only is not None and path not in only:
            continue
        copy = target / path.name
        if copy.is_symlink() or copy.is_file():
            copy.unlink()
        if path.is_symlink() or path.is_file():
            shutil.copy2(path, copy, follow_symlinks=False)
            count += 1
        elif path.is_dir():
            count += _copy(path, copy, only)
    return count
