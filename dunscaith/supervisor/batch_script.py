"""What the supervisor inherits from the batch script: its commands, its environment and its log.

The commands and the environment are saved in the record, since a successor has no batch script.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from dunscaith.records.record import Record


class PartCommand(NamedTuple):
    """The argv of srun and the user's command, for one role or for a job without roles."""

    srun: list[str]
    command: list[str]


class SavedBatch(NamedTuple):
    commands: list[PartCommand]
    environ: dict[str, str]


def parse_commands(data: bytes) -> list[PartCommand]:
    """Parse what the batch script writes to the supervisor's standard input.

    Each part is `COUNT SRUN... -- COMMAND...`, with a NUL after every argument.
    """
    arguments, commands = os.fsdecode(data).split("\0")[:-1], []
    while arguments:
        end = int(arguments[0]) + 1
        split = arguments.index("--")
        commands.append(PartCommand(arguments[1:split], arguments[split + 1 : end]))
        arguments = arguments[end:]
    return commands


def save_batch(record: Record, token: str, commands: Sequence[PartCommand]) -> None:
    content = {"commands": json.dumps(commands), "environ": json.dumps(dict(os.environ))}
    record.write_private(record.paths.batch(token), content)


def load_batch(record: Record, token: str) -> SavedBatch:
    content = record.read_private(record.paths.batch(token))
    commands = [PartCommand(*each) for each in json.loads(content["commands"])]
    return SavedBatch(commands, json.loads(content["environ"]))


def say(message: str) -> None:
    """Write a line to the batch log. Ignore an error, so that a full disk is not fatal."""
    with suppress(OSError):
        os.write(1, f"dunscaith: {message}\n".encode(errors="backslashreplace"))
