"""Notes what a cold start does before it imports the modules of `preload`.

A waiting process has imported them before the program's first line. `keeper.py` reads these notes
to tell whether that comes to the same.

Python runs this file at its start, since the stand-in has put this folder first in PYTHONPATH. It
takes that back, and imports nothing that the program would not have. The job's Python may be 3.9.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_editable(path: str) -> bool:
    """Return whether a file may be edited in place, as against an installed or kernel file."""
    is_installed = "-packages/" in path or "/hooks.zip" in path
    return not (is_installed or path.startswith((LIBRARY, "/proc/", "/sys/", "/dev/")))


def stamp(path: str) -> "float | None":
    try:
        return os.stat(path).st_mtime
    except OSError:
        return None


def digest(lines: "list[bytes]") -> int:
    """Return a hash of the lines, which may hold a secret and so are not stored themselves."""
    return int.from_bytes(b"".join(lines), "big") % (2**127 - 1)


class Observer:
    """Writes the notes. It sees imports as a finder that finds nothing, and is an audit hook."""

    def __init__(self, path: str, modules: "list[str]") -> None:
        self._path, self._modules, self._pid = path, modules, os.getpid()
        self._source: list[bytes] = []
        # The modules whose package the script imports by name.
        self._named: list[str] = []
        self._opened: dict[str, float | None] = {}
        self._start: tuple[str, list[str]] | None = None
        self._is_busy = self._is_over = self._has_imported = False
        # Each of `changes` has a kind, a value, the modules that were still to be imported, and
        # whether a whole package was.
        self._notes: dict[str, Any] = {"changes": [], "stamps": {}, "lines": 0}
        self._saved: object = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.audit("find", (name,))

    def invalidate_caches(self) -> None:
        pass

    def audit(self, event: str, arguments: "tuple[Any, ...]") -> None:
        if self._is_over or event not in ("exec", "find", "open", "os.putenv", "os.unsetenv"):
            return
        if self._is_busy or os.getpid() != self._pid:
            return
        self._is_busy = True
        try:
            self._note(event, *arguments)
            self._save()
            self._is_over = bool(self._source) and sys.modules.keys() >= {*self._modules}
        except Exception:  # the program must not fail for this, and the next start is cold
            self._is_over = True
            try:  # noqa: SIM105, since contextlib is not loaded
                os.truncate(self._path, 0)
            except OSError:
                pass
        finally:
            self._is_busy = False

    def _note(self, event: str, subject: "Any", value: "Any" = None, flags: int = 0) -> None:
        if event == "exec" and not self._source:
            self._begin(getattr(subject, "co_filename", ""))
        elif event == "open" and not (self._has_imported or isinstance(subject, int)):
            path = os.path.abspath(os.fsdecode(subject))
            if (
                flags & os.O_ACCMODE == os.O_RDONLY
                and is_editable(path)
                and not path.endswith(".pyc")
            ):
                self._opened[path] = stamp(path)
        # Outside a venv Python looks for usercustomize, before sys.path has the script's folder.
        elif event == "find" and subject != "usercustomize":
            self._importing(subject)
        elif event.startswith("os."):
            name = os.fsdecode(subject)
            if os.environ.get(name) != (None if value is None else os.fsdecode(value)):
                self._note_change("variable", (name, _package_in_import()))

    def _begin(self, path: str) -> None:
        """Read the main script, if that is the file which Python is about to execute."""
        if path == getattr(sys.modules["__main__"], "__file__", None):
            with open(path, "rb") as file:
                self._source = file.readlines() or [b""]
            self._notes["script"] = os.path.abspath(path)
            self._start = self._start or (os.getcwd(), sys.argv[1:])
            lines = (line.replace(b".", b" ").replace(b",", b" ").split() for line in self._source)
            words = {x for line in lines if line[:1] in ([b"import"], [b"from"]) for x in line}
            self._named = [x for x in self._modules if x.partition(".")[0].encode() in words]
            starts = (line.startswith((b"import ", b"from ")) for line in self._source)
            self._depend_on_lines(
                max((at for at, imports in enumerate(starts, 1) if imports), default=0)
            )

    def _importing(self, name: str) -> None:
        """Note sys.path at any import, and the program's state if the module is of `preload`."""
        self._note_change("path", [os.path.abspath(each) for each in sys.path])
        if not any(f"{each}.".startswith(f"{name}.") for each in self._modules):
            return
        if self._start and self._start != (os.getcwd(), sys.argv[1:]):
            self._note_change("place", "")
        for known, module in [*sys.modules.items()]:
            if module is sys.modules["__main__"] or known == __name__:
                continue
            file = vars(module).get("__file__") if type(module) is type(os) else None
            if file and is_editable(file):
                self._notes["stamps"].setdefault(file, stamp(file))
            if "." not in known and ((file and is_editable(file)) or _is_made_up(module)):
                self._note_change("module", known)
        self._opened.pop(self._notes.get("script", ""), None)
        self._notes["stamps"].update(self._opened)
        self._has_imported = True
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_globals is vars(sys.modules["__main__"]):
                self._depend_on_lines(frame.f_lineno)
            frame = frame.f_back

    def _depend_on_lines(self, line: int) -> None:
        """Note that an edit of the script down to this line makes the next start cold."""
        self._notes["lines"] = count = max(line, self._notes["lines"])
        self._notes["digest"] = digest(self._source[:count])

    def _note_change(self, kind: str, value: object) -> None:
        """Note a change, with the modules of `preload` that are still to be imported after it."""
        ahead = []
        for name in self._modules:
            # What such a module does itself, it does in a waiting process too, for those after it.
            if _is_being_imported(name) or _is_being_imported(name.partition(".")[0]):
                break
            if name not in sys.modules:
                ahead.append(name)
        unloaded = [name for name in ahead if name.partition(".")[0] not in sys.modules]
        known = (each[2] for each in self._notes["changes"] if each[:2] == (kind, value))
        if ahead and not any({*ahead} <= {*each} for each in known):
            self._notes["changes"].append((kind, value, ahead, bool(unloaded)))

    def _save(self) -> None:
        notes = self._notes
        notes["unreached"] = [x for x in self._named if x.partition(".")[0] not in sys.modules]
        state = (len(notes["changes"]), len(notes["stamps"]), notes["lines"], notes["unreached"])
        if self._source and state != self._saved:
            self._saved = state
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(f"{self._path}.new", "w", encoding="ascii") as file:
                file.write(ascii(notes))
            os.replace(f"{self._path}.new", self._path)


def _is_being_imported(name: str) -> bool:
    module = sys.modules.get(name)
    spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
    return bool(getattr(spec, "_initializing", False))


def _package_in_import() -> str:
    """Name the installed package whose import is running now, if any is."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if not frame or is_editable(frame.f_code.co_filename):
        return ""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_made_up(module: object) -> bool:
    """Return whether a program has put this into sys.modules by hand, as None or a mock."""
    return module is None or (type(module) is type(os) and not vars(module).get("__spec__"))


def start() -> None:
    """Restore PYTHONPATH, run the site's own sitecustomize, and install the observer.

    DISPATCH_OBSERVE has three lines: who is observed, the modules, and the path of the notes.
    """
    who, modules, path = os.environ["DISPATCH_OBSERVE"].split("\n", 2)
    folder, _, rest = os.environ["PYTHONPATH"].partition(":")
    sys.path.remove(os.path.abspath(folder))
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the site's own sitecustomize, which this file has hidden
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        if who != "workers" or "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun passes both on
            del os.environ["DISPATCH_OBSERVE"], os.environ["PYTHONPATH"]
            os.environ.update({"PYTHONPATH": rest} if rest else {})
            observer = Observer(path + os.environ.get("RANK", ""), modules.split())
            sys.meta_path.insert(0, observer)
            sys.addaudithook(observer.audit)


if __name__ == "sitecustomize":
    start()
