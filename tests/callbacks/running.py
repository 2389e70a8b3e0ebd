"""Runs a script of scripts/ as the attempts of a job would, with no scheduler."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
CHECKOUT = Path(__file__).parents[2]
# The interpreter that runs the callbacks. `make test-extras` names Python 3.9.
PYTHON = os.environ.get("CALLBACKS_PYTHON", sys.executable)
IS_OLD_PYTHON = sys.executable != PYTHON
# Where containers/setup installs older versions of the frameworks, each in a directory of its own.
OLDER = Path(PYTHON).parents[1] / "older"


@contextmanager
def warm(*modules, older=None):
    """Importing a framework takes ten times as long as a run, so the runs share one import."""
    for package in {name.partition(".")[0] for name in modules}:
        if not (IS_OLD_PYTHON or find_spec(package)):
            pytest.skip(f"{package} is not installed")
    assert not older or (OLDER / older).is_dir(), f"containers/setup has not installed {older}"
    path = f"{OLDER / older}:{CHECKOUT}" if older else str(CHECKOUT)
    with fork_server(PYTHON, modules, PYTHONPATH=path) as server:
        yield server


@contextmanager
def fork_server(python, modules, **variables):
    variables |= {"PATH": os.defpath, "PYTHONDONTWRITEBYTECODE": "1"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    argv = [python, SCRIPTS / "warm.py", *modules]
    with subprocess.Popen(argv, env=variables, **pipes) as server:
        yield server


@dataclass
class Attempt:
    codes: list[int]
    journal: list[str]
    done: bool
    log: str

    def reached(self, kind):
        words = (line.split() for line in self.journal)
        return list(dict.fromkeys(int(each[1]) for each in words if each[0] == kind))

    @property
    def steps(self):
        return self.reached("step")

    @property
    def rates(self):
        """The learning rate and the weight decay of each update, if the plan has `notes_rates`."""
        return [line.removeprefix("rates ") for line in self.journal if line.startswith("rates ")]

    @property
    def ending(self):
        if any(self.codes):
            return "killed" if -9 in self.codes else f"exit codes {self.codes}"
        endings = {(True, True): "done", (False, False): "stopped", (True, False): "unmarked"}
        return endings.get(("final" in self.journal, self.done), "falsely done")

    @property
    def story(self):
        return self.ending, self.steps


class Job:
    def __init__(self, server, script, directory):
        self.server, self.script, self.directory = server, SCRIPTS / script, directory
        directory.mkdir(exist_ok=True)
        self.out = directory / "out"
        self.done_file, self.stop_file = directory / "done", directory / "stop"
        self.variables = {
            "DISPATCH_DONE_FILE": str(self.done_file),
            "DISPATCH_STOP_FILE": str(self.stop_file),
        }

    def run(self, at=None, ranks=1, **plan):
        journal, log = self.directory / "journal", self.directory / "log"
        for path in (journal, log, self.done_file, self.stop_file):
            path.unlink(missing_ok=True)
        variables = self.variables | {"PLAN": json.dumps({"at": at or {}, **plan})}
        request = [(str(self.script), variables | each, str(log)) for each in wiring(ranks)]
        print(json.dumps(request), file=self.server.stdin, flush=True)
        codes = json.loads(self.server.stdout.readline())
        print(said := log.read_text())
        lines = journal.read_text().splitlines() if journal.exists() else []
        print("journal:", ", ".join(lines))
        return Attempt(codes, lines, self.done_file.exists(), said)

    def run_as_member(self, index, *args, sweep="A", **plan):
        self.variables |= {"DISPATCH_SWEEP_ID": sweep, "DISPATCH_SWEEP_INDEX": str(index)}
        return self.run(*args, **plan)

    def weights(self):
        """Return what each rank has ended with."""
        found = [path.read_text() for path in sorted(self.directory.glob("weights-*"))]
        assert found
        return found

    def without_dunscaith(self):
        plain = Job(self.server, self.script, self.directory / "plain")
        plain.variables = {}
        return plain

    def saved(self):
        return sorted(path.name for path in self.out.glob("[!.]*"))


def wiring(ranks):
    """As torchrun's, with one rank a node."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
    shared |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "test"}
    each = (shared | {"RANK": rank, "GROUP_RANK": rank} for rank in range(ranks))
    return [{name: str(value) for name, value in rank.items()} for rank in each]


def steps(first, last):
    return list(range(first, last + 1))


def check_that_members_share_no_checkpoint(job):
    assert job.run_as_member(0, {"step 2": "SIGTERM"}).story == ("stopped", steps(1, 2))
    other = job.run_as_member(1)
    assert other.story == ("exit codes [1]", [])
    assert "member 0 of this sweep saves in" in other.log
    assert job.run_as_member(0, {"step 5": "SIGTERM"}).story == ("stopped", steps(3, 5))
    assert job.run_as_member(1, sweep="B").story == ("done", steps(6, 8))


def check_that_stops_change_nothing(job, moments, first=1, **plan):
    """Stop once at each moment, and compare the end with that of a run outside dunscaith."""
    attempts = [job.run({moment: "SIGTERM"}, **plan) for moment in moments] + [job.run(**plan)]
    assert [each.ending for each in attempts] == ["stopped"] * len(moments) + ["done"]
    plain = job.without_dunscaith()
    taken = [step for each in attempts for step in each.steps]
    assert taken == plain.run(**plan).steps[first - 1 :]
    assert job.weights() == plain.weights()
    return attempts


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)
