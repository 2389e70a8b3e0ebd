"""The entry point, and the one place that turns an error into a message and an exit code."""

import gc
import os
import sys
from importlib import import_module

import click

from dunscaith.cli.options import root_option
from dunscaith.cli.text import tell
from dunscaith.errors import DunscaithError, readable

# The commands as --help shows them, each with its module, which is imported only when it is needed.
GROUPS = {
    "Run a job and watch it": {
        "submit": "submit",
        "status": "status",
        "logs": "logs",
        "list": "listing",
        "wait": "wait",
        "cancel": "actions",
    },
    "Write a job file": {
        "init": "starting",
        "import": "importing",
        "check": "check",
        "schema": "starting",
    },
    "Change a job": {
        "resubmit": "change",
        "update": "change",
        "hold": "actions",
        "release": "actions",
    },
    "See what happened": {"results": "results", "events": "events", "report": "report"},
    "Go into a running job": {"shell": "exec", "exec": "exec", "cp": "exec", "pods": "pods"},
    "Set up and tidy up": {
        "doctor": "doctor",
        "cron": "cron",
        "reconcile": "reconcile",
        "prune": "prune",
        "completion": "starting",
    },
    "Manifests: boxes, notebooks and model servers": {
        "launch": "launch",
        "gpus": "gpus",
        "url": "service",
        "key": "service",
        "scale": "service",
        "stop": "service",
        "down": "actions",
        "pull": "pull",
    },
}
COMMANDS = {name: module for group in GROUPS.values() for name, module in group.items()}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"dunscaith.cli.{COMMANDS[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from dunscaith.spec.spelling import closest

            if meant := closest(args[0], COMMANDS):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands by group, each with its whole first sentence, wrapped if need be."""
        width = max(map(len, COMMANDS))
        for title, names in GROUPS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            rows = [(f"{c.name:{width}}", c.get_short_help_str(sys.maxsize)) for c in commands]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dunscaith", message="%(package)s %(version)s")
@root_option
def dunscaith() -> None:
    """Run a training job on Slurm, and keep it running.

    JOB is a job's id or the start of it, its name, or a Slurm job id.
    `dunscaith COMMAND --help` has each command's flags.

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
