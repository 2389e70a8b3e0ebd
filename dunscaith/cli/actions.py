"""dunscaith cancel, down, hold and release"""

from collections.abc import Callable
from inspect import cleandoc
from typing import Any

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.several import act_on, choose
from dunscaith.cli.status import noun
from dunscaith.cli.text import tell
from dunscaith.engine.describe import JobStatus
from dunscaith.policy.fact import Fact
from dunscaith.records.lookup import read_jobs
from dunscaith.spec.words import State


def _command(name: str, action: Callable[..., JobStatus], summary: str | None) -> click.Command:
    """Build the command for one action of the API."""
    is_cancel = action is api.cancel

    def act(job: str) -> Fact:
        if is_cancel and (service := options.service(host := options.host(), job)):
            from dunscaith.cli import service as services
            from dunscaith.groups.service.actions import take_down

            host.root.open_to_act()
            take_down(host, service)
            return services.tell_outcome(host, service)
        status = tell_outcome(action(job, root=options.root()))
        if is_cancel and status.state is State.FAILED:
            tell("`dunscaith list` no longer marks it")
        return status

    examples = f"Example: dunscaith {name} llama\nExample: dunscaith {name} --name 'eval-*'"

    @click.command(name, help=f"{summary}\n\n\b\n{examples}")
    @options.jobs_argument
    @options.selection_options
    @options.json_option
    @options.root_option
    def command(jobs: tuple[str, ...], as_json: bool, **filters: Any) -> int:
        ended = {State.ESCALATED, *{State.FAILED} & {*filters["states"]}} if is_cancel else set()
        chosen = choose(jobs, filters, lambda s: not s.finished or s in ended, services=is_cancel)
        code = act_on(chosen, act, as_json, newest_first=is_cancel)
        if is_cancel:
            _warn_of_same_name(jobs)
        return code

    return command


def _warn_of_same_name(names: tuple[str, ...]) -> None:
    """Name the unfinished jobs that share these names, since a name selects only the newest."""
    root = options.host().root
    for other in read_jobs(root, root.markers())[0]:
        if other.job.name in names and not other.state.finished:
            tell(f"job {other.id} has this name too, and is still {other.state.state}")


cancel, hold, release = (
    _command(action.__name__, action, cleandoc(action.__doc__ or ""))
    for action in (api.cancel, api.hold, api.release)
)
down = _command("down", api.cancel, "The same as cancel. A job's outputs stay for pull.")


def tell_outcome(status: JobStatus) -> JobStatus:
    then = "" if status.state.finished else f": {status.next}"
    tell(f"{noun(status)} {status.id} is {status.state}{then}", *filter(None, [status.warning]))
    return status
