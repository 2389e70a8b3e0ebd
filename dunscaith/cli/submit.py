"""dunscaith submit, and what launch shares with it"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER
from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, tell
from dunscaith.errors import DunscaithError
from dunscaith.frozen import frozen
from dunscaith.policy.grade import Grading
from dunscaith.records.lookup import find_job
from dunscaith.spec.job import Job
from dunscaith.spec.members import label
from dunscaith.spec.reading.layers import axis, flag, setting, variable
from dunscaith.submitting.after_each import following
from dunscaith.submitting.create import check_key, key_holder
from dunscaith.submitting.plan import Plan

LARGE_SNAPSHOT = 32 << 20


class Submit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Add only what follows `--` to the job's command, so that a second file is an error."""
        own = len(args) - args.index("--") - 1 if "--" in args else 0
        rest = super().parse_args(ctx, args)
        if len(given := list(ctx.params["args"] or ())) > own and not ctx.resilient_parsing:
            ctx.fail(f"Got unexpected extra argument ({given[0]}); put the job's own after --")
        return rest


@frozen
class SubmitOptions:
    """The options that submit and launch share."""

    dry_run: bool
    wait: bool
    follow: bool
    key: str | None
    again: bool
    adapter: str
    as_json: bool
    unenforced: Sequence[int] = ()
    unverified: Sequence[int] = ()
    after: Sequence[str] = ()
    after_any: Sequence[str] = ()


def submit_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that submit and launch share, and pass them on as `flags`."""

    @click.option("--dry-run", is_flag=True, help="Print the sbatch script, and submit nothing.")
    @click.option("--wait", is_flag=True, help="Wait until the job has finished.")
    @click.option("--follow", is_flag=True, help="Wait, and copy the job's output to stderr.")
    @click.option("--key", help="Submit nothing if a job has this key, and print that job's id.")
    @click.option("--again", is_flag=True, help="Take the key over from a finished job.")
    @click.option("--adapter", default=DEFAULT_ADAPTER, help="slurm, or local for this machine.")
    @options.json_option
    @options.root_option
    @wraps(command)
    def with_terms(**given: Any) -> int:
        names = [each.name for each in fields(SubmitOptions) if each.name in given]
        return command(flags=SubmitOptions(**{name: given.pop(name) for name in names}), **given)

    return with_terms


def layer_options(command: options.F) -> options.F:
    return click.option("--name", help="In place of the file's.")(options.change_options(command))


@click.command(cls=Submit)
@click.argument("file", type=options.FILE)
@click.argument("args", metavar="[-- ARGS...]", nargs=-1)
@options.retry_option
@layer_options
@click.option("--sweep", "axes", metavar="NAME=A,B", multiple=True, help="Add or replace an axis.")
@click.option("--after", metavar="JOB", multiple=True, help="Start once JOB has succeeded.")
@click.option("--after-any", metavar="JOB", multiple=True, help="Start once JOB has finished.")
@click.option(
    "--after-each",
    metavar="SWEEP",
    multiple=True,
    help="Follow each member of SWEEP, with its values.",
)
@options.acceptance_options
@submit_options
def submit(
    file: str,
    flags: SubmitOptions,
    name: str | None,
    env: tuple[str, ...],
    secret: tuple[str, ...],
    secrets_file: str | None,
    sets: tuple[str, ...],
    axes: tuple[str, ...],
    after_each: tuple[str, ...],
    args: tuple[str, ...],
    retry: tuple[str, ...],
) -> int:
    """Submit an sbatch script or a job file, and print the job's id.

    A FILE of - is stdin. ARGS go to the script, or are added to the job file's command.

    \b
    Example: dunscaith submit job.sbatch --retry time-limit:30 --follow
    """
    launch = ("extensions", "launch")
    overrides = [] if name is None else [flag("--name", ["name"], name)]
    if secrets_file is not None:
        overrides.append(flag("--secrets-file", [*launch, "secretsFile"], secrets_file))
    overrides += [variable("--env", ["env"], each) for each in env]
    overrides += [variable("--secret", [*launch, "secrets"], each) for each in secret]
    overrides += [*map(axis, axes), *map(setting, sets)]
    if len(after_each) > 1:
        raise click.UsageError("give --after-each once")
    for reference in after_each:
        root = options.host().root
        overrides.append(following(root, find_job(root, reference)))
    return submit_job(api.load(file, overrides, args=args, retry=retry), flags)


def submit_job(job: Job, flags: SubmitOptions, stays_up: bool = False) -> int:
    """Submit a job, wait if the options ask for that, and return the exit code.

    For a job that `stays_up`, --wait ends when the job is ready.
    """
    root, waits = options.root(), flags.wait or flags.follow
    if flags.dry_run:
        _dry_run(job, flags)
        return 0
    try:
        status = api.submit(
            job,
            root=root,
            key=flags.key,
            again=flags.again,
            after=flags.after,
            after_any=flags.after_any,
            accept_unenforced=flags.unenforced,
            accept_unverified=flags.unverified,
            adapter=flags.adapter,
            warn=warn,
            progress=_Progress().show,
        )
    except DunscaithError as error:
        if error.job_id and not flags.as_json:
            show(error.job_id)
        raise
    try:
        if not flags.as_json:
            show(status.id)
        elif not waits:
            show_json(status.model_dump(mode="json"))
    except OSError:
        tell(f"job {status.id} is {status.state}; do not submit it again")
        raise
    if not waits:
        return 0
    from dunscaith.cli.wait import wait_until_finished, wait_until_ready

    if stays_up and not flags.follow:
        return wait_until_ready(status.id, flags.as_json)
    return wait_until_finished(status.id, None, flags.as_json, flags.follow)


def warn(warning: str) -> None:
    tell(f"warning: {warning}")


class _Progress:
    """Prints a line for each tenth of a large snapshot that has been copied."""

    def __init__(self) -> None:
        self._tenths = -1

    def show(self, copied: int, total: int) -> None:
        if total >= LARGE_SNAPSHOT and (tenths := 10 * copied // total) > self._tenths:
            self._tenths = tenths
            tell(f"taking the snapshot: {copied >> 20} of {total >> 20} MiB")


def _dry_run(job: Job, flags: SubmitOptions) -> None:
    check_key(flags.key, flags.again)
    root = options.host().root
    other = key_holder(root, flags.key, flags.again, dry_run=True)[1] if flags.key else None
    planned = api.plan(
        job,
        root=options.root(),
        key=flags.key,
        adapter=flags.adapter,
        warn=warn,
        after=flags.after,
        after_any=flags.after_any,
    )
    _show_plan(planned, other.id if other else None, flags.as_json)
    if other:
        tell(f"job {other.id} has this key and is {other.state.state}; nothing would be submitted")
    else:
        planned.approve(flags.unenforced, flags.unverified)


def _show_plan(planned: Plan, key_holder: str | None, as_json: bool) -> None:
    members = [
        {
            "index": job.member.index,
            "name": job.name,
            "params": job.member.params,
            "command": job.command,
        }
        for job in planned.members
        if job.member
    ]
    if as_json:
        rules = [
            {
                "rule": each.position,
                "grade": each.grade,
                "reasons": [flaw.reason for flaw in each.flaws],
                "becomes": dict(each.becomes),
            }
            for each in planned.gradings
        ]
        plan = {"script": planned.script, "rules": rules, "keyHolder": key_holder}
        show_json(plan | ({"jobs": members} if members else {}))
    else:
        click.echo(planned.script.encode(errors="surrogateescape"), nl=False)
        show(*_members(planned))
        tell(*(line for each in planned.gradings for line in _grading(each)))


def _members(planned: Plan) -> Iterator[str]:
    """Yield a comment for each member of a sweep, so that the output stays a valid script."""
    if flags := planned.job.sweep:
        yield ""
        if flags.after_each:
            yield f"# Each member waits for its counterpart in sweep {flags.after_each}."
        yield f"# That is the first of {flags.size} members, at most {flags.max_running} at a time:"
    for job in planned.members:
        if job.member:
            yield f"# {label(job.member.index, job.member.params)}: {shlex.join(job.command)}"


def _grading(grading: Grading) -> Iterator[str]:
    budget = f", budget {grading.rule.budget}" if grading.rule.budget else ""
    yield f"rule {grading.position} ({grading.rule.action}{budget}): {grading.grade}"
    yield from (f"  {cause} -> {becomes}" for cause, becomes in grading.becomes)
    yield from (f"  {flaw.grade}: {flaw.reason}" for flaw in grading.flaws)
