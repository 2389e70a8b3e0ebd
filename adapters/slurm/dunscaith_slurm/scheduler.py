"""Submits, queries and changes jobs on one Slurm cluster."""

import os
import pwd
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property, partial

from dunscaith.adapter import (
    Allocation,
    ExecStep,
    Gpus,
    Handle,
    Pack,
    Rebuff,
    Request,
    Room,
    Run,
    SubmitError,
    Survey,
)
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Sign
from dunscaith_slurm import exec_step, gpus, limits, packs, sbatch, script, site, tables, variables
from dunscaith_slurm.batch import start
from dunscaith_slurm.commands import Commands
from dunscaith_slurm.rules import SlurmRules
from dunscaith_slurm.step_shape import as_step
from dunscaith_slurm.transport import Transport

SBATCH_TIMEOUT = 60
# Covers a clock that differs from the controller's.
SEARCH_MARGIN = timedelta(hours=1)


class SlurmScheduler(SlurmRules):
    def __init__(self, commands: Commands, uid: int, transport: Transport) -> None:
        super().__init__(commands, uid)
        self._transport = transport

    def survey(self) -> Survey:
        return site.survey(self._config)

    def obstacle(self, request: Request) -> str | None:
        if "\\" in str(request.log):  # 26.05 drops every one, however it is escaped
            return "Slurm cannot write a log to a path with a backslash; choose another record root"
        if request.follow_up:
            return self.dry_run(request).refusal
        return site.obstacle(request, self._candidate_partitions(request))

    def longest_time(self, request: Request) -> timedelta | None:
        return site.longest_time(self._candidate_partitions(request))

    def gpus(self) -> list[Gpus]:
        return gpus.read(self._commands.ask("sinfo", "-hN", "-O", gpus.FORMAT))

    def exec_step(self, step: ExecStep) -> tuple[list[str], dict[str, str]]:
        cluster = self._commands.cluster_flag(step.handle.cluster)
        unset = [f"--unset={name}" for name in variables.NARROWING]
        clean = ["env", *unset] if step.image else []
        argv = [*clean, "srun", *cluster, *exec_step.options(step), "--"]
        return argv, self._commands.environment

    def usable_nodes(self, request: Request) -> list[str]:
        partitions, text = self._candidate_partitions(request), self._node_table()
        first, *others = (site.usable_nodes(part, partitions, text) for part in request.parts)
        return [node for node in first if all(node in each for each in others)]

    def pack_room(self, member: Request) -> Room:
        partitions, member = self._candidate_partitions(member), as_step(member)
        nodes = self._commands.ask("sinfo", "--all", "-hN", f"--format={packs.NODES_FORMAT}")
        room = packs.room(member, self._config, partitions, nodes)
        with suppress(SchedulerError):
            room = replace(room, whole_nodes=self.dry_run(member).whole_nodes)
        if not site.enforces_limits(self._config):
            return room
        cluster = self._config["ClusterName"]
        return limits.within_limits(room, member, cluster, partitions, *self._limits)

    @cached_property
    def _limits(self) -> tuple[str, str]:
        """The user's associations and every QOS, or nothing where a site does not show them."""
        show = partial(self._commands.ask, "sacctmgr", "--noheader", "--parsable2", "show")
        try:
            user = ("user", pwd.getpwuid(self._uid).pw_name, "withassoc")
            associations = show(*user, f"format={limits.ASSOCIATIONS_FORMAT}")
            return associations, show("qos", f"format={limits.QOS_FORMAT}")
        except (SchedulerError, KeyError):
            return "", ""

    def is_draining(self, node: str) -> bool:
        state = self._commands.ask("sinfo", "--all", "-hN", f"--nodes={node}", "--format=%T")
        return "drain" in state

    def member_srun(self, member: Request, pack: Pack, allocation: Allocation) -> list[str]:
        handle = allocation.handle
        job = self._commands.ask(
            "scontrol", "--details", "show", "job", handle.id, cluster=handle.cluster
        )
        return packs.member_srun(as_step(member), pack, allocation.node, job)

    def script(self, request: Request) -> str:
        return script.script(request, self._commands.cluster_flag(None))

    def submit(self, request: Request) -> Handle:
        # As arguments too, which override whatever a site's wrapper puts in the environment.
        arguments = ["--parsable", "--export=ALL", *script.sbatch_options(request)]
        # Becomes the job's SLURM_SUBMIT_DIR.
        cwd = request.work_dir if os.access(f"{request.work_dir}/.", os.X_OK) else "/"
        try:
            self.confirm()
            answer = self._commands.run(
                "sbatch",
                *arguments,
                str(request.script),
                cwd=cwd,
                timeout=SBATCH_TIMEOUT,
                variables=start.for_sbatch(request.variables),
            )
        except SchedulerError as error:
            raise SubmitError(Rebuff.BUSY, str(error)) from None
        return sbatch.read_answer(answer, self._commands.cluster)

    def queue(self, cluster: str | None) -> list[Run]:
        return tables.read_queue(self._transport(self._commands, self._uid, cluster), cluster)

    def estimated_start(self, handle: Handle) -> datetime | None:
        """Return Slurm's estimate, which exists once the backfill scheduler has seen the job."""
        return tables.read_time(self._show_job(handle).get("StartTime", ""))

    def accounts(
        self, handles: Collection[Handle], names: Mapping[str, str], age: timedelta
    ) -> list[Run] | None:
        cluster = next((handle.cluster for handle in handles), None)
        if handles:
            search = ["--jobs=" + ",".join(handle.id for handle in handles)]
        else:
            # Without a start, sacct looks back only to midnight. A relative one has no time zone.
            start = f"--starttime=now-{(age + SEARCH_MARGIN).total_seconds():.0f}seconds"
            wanted = ",".join(script.job_name(name, token) for token, name in names.items())
            search = [f"--user={self._uid}", start, f"--name={wanted}"]
        arguments = ("--parsable2", "--duplicates", f"--format={tables.ACCOUNTS_FORMAT}", *search)
        answer = self._commands.run("sacct", *arguments, cluster=cluster)
        if answer.code == 0:
            return tables.read_accounts(answer.out, cluster, self._uid)
        if "storage is disabled" in answer.err or not self.survey().accounting:
            return None
        raise SchedulerError(f"sacct failed: {answer.complaint}")

    def launch_signs(self, run: Run) -> tuple[Sign, ...]:
        arguments = ("--all", "-hN", "--list-reasons", f"--format={site.DRAINS_FORMAT}")
        return site.prolog_signs(
            run, self._commands.ask("sinfo", *arguments, cluster=run.handle.cluster)
        )

    def batch_host(self, handle: Handle) -> str | None:
        return self._show_job(handle).get("BatchHost")

    def steps(self, handle: Handle) -> dict[str, set[str]]:
        self.confirm()
        # `squeue --steps` would have the controller send those of every job.
        arguments = ("--all", "--oneliner", "show", "step", handle.id)
        return tables.read_steps(self._commands.ask("scontrol", *arguments, cluster=handle.cluster))

    def cancel(self, handle: Handle) -> None:
        self.confirm()
        self._commands.ask("scancel", "--quiet", handle.id, cluster=handle.cluster)

    def hold(self, handle: Handle) -> None:
        self._scontrol(handle, "uhold", handle.id)

    def release(self, handle: Handle) -> None:
        self._scontrol(handle, "release", handle.id)

    def requeue(self, handle: Handle) -> None:
        self._scontrol(handle, "requeue", handle.id)

    def forbid_requeue(self, handle: Handle) -> None:
        self._scontrol(handle, "update", f"JobId={handle.id}", "Requeue=0")

    def await_any(self, handle: Handle, others: Sequence[Handle]) -> None:
        dependency = script.after_any(others)
        self._scontrol(handle, "update", f"JobId={handle.id}", f"Dependency={dependency}")

    def leave_note(self, run: Run, name: str, roles: int, note: str) -> None:
        """Put the note in the job's name, which its owner may set and accounting always keeps."""
        # The id alone would rename every component.
        job = f"{run.handle.id}+0" if roles > 1 else run.handle.id
        renamed = script.noted_name(name, run.token, note)
        self._scontrol(run.handle, "update", f"JobId={job}", f"JobName={renamed}")
