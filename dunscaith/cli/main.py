"""The command, and the one place that turns an error into a message and an exit code."""

import gc
import os
import sys
from importlib import import_module

import click

from dunscaith.cli.options import root_option
from dunscaith.cli.text import tell
from dunscaith.errors import DunscaithError, readable

# Each command's module, which is imported only when it is needed.
COMMANDS = {
    "init": "starting",
    "submit": "submit",
    "launch": "launch",
    "check": "check",
    "status": "status",
    "list": "listing",
    "events": "events",
    "logs": "logs",
    "results": "results",
    "wait": "wait",
    "cancel": "actions",
    "hold": "actions",
    "release": "actions",
    "update": "change",
    "resubmit": "change",
    "down": "actions",
    "pods": "pods",
    "shell": "exec",
    "exec": "exec",
    "cp": "exec",
    "pull": "pull",
    "url": "service",
    "key": "service",
    "scale": "service",
    "stop": "service",
    "gpus": "gpus",
    "reconcile": "reconcile",
    "cron": "cron",
    "report": "report",
    "doctor": "doctor",
    "prune": "prune",
    "schema": "starting",
    "completion": "starting",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"dunscaith.cli.{COMMANDS[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dunscaith", message="%(package)s %(version)s")
@root_option
def dunscaith() -> None:
    """Run a training job on Slurm, and keep it running.

    JOB is a job's id or the start of it, its name, or a Slurm job id.

    \b
    Example: dunscaith init && dunscaith submit job.yaml --follow
    """


def main() -> None:
    # Imports and records make many objects and little garbage. This saves a fifth of the time.
    gc.set_threshold(200_000)
    try:
        code = dunscaith(prog_name="dunscaith", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except click.Abort:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    except DunscaithError as error:
        tell(*str(error).split("\n"))
        code = error.exit_code
    except OSError as error:
        tell(str(readable(error)))
        code = 1
    gc.freeze()
    sys.exit(code or 0)
