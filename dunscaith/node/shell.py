"""The bash scripts in which a job's shell lines run."""

import re

# Like `set -e`, but not inside a function or a sourced file, which were not written for that.
STRICT = """trap '__code=$?; [[ ${BASH_SOURCE[0]-} ]] || exit $__code' ERR"""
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
    """The argv that runs them, and stops at the first that fails."""
    return ["/bin/bash", "-c", "\n".join([*_strictly(lines), "exit 0"]), name]


def set_up(lines: list[str], pipe: str, ended: str, command: list[str], last: str) -> list[str]:
    """The same, and then it becomes the command. `ended` will give the command's exit code.

    `last` is a line that concerns only the command.
    """
    # The command is kept aside, since a sourced script would take it for its arguments.
    script = ['__pipe=$1 __ended=$2 __command=("${@:3}"); set --', *_strictly(lines)]
    script += ['type -- "$__command" >/dev/null || exit', KEEP_TRAP, 'echo set-up 0 0 >"$__pipe"']
    script += [last, 'exec -- "${__command[@]}"']
    return ["/bin/bash", "-c", "\n".join(script), "setup", pipe, ended, *command]


def _strictly(lines: list[str]) -> list[str]:
    """Lines that turn `set -e` off, or have an ERR trap of their own, get the real thing."""
    own_way = re.search(r"\bset +\+(\w*e|o +errexit)|\btrap .*\bERR\b", "\n".join(lines))
    return ["set -e" if own_way else STRICT, *lines]
