"""A restart is the same program as a cold start, or it is cold. These need no scheduler."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from dunscaith.spec.preload import find_interpreters
from dunscaith.supervisor.node_code import INSTALLED, STAND_IN, WAITING

pytestmark = pytest.mark.timeout(120)

HEAVY = """
import os, library, part
try:
    from optional import VALUE
except ImportError:
    VALUE = None
SEEN = [os.environ.get("MODE"), part.VALUE, VALUE, open("settings").read()]
"""
# The last module of `preload` says when its process waits for the go.
READY = """
import sys, threading, time
def mark():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "recv_fds":
        time.sleep(0.01)
    open("waiting", "w").close()
if not hasattr(sys.modules["__main__"], "__file__"):
    threading.Thread(target=mark, daemon=True).start()
"""
FILES = {
    "heavy/__init__.py": HEAVY,
    "heavy/late.py": f"import os\nos.environ.get('LATE')\n{READY}",
    "part.py": "VALUE = 'stock'",
    "settings": "stock",
    "helper.py": "import os\nos.environ.update(line.split('=') for line in open('.env'))",
    ".env": "OTHER=1",
    "patched/heavy/__init__.py": "SEEN = 'patched'",
    "patched/heavy/late.py": "",
    "vendor/part.py": "VALUE = 'vendored'",
    "extra/optional.py": "VALUE = 'found'",
    "site-packages/library.py": "import os\nos.environ['OPENBLAS_MAIN_FREE'] = '1'",
    "site-packages/sitecustomize.py": "import builtins\nbuiltins.CUSTOM = True",
}
LAST = "print(heavy.SEEN, CUSTOM, sorted(os.environ), os.environ['PYTHONPATH'], sys.path)"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def start(command, attempt, observes=True, **terms):
    """Returns what the program has printed."""
    here = os.getcwd()
    observed = {"who": "command", "modules": ["heavy", "heavy.late"], "name": "observed/"}
    observed |= {"attempts": here, "attempt": attempt}
    terms |= {"observed": observed, "entersImage": False} if observes else {}
    terms |= {"pipe": os.devnull, "node": "n1", "coldNote": "cold", "warmNote": "warm"}
    argv = [sys.executable, "-IS", INSTALLED / STAND_IN, json.dumps(terms), *command]
    return subprocess.check_output(argv, env=variables(), text=True)


def variables():
    path = os.path.abspath("site-packages")
    return {"RANK": "0", "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}


def restart(before, between="", edits=None, target=("train.py",), observes=True):
    """Runs a script cold and then again. Returns why the second start was cold, if it was."""
    script = f"import os, sys\n{before}\nimport heavy\n{between}\nimport heavy.late\n{LAST}\n"
    Path("train.py").write_text(script)
    command, address = [sys.executable, *target], f"dunscaith-test-{os.urandom(8).hex()}"
    start(command, 1, observes, cold="it is the first")
    Path("cold").unlink()
    orders = asdict(find_interpreters(command)[0]) | {"modules": ["heavy", "heavy.late"]}
    orders |= {"address": address, "yields": False, "workers": [], "isCommand": False}
    argv = [sys.executable, INSTALLED / WAITING]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env=variables(), text=True) as waiting:
        with waiting.stdin:
            waiting.stdin.write(json.dumps(orders))
        while not (Path("waiting").exists() and address in Path("/proc/net/unix").read_text()):
            assert waiting.poll() is None
            time.sleep(0.01)
        for name, (old, new) in (edits or {}).items():
            Path(name).write_text(Path(name).read_text().replace(old, new))
        Path("checkpoint").touch()
        printed = start(command, 2, observes, address=address)
    assert printed == subprocess.check_output(command, env=variables(), text=True)
    assert Path("cold").exists() or Path("warm").exists()
    return Path("cold").read_text() if Path("cold").exists() else None


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("open('.env', 'w').write('MODE=fast'); import helper", "MODE is set by the script"),
        ("os.putenv('OMP_' + 'NUM_THREADS', '1')", "OMP_NUM_THREADS is set by the script"),
        ("sys.path.insert(0, 'patched')", "finds another heavy"),
        ("sys.path = ['vendor', *sys.path]", "finds another part"),
        ("import site; site.addsitedir('extra')", "finds another optional"),
        ("import part; part.VALUE = 'patched'", "may change part"),
        ("sys.modules['optional'] = None", "may change optional"),
        ("os.chdir('extra'); open('settings', 'w')", "changes its directory"),
    ],
)
def test_what_a_program_does_before_its_imports_makes_the_start_cold(before, reason):
    assert reason in restart(before)


@pytest.mark.parametrize(
    ("before", "between", "reason"),
    [
        ("os.environ['MODE'] = 'fast'", "pass", "MODE is set by the script"),
        ("os.environ['OMP_NUM_THREADS'] = '1'", "pass", "OMP_NUM_THREADS is set by the script"),
        ("sys.path.insert(0, 'vendor')", "pass", "finds another part"),
        ("pass", "os.environ['LATE'] = '1'", "LATE is set by the script"),
    ],
)
def test_so_does_what_only_a_later_attempt_does(before, between, reason):
    later = "if os.path.exists('checkpoint'): "
    assert reason in restart(later + before, later + between)


def test_so_does_one_before_an_import_from_a_package():
    between = "if os.path.exists('checkpoint'): os.environ['LATE'] = '1'\nfrom heavy import late"
    between += "\nos.environ.pop('LATE', None)"
    assert "LATE is set by the script" in restart("", between)


def test_so_does_a_cold_start_that_ended_before_its_imports():
    assert "as far as importing heavy" in restart("os.path.exists('checkpoint') or sys.exit()")


def test_a_shim_of_release_0_2_gets_a_cold_start_from_the_installed_scripts():
    """It runs them where the record root is noexec, and asks for no notes."""
    assert "no cold start of it has been observed" in restart("", observes=False)


def test_a_program_that_has_begun_its_work_never_begins_again():
    work = "if os.path.exists('checkpoint'): open('work', 'a').write('x'); os.environ['MODE'] = 'a'"
    with pytest.raises(subprocess.CalledProcessError):
        restart(work)
    assert Path("work").read_text() == "x"
    assert Path("2/observed/0").read_text() == ""


def test_so_does_a_variable_that_is_set_between_two_imports():
    assert "LATE is set by the script" in restart("", "os.environ['LATE'] = '1'")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (".env", "OTHER", "MODE"),
        ("helper.py", "import os", "import os; os.environ['MODE'] = 'fast'"),
        ("train.py", "import helper", "sys.path.insert(0, 'patched')"),
        ("settings", "stock", "edited"),
    ],
)
def test_so_does_an_edit_of_what_is_read_before_them_or_by_them(name, old, new):
    assert name in restart("import helper", edits={name: (old, new)})


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_what_the_imports_cannot_see_leaves_the_start_warm(target):
    before = "import helper, library; sys.path.append('patched'); os.environ['RANK'] = '0'"
    between = "os.environ.update(MODE='late', PYTHONHASHSEED='1')"
    assert restart(before, between, {"train.py": ("print(", "print('new', ")}, target) is None
