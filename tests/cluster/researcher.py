"""A user of dunscaith on the test cluster, and their jobs."""

import json
import shutil
from pathlib import Path

import yaml

from dunscaith.cli.events import sentence
from dunscaith.records.root import Root
from tests.cluster.handle import KIND, PATH, PYTHON, wait_for

TRAINER = Path(__file__).with_name("trainer.py")


def rule(on, action, budget=2, **more):
    counted = {"budget": budget} if action in ("restart", "requeue", "resubmit") else {}
    return {"on": on.split(), "action": action, **counted, **more}


def trainer(*acts):
    return [PYTHON, "trainer.py", *acts]


def trainer_line(*acts):
    return " ".join(trainer(*acts))


class Researcher:
    def __init__(self, cluster, home, forks=False):
        """With `forks`, a command is a fork unless it has a user, host or variables of its own."""
        self.cluster, self.home, self.forks = cluster, home, forks
        self.root = home / ".local/state/dunscaith"
        self.journal = home / "journal"
        self.settings = {}
        shutil.copy(TRAINER, home)
        self.journal.mkdir()
        self.journal.chmod(0o777)

    def run(self, *argv, env=None, **options):
        path = (env or {}).get("PATH", PATH)
        is_usual = set(env or ()) <= {"PATH"} and path in (PATH, f"{self.home}/bin:{PATH}")
        if self.forks and is_usual and not {"user", "host"} & set(options):
            return self.cluster.run_forked(*argv, path=path, **options)
        return self.cluster.run("dunscaith", *argv, env=env, **options)

    def write(self, command, rules=(), slurm=None, launch=None, resilience=None, **top):
        """Write job.json. The job has one node unless `top` says otherwise."""
        sections = {"slurm": slurm, "launch": launch, "resilience": resilience}
        extensions = [{"namespace": name, **keys} for name, keys in sections.items() if keys]
        job = {"command": command, "nodes": 1, "recovery": {"rules": list(rules)}, **top}
        (self.home / "job.json").write_text(json.dumps({**job, "extensions": extensions}))

    def submit(self, command, *rules, flags=(), shell=None, **keys):
        """`shell` holds the submitter's variables."""
        self.write(command, rules, **keys)
        return self.job(self.run("submit", "job.json", *flags, env=shell).stdout)

    def submit_script(self, *lines, flags=(), shell=None):
        (self.home / "job.sbatch").write_text("\n".join(["#!/bin/bash", *lines, ""]))
        return self.job(self.run("submit", "job.sbatch", *flags, env=shell).stdout)

    def launch(self, *flags, shell=None, **manifest):
        return self.job(self.try_launch(*flags, shell=shell, check=True, **manifest).stdout)

    def try_launch(self, *flags, shell=None, check=False, **manifest):
        text = json.dumps({"kind": "job", **manifest})
        return self.run("launch", "-", *flags, input=text, env=shell, check=check)

    def job(self, printed):
        return Job(self, printed.removesuffix("\n"))

    def configure(self, text="", **keys):
        """Adds to the settings, or replaces a key that was given before."""
        settings = self.home / ".config/dunscaith/config.yaml"
        settings.parent.mkdir(parents=True, exist_ok=True)
        self.settings |= (yaml.safe_load(text) or {}) | keys
        settings.write_text(json.dumps(self.settings))

    def directory(self, name):
        """One that the test and the job can both write."""
        (path := self.home / name).mkdir(parents=True, exist_ok=True)
        path.chmod(0o777)
        return path

    def watch(self):
        """Give the root a watcher, whose later passes are the test's to make."""
        self.run("reconcile", "--cron")

    def wrap(self, tool, script):
        """Put a site's wrapper before one of Slurm's commands, which it has as $real."""
        path = self.home / "bin" / tool
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\nreal=/usr/bin/{tool} home={self.home}\n{script}\n")
        path.chmod(0o755)
        return {"PATH": f"{path.parent}:{PATH}"}

    def queue(self, fields="%i"):
        return self.cluster.run("squeue", "--me", "--noheader", f"--format={fields}").stdout.split()

    def await_empty_queue(self):
        wait_for(lambda: not self.queue(), "an empty queue", 90)

    def tell(self, word):
        (self.journal / word).touch()

    def violations(self):
        return [path.read_text() for path in self.journal.glob("*.violation")]

    def records(self):
        """For the report of a test that has failed."""
        lines = []
        for job in sorted(self.root.glob("jobs/*")):
            record = Root(self.root.parent, "test").record(job.name)
            record.paths = type(record.paths)(job)
            try:
                record.refresh()
            except Exception as error:
                lines.append(str(error))
            lines += [f"{e.at:%T.%f} {e.by.role}: {sentence(e)}" for e in record.events]
            for log in sorted(job.glob("attempts/**/*.log")):
                lines += [f"--- {log.relative_to(job)}", record.disk.tail(log, 1000).rstrip()]
        return "\n".join(lines)


class Job:
    """Waits by reading the record, so that no wait of a test's does the job's recovery for it."""

    def __init__(self, me, job_id):
        self.me, self.id = me, job_id
        self.record = Root(me.root, "test").record(job_id)

    @property
    def state(self):
        return self.record.refresh()

    @property
    def slurm_id(self):
        return self.state.last_handle.id

    def run(self, command, *argv, **options):
        return self.me.run(command, self.id, *argv, **options)

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def marks(self, attempt, mark):
        """By rank, what the tasks of an attempt have left in the journal."""
        paths = sorted(self.me.journal.glob(f"{attempt}.*.{mark}"))
        return [json.loads(path.read_text() or "null") for path in paths]

    def stop_signals(self, attempt, rank):
        """Without cgroups Slurm itself sends SIGTERM to every process, which hides a repeat."""
        names = [name for name, _ in self.marks(attempt, "signals")[rank]]
        wanted = self.record.job.resilience.stop_signal or "SIGTERM"
        if KIND == "native":
            return names
        return names[:1] if wanted == "SIGTERM" else [name for name in names if name != "SIGTERM"]

    def await_training(self, attempt=1, timeout=90, ranks=None):
        """Returns where each rank runs."""
        job = self.record.job
        ranks = ranks or sum(
            p.nodes * (p.workers_per_node if p.torchrun else p.tasks_per_node) for p in job.parts
        )

        def started():
            finished = self.state.finished
            marks = self.marks(attempt, "started")
            assert len(marks) == ranks or not finished, f"the job is {self.state.state}"
            return marks if len(marks) == ranks else None

        return wait_for(started, f"attempt {attempt} to train", timeout)

    def await_state(self, state, timeout=90):
        wait_for(lambda: self.state.state == state, f"the job to be {state}", timeout)

    def await_end(self, timeout=120):
        wait_for(lambda: self.state.finished, "the job to finish", timeout)
        return self.status()

    def reconcile_until(self, condition, timeout=90):
        def holds():
            self.me.run("reconcile")
            return condition(self.state)

        wait_for(holds, "passes to bring it about", timeout)


def story(status):
    """A job's state, then each attempt's cause and what was done about it."""
    attempts = (" ".join(filter(None, (a["cause"], a["action"]))) for a in status["attempts"])
    return [status["state"], *attempts]


def slurm_ids(status):
    return [attempt["schedulerId"] for attempt in status["attempts"]]
