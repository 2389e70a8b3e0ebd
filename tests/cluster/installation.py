"""Releases of dunscaith as wheels, and an installation that pip can upgrade under its jobs."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

from tests.cluster.handle import CommandFailed
from tests.cluster.researcher import Researcher

CHECKOUT = Path(__file__).parents[2]
# The commit of each earlier release, whose jobs every later one must keep running.
RELEASES = {
    "0.1": "93fadfff53aa0a78ed1c861c0a40f6a0c3756106",
    "0.2": "a8645bfb7149caafb0da28790906c78f8643c6d6",
}
# The tests may run as root in a checkout that belongs to someone else.
GIT = ("git", "-c", "safe.directory=*", "-C", CHECKOUT)
PIP = ("-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-deps", "--no-index")
PACKAGES = ("dunscaith", "dunscaith_slurm")


def run_here(*argv):
    """Runs a command on the machine itself, outside the cluster."""
    answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if answer.returncode:
        raise CommandFailed(answer.returncode, list(map(str, argv)), answer.stdout, answer.stderr)


def has_commit(commit):
    try:
        run_here(*GIT, "cat-file", "-e", f"{commit}^{{commit}}")
    except (CommandFailed, FileNotFoundError):
        return False
    return True


def export(commit, directory):
    """Returns an archive of the commit's files, which pip can build."""
    archive = directory / "source.tar"
    run_here(*GIT, "archive", "--prefix=source/", f"--output={archive}", commit)
    return archive


def build_wheel(source, directory):
    run_here(
        sys.executable,
        *PIP,
        "wheel",
        *OFFLINE,
        "--no-build-isolation",
        "--wheel-dir",
        directory,
        source,
    )
    [wheel] = directory.glob("*.whl")
    return wheel


class Installation:
    """A venv that has a dunscaith of its own, and links to the tests' other packages.

    The tests' own dunscaith is not on its path, so it cannot stand in for a missing file.
    """

    def __init__(self, cluster, directory, wheel):
        self.cluster = cluster
        self.python, self.command = directory / "bin/python", directory / "bin/dunscaith"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
        venv.create(directory, symlinks=True)
        for theirs in Path(sysconfig.get_path("purelib")).iterdir():
            if "dunscaith" not in theirs.name and theirs.name != "hydra_plugins":
                (self.packages / theirs.name).symlink_to(theirs)
        self.install(wheel)

    def install(self, wheel):
        """Replaces the release in place, even by one of the same version."""
        with ZipFile(wheel) as archive:
            tops = {self.packages / name.partition("/")[0] for name in archive.namelist()}
        assert not any(map(Path.is_symlink, tops)), "pip would write into the tests' own venv"
        run_here(self.python, *PIP, "install", "--force-reinstall", *OFFLINE, wheel)
        script = "import sys; print(*(__import__(n).__file__ for n in sys.argv[1:]), sep='\\n')"
        imported = self.cluster.run(self.python, "-c", script, *PACKAGES).stdout.splitlines()
        assert imported == [str(self.packages / name / "__init__.py") for name in PACKAGES]
        assert self._modules() == _modules_of(wheel)

    def _modules(self):
        paths = (path for name in PACKAGES for path in (self.packages / name).rglob("*.py"))
        return {str(path.relative_to(self.packages)): path.read_bytes() for path in paths}


def _modules_of(wheel):
    with ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if name.partition("/")[0] in PACKAGES)
        return {name: archive.read(name) for name in names if name.endswith(".py")}


class Project(Researcher):
    """The researcher in a directory for one job, with an installation's command and the same root.

    The trainer's marks do not name their job, so jobs that run together each need a journal.
    """

    def __init__(self, me, name, installation):
        super().__init__(me.cluster, me.directory(name))
        self.root, self.installation = me.root, installation

    def run(self, *argv, env=None, **options):
        env = {"XDG_CONFIG_HOME": self.home / ".config", **(env or {})}
        return self.cluster.run(self.installation.command, *argv, cwd=self.home, env=env, **options)
