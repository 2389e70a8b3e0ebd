"""Builds the commands that run a job's shell lines, so that no failure in them goes unseen.

`failures.bash` in `runtime/shell` holds the rule, and `shell.sh` makes a shell read that file.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import takewhile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# The folder with shell.sh and failures.bash, among the scripts that a supervisor copies.
FOLDER = "shell"
# Those scripts lie beside the shim's zip file, or else in the installation.
_ROOT = __file__.removesuffix("/dunscaith/node/shell.py")
SCRIPTS = os.path.dirname(_ROOT) if _ROOT.endswith(".zip") else f"{_ROOT}/dunscaith/runtime"
SHELL = re.compile(r"(.*/)?(a|ba|da|z|k|t?c)?sh")
SHEBANG = re.compile(rb"#!.*[/ ](a|ba|da|z|k|t?c)?sh\b")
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
    return ["/bin/bash", "-c", "\n".join([*_strictly(lines), "exit 0"]), name]


def set_up(lines: list[str], pipe: str, ended: str, command: list[str], last: str) -> list[str]:
    """Return the argv that runs the lines in the same way, and then becomes the command.

    `ended` will give the command's exit code. `last` is a line that concerns only the command.
    """
    # The command is kept aside, since a sourced script would take it for its arguments.
    script = ['__pipe=$1 __ended=$2 __command=("${@:3}"); set --', *_strictly(lines)]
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
    words = takewhile(lambda word: not PYTHON.fullmatch(word), argv)
    return watch + argv if any(map(_may_be_shell, words)) else argv


def _may_be_shell(word: str) -> bool:
    """Tell a script by its name too, since one in an image or on PATH is not seen from here."""
    if SHELL.fullmatch(word) or word.endswith(".sh"):
        return True
    with suppress(OSError, ValueError):
        if "/" in word and os.path.isfile(word) and os.access(word, os.X_OK):
            with open(word, "rb") as file:
                return bool(SHEBANG.match(file.readline(200)))
    return False


def _strictly(lines: list[str]) -> list[str]:
    """Fall back on `set -e` where the rule cannot be read, as while the record root is away."""
    rule = f"{SCRIPTS}/{FOLDER}/failures.bash".replace("'", r"'\''")
    return [f"source '{rule}' 2>/dev/null || set -e", *lines, "builtin trap - DEBUG ERR"]
