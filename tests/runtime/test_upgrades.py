"""What a running supervisor, and the scripts of earlier releases, need from an installation."""

import ast
import json
import os
import pkgutil
import subprocess
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import pytest

import dunscaith
from dunscaith.engine.host import Host
from dunscaith.records.format import FORMAT
from dunscaith.records.root import Root
from tests.records.making import opened

API = ("load", "submit", "status", "wait", "cancel", "hold", "release", "resubmit", "JobStatus")
PROGRAMS = (
    *("dunscaith/__main__.py", "dunscaith/runtime/__main__.py"),
    *("dunscaith/runtime/visitor.py", "dunscaith/engine/apprise_sender.py"),
    *("dunscaith/engine/s3_sender.py", "dunscaith_slurm/pyslurm_reader.py"),
    *("dunscaith_local/keeper.py", "dunscaith_local/step.py"),
    *(f"dunscaith/runtime/{name}.py" for name in ("gate", "stand_in", "waiting", "keeper")),
)


def python(*argv):
    return subprocess.run(
        [sys.executable, "-P", *argv], capture_output=True, text=True, check=True
    ).stdout


def loaded_by(program):
    """The name and the file of each module."""
    files = "{name: getattr(each, '__file__', None) for name, each in sys.modules.items()}"
    return json.loads(python("-c", f"import json, sys\n{program}\nprint(json.dumps({files}))"))


def late_imports(path):
    for function in ast.walk(ast.parse(Path(path).read_text())):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def installed(path):
    package, _, rest = path.partition("/")
    return Path(find_spec(package).origin).parent / rest


@pytest.mark.parametrize("adapter", ["slurm", "local"])
def test_a_supervisor_has_loaded_all_that_it_needs_of_dunscaith_before_it_starts(adapter):
    loaded = loaded_by(f"import dunscaith.supervisor.main, dunscaith_{adapter}")
    # The package itself loads the Python API on first use, and a supervisor makes none.
    ours = {name: path for name, path in loaded.items() if name.startswith("dunscaith")}
    late = {(name, each) for name, path in ours.items() for each in late_imports(path)}
    late = {pair for pair in late if pair[1].startswith("dunscaith") and pair[0] != "dunscaith"}
    assert "dunscaith.supervisor.attempt.step" in ours
    assert {pair for pair in late if pair[1] not in loaded} == set()


def test_importing_the_package_loads_no_pydantic():
    loaded = loaded_by("import dunscaith")
    found = {name for name in loaded if name.startswith(("pydantic", "dunscaith"))}
    assert found == {"dunscaith"}


def test_no_module_shadows_a_name_of_the_api():
    modules = {each.name for each in pkgutil.iter_modules(dunscaith.__path__)}
    assert modules & set(dunscaith.__all__) == {"errors"}


def test_the_frozen_names_are_there():
    assert {*API, "errors"} <= set(dunscaith.__all__)
    assert all(callable(getattr(dunscaith, name)) for name in API)
    assert find_spec("dunscaith.adapter")


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("console_scripts", "dunscaith", "dunscaith.cli.main:main"),
        ("dunscaith.adapters", "slurm", "dunscaith_slurm:ADAPTER"),
        ("dunscaith.adapters", "local", "dunscaith_local:ADAPTER"),
    ],
)
def test_a_frozen_entry_point_is_there(group, name, value):
    [entry] = entry_points(group=group, name=name)
    assert (entry.value, bool(entry.load())) == (value, True)


@pytest.mark.parametrize("path", PROGRAMS)
def test_a_frozen_program_is_there(path):
    assert installed(path).is_file()


@pytest.mark.parametrize("name", ["worker.sh", "enter.sh"])
def test_a_frozen_script_is_a_real_file(name):
    path = installed(f"dunscaith/runtime/{name}")
    assert (path.is_file(), path.is_symlink()) == (True, False)
    assert os.access(path, os.X_OK) or name == "enter.sh"  # which is given to sh


def test_the_runtime_says_which_format_it_knows():
    assert python("-m", "dunscaith.runtime", "format") == f"{FORMAT}\n"


def test_exec_says_why_it_cannot_enter_an_attempt_of_the_first_release():
    config = next(Path(__file__).parents[1].glob("records/format-1/jobs/*/private/orders-*"))
    argv = [sys.executable, "-m", "dunscaith.runtime.visitor", config, "n1", "0", "true"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, "release 0.1 started this attempt" in done.stderr) == (1, True)


WRAPPERS = {
    "a banner": ('echo "Welcome"; echo 7; exec $real "$@"', FORMAT),
    "an unfinished line": ('printf "caf\\351 4"; exec $real "$@"', FORMAT),
    "last words": ('$real "$@"; echo 9; exit 1', FORMAT),
    "a daemon": ('until [ -e "$0.end" ]; do sleep 0.1; done & exec $real "$@"', FORMAT),
    "it works only on a node": ("echo 1; exit 127", None),
    "it has dunscaith only on a node": ('exec $real -I -S "$@"', None),
}


@pytest.mark.parametrize(("script", "known"), WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_around_the_jobs_python_does_not_hide_its_format(root, tmp_path, script, known):
    (wrapper := tmp_path / "python").write_text(f"#!/bin/sh\nreal={sys.executable}\n{script}\n")
    wrapper.chmod(0o755)
    try:
        assert Host(Root(root, "test")).known_format(str(wrapper)) == known
    finally:
        wrapper.with_suffix(".end").touch()


def test_the_format_of_a_python_that_is_absent_or_hangs_is_unknown(root, tmp_path, monkeypatch):
    monkeypatch.setattr("dunscaith.engine.host.FORMAT_TIMEOUT", 0.1)
    host, python = Host(Root(root, "test")), tmp_path / "python"
    assert host.known_format(str(python)) is None
    python.write_text("#!/bin/sh\nexec sleep 600\n")
    assert host.known_format(str(python)) is None
    python.chmod(0o755)
    assert host.known_format(str(python)) is None


@pytest.mark.parametrize(
    ("content", "code"), [('{"format": 99, "job": {}}', 0), ("{", 0), (None, 1)], ids=str
)
def test_a_follow_up_job_tries_again_only_for_a_job_that_may_come_back(root, content, code):
    record = opened(root)
    record.paths.job.write_text(content) if content else record.paths.job.unlink()
    argv = [sys.executable, "-m", "dunscaith.runtime", "follow-up", root, f"{record.id}-2"]
    assert subprocess.run(argv, capture_output=True).returncode == code
