"""What the hooks do to a Python that imports no framework."""

import ast
import subprocess
import sys

import pytest

from dunscaith.hooks import attach, start
from tests.hooks.unedited import write_archive

SHOW = "import sys; print(sys.path); print(sorted(sys.modules))"


@pytest.fixture
def python(tmp_path):
    def run(code, *path, hooks=True):
        entries = [write_archive(tmp_path)] * hooks + [*map(str, path)]
        variables = {"PYTHONPATH": ":".join(entries), "DISPATCH_HOOKS": ""}
        done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
        return (done.stdout + done.stderr).decode()

    return run


def test_they_leave_the_path_and_the_modules_as_they_were(python, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('own')")
    hooked, plain = (python(SHOW, own, hooks=each).splitlines() for each in (True, False))
    assert hooked[:2] == plain[:2] == ["own", plain[1]]
    assert set(ast.literal_eval(hooked[2])) == set(ast.literal_eval(plain[2]))
    assert python("import sitecustomize as s; print(s.__file__)", own).endswith(
        "own/sitecustomize.py\n"
    )


def test_a_module_with_a_frameworks_name_is_imported_as_it_is(python, tmp_path):
    (tmp_path / "torch.py").write_text("x = 1")
    code = "import torch; print(torch.x, type(torch.__loader__), type(torch.__spec__.loader))"
    assert python(code, tmp_path) == python(code, tmp_path, hooks=False)


def test_an_installed_dunscaith_stays_whole_and_gets_the_archives_callbacks(python):
    printed = python(
        "import dunscaith.callbacks as c, dunscaith.errors as e; print(c.__file__, e.__file__)"
    )
    assert ["hooks.zip" in each for each in printed.split()] == [True, False]


def test_each_watched_module_has_its_wrapper():
    assert attach.ADAPTERS.keys() == start.WATCHED
