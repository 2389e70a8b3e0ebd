"""dunscaith shell, exec and cp"""

import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from dunscaith.cli import options
from dunscaith.cli.pods import find_pods, pod_options
from dunscaith.control.exec import exec_step
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.query.pods import PodChoice

SHELL = ("sh", "-c", '[ -x "$SHELL" ] || SHELL=$(command -v bash || echo sh); exec "$SHELL"')
# PACK and UNPACK each take a path and the name of what is copied. One runs on this host, and the
# other in the pod. PACK sends the inode first, so that UNPACK can refuse to copy a file onto
# itself: on a shared file system, tar would replace a file that the job is writing.
_HOME = 'case $1 in "~" | "~/"*) set -- "$HOME${1#?}" "$2" ;; esac'
PACK = f"""{_HOME}
cd -- "$1" && inode=$(ls -Ldi "./$2") && echo ${{inode%%./*}} || exit
if [ -d "./$2" ]; then exec tar -cf - "./$2/."; fi
exec tar -chf - "./$2"
"""
UNPACK = f"""{_HOME}
read -r inode || exit
[ "$2" != . ] || mkdir -p -- "$1" || exit
copy=$1; [ ! -d "$1" ] || copy=$1/$2
if ls -Ldi -- "$copy" 2>/dev/null | grep -q "^ *$inode "; then
  printf '%s is the same file on both sides\\n' "$copy" >&2; exit 1
fi
if [ -d "$1" ]; then exec tar -xof - -C "$1"; fi
draft=$(mktemp -d -- "$(dirname -- "$1")/.cp.XXXXXX") || exit
trap 'rm -rf -- "$draft"' EXIT
tar -xof - -C "$draft" && mv -f -- "$draft/$2" "$1"
"""


@click.command()
@options.job_argument
@pod_options
@options.root_option
def shell(job: str, **choice: Any) -> NoReturn:
    """Open a shell in a running job.

    It goes into the first pod, unless a flag chooses another.

    \b
    Example: dunscaith shell rl-disagg --role rollout --replica 1
    """
    _exec_in_pod(job, PodChoice(**choice), SHELL)


@click.command("exec")
@options.job_argument
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@pod_options
@options.root_option
def exec_command(job: str, command: tuple[str, ...], **choice: Any) -> NoReturn:
    """Run a command in a running job, and exit with its code.

    \b
    Example: dunscaith exec llama -- nvidia-smi -L
    """
    _exec_in_pod(job, PodChoice(**choice), command)


@click.command()
@click.argument("source", type=options.FILE)
@click.argument("target", type=options.FILE)
@pod_options
@options.root_option
def cp(source: str, target: str, **choice: Any) -> None:
    """Copy a file or a directory into a running job or out of it. One side is JOB:PATH.

    \b
    Example: dunscaith cp llama:/tmp/trace.json .
    """
    (sender, source), (receiver, target) = _split_job_and_path(source), _split_job_and_path(target)
    if (sender is None) == (receiver is None):
        raise BadInputError("write one side as JOB:PATH, and a local path with a colon as ./PATH")
    directory, name = os.path.split(source.rstrip("/"))
    directory, name = (source, ".") if name in ("", ".", "..", "~") else (directory or ".", name)
    pack, unpack = (
        _step_in_pod(job, PodChoice(**choice), argv, terminal=False) if job else (argv, None)
        for job, argv in (
            (sender, ["sh", "-c", PACK, "cp", directory, name]),
            (receiver, ["sh", "-c", UNPACK, "cp", target, name]),
        )
    )
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(pack[0], env=pack[1], **pipes) as packing:
        unpacking = subprocess.run(unpack[0], env=unpack[1], stdin=packing.stdout)
    if packing.returncode or unpacking.returncode:
        raise DunscaithError(f"{source} was not copied, or not all of it")


def _split_job_and_path(text: str) -> tuple[str | None, str]:
    job, colon, path = text.partition(":")
    return (job, path or ".") if job and colon and "/" not in job else (None, text)


def _step_in_pod(
    job: str, choice: PodChoice, command: Sequence[str], terminal: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the argv and environment that run a command in the chosen pod, a running one first."""
    host = options.host()
    found = find_pods(host, job, choice)
    running = (each for each in found if each.record.state.state == "running")
    argv, environment = exec_step(host, next(running, found[0]), command, terminal)
    return argv, environment | ({"TERM": os.environ.get("TERM", "dumb")} if terminal else {})


def _exec_in_pod(job: str, choice: PodChoice, command: Sequence[str]) -> NoReturn:
    """Replace this process with the step that runs a command in a pod."""
    argv, environment = _step_in_pod(job, choice, command, terminal=os.isatty(0) and os.isatty(1))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(argv[0], argv, environment)
