"""What a script or a notebook defines reaches its jobs, and comes back as itself."""

import os
import signal
import subprocess
import sys

import pytest

import dunscaith
from tests.cluster.handle import wait_for

pytestmark = pytest.mark.timeout(300)

DEFINITIONS = """
import dataclasses, enum, os, threading
import dunscaith, beside

SCALE, UNUSED = 1, threading.Lock()

class Kind(enum.Enum):
    ROUND = 1

@dataclasses.dataclass
class Box:
    value: int
    class Lid:
        pass
    def scaled(self):
        return self.value * SCALE

class Mistake(Exception):
    pass

def unused():
    return UNUSED

def work(box):
    if not box.value:
        raise Mistake("an empty box")
    return Box(beside.double(box.value)), Box.Lid(), Kind.ROUND

executor = dunscaith.Executor(adapter="local")
values = executor.map(work, [Box(2), Box(0)])
box, lid, kind = next(values)
SCALE = 10
assert (box, box.scaled(), type(lid), kind) == (Box(4), 40, Box.Lid, Kind.ROUND)
try:
    next(values)
except Mistake as error:
    print(values.id, error.__cause__)
"""
# As a kernel does it: the cell's text is only in the line cache, and "" leads to the directory.
NOTEBOOK = """
import linecache, sys, types
text = sys.stdin.read()
linecache.cache["/cell/1.py"] = (len(text), None, text.splitlines(True), "/cell/1.py")
main = sys.modules["__main__"] = types.ModuleType("__main__")
exec(compile(text, "/cell/1.py", "exec"), vars(main))
"""


def python(*argv, **options):
    done = subprocess.run([sys.executable, *argv], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("has_file", [True, False], ids=["script", "notebook"])
def test_definitions_travel_and_another_program_gets_copies(tmp_path, has_file):
    (code := tmp_path / "code").mkdir()
    (code / "beside.py").write_text("def double(x): return 2 * x")
    (code / "main.py").write_text(DEFINITIONS)
    done = (
        python("code/main.py") if has_file else python("-c", NOTEBOOK, input=DEFINITIONS, cwd=code)
    )
    assert 'raise Mistake("an empty box")' in done.stdout

    returned, raised = dunscaith.futures(done.stdout.split()[0])
    assert (returned.result()[0].scaled(), type(raised.exception()).__name__) == (4, "Mistake")


SNAPSHOT = """
import os, pathlib, time
import dunscaith

def work():
    while not os.path.exists(go):
        time.sleep(0.05)
    import beside, added
    return beside.WORD, added.WORD

go = os.path.abspath("../go")
keys = {"extensions.launch.snapshot": True, "env.PYTHONPATH": os.path.abspath("../more")}
future = dunscaith.Executor(adapter="local", set=keys).submit(work)
pathlib.Path("beside.py").write_text("WORD = 'edited'")
pathlib.Path(go).touch()
print(*future.result())
"""


def test_modules_come_from_the_snapshot_and_from_the_jobs_own_path(tmp_path):
    files = {"code/beside.py": "WORD = 'copied'", "more/added.py": "WORD = 'added'"}
    for name, text in (files | {"code/main.py": SNAPSHOT}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert python("main.py", cwd=tmp_path / "code").stdout == "copied added\n"


LEAVING = """
import os, sys, time
import dunscaith

def work(word):
    while not os.path.exists("go"):
        time.sleep(0.05)
    return word

with dunscaith.Executor(set={"extensions.sweep.maxRunning": 1}, adapter="local") as executor:
    values = executor.map(work, "ab")
    print(values.id, flush=True)
    sys.exit() if sys.argv[1] == "exit" else list(values)
"""


@pytest.mark.parametrize("how", ["exit", "interrupt"])
def test_the_jobs_outlive_their_program(tmp_path, how):
    argv, pipe = [sys.executable, "-c", LEAVING, how], subprocess.PIPE
    with subprocess.Popen(
        argv,
        stdout=pipe,
        stderr=pipe,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as program:
        sweep = program.stdout.readline().strip()
        if how == "interrupt":
            wait_for(lambda: dunscaith.status(sweep).state == "running")
            os.killpg(program.pid, signal.SIGINT)
        assert f"still queued or running: {sweep}" in program.stderr.read()
    (tmp_path / "go").touch()
    assert [each.result() for each in dunscaith.futures(sweep)] == ["a", "b"]


UNGUARDED = """
import multiprocessing, dunscaith

def work():
    (child := multiprocessing.get_context("spawn").Process(target=int)).start()
    child.join()
    return child.exitcode

future = dunscaith.Executor(adapter="local").submit(work)
future.exception()
print(dunscaith.logs(future))
"""


@pytest.mark.parametrize("argv", [["-c", "import unguarded"], ["unguarded.py"]], ids=" ".join)
def test_code_that_submits_as_it_is_imported_starts_no_chain_of_jobs(tmp_path, root, argv):
    (tmp_path / "unguarded.py").write_text(UNGUARDED)
    assert "as it is imported" in python(*argv).stdout
    assert len(list(root.glob("jobs/*"))) == 1
