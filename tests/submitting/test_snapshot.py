"""What a snapshot takes."""

import os
import subprocess

import pytest

from dunscaith.errors import BadInputError
from dunscaith.submitting.snapshot import plan_snapshot


def make(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def taken(source, target, *left_out):
    plan_snapshot(str(source), left_out).copy(target, lambda done, total: None)
    return sorted(str(path.relative_to(target)) for path in target.rglob("*") if not path.is_dir())


def test_it_takes_what_git_would(tmp_path):
    repository, source = tmp_path / "repository", tmp_path / "repository/code"
    names = ["a.py", "a.pt", "keep.pt", "data/x", "sub/data", "top", "sub/top", "sub/b.pt", "é #"]
    make(repository, {".gitignore": "\ufeff*.pt\r\n"})
    make(source, {".gitignore": "!keep.pt\ndata/\n/top\n", "sub/.gitignore": "!b.pt\n"})
    make(source, dict.fromkeys(names, ""))
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    git = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    listed = subprocess.check_output(git, cwd=source, text=True).split("\0")[:-1]
    assert taken(source, tmp_path / "copy") == sorted(listed)
    assert {"keep.pt", "sub/b.pt"} < set(listed) < {*names, ".gitignore", "sub/.gitignore"}


def test_it_keeps_modes_and_links_and_leaves_out_secrets_and_the_root(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    make(source, {"run": "before", ".env.secrets": "", "root/format": "", ".git/HEAD": ""})
    (source / "run").chmod(0o755)
    (source / "inner").symlink_to(source / "run")
    (source / "outer").symlink_to("../elsewhere")
    os.mkfifo(source / "pipe")
    left_out = source / ".env.secrets", source / "root"
    assert taken(source, copy, *left_out) == ["inner", "outer", "run"]
    (source / "run").write_text("after")
    assert (copy / "inner").read_text() == "before"
    assert (copy / "outer").readlink() == tmp_path / "elsewhere"
    assert os.access(copy / "run", os.X_OK)


def test_a_missing_directory_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="there is no directory"):
        plan_snapshot(str(tmp_path / "absent"), ())
