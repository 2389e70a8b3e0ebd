"""dunscaith cancel, hold, release and resubmit"""

from collections.abc import Callable

import click

from dunscaith.cli import options
from dunscaith.cli.text import show_json, tell
from dunscaith.engine import owner
from dunscaith.engine.host import Host
from dunscaith.engine.lookup import find_job
from dunscaith.engine.status import describe
from dunscaith.records.record import Record


def _command(word: Callable[[Host, Record], None], summary: str) -> click.Command:
    @click.command(word.__name__, help=f"{summary}\n\n\b\nExample: dunscaith {word.__name__} llama")
    @click.argument("job")
    @options.json_option
    @options.root_option
    def command(job: str, as_json: bool) -> None:
        host = options.host()
        record = find_job(host.root, job)
        host.root.open_to_act()
        word(host, record)
        status = describe(record, record.state, host.root.now())
        if as_json:
            show_json(status.model_dump(mode="json"))
        then = "" if status.state.finished else f": {status.next}"
        tell(f"job {record.id} is {status.state}{then}")

    return command


cancel = _command(owner.cancel, "Stop a job, and let no rule start it again.")
hold = _command(owner.hold, "Keep a job's next attempt from starting.")
release = _command(owner.release, "Let a held job start.")
resubmit = _command(owner.resubmit, "Run a finished job again, with fresh budgets.")
