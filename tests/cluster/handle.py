"""The tests' handle on a real Slurm cluster: a login host and the nodes n1, n2 and n3.

Everything goes through the verbs of one driver script, native or docker, which $DRIVER names.
"""

import itertools
import json
import os
import select
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from uuid import uuid4

KIND = os.environ.get("DRIVER", "native")
DRIVER = Path(__file__).parents[2] / f"containers/{KIND}/cluster"
# The hosts' Python, with dunscaith installed.
PYTHON = sys.executable if KIND == "native" else "/opt/venv/bin/python"
NODES = ("n1", "n2", "n3")
USERS = ("hpc", "ops")
PATH = f"{Path(PYTHON).parent}:/usr/bin:/bin:/usr/sbin:/sbin"

# One script, since entering a container costs more than any of its commands.
RESET = """
find /var/spool/cron/crontabs -type f -delete
[[ $(scontrol show partition) == "$0" ]] || scontrol reconfigure
while :; do
  for pid in $(pgrep --uid "$1"); do [[ $pid == "$2" ]] || kill -KILL "$pid"; done
  jobs=$(squeue --all --noheader --format=%F) || jobs=0
  [[ ! $jobs ]] || scancel --quiet --cron $jobs 2>/dev/null || scancel --quiet $jobs
  busy=$(sinfo --all --noheader --Node --format='%N %t' | sort -u | grep -v ' idle$')
  [[ $jobs$busy ]] || exit 0
  for node in $(grep -E ' (down|drain|drng|fail)' <<<"$busy" | cut -d ' ' -f 1); do
    scontrol update "NodeName=$node" State=RESUME
  done
  sleep 0.2
done
"""

Word = str | os.PathLike[str] | int
T = TypeVar("T")


@dataclass(order=True)
class Site:
    """The options that a cluster starts with."""

    accounting: bool = True
    memory_limits: bool = True
    gpus: bool = True
    default_timers: bool = False
    conf: Sequence[str] = field(default_factory=list)
    # The names of one or more of containers/profiles.
    profile: str = ""

    def __post_init__(self) -> None:
        self.conf = list(self.conf)

    def flags(self) -> list[str]:
        switches = {
            "--no-accounting": not self.accounting,
            "--no-memory-limits": not self.memory_limits,
            "--no-gpus": not self.gpus,
            "--default-timers": self.default_timers,
        }
        lines = [word for line in self.conf for word in ("--conf", line)]
        lines = [word for name in self.profile.split() for word in ("--profile", name)] + lines
        return [flag for flag, wanted in switches.items() if wanted] + lines


class CommandFailed(subprocess.CalledProcessError):
    """A failed command whose message includes what it printed."""

    def __str__(self) -> str:
        return f"{shlex.join(self.cmd)} exited {self.returncode}\n{self.stderr}{self.stdout}"


def _completed(
    argv: Sequence[Word], code: int, stdout: str, stderr: str, check: bool
) -> subprocess.CompletedProcess[str]:
    words = list(map(str, argv))
    if check and code:
        raise CommandFailed(code, words, stdout, stderr)
    return subprocess.CompletedProcess(words, code, stdout, stderr)


class HostProcess(subprocess.Popen[str]):
    """A command on a host. Signals go to the command, not to the driver that waits for it."""

    def __init__(self, entry: Sequence[Word], command: Sequence[Word], **options: Any) -> None:
        self._entry, self._pid_file = list(map(str, entry)), f"/dev/shm/{uuid4()}"
        # Under a shell, so that with either driver a signal's death is 128 and its number.
        # That shell is kept quiet: its "Killed" to a pipe already closed would kill it too.
        outer = ("sh", "-c", 'exec 9>&2 2>/dev/null; "$@"; exit', "-")
        inner = ("sh", "-c", 'exec 2>&9 9>&-; echo $$ >"$0"; exec "$@"', self._pid_file)
        super().__init__([*self._entry, *outer, *inner, *map(str, command)], **options)

    def send_signal(self, sig: int) -> None:
        kill = [*self._entry, "pkill", "--signal", str(int(sig)), "--pidfile", self._pid_file]
        while self.poll() is None:
            if subprocess.run(kill, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
                return
            time.sleep(0.05)


class ForkServer:
    """The connection to a fork_server.py that runs as hpc on a cluster's login host."""

    def __init__(self, cluster_name: str) -> None:
        source = Path(__file__).with_name("fork_server.py").read_text()
        entry = [DRIVER, "exec", cluster_name, "login", "hpc", "env", "-C", "/", f"PATH={PATH}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([*entry, PYTHON, "-P", "-c", source], **pipes)
        self.pid = int(self._process.stdout.readline())

    def ask(self, timeout: float, **request: Any) -> list[Any]:
        """Run a command, and return its exit code, stdout and stderr."""
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(["dunscaith", *request["argv"]], timeout)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        with self._process:
            self._process.kill()


def wait_for(condition: Callable[[], T], what: str = "a condition", timeout: float = 60) -> T:
    """Return the first true value of `condition`, or raise TimeoutError."""
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        if time.monotonic() > began + timeout:
            raise TimeoutError(f"waited {timeout} s for {what}")
        # A costly question is asked less often, which leaves the cores to the cluster.
        cost = time.monotonic() - asked
        back_off = min((asked - began) / 5, 1) if cost > 0.01 else 0
        time.sleep(min(max(2 * cost, back_off, 0.2), 3))


def why_no_cluster() -> str | None:
    """Return the reason that no cluster can start on this machine, if there is one."""
    answer = subprocess.run([DRIVER, "check"], capture_output=True, text=True, timeout=60)
    return answer.stderr.strip().removeprefix("cluster: ") if answer.returncode else None


class Cluster:
    """Starts a cluster, which lasts until `close` or the end of this process.

    The test and all hosts see the directory `shared`. The daemons' logs are in `logs`.
    """

    _numbers = itertools.count(1)

    def __init__(self, site: Site | None = None) -> None:
        self.site = site or Site()
        self.name = f"test-{os.getpid()}-{next(self._numbers)}"
        self.shared = Path(self._drive("up", "--owner", os.getpid(), *self.site.flags()).strip())
        self.logs = self.shared.parent / "log"
        self._started: list[HostProcess] = []
        self._unplugged: set[str] = set()
        self._controller_stopped = False
        self._fork_server: ForkServer | None = None
        self._partitions = self.admin("scontrol", "show", "partition").stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._end_started()
        self._close_fork_server()
        self._drive("down")

    def start(
        self,
        *argv: Word,
        user: str = "hpc",
        host: str = "login",
        env: Mapping[str, Word] | None = None,
        cwd: Word | None = None,
        **streams: Any,
    ) -> subprocess.Popen[str]:
        """Start a command with a clean environment, by default in the user's home.

        Its stdout and stderr are pipes and its stdin is empty, unless `streams` says otherwise.
        """
        variables = [f"{key}={value}" for key, value in {"PATH": PATH, **(env or {})}.items()]
        command = ["env", "-C", cwd or ".", *variables, *argv]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = HostProcess(
            [DRIVER, "exec", self.name, host, user],
            command,
            encoding="utf-8",
            errors="backslashreplace",
            **pipes | streams,
        )
        self._started.append(process)
        return process

    def run(
        self,
        *argv: Word,
        user: str = "hpc",
        host: str = "login",
        env: Mapping[str, Word] | None = None,
        cwd: Word | None = None,
        input: str | None = None,
        timeout: float = 120,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command as `start` does, and wait for it."""
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        process = self.start(*argv, user=user, host=host, env=env, cwd=cwd, stdin=stdin)
        try:
            stdout, stderr = process.communicate(input, timeout)
        finally:
            process.kill()
        self._started.remove(process)
        return _completed(argv, process.returncode, stdout, stderr, check)

    def run_forked(
        self,
        *arguments: Word,
        path: str = PATH,
        cwd: Word = ".",
        input: str = "",
        timeout: float = 120,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run `dunscaith` as `run` would, in a fork of a process that has done the imports."""
        self._fork_server = self._fork_server or ForkServer(self.name)
        home, argv = (self.shared / "hpc").resolve(), list(map(str, arguments))
        env = {"HOME": home, "PWD": home, "PATH": path}
        try:
            answer = self._fork_server.ask(timeout, argv=argv, cwd=home / cwd, env=env, input=input)
        except BaseException:
            self._close_fork_server()
            raise
        return _completed(["dunscaith", *argv], *answer, check)

    def admin(self, *argv: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run a command as root. Takes the options of `run`."""
        return self.run(*argv, user="root", **options)

    def new_home(self, user: str = "hpc") -> Path:
        """Make an empty directory the user's home, for commands, jobs and cron alike."""
        link = self.shared / user
        home = link.with_suffix(f".{next(self._numbers)}")
        script = 'install -d -m 755 -o "$0" -g "$0" "$1" && ln -sfT "${1##*/}" "$2"'
        self.admin("sh", "-c", script, user, home, link)
        return home

    def kill(self, node: str) -> None:
        """Power a node off."""
        self._unplugged.add(node)
        self._drive("kill", node)

    def boot(self, node: str) -> None:
        """Power a node on, and return once its slurmd has started."""
        self._drive("boot", node)

    def cut(self, node: str) -> None:
        """Unplug a node's network. It keeps running, and keeps the shared directory."""
        self._unplugged.add(node)
        self._drive("cut", node)

    def heal(self, node: str) -> None:
        self._drive("heal", node)

    def stop_controller(self) -> None:
        """Stop slurmctld, which saves its state first."""
        self._controller_stopped = True
        pid = self.admin("cat", "/run/slurmctld.pid", host="slurmctld").stdout.strip()
        self.admin("kill", pid, host="slurmctld")
        wait_for(
            lambda: pid not in self.admin("ls", "/proc", host="slurmctld").stdout.split(),
            "slurmctld to stop",
        )

    def start_controller(self) -> None:
        self.admin("slurmctld", host="slurmctld")
        self._controller_stopped = False
        wait_for(lambda: self.admin("sinfo", check=False).returncode == 0, "slurmctld to answer")

    def reset(self) -> None:
        """Undo what a test did: no job, crontab or user's process is left, and all nodes idle."""
        self._end_started()
        if self._controller_stopped:
            self.start_controller()
        # A node that was only cut off is rebooted too: it may still run a job that Slurm forgot.
        for node in self._unplugged:
            self._drive("kill", node)
            self._drive("boot", node)
        self._unplugged.clear()
        spared = self._fork_server.pid if self._fork_server else ""
        self.admin("bash", "-c", RESET, self._partitions.strip(), ",".join(USERS), spared)

    def _close_fork_server(self) -> None:
        server, self._fork_server = self._fork_server, None
        if server:
            server.close()

    def _end_started(self) -> None:
        while self._started:
            with self._started.pop() as process:
                process.kill()

    def _drive(self, verb: str, *arguments: Word) -> str:
        argv = [str(DRIVER), verb, self.name, *map(str, arguments)]
        answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if answer.returncode:
            raise CommandFailed(answer.returncode, argv, answer.stdout, answer.stderr)
        return answer.stdout
