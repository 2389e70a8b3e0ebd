"""Runs the command in this process, since a start of Python costs far more than any command."""

import io
import os
import sys
from contextlib import chdir, contextmanager
from subprocess import CompletedProcess
from types import SimpleNamespace
from unittest.mock import patch

from dunscaith.cli import main

# The command sets the garbage collector up for a short life, which this process will not have.
NO_TUNING = SimpleNamespace(set_threshold=lambda count: None, freeze=lambda: None)


def run_command(argv, directory, environment, input=None):
    """As `subprocess.run` would. An exception that would print a traceback is raised instead."""
    streams = {
        name: io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        for name in ("stdout", "stderr")
    }
    with (
        _standard_input(input or ""),
        chdir(directory),
        patch.dict(os.environ, environment, clear=True),
        patch.multiple(sys, argv=["dunscaith", *argv], **streams),
        patch.object(main, "gc", NO_TUNING),
    ):
        try:
            main.main()
        except SystemExit as end:
            code = end.code
    printed = (stream.buffer.getvalue() for stream in streams.values())
    return CompletedProcess(argv, code, *(each.decode(errors="replace") for each in printed))


@contextmanager
def _standard_input(text):
    """A job file of "-" is read from the descriptor itself. The text must fit in a pipe."""
    before, (reading, writing) = os.dup(0), os.pipe()
    os.write(writing, text.encode())
    os.dup2(reading, 0)
    os.close(reading)
    os.close(writing)
    try:
        yield
    finally:
        os.dup2(before, 0)
        os.close(before)
