"""Packs a function and its calls into the file that its job or sweep keeps, and unpacks a call."""

import io
import json
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from dunscaith.errors import BadInputError
from dunscaith.functions.pickling import (
    Definitions,
    dump_beside_main,
    dump_with_main,
    load_with_main,
)

# The entries of the archive. The others are each member's arguments, named by its index.
PLACES, FUNCTION = "places.json", "function"

_is_unpacking = False


def pack(
    function: Callable[..., object],
    calls: Sequence[tuple[object, ...]] = (),
    work_dir: str | None = None,
) -> bytes:
    """Pickle a function, and the arguments with which each member of its sweep calls it."""
    _refuse_while_importing()
    places = {
        "path": [os.path.realpath(each) for each in sys.path if isinstance(each, str)],
        "workDir": os.path.realpath(work_dir or "."),
    }
    used: Definitions = {}
    with ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(PLACES, json.dumps(places))
        try:
            for index, arguments in enumerate(calls):
                archive.writestr(str(index), dump_beside_main(arguments, used))
            archive.writestr(FUNCTION, dump_with_main(function, used))
        except Exception as error:
            raise BadInputError(
                f"the function, an argument or a global that it uses cannot be pickled: {error}"
            ) from error
    return file.getvalue()


def unpack(file: IO[bytes], index: str | None, snapshot: Path) -> Callable[[], object]:
    """Return the call of a job or of the member at `index`, and take the submitter's `sys.path`."""
    global _is_unpacking
    _is_unpacking = True
    with ZipFile(file) as archive:
        places = json.loads(archive.read(PLACES))
        move = partial(_in_snapshot, work_dir=places["workDir"], snapshot=snapshot)
        path = [*map(move, places["path"])]
        # The job's own `env` and `setup` may have added to PYTHONPATH.
        sys.path[:] = [*(each for each in sys.path if os.path.realpath(each) not in path), *path]
        function = load_with_main(archive.open(FUNCTION))
        if main_file := getattr(main := sys.modules["__main__"], "__file__", None):
            main.__file__ = move(os.path.realpath(main_file))
        arguments = pickle.load(archive.open(index)) if index else ()
    _is_unpacking = False
    return partial(function, *arguments)


def _in_snapshot(path: str, work_dir: str, snapshot: Path) -> str:
    """Return the snapshot's copy of a path, or the path itself if the job has no such copy."""
    if Path(path).is_relative_to(work_dir):
        copy = snapshot / Path(path).relative_to(work_dir)
        return str(copy) if copy.exists() else path
    return path


def _refuse_while_importing() -> None:
    """Refuse a submit from a module that a job imports, since each job would submit another."""
    processes = sys.modules.get("multiprocessing.process")
    if _is_unpacking or (processes and hasattr(processes.current_process(), "_inheriting")):
        raise BadInputError(
            "a module submits a function as it is imported, and so would every job of it; put "
            'that under `if __name__ == "__main__":`'
        )
