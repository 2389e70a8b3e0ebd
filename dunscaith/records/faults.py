"""Keeps the list of a cluster's faulty nodes, which all the jobs of a root share.

Each fault is a file of its own, so hosts need no lock. The list is only advice: a file that cannot
be read or written is passed over.
"""

from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from dunscaith.policy.faults import Fault
from dunscaith.records.root import Root

# In bytes.
LONGEST_FAULT = 1 << 14


def clusters(root: Root) -> list[str]:
    """List the clusters on which a fault has been met."""
    return [unquote(path.name) for path in _entries(root, root.paths.bad_nodes)]


def read_faults(root: Root, cluster: str) -> list[Fault]:
    """Read the faults that have not expired, the latest first."""
    found = [fault for fault in _files(root, cluster).values() if _is_current(root, fault)]
    return sorted(filter(None, found), key=lambda fault: fault.at, reverse=True)


def add_fault(root: Root, cluster: str, fault: Fault) -> None:
    """Write a fault, and delete those that have expired or are damaged."""
    for path, old in _files(root, cluster).items():
        if not _is_current(root, old):
            root.disk.discard(path)
    with suppress(OSError):
        root.make_directory(directory := root.paths.faults(cluster))
        data = fault.model_dump_json().encode() + b"\n"
        root.disk.write_cache(directory / f"{fault.job}.{fault.attempt}.json", data)


def clear_faults(root: Root, node: str | None) -> set[str]:
    """Delete a node's faults, or with None every node's, and return the nodes that had one."""
    cleared = set()
    for cluster in clusters(root):
        for path, fault in _files(root, cluster).items():
            if fault and node in (None, fault.node):
                root.disk.remove(path)
                cleared.add(fault.node)
    return cleared


def _is_current(root: Root, fault: Fault | None) -> bool:
    return fault is not None and fault.is_current(root.now())


def _files(root: Root, cluster: str) -> dict[Path, Fault | None]:
    return {path: _read(root, path) for path in _entries(root, root.paths.faults(cluster))}


def _entries(root: Root, directory: Path) -> list[Path]:
    with suppress(OSError):
        return [directory / name for name in sorted(root.disk.names(directory))]
    return []


def _read(root: Root, path: Path) -> Fault | None:
    with suppress(ValueError):
        return Fault.model_validate_json(root.disk.tail(path, LONGEST_FAULT))
    return None
