"""dunscaith cancel, down, hold and release"""

from collections.abc import Callable

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.status import noun
from dunscaith.cli.text import show_json, tell
from dunscaith.engine.describe import JobStatus
from dunscaith.records.lookup import read_jobs


def _command(name: str, word: Callable[..., JobStatus], about: str | None) -> click.Command:
    @click.command(name, help=f"{about}\n\n\b\nExample: dunscaith {name} llama")
    @options.job_argument
    @options.json_option
    @options.root_option
    def command(job: str, as_json: bool) -> None:
        if word is api.cancel and (service := options.service(host := options.host(), job)):
            from dunscaith.cli import service as services
            from dunscaith.groups.service.actions import take_down

            host.root.open_to_act()
            take_down(host, service)
            services.show_outcome(host, service, as_json)
        else:
            show_outcome(word(job, root=options.root()), as_json)
        if word is api.cancel:
            _tell_of_namesakes(job)

    return command


def _tell_of_namesakes(name: str) -> None:
    """A name means the newest job, and an older one would otherwise run on unseen."""
    root = options.host().root
    for other in read_jobs(root, root.markers())[0]:
        if other.job.name == name and not other.state.finished:
            tell(f"job {other.id} has this name too, and is still {other.state.state}")


cancel, hold, release = (
    _command(word.__name__, word, word.__doc__) for word in (api.cancel, api.hold, api.release)
)
down = _command("down", api.cancel, "The same as cancel. A job's outputs stay for pull.")


def show_outcome(status: JobStatus, as_json: bool) -> None:
    if as_json:
        show_json(status.model_dump(mode="json"))
    then = "" if status.state.finished else f": {status.next}"
    tell(f"{noun(status)} {status.id} is {status.state}{then}", *filter(None, [status.warning]))
