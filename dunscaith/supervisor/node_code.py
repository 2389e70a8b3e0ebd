"""Copies the shim, its scripts and the hooks into a job's record, where no upgrade changes them."""

import io
import marshal
import os
from functools import cache
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from dunscaith.frozen import frozen
from dunscaith.node import shell
from dunscaith.records.record import Record

INSTALLED = Path(__file__).parents[1] / "runtime"
SHIM, HOOKS, WORKER, ENTER, GATE = "node.zip", "hooks.zip", "worker.sh", "enter.sh", "gate.py"
STAND_IN, WAITING, KEEPER, RELAY = "stand_in.py", "waiting.py", "keeper.py", "relay.sh"
# The scripts above expect these, and the folder `shell`, in their own directory.
OTHERS = ("sitecustomize.py", "warm_check.py")
MAIN = "import sys\nfrom dunscaith.node.main import main\nsys.exit(main(*sys.argv[1:]))\n"
# The header of a .pyc file that is used without a look at its source.
UNCHECKED = b"\x01".ljust(12, b"\0")


@frozen
class Code:
    shim: Path
    hooks: Path
    # The directory that has worker.sh and the other scripts.
    scripts: Path


@cache
def read_code() -> dict[str, bytes]:
    """Read the shim and the scripts from the installation, once, and return them by file name.

    A supervisor calls this at its start, before an upgrade can replace the installation.
    """
    shim = {"__main__.py": MAIN.encode(), "dunscaith/__init__.py": b""} | _package("node")
    # Under lib/, so that the archive can be on PYTHONPATH and hide no installed dunscaith.
    hooks = {f"lib/{k}": v for k, v in (_package("hooks") | _package("callbacks")).items()}
    hooks |= _module(INSTALLED.parent / "hooks/start.py", "sitecustomize.py")
    names = [WORKER, ENTER, GATE, STAND_IN, WAITING, KEEPER, RELAY, *OTHERS]
    names += sorted(
        f"{shell.FOLDER}/{path.name}" for path in (INSTALLED / shell.FOLDER).glob("*sh")
    )
    scripts = {name: (INSTALLED / name).read_bytes() for name in names}
    return {SHIM: _pack(shim), HOOKS: _pack(hooks), **scripts}


def _package(name: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for path in sorted((INSTALLED.parent / name).rglob("*.py")):
        files |= _module(path, f"dunscaith/{path.relative_to(INSTALLED.parent)}")
    return files


def _module(path: Path, name: str) -> dict[str, bytes]:
    """Return a source and its compiled form, which a Python of another version passes over."""
    code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    return {name: path.read_bytes(), f"{name}c": MAGIC_NUMBER + UNCHECKED + marshal.dumps(code)}


def _pack(files: dict[str, bytes]) -> bytes:
    """Unlike zipapp, this stores no time, so the same code always has the same digest."""
    with ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(ZipInfo(name), content)
    return packed.getvalue()


@cache
def _digest() -> str:
    return sha256(b"".join(read_code().values())).hexdigest()[:16]


def copy_code(record: Record) -> Code:
    """Copy any missing file into the record. On a noexec root, use the installed scripts.

    A sweep's members share the sweep's copy.
    """
    if record.job.member:
        record = record.sibling(record.job.member.sweep)
    directory = record.paths.code(_digest())
    files = {directory / name: content for name, content in read_code().items()}
    for folder in sorted({path.parent for path in files}):
        record.make_directory(folder)
        present = record.disk.names(folder)
        for path, content in files.items():
            if path.parent == folder and path.name not in present:
                record.disk.write(path, content, 0o755)
    noexec = not os.access(directory / WORKER, os.X_OK)
    return Code(directory / SHIM, directory / HOOKS, INSTALLED if noexec else directory)
