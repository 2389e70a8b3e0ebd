"""Keeps a user's PYTHONPATH, which is meant for their command, out of dunscaith's own imports.

This module is imported before any other, so it uses only the modules that Python starts with.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# A site's modules may supply any of these through PYTHONPATH, and through nothing else.
PACKAGES = (
    *("dunscaith", "click", "dotenv", "pathspec", "pydantic", "pydantic_core", "ulid", "yaml"),
    *("annotated_types", "typing_extensions", "typing_inspection", "apprise", "boto3", "pyslurm"),
)
INSTALLATION = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def demote_python_path() -> None:
    """Move PYTHONPATH to the end of `sys.path`.

    Only dunscaith's own programs call this. A program that imports the API keeps its path.
    """
    sys.path[:] = _own_path()


def with_own_path(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a dunscaith subprocess, with only the PYTHONPATH it needs."""
    kept = {name: value for name, value in environ.items() if name != "PYTHONPATH"}
    if not (given := _added_entries()):
        return kept
    from importlib.machinery import PathFinder

    path = _own_path()
    homes = {
        next((entry for entry in path if PathFinder.find_spec(name, [entry])), None)
        for name in PACKAGES
    }
    needed = [entry for entry in path if entry in given and entry in homes]
    return kept | ({"PYTHONPATH": os.pathsep.join(needed)} if needed else {})


def _added_entries() -> set[str]:
    """Return the entries of PYTHONPATH that Python would not search anyway."""
    if not (text := os.environ.get("PYTHONPATH")):
        return set()
    import site

    library = os.path.dirname(os.__file__)
    own = {library, os.path.join(library, "lib-dynload"), *site.getsitepackages()}
    return set(map(os.path.abspath, text.split(os.pathsep))) - own


def _own_path() -> list[str]:
    """Return `sys.path` with the entries of PYTHONPATH last.

    An entry that holds this dunscaith holds its dependencies too, and so goes before site-packages.
    """
    if not (given := _added_entries()):
        return sys.path
    path = [entry for entry in sys.path if entry not in given]
    if INSTALLATION in given:
        installed = (at for at, entry in enumerate(path) if entry.endswith("-packages"))
        path.insert(next(installed, len(path)), INSTALLATION)
    return path + [entry for entry in sys.path if entry not in path]
