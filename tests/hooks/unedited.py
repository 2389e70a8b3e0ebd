"""Runs a script under the hooks' real archive and listener, in a Python with nothing of ours."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pytest

from dunscaith.node.hooks import Listener
from dunscaith.policy.training import Counts
from dunscaith.supervisor.node_code import HOOKS, read_code
from tests.callbacks.running import IS_OLD_PYTHON, OLDER, PYTHON, Attempt, Job, fork_server
from tests.cluster.handle import wait_for

OWN_SCRIPTS = Path(__file__).with_name("scripts")
# containers/setup makes this training environment.
THEIRS = Path(sys.prefix, "theirs/bin")
NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
NO_TELEMETRY |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def write_archive(directory):
    (path := directory / HOOKS).write_bytes(read_code()[HOOKS])
    return str(path)


@contextmanager
def hooked(directory, *modules, older=None, python=None):
    if not (THEIRS.is_dir() or IS_OLD_PYTHON):
        pytest.skip("the training environment is not installed")
    path = write_archive(directory) + (f":{OLDER / older}" if older else "")
    variables = {"PYTHONPATH": path, "DISPATCH_HOOKS": "", "UNEDITED": "", **NO_TELEMETRY}
    # The environment's peft needs the newest transformers.
    python = python or (PYTHON if older or IS_OLD_PYTHON else THEIRS / "python")
    with fork_server(python, modules, HOME=str(directory), **variables) as server:
        yield server


@dataclass
class Watched(Attempt):
    counts: Counts
    refusal: str

    @property
    def ending(self):
        if self.refusal:
            return "refused" if set(self.codes) == {1} else f"refused with {self.codes}"
        if set(self.codes) == {143}:
            return "falsely done" if self.done else "stopped"
        return super().ending


class UneditedJob(Job):
    """Each run is the next attempt. SIGTERM comes with the stop file, as from a shim."""

    def __init__(self, server, script, directory, **settings):
        super().__init__(server, script, directory)
        self.mark = directory / "started-over"
        self.settings = {"started_over": str(self.mark), "edition": "", "resume_args": []}
        self.settings |= {
            "reruns": True,
            "outlasts_limit": False,
            "job_variable": "JOB",
            "job": "7",
        }
        self.settings |= {"rescue": None, "save_every": None, "history": ""}
        self.settings |= {"programs": [self.script.stem], **settings}
        self.become_another()

    def become_another(self):
        """Go on as a new job in the same directory."""
        (ledger := self.directory / uuid4().hex / "private/ledger-1").mkdir(parents=True)
        self.settings |= {"ledger": str(ledger), "attempt": 0}

    def run(self, at=None, ranks=1, **plan):
        self.mark.unlink(missing_ok=True)
        self.settings |= {"attempt": self.settings["attempt"] + 1, "socket": uuid4().hex}
        with suppress(OSError):
            Path(self.settings["ledger"], f"rescues-{self.settings['attempt']}").mkdir()
        self.settings["began"] = time.time()
        self.variables["DISPATCH_HOOKS"] = json.dumps(self.settings)
        self.listener = Listener({"hooks": {"settings": self.settings}})
        self.listener.start()
        at = {
            k: "stop" if v == "SIGTERM" else v.removesuffix(" alone") for k, v in (at or {}).items()
        }
        attempt = super().run(at, ranks, **plan)
        refusal = self.mark.read_text() if self.mark.exists() else ""
        return Watched(
            **vars(attempt), counts=Counts(**self.listener.read(0) or {}), refusal=refusal
        )

    @staticmethod
    def wait_for(condition):
        return wait_for(condition, timeout=120)

    @contextmanager
    def hanging(self, at, **plan):
        """Run an attempt, and yield each rank's pulse once all stand still. The hang then ends."""

        def pulses():
            self.listener.read(0)
            found = {each["rank"]: each for each in self.listener.pulses(99)}
            is_still = all(
                each["still"] > 2 and (each["collectives"] or not each["phase"])
                for each in found.values()
            )
            return is_still and found

        hung = self.directory / "hung"
        with ThreadPoolExecutor() as pool:
            run = pool.submit(self.run, at, **plan)
            try:
                self.wait_for(hung.exists)
                yield self.wait_for(pulses)
            finally:
                hung.unlink(missing_ok=True)
        run.result()

    def rescue(self):
        """Ask for a rescue as a shim does, and return whether it saved."""
        self.listener.ask_for_rescue()
        self.wait_for(lambda: not self.listener.is_rescuing)
        return self.listener.has_saved
