"""Asks Slurm what the site allows, and makes a job requeueable where no second job is allowed."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from dunscaith.adapter import DryRun, Handle, Request, Scheduler, Shortfall, SubmitLimit
from dunscaith.errors import OtherClusterError, SchedulerError
from dunscaith_slurm import admission, sbatch, script, site
from dunscaith_slurm.commands import Answer, Commands
from dunscaith_slurm.stored import read_options


class SlurmRules(Scheduler):
    """The methods of the Slurm scheduler that concern the site's rules."""

    has_site_rules = True

    def __init__(self, commands: Commands, uid: int) -> None:
        self._commands, self._uid = commands, uid

    def confirm(self) -> None:
        """Raise unless this host reaches the job's cluster.

        Every change to a job calls this first, since the same id is another job on another cluster.
        """
        expected = self._commands.cluster
        if not self._commands.knows_cluster and expected not in (None, self._config["ClusterName"]):
            raise OtherClusterError(
                f"the job is on cluster {expected}, and this host reaches "
                f"{self._config['ClusterName']}"
            )

    def dry_run(self, request: Request) -> DryRun:
        answer = self._test(request)
        if (start := admission.read_start(answer)) is None:
            if answer.code is None or sbatch.is_transient(answer.err):
                raise SchedulerError(f"sbatch failed: {answer.complaint}")
            return DryRun(sbatch.explained(answer) if answer.code else None)
        given = site.named(start.partition, self._partitions)
        if request.follow_up and given and (obstacle := site.follow_up_obstacle(request, given[0])):
            return DryRun(obstacle)
        return DryRun(whole_nodes=any(site.gives_whole_nodes(p, start.cpus) for p in given))

    def refusal(self, request: Request) -> str | None:
        """Return why sbatch would refuse the request.

        `sbatch --test-only` also fails for nodes that are down, where sbatch would accept the job.
        """
        answer = self._test(request)
        if not (answer.code and sbatch.is_refusal(answer)):
            return None
        may_clear = admission.lacks_nodes(answer) and (
            "partition not available" in answer.err
            or site.has_suitable_node_down(request.parts[0], self._node_table())
        )
        return None if may_clear else sbatch.explained(answer)

    def submit_limit(self, request: Request) -> SubmitLimit | None:
        return admission.read_submit_limit(self._test(request))

    def second_job_limit(self, request: Request) -> SubmitLimit | None:
        if not site.enforces_limits(self._config):
            return None
        # Each member of an array counts against every limit on submitted jobs.
        limit = admission.read_submit_limit(self._test(request, "--array=0-1"))
        return limit if limit and limit.is_count else None

    def shortfall(self, handle: Handle) -> Shortfall | None:
        """Return the QOS limit that keeps a pending job from ever starting.

        sbatch accepts such a job, even as a test, and squeue shows no reason until its turn comes.
        """
        if not site.enforces_limits(self._config):
            return None
        job = self._show_job(handle)
        if job.get("JobState") != "PENDING" or not (names := site.qos_names(job, self._partitions)):
            return None
        records = ("assoc_mgr", "flags=qos", f"qos={','.join(names)}", f"users={self._uid}")
        text = self._commands.ask("scontrol", "-o", "show", *records, cluster=handle.cluster)
        return admission.shortfall(job, names, text)

    def allow_requeue(self, handle: Handle) -> None:
        if self._show_job(handle).get("Requeue") == "1":
            return
        self._scontrol(handle, "update", f"JobId={handle.id}", "Requeue=1")
        if self._show_job(handle).get("Requeue") != "1":
            raise SchedulerError("the site turns Requeue off")

    def amend(self, handle: Handle, request: Request) -> None:
        excluded = ",".join((*read_options(request.options).exclude, *request.exclude))
        changes = [f"ExcNodeList={excluded}"]
        if request.memory and not request.roles:
            changes.append(f"MinMemoryNode={request.memory}")
        self._scontrol(handle, "update", f"JobId={handle.id}", *changes)

    def partition(self, request: Request) -> str:
        return read_options(request.options).partition or ""

    def constraints(self) -> list[str]:
        return site.features(self._node_table())

    def propagated_rlimits(self, request: Request) -> Collection[str]:
        return sorted(site.propagated_rlimits(self._config, read_options(request.options)))

    def configured_cluster(self) -> str | None:
        return self._commands.configured_cluster()

    @cached_property
    def _config(self) -> dict[str, str]:
        return site.read_config(self._commands.ask("scontrol", "show", "config"))

    @cached_property
    def _partitions(self) -> list[site.Partition]:
        text = self._commands.ask("scontrol", "--all", "--oneliner", "show", "partition")
        return site.read_partitions(text)

    def _candidate_partitions(self, request: Request) -> list[site.Partition]:
        """Return the partitions in which a request may start, after the site's submit filter."""
        names = self.partition(request)
        if not site.has_filter(self._config):
            return site.named(names, self._partitions)
        start = admission.read_start(self._test(request))
        if start and start.partition and "," not in names:
            return site.named(start.partition, self._partitions)
        return site.named(names, self._partitions) if names else self._partitions

    def _test(self, request: Request, *more: str) -> Answer:
        """Run `sbatch --test-only` on a request.

        Only the first role is tested, since Slurm names no partition for a heterogeneous job.
        """
        options = script.sbatch_options(replace(request.parts[0], first=False))
        try:
            return self._commands.run("sbatch", "--test-only", *options, *more, "--wrap=true")
        except SchedulerError as error:
            return Answer(127, "", str(error))

    def _show_job(self, handle: Handle) -> dict[str, str]:
        self.confirm()
        arguments = ("--oneliner", "show", "job", handle.id)
        return admission.read_job(
            self._commands.ask("scontrol", *arguments, cluster=handle.cluster)
        )

    def _node_table(self) -> str:
        return self._commands.ask("sinfo", "--all", "-hN", f"--format={site.NODES_FORMAT}")

    def _scontrol(self, handle: Handle, *arguments: str) -> None:
        self.confirm()
        self._commands.ask("scontrol", *arguments, cluster=handle.cluster)
