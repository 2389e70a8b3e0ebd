"""Stands before ssh and the scheduler's commands on a script's PATH, and becomes the real one.

For srun it puts `step_task` before the step's command. The config's `steps` say how to find that
command: `options` tells for each of srun's options whether it takes a value, and `elsewhere`
matches the variables with which the command would not run on the node itself, and `otherJob` the
options that put the step in another job. Such steps, and those with an unknown option, start
unchanged.

In a pack, `step_task` takes the place of srun, with the variables `oneTask`, if the options match
`inPlace`.

For sbatch, which is the `submitter`, it leaves a mark if the script submits itself.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product

from dunscaith.node import hooks
from dunscaith.node.batch import ssh
from dunscaith.node.protocol import CONFIG_VARIABLE, own_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from dunscaith.node.protocol import Config, Json

# The variables that differ between two runs of the same line.
INCIDENTAL = ("_", "SHLVL", "OLDPWD", "BASH_ENV", "DISPATCH_BASH_ENV")


def main(name: str, *given: str) -> NoReturn:
    environment, arguments = own_environment(), list(given)
    if config := _read_config(environment):
        rewrites = config["script"]["rewrites"].get(name, {})
        arguments = [_rewrite(each, rewrites.get("arguments", {})) for each in arguments]
        if name == config["steps"]["program"]:
            environment = hooks.on_python_path(environment)
            if "inPlace" in config["steps"]:
                name, *arguments = _in_place(config, arguments, environment)
            else:
                arguments = _with_step_task(config, arguments, environment)
        elif name == config["steps"]["submitter"]:
            _mark_if_chained(config["script"], arguments)
        elif name == "ssh":
            if config["steps"]["submitter"] in " ".join(arguments):  # as on a login node
                _mark_if_chained(config["script"], arguments)
            nodes = config["script"]["nodes"]
            arguments = ssh.with_mark(arguments, nodes, config["steps"]["socket"])
        elif "output" in rewrites and "show" in arguments:
            done = subprocess.run([name, *arguments], env=environment, stdout=subprocess.PIPE)
            sys.stdout.buffer.write(
                os.fsencode(_rewrite(os.fsdecode(done.stdout), rewrites["output"]))
            )
            sys.exit(done.returncode)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(name, [name, *arguments], environment)


def _read_config(environment: dict[str, str]) -> Config | None:
    """Return the attempt's config, or None in a job that has only inherited the script's PATH."""
    with suppress(OSError, KeyError), open(environment[CONFIG_VARIABLE]) as file:
        config: Config = json.load(file)
        name, job = config["steps"]["job"]
        return config if environment.get(name) == job else None
    return None


def _rewrite(text: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        text = re.sub(pattern, replacement, text)
    return text


def _mark_if_chained(script: Json, arguments: list[str]) -> None:
    """Leave the mark before the new job exists, and submit nothing if that fails."""
    if _names_any(script["ownFiles"], arguments):
        try:
            os.close(os.open(script["chained"], os.O_CREAT, 0o600))
        except OSError as error:
            sys.exit(f"dunscaith: the script is not submitted, lest it run twice: {error}")


def _names_any(files: list[str], arguments: list[str]) -> bool:
    """Return whether one of the files is an argument, a word in one, or standard input."""
    words = re.split(r"""[\s='";&<]""", " ".join(arguments))
    for file, name in product(files, {*arguments, *words, "/proc/self/fd/0"}):
        with suppress(OSError, ValueError):
            if os.path.samefile(file, name):
                return True
    return False


def _in_place(config: Config, arguments: list[str], environment: dict[str, str]) -> list[str]:
    """Return the argv of the one task of a packed script's srun, and add the task's variables."""
    steps = config["steps"]
    at = command_position(arguments, steps["options"])
    if at is None or not re.fullmatch(steps["inPlace"], " ".join(arguments[:at])):
        line = " ".join((steps["program"], *arguments[:at]))
        sys.exit(f"dunscaith: `{line}` cannot run in a pack; submit the sweep with pack: false")
    task = _with_step_task(config, arguments, environment)[at:]
    path = f"{config['script']['relays']}:{environment.get('PATH', os.defpath)}"
    environment |= {**steps["oneTask"], "PATH": path}  # so that a further srun is in place too
    return task


def _with_step_task(config: Config, arguments: list[str], environment: dict[str, str]) -> list[str]:
    steps, token = config["steps"], f"{time.monotonic_ns()}-{os.getpid()}"
    with suppress(OSError, KeyError), open(environment["DISPATCH_SCRIPT_PIPE"], "w") as pipe:
        pipe.write(f"step {token} {_fingerprint(arguments, environment)}\n")
    at = command_position(arguments, steps["options"])
    if at is None or any(re.fullmatch(steps["elsewhere"], name) for name in environment):
        return arguments
    if re.search(steps["otherJob"], " ".join(arguments[:at])):
        return arguments
    orders: Json = {
        "token": token,
        **{key: steps[key] for key in ("socket", "signalsEveryProcess")},
        **{key: dict(config)[key] for key in ("ends", "stallAfter", "idleAfter")},
        **{key: config["variables"][key] for key in ("node", "task")},
        "standsFor": steps["program"] if "inPlace" in steps else "",
        "hooks": {name: environment[name] for name in hooks.NEEDED if name in environment},
    }
    return [*arguments[:at], config["script"]["relay"], json.dumps(orders), *arguments[at:]]


def command_position(arguments: list[str], options: dict[str, str]) -> int | None:
    """Return where srun's command starts, or None if that is not certain.

    `options` maps each option to "=" if it needs a value, "?" if it may have one, and else to "".
    """
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        argument, at = arguments[at], at + 1
        if argument == "--":
            break
        if argument.startswith("--"):
            name, has_value, _ = argument.partition("=")
            meant = [name] if name in options else [o for o in options if o.startswith(name)]
            takes = options[meant[0]] if len(meant) == 1 else None
        else:
            letters = [options.get(f"-{letter}") for letter in argument[1:]]
            last = next((i for i, each in enumerate(letters) if each != ""), len(letters) - 1)
            takes, has_value = letters[last] if letters else None, argument[last + 2 :]
        if takes is None:
            return None
        if takes == "=" and not has_value:
            at += 1
    is_heterogeneous = ":" in arguments
    return at if at < len(arguments) and not is_heterogeneous else None


def _fingerprint(arguments: list[str], environment: dict[str, str]) -> int:
    """Return a number that is equal for two sruns that do the same work, as far as can be seen."""
    variables = sorted(each for each in environment.items() if each[0] not in INCIDENTAL)
    facts: list[object] = [arguments, variables]
    for path in ("/proc/self/cwd", "/proc/self/fd/0"):
        with suppress(OSError):
            facts.append(os.readlink(path))
    # A loop may write another config file for each run.
    for path in {part for each in arguments for part in (each, each.partition("=")[2])}:
        with suppress(OSError, ValueError):
            facts += [(path, os.stat(path).st_mtime_ns)] if os.path.isfile(path) else []
    return int.from_bytes("".join(sorted(map(ascii, facts))).encode()) % (2**127 - 1)
