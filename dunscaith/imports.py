"""Keeps a user's PYTHONPATH, which is meant for their command, out of dunscaith's own imports.

This runs before anything else is imported, so it uses only what Python starts with.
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
    """Only for dunscaith's own programs: one that imports the API keeps its path."""
    sys.path[:] = _own_path()


def with_own_path(environ: Mapping[str, str]) -> dict[str, str]:
    """For one of dunscaith's own processes. It gets the entries that it cannot do without."""
    kept = {name: value for name, value in environ.items() if name != "PYTHONPATH"}
    if not (given := _given()):
        return kept
    from importlib.machinery import PathFinder

    path = _own_path()
    homes = {
        next((entry for entry in path if PathFinder.find_spec(name, [entry])), None)
        for name in PACKAGES
    }
    needed = [entry for entry in path if entry in given and entry in homes]
    return kept | ({"PYTHONPATH": os.pathsep.join(needed)} if needed else {})


def _given() -> set[str]:
    """An entry that Python would have had anyway is no intruder."""
    if not (text := os.environ.get("PYTHONPATH")):
        return set()
    import site

    library = os.path.dirname(os.__file__)
    own = {library, os.path.join(library, "lib-dynload"), *site.getsitepackages()}
    return set(map(os.path.abspath, text.split(os.pathsep))) - own


def _own_path() -> list[str]:
    """PYTHONPATH goes last, but for an entry that has this very dunscaith, and so its packages."""
    if not (given := _given()):
        return sys.path
    path = [entry for entry in sys.path if entry not in given]
    if INSTALLATION in given:
        installed = (at for at, entry in enumerate(path) if entry.endswith("-packages"))
        path.insert(next(installed, len(path)), INSTALLATION)
    return path + [entry for entry in sys.path if entry not in path]
