"""Copies the shim and its scripts into a job's record, so that no upgrade can change them."""

import io
import marshal
import os
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from dunscaith.node import shell
from dunscaith.records.record import Record

INSTALLED = Path(__file__).parents[1] / "runtime"
SHIM, WORKER, ENTER, GATE = "node.zip", "worker.sh", "enter.sh", "gate.py"
STAND_IN, WAITING, KEEPER, RELAY = "stand_in.py", "waiting.py", "keeper.py", "relay.sh"
# The scripts above expect these, and the folder `shell`, in their own directory.
OTHERS = ("sitecustomize.py", "warm_check.py")
MAIN = "import sys\nfrom dunscaith.node.main import main\nsys.exit(main(*sys.argv[1:]))\n"
# The header of a .pyc file that is used without a look at its source.
UNCHECKED = b"\x01".ljust(12, b"\0")


@dataclass(frozen=True)
class Code:
    shim: Path
    # The directory that has worker.sh and the other scripts.
    scripts: Path


@cache
def read_code() -> dict[str, bytes]:
    """Read the shim and the scripts from the installation, once, and return them by file name.

    A supervisor calls this at its start, before an upgrade can replace the installation.
    """
    sources = {"__main__.py": MAIN.encode(), "dunscaith/__init__.py": b""}
    for path in sorted((INSTALLED.parent / "node").rglob("*.py")):
        name = f"dunscaith/{path.relative_to(INSTALLED.parent)}"
        sources[name] = path.read_bytes()
        # Compiling is most of a shim's start. A Python of another version passes over this file.
        code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
        sources[f"{name}c"] = MAGIC_NUMBER + UNCHECKED + marshal.dumps(code)
    # Unlike zipapp, this stores no time, so the same code always has the same digest.
    with ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, source in sources.items():
            archive.writestr(ZipInfo(name), source)
    names = [WORKER, ENTER, GATE, STAND_IN, WAITING, KEEPER, RELAY, *OTHERS]
    names += sorted(
        f"{shell.FOLDER}/{path.name}" for path in (INSTALLED / shell.FOLDER).glob("*sh")
    )
    scripts = {name: (INSTALLED / name).read_bytes() for name in names}
    return {SHIM: packed.getvalue(), **scripts}


@cache
def _digest() -> str:
    return sha256(b"".join(read_code().values())).hexdigest()[:16]


def copy_code(record: Record) -> Code:
    """Copy any missing file into the record. On a noexec root, use the installed scripts."""
    directory = record.paths.code(_digest())
    files = {directory / name: content for name, content in read_code().items()}
    for folder in sorted({path.parent for path in files}):
        record.make_directory(folder)
        present = record.disk.names(folder)
        for path, content in files.items():
            if path.parent == folder and path.name not in present:
                record.disk.write(path, content, 0o755)
    noexec = not os.access(directory / WORKER, os.X_OK)
    return Code(directory / SHIM, INSTALLED if noexec else directory)
