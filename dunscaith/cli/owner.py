"""dunscaith cancel, hold, release and resubmit"""

from collections.abc import Callable

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.text import show_json, tell
from dunscaith.engine.status import JobStatus


def _command(word: Callable[..., JobStatus]) -> click.Command:
    name = word.__name__

    @click.command(name, help=f"{word.__doc__}\n\n\b\nExample: dunscaith {name} llama")
    @options.job_argument
    @options.json_option
    @options.root_option
    def command(job: str, as_json: bool) -> None:
        status = word(job, root=options.root())
        if as_json:
            show_json(status.model_dump(mode="json"))
        then = "" if status.state.finished else f": {status.next}"
        tell(f"job {status.id} is {status.state}{then}")

    return command


cancel, hold, release, resubmit = map(_command, (api.cancel, api.hold, api.release, api.resubmit))
