"""Builds the commands that run a job's shell lines, so that no failure in them goes unseen.

`runtime/failures.bash` holds the rule, and `runtime/shell.sh` makes a shell read that file.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# They lie beside the shim's zip file, or else in the installation.
_ROOT = __file__.removesuffix("/dunscaith/node/shell.py")
SCRIPTS = os.path.dirname(_ROOT) if _ROOT.endswith(".zip") else f"{_ROOT}/dunscaith/runtime"
SHELL = re.compile(r"(.*/)?(ba|da)?sh")
SHEBANG = re.compile(rb"#!.*[/ ](ba|da)?sh\b")
# The words that can stand before a program: a wrapper, or its option, variable or duration.
WRAPPING = re.compile(
    r"(.*/)?(env|nice|ionice|nohup|setsid|stdbuf|time|timeout|numactl|taskset|srun"
    r"|conda|mamba|micromamba|uv|pixi|poetry|pipenv)|run|-.*|\w+=.*|\d[\d.,-]*[smhd]?",
    re.DOTALL,
)
TAKES_A_NAME = ("-n", "--name", "-p", "--prefix", "-u", "-s", "-C")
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
    """Put shell.sh before the shell or the shell script that a command starts, if it has one."""
    in_image = bool(config["entrance"]) and not on_host
    scripts = os.path.dirname(config["worker"]) if in_image else SCRIPTS
    # Unlike dash, bash passes exported functions on, such as `module`.
    watch = [*(["/bin/sh"] if in_image else ["/bin/bash", "-p"]), f"{scripts}/shell.sh", pipe]
    for at, word in enumerate(argv):
        if at and argv[at - 1] in TAKES_A_NAME:
            continue
        if WRAPPING.fullmatch(word):
            continue
        if SHELL.fullmatch(word) or _is_script(word, in_image or bool(config["setup"])):
            return [*argv[:at], *watch, *argv[at:]]
        break
    # Behind a wrapper that is not known, a word may be a mere argument, so none is touched.
    for word in argv:
        if PYTHON.fullmatch(word):
            break
        if word.endswith(".sh") or os.path.basename(word) == "bash":
            return watch + argv if word is not argv[0] else argv
    return argv


def _is_script(word: str, may_be_elsewhere: bool) -> bool:
    """Tell a shell script by its first line, or by its name where it may not be seen from here."""
    with suppress(OSError, ValueError):
        if "/" in word and os.access(word, os.X_OK):
            with open(word, "rb") as file:
                return bool(SHEBANG.match(file.readline(200)))
    return word.endswith(".sh") and (may_be_elsewhere or "/" not in word)


def _strictly(lines: list[str]) -> list[str]:
    """Fall back on `set -e` where the rule cannot be read, as while the record root is away."""
    rule = f"{SCRIPTS}/failures.bash".replace("'", r"'\''")
    return [f"source '{rule}' 2>/dev/null || set -e", *lines, "builtin trap - DEBUG ERR"]
