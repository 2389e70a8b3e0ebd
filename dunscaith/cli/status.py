"""dunscaith status"""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, cast

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.text import (
    WIDTH,
    clip,
    clock,
    field,
    quoted,
    show,
    show_json,
    step_of,
    table,
    tell,
)
from dunscaith.cli.usage import fit_lines, usage_lines
from dunscaith.engine.describe import NO_CAUSE, AttemptStatus, JobStatus
from dunscaith.errors import DunscaithError
from dunscaith.policy.training import Phase
from dunscaith.spec.duration import span
from dunscaith.spec.words import Cause, State

if TYPE_CHECKING:
    from dunscaith.groups.service.status import ServiceStatus
    from dunscaith.query.sweep import SweepStatus

ATTEMPTS_SHOWN = 5


@click.command()
@click.argument(
    "jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=options.complete_job
)
@click.option("--all", "every", is_flag=True, help="Show every attempt, or every member.")
@options.json_option
@options.root_option
def status(jobs: tuple[str, ...], every: bool, as_json: bool) -> int:
    """Show how jobs are going, and what happens next.

    \b
    Example: dunscaith status llama tokenizer
    """
    # The search for plugins reads every installed package. No job inherits this variable.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"
    statuses, code = [], 0
    for job in dict.fromkeys(jobs):
        try:
            statuses.append(find_status(job))
        except DunscaithError as error:
            if len(jobs) == 1:
                raise
            tell(*str(error).split("\n"))
            code = max(code, error.exit_code)
    if as_json:
        objects = [each.model_dump(mode="json") for each in statuses]
        show_json(objects if jobs[1:] else objects[0])
        return code
    for at, each in enumerate(statuses):
        show(*(["", "-" * WIDTH] if at else []), *_render_any(each, every))
    return code


def _render_any(found: "JobStatus | ServiceStatus", every: bool) -> Iterable[str]:
    if isinstance(found, JobStatus):
        return render(found, every)
    from dunscaith.cli.service import render_service

    return render_service(found)


def find_status(reference: str) -> "JobStatus | ServiceStatus":
    if service := options.service(host := options.host(), reference):
        from dunscaith.groups.service.status import service_status

        return service_status(host, service)
    return api.status(reference, root=options.root())


def render(job: JobStatus, every: bool = False) -> Iterator[str]:
    cause = "" if job.cause in (NO_CAUSE, job.state) else f" ({job.cause})"
    yield f"{job.id}  {clip(job.name, 24)}  {job.state}{cause}"
    yield from field("About", job.description)
    yield from field("Why", job.reason)
    yield from field("Warning", job.warning)
    yield from field("Idle", job.idle)
    if noun(job) == "sweep":
        from dunscaith.cli.sweep_status import render_sweep

        yield from render_sweep(cast("SweepStatus", job), every)
        return
    yield from field("Member", f"{job.index} of sweep {job.sweep}" if job.sweep else "")
    yield ""
    yield from _attempts(job.attempts if every else job.attempts[-ATTEMPTS_SHOWN:])
    yield ""
    if job.state not in (State.SUCCEEDED, State.RUNNING):
        yield from _last_ending(job)
    yield from field("Unsaved", next(filter(None, (a.warning for a in job.attempts[::-1])), ""))
    for note in job.left_out:
        yield from field("Avoids", note)
    yield from _steps(job)
    yield from _progress(job)
    yield from usage_lines(job.usage, "on one node")
    for each in job.budgets:
        left = f"{each.left} of {each.budget} retries left for {', '.join(each.on)}"
        yield from field("Budget", f"{left} (by {each.action})")
    if job.expires and not job.state.finished:
        yield from field("Expires", clock(job.expires))
    if (outputs := job.outputs) and outputs.error:
        kept = f"The files are kept, and `dunscaith pull {job.id}` copies them"
        yield from field("Upload", f"failed: {outputs.error}. {kept}")
    elif outputs and outputs.url:
        yield from field("Upload", f"{'done' if outputs.uploaded else 'to come'}, to {outputs.url}")
    yield from field("Result", json.dumps(job.result) if job.result else "")
    yield from field("" if job.result else "Result", job.result_error)
    if changes := "; ".join(filter(None, job.changes)):
        yield from field("Changed", f"{changes}, from the next attempt")
    yield from field("Next", job.next)
    is_covered = any(job.cause in each.on for each in job.budgets)
    if (job.state, job.cause, is_covered) == (State.FAILED, Cause.NON_ZERO_EXIT, False):
        yield from field("", f"With `--retry {job.cause}`, that also retries further crashes.")
    if job.remedy:
        yield f"{'Remedy:':9}{job.remedy}"  # on one line, to be copied
    yield from fit_lines(job.fit)


def _steps(job: JobStatus) -> Iterator[str]:
    if job.step is not None:
        facts = [step_of(job.step, job.total_steps)]
        facts += [f"in {job.phase}"] if job.phase not in (None, Phase.STEP) else []
        facts += [f"{job.seconds_per_step:.3g}s a step"] if job.seconds_per_step else []
        facts.append(f"saved at {job.saved_step}" if job.saved_step else "no save seen")
        yield from field("Step", ", ".join(facts))
    if finish := job.estimated_finish:
        left = span((finish - datetime.now(UTC)).total_seconds())
        yield from field("Finish", f"estimated for {clock(finish)}, in {left}")
    if slow := job.slow_rank:
        detail = f"rank {slow.rank} on {slow.node} takes {slow.factor} times as long as the others"
        yield from field("Slow", f"{detail} for its forward pass")
    for note in job.hooks:
        yield from field("Hooks", note)


def _progress(job: JobStatus) -> Iterator[str]:
    if start := job.estimated_start:
        wait = span((start - datetime.now(UTC)).total_seconds())
        yield from field("Start", f"estimated for {clock(start)}, in {wait}")
    if job.seconds_left is not None:
        yield from field("Time", f"{span(job.seconds_left)} left until its limit")
    if job.seconds_since_checkpoint is not None:
        yield from field("Saved", f"a checkpoint {span(job.seconds_since_checkpoint)} ago")
    if job.seconds_since_output is not None and job.last_line:
        yield from field("Output", f"last written {span(job.seconds_since_output)} ago")
        yield quoted(job.last_line)
    elif job.seconds_since_output is not None:
        yield from field("Output", f"none in {span(job.seconds_since_output)}")
    yield from field("LogDir", job.log_dir or "")


def noun(job: JobStatus) -> str:
    return "job" if type(job) is JobStatus else "sweep"


def _attempts(attempts: tuple[AttemptStatus, ...]) -> Iterator[str]:
    header = ("Attempt", "Slurm job", "Nodes", "Ran for", "Cause", "Recovery", "Downtime")
    lines = table([header, *map(_row, attempts)])
    yield lines[0]
    if attempts[0].number > 1:
        yield f"   {attempts[0].number - 1} earlier; --all shows them"
    for attempt, line in zip(attempts, lines[1:], strict=True):
        yield line
        if attempt.ran_with and any(attempt.ran_with.changes):
            yield from field(
                "", f"changed: {'; '.join(filter(None, attempt.ran_with.changes))}", indent=3
            )
        if attempt.start:
            how = ": ".join(filter(None, (f"started {attempt.start}", attempt.cold_reason)))
            yield from field("", how, indent=3)
        note = attempt.note if attempt.action and attempt.action.has_budget else ""
        yield from field("", "; ".join(filter(None, (attempt.detail, note))), indent=3)
        if attempt.first_step is not None:
            lost = "" if attempt.steps_lost is None else f", {attempt.steps_lost or 'none'} lost"
            yield f"   steps {attempt.first_step} to {attempt.last_step}{lost}"


def _row(attempt: AttemptStatus) -> tuple[str, ...]:
    until = attempt.ended or datetime.now(UTC)
    return (
        str(attempt.number),
        attempt.scheduler_id or "-",
        clip(",".join(attempt.nodes), 12) or "-",
        span((until - attempt.started).total_seconds()) if attempt.started else "-",
        attempt.cause if attempt.cause != NO_CAUSE else "-",
        attempt.action or "-",
        "-" if attempt.downtime_seconds is None else span(attempt.downtime_seconds),
    )


def _last_ending(job: JobStatus) -> Iterator[str]:
    attempt = next((each for each in reversed(job.attempts) if each.ended), None)
    if attempt and (failure := attempt.failure):
        who = "the script" if failure.is_script else f"{failure.pod} rank {failure.rank}".lstrip()
        which = f" of attempt {attempt.number}" if len(job.attempts) > 1 else ""
        yield f"First failure{which}: {who} on {failure.node}, exit code {attempt.exit_code}"
        yield from map(quoted, failure.last_lines)
        yield from field("Log", failure.log)
    elif attempt and attempt.scheduler_id:
        yield from field("Logs", attempt.directory)
