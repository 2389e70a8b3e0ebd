"""Every path under a record root."""

from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from dunscaith.frozen import frozen
from dunscaith.node.protocol import TASK_CONFIG, report_name


def revised(path: Path, revision: str) -> Path:
    """Return the path of a file for one revision of a job.

    Each update writes its own copy, so that the running attempt keeps the old file.
    """
    return path.with_suffix(f".{revision}{path.suffix}") if revision else path


@frozen
class AttemptPaths:
    directory: Path

    @property
    def script(self) -> Path:
        return self.directory / "job.sbatch"

    @property
    def follow_up_script(self) -> Path:
        return self.directory / "follow-up.sbatch"

    @property
    def batch_log(self) -> Path:
        """The output of the scheduler's job that was submitted for this attempt."""
        return self.directory / "batch.log"

    @property
    def follow_up_log(self) -> Path:
        return self.directory / "follow-up.log"

    @property
    def step_log(self) -> Path:
        """What srun printed. The tasks have logs of their own."""
        return self.directory / "step.log"

    def successor_log(self, node: str) -> Path:
        """Return the log of the successor that takes over from this attempt's supervisor."""
        return self.directory / f"supervisor.{node}.log"

    def stage_log(self, stage: str) -> Path:
        """Return the log of the srun for prepareJob, prepareNode or cleanUpNode."""
        return self.directory / f"{stage}.log"

    @property
    def logs(self) -> Path:
        return self.directory / "logs"

    @property
    def ends(self) -> Path:
        return self.directory / "ends"

    @property
    def supervisor_report(self) -> Path:
        return self.ends / "supervisor.json"

    @property
    def interim_report(self) -> Path:
        return self.ends / "interim.json"

    def task_report(self, task: int) -> Path:
        return self.ends / report_name(task)

    @property
    def relays(self) -> Path:
        """The directory that comes first on a script's PATH."""
        return self.directory / "bin"

    @property
    def chained(self) -> Path:
        """Marks an attempt whose script has submitted itself as a new job."""
        return self.directory / "chained"

    @property
    def started_over(self) -> Path:
        """Says why the hooks have ended the attempt before it could replace a save."""
        return self.directory / "started-over"

    @property
    def counts(self) -> Path:
        """The steps and seconds so far, which the supervisor rewrites while the attempt runs."""
        return self.directory / "steps-so-far.json"

    @property
    def final_counts(self) -> Path:
        return self.directory / "steps.json"

    @property
    def usage(self) -> Path:
        return self.directory / "usage.json"

    @property
    def stacks(self) -> Path:
        return self.directory / "stacks"

    def done_file(self, role: str) -> Path:
        """Return a role's own done file, so that one role cannot mark another as complete."""
        return self.directory / (f"done-{role}" if role else "done")

    @property
    def stop_file(self) -> Path:
        return self.directory / "stop"

    @property
    def result(self) -> Path:
        return self.directory / "result.json"

    @property
    def result_before(self) -> Path:
        """What the job's `resultFile` held before the attempt started."""
        return self.directory / "result-before.json"

    @property
    def result_copy(self) -> Path:
        """What the attempt left in the job's `resultFile`."""
        return self.directory / "result-copy.json"

    @property
    def unsaved(self) -> Path:
        """Marks an attempt that was asked to stop and then saved nothing under `checkpoint`."""
        return self.directory / "unsaved"

    @property
    def hosts(self) -> Path:
        """The /etc/hosts of a role's image."""
        return self.directory / "hosts"

    @property
    def endpoint(self) -> Path:
        """The address of a server that has answered."""
        return self.directory / "endpoint"


@frozen
class JobPaths:
    directory: Path

    @property
    def root(self) -> "RootPaths":
        return RootPaths(self.directory.parents[1])

    @property
    def job(self) -> Path:
        return self.directory / "job.json"

    @property
    def summary(self) -> Path:
        return self.directory / "summary.json"

    @property
    def private(self) -> Path:
        return self.directory / "private"

    @property
    def environment(self) -> Path:
        return self.private / "environment.json"

    @property
    def written(self) -> Path:
        """The command, counts and options as the user wrote them. Absent in jobs of release 0.1."""
        return self.private / "written.json"

    @property
    def limits(self) -> Path:
        """The submitter's umask and resource limits. Absent in jobs of release 0.1."""
        return self.private / "limits.json"

    @property
    def connection(self) -> Path:
        return self.private / "connection.json"

    @property
    def script(self) -> Path:
        """The text and the path of a script that was submitted."""
        return self.private / "script.json"

    @property
    def source(self) -> Path:
        """What the job's file said at submit. Absent in the jobs of releases 0.1 and 0.2."""
        return self.private / "source.json"

    @property
    def script_file(self) -> Path:
        """That text as a file, for the script's interpreter."""
        return self.private / "script"

    @property
    def notify_urls(self) -> Path:
        return self.private / "notify.json"

    @property
    def notify_log(self) -> Path:
        return self.private / "notify.log"

    def role_environment(self, role: str) -> Path:
        return self.private / f"environment-{role}.json"

    def secrets(self, first_attempt: int) -> Path:
        """Return one opening's own secrets file, so that a late pass cannot remove the next's."""
        return self.private / f"secrets-{first_attempt}.json"

    def upload_keys(self, first_attempt: int) -> Path:
        return self.private / f"upload-keys-{first_attempt}.json"

    @property
    def uploaded(self) -> Path:
        """The list of uploaded files, which is also touched while an upload goes on."""
        return self.private / "uploaded.jsonl"

    @property
    def snapshot(self) -> Path:
        return self.private / "snapshot"

    @property
    def outputs(self) -> Path:
        return self.directory / "outputs"

    @property
    def dependents(self) -> Path:
        """A directory with a file for each job that was submitted to come after this job."""
        return self.directory / "dependents"

    @property
    def members(self) -> Path:
        return self.directory / "members.jsonl"

    @property
    def private_members(self) -> Path:
        return self.private / "members.jsonl"

    @property
    def sweep_template(self) -> Path:
        """What further members are made from. Absent in sweeps of release 0.2 and of Hydra."""
        return self.private / "template.json"

    @property
    def slots(self) -> Path:
        return self.directory / "slots"

    @property
    def preload(self) -> Path:
        """What a running attempt's standbys read, such as the variables that setup has set."""
        return self.private / "preload"

    def ledger(self, first_attempt: int) -> Path:
        """Return the hooks' directory for the attempts from this one until a success."""
        return self.private / f"ledger-{first_attempt}"

    @property
    def function(self) -> Path:
        """The pickled function and arguments of a job or a sweep that an Executor submitted."""
        return self.private / "function.zip"

    def returned(self, attempt: int) -> Path:
        return self.private / f"returned-{attempt}.pickle"

    def raised(self, attempt: int, rank: int) -> Path:
        return self.private / f"raised-{attempt}-{rank}.pickle"

    def batch(self, token: str) -> Path:
        return self.private / f"batch-{token.partition('-')[2]}.json"

    def excluded(self, token: str) -> Path:
        """Return the file that names a submission's excluded nodes, once they have been changed."""
        return self.private / f"excluded-{token.partition('-')[2]}"

    def sentinel_pass(self, token: str) -> Path:
        """Return the file whose mtime is that of the last pass by this submission's sentinels."""
        return self.private / f"sentinel-{token.partition('-')[2]}"

    def task_config(self, attempt: int, part: int) -> Path:
        return self.private / f"{TASK_CONFIG}{attempt}-{part}.json"

    def stage_config(self, attempt: int, part: int, stage: str) -> Path:
        return self.private / f"{stage}-{attempt}-{part}.json"

    def code(self, digest: str) -> Path:
        return self.directory / f"code/{digest}"

    @property
    def events(self) -> Path:
        return self.directory / "events"

    def event(self, number: int) -> Path:
        return self.directory / f"events/{number:06}.json"

    def pack(self, token: str) -> AttemptPaths:
        """Return the directory for the batch script and the log of one of a sweep's packs."""
        return AttemptPaths(self.directory / f"packs/{token.partition('-')[2]}")

    def attempt(self, number: int) -> AttemptPaths:
        return AttemptPaths(self.directory / f"attempts/{number}")


@frozen
class ServicePaths:
    directory: Path

    @property
    def service(self) -> Path:
        return self.directory / "service.json"

    @property
    def template(self) -> JobPaths:
        """What each replica's record starts as."""
        return JobPaths(self.directory)

    @property
    def counts(self) -> Path:
        return self.directory / "counts"

    @property
    def busy(self) -> Path:
        """Touched when requests are seen to wait."""
        return self.directory / "busy"


@frozen
class RootPaths:
    directory: Path

    @property
    def format(self) -> Path:
        return self.directory / "format"

    @property
    def clock(self) -> Path:
        return self.directory / "clock"

    @property
    def watchers(self) -> Path:
        return self.directory / "watchers"

    def watcher(self, cluster: str) -> Path:
        return self.watchers / quote(cluster, safe="")

    @property
    def cron_connection(self) -> Path:
        """The connection to the scheduler from the shell that installed cron's entry."""
        return self.directory / ".cron-connection.json"

    def site(self, cluster: str) -> Path:
        return self.directory / f"sites/{quote(cluster, safe='')}.jsonl"

    @property
    def bad_nodes(self) -> Path:
        return self.directory / "bad-nodes"

    def faults(self, cluster: str) -> Path:
        return self.bad_nodes / quote(cluster, safe="")

    @property
    def clear(self) -> Path:
        """Holds the mtime of `active` when the queue last showed none of this root's jobs."""
        return self.directory / "clear"

    @property
    def unclear(self) -> Path:
        """Touched when a job finishes while a submission of it may still reach the scheduler."""
        return self.directory / "unclear"

    @property
    def cron_log(self) -> Path:
        return self.directory / "cron.log"

    @property
    def pause_files(self) -> tuple[Path, Path]:
        return self.directory / "paused", Path("/etc/dunscaith/paused")

    @property
    def active(self) -> Path:
        return self.directory / "active"

    @property
    def escalated(self) -> Path:
        return self.directory / "escalated"

    @property
    def failed(self) -> Path:
        """A directory that names each failed job that its owner has yet to deal with."""
        return self.directory / "failed"

    @property
    def stalled(self) -> Path:
        """A directory that names each sweep or dependent with no Slurm job to wait for."""
        return self.directory / "stalled"

    @property
    def trash(self) -> Path:
        return self.directory / "trash"

    def marker(self, job_id: str, event: int) -> Path:
        """Return the file that marks a job as active, from the event that opened it."""
        return self.active / f"{job_id}.{event}"

    def key(self, key: str) -> Path:
        digest = sha256(key.encode(errors="surrogateescape")).hexdigest()
        return self.directory / "keys" / digest

    @property
    def jobs(self) -> Path:
        return self.directory / "jobs"

    def job(self, job_id: str) -> JobPaths:
        return JobPaths(self.directory / f"jobs/{job_id}")

    @property
    def services(self) -> Path:
        return self.directory / "services"

    def service(self, service_id: str) -> ServicePaths:
        return ServicePaths(self.services / service_id)
