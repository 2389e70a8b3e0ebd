"""Puts a checkpoint's files in place, and detects files that a kill has cut short."""

from __future__ import annotations

import errno
import itertools
import json
import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

from dunscaith.hooks.channel import say

# The directory for saves in progress. It lies beside the checkpoints, and so on their file system,
# and no framework's resume looks into it.
STAGE = ".saving"
# An adopted training has a stage of its own, since its directory may be another's too.
stage_name = STAGE


def clear_stage(directory: Path) -> None:
    """Delete the unfinished saves in a directory of checkpoints."""
    shutil.rmtree(directory / stage_name, ignore_errors=True)


def rescue_stage(directory: Path) -> Path:
    return directory / f"{stage_name}-rescue"


def discard(path: Path) -> None:
    """Delete a file or a directory, which first loses its name so that nobody finds half of it."""
    with suppress(OSError):
        gone = path.rename(path.with_name(f".deleted-{os.urandom(4).hex()}"))
        shutil.rmtree(gone) if gone.is_dir() else gone.unlink()


def is_out_of_space(error: BaseException | None) -> bool:
    """Recognise a full disk or quota, which torch and safetensors report in their own words."""
    words = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT)), "file write failed", "unexpected pos")
    return error is not None and (
        any(each in str(error) for each in words) or is_out_of_space(error.__context__)
    )


def refresh(directory: Path) -> None:
    """Make this host see what others have done in a directory, and on the way to it.

    NFS remembers for up to a minute that a name was absent, unless its directory is opened.
    """
    directory = Path(os.path.realpath(directory))
    for each in (*reversed(directory.parents), directory):
        with suppress(OSError):
            os.close(os.open(each, os.O_RDONLY | os.O_DIRECTORY))


def under(path: Path) -> list[Path]:
    """List the files under a directory, or the path itself if it is a file."""
    return [each for each in (path, *path.rglob("*")) if each.is_file()]


def publish(staged: Path, target: Path) -> None:
    """Sync a save and rename it into place, file by file if the target directory exists."""
    sync(staged)
    _move(staged, target)


def replace(staged: Path, target: Path) -> None:
    """Publish a save in place of another step's, so that the two are never mixed.

    No rename replaces a directory, so the old one has a second name until the new one is there.
    """
    sync(staged)
    old = target.with_name(f"{target.stem}-replaced{target.suffix}")
    if os.path.lexists(target) and (staged.is_dir() or target.is_dir()):
        _discard(old, staged.with_name("older"))
        target.rename(old)
    staged.replace(target)
    _discard(old, staged.with_name("old"))


def set_aside(path: Path) -> None:
    """Rename an incomplete checkpoint to `incomplete-NAME`, so that no resume takes it."""
    names = (f"incomplete{number or ''}-{path.name}" for number in itertools.count())
    aside = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    path.rename(aside)
    say(f"{path} is not whole, and is now {aside.name}")


def is_torn(path: Path) -> bool:
    """Tell whether a file is truncated or missing, by reading only its ends.

    A file of an unknown format counts as complete.
    """
    if path.is_dir():
        return False
    try:
        if path.suffix == ".safetensors":
            return _lacks_tensors(path)
        with path.open("rb") as file:
            return b"PK\3\4".startswith(file.read(4)) and not zipfile.is_zipfile(file)
    except (FileNotFoundError, ValueError):
        return True


def _lacks_tensors(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            return True
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    return any(start + tensor["data_offsets"][1] > size for tensor in header.values())


def sync(staged: Path) -> None:
    for path in under(staged):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _discard(path: Path, in_stage: Path) -> None:
    with suppress(FileNotFoundError):
        path.rename(in_stage)


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for path in sorted(source.iterdir()):
            _move(path, target / path.name)
        source.rmdir()
    else:
        source.replace(target)
