"""Builds the commands that run a job's shell lines, so that no failure in them goes unseen.

`failures.bash` in `runtime/shell` holds the rule, and `shell.sh` makes a shell read that file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# The folder with shell.sh and failures.bash, among the scripts that a supervisor copies.
FOLDER = "shell"
# Those scripts lie beside the shim's zip file, or else in the installation.
_ROOT = __file__.rpartition("/dunscaith/node/")[0]
SCRIPTS = os.path.dirname(_ROOT) if _ROOT.endswith(".zip") else f"{_ROOT}/dunscaith/runtime"
# The two families of shell, on which `spec` builds its lists of shells too.
BOURNE_SHELLS, C_SHELLS = ("sh", "bash", "dash", "zsh", "ksh"), ("csh", "tcsh")
# The shells whose failures are watched. shell.sh and children.bash repeat this list.
WATCHED_SHELLS = (*BOURNE_SHELLS, "ash", *C_SHELLS)
SHELL = re.compile(rf"(.*/)?({'|'.join(WATCHED_SHELLS)})")
SHEBANG = re.compile(rf"#!.*[/ ]({'|'.join(WATCHED_SHELLS)})\b".encode())
PYTHON = re.compile(r"(.*/)?python[\d.]*|.*\.py")
# An EXIT trap would be lost at the exec. It waits in a shell of its own for the command's code.
KEEP_TRAP = """
if [[ $(trap -p EXIT) ]]; then
  __trap=$(trap -p EXIT)
  (
    (trap '' HUP INT TERM USR1 USR2; eval "$__trap"; read -r __code <"$__ended"; exit "$__code") &
    echo "trap 0 $!" >"$__pipe"
  )
fi
"""


def run_lines(name: str, lines: list[str]) -> list[str]:
    """Return the argv that runs the lines, and stops at the first that fails."""
    return ["/bin/bash", "-c", "\n".join([*_with_failure_checks(lines), "exit 0"]), name]


def with_setup(lines: list[str], pipe: str, ended: str, command: list[str], last: str) -> list[str]:
    """Return the argv that runs the setup's lines as `run_lines` does, and then execs the command.

    The setup's EXIT trap reads the command's exit code from the pipe `ended`. The line `last` runs
    just before the exec, so the trap does not see its effects.
    """
    # The command is kept aside, since a sourced script would take it for its arguments.
    script = ['__pipe=$1 __ended=$2 __command=("${@:3}"); set --', *_with_failure_checks(lines)]
    script += ['type -- "$__command" >/dev/null || exit', KEEP_TRAP, 'echo set-up 0 0 >"$__pipe"']
    script += [last, 'exec -- "${__command[@]}"']
    return ["/bin/bash", "-c", "\n".join(script), "setup", pipe, ended, *command]


def watch_shells(config: Config, argv: list[str], pipe: str, on_host: bool = False) -> list[str]:
    """Put shell.sh before a command that may start a shell or a shell script."""
    in_image = bool(config["entrance"]) and not on_host
    scripts = os.path.dirname(config["worker"]) if in_image else SCRIPTS
    # Unlike dash, bash passes exported functions on, such as `module`.
    watch = [
        *(["/bin/sh"] if in_image else ["/bin/bash", "-p"]),
        f"{scripts}/{FOLDER}/shell.sh",
        pipe,
    ]
    return watch + argv if runs_shell(argv) else argv


def runs_shell(argv: Iterable[str]) -> bool:
    """Return whether a command may start a shell before it starts a Python."""
    return any(map(_may_be_shell, takewhile(lambda each: not PYTHON.fullmatch(each), argv)))


def _may_be_shell(argument: str) -> bool:
    """Return whether an argument may be a shell or a shell script.

    The name counts too, since a script in an image or on PATH cannot be read from here.
    """
    if SHELL.fullmatch(argument) or argument.endswith(".sh"):
        return True
    with suppress(OSError, ValueError):
        if "/" in argument and os.path.isfile(argument) and os.access(argument, os.X_OK):
            with open(argument, "rb") as file:
                return bool(SHEBANG.match(file.readline(200)))
    return False


def _with_failure_checks(lines: list[str]) -> list[str]:
    """Return the lines with failures.bash sourced before them.

    Where that file cannot be read, as in an outage of the record root, `set -e` takes its place.
    """
    rule = f"{SCRIPTS}/{FOLDER}/failures.bash".replace("'", r"'\''")
    return [f"source '{rule}' 2>/dev/null || set -e", *lines, "builtin trap - DEBUG ERR"]
