"""Installs and removes a record root's entry in the user's crontab or scrontab."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.frozen import frozen
from dunscaith.imports import with_own_path
from dunscaith.records.paths import RootPaths

TIMEOUT = 30


@frozen
class Table:
    """A user's crontab or scrontab.

    `program` lists the table with -l, and replaces it from stdin with -.
    """

    program: str
    root: Path

    def lines(self) -> list[str]:
        listing = self._run("-l")
        if listing.returncode and b"no crontab" not in listing.stderr + listing.stdout:
            raise self._failure(listing)
        text = os.fsdecode(listing.stdout) if listing.returncode == 0 else ""
        return text.removesuffix("\n").split("\n") if text else []

    def entry(self) -> list[str]:
        """Return the lines of this root's entry, without the marker comments around them."""
        return self._split()[1][1:-1]

    def install(self, minutes: int, python: str, directives: Sequence[str] = ()) -> None:
        """Add or update the entry, which runs `reconcile --cron` every `minutes` minutes."""
        before, old, after = self._split()
        schedule = "*" if minutes == 1 else f"*/{minutes}"
        new = [
            self._begin_marker,
            *directives,
            f"{schedule} * * * * {self._command(python)}",
            self._end_marker,
        ]
        if new != old:
            self._write([*before, *new, *after])

    def remove(self) -> bool:
        """Remove this root's entry. Return whether there was one."""
        before, old, after = self._split()
        if old:
            self._write([*before, *after])
        return bool(old)

    @property
    def _begin_marker(self) -> str:
        return f"# dunscaith: the entry for {self.root}"

    @property
    def _end_marker(self) -> str:
        return "# dunscaith: end of the entry"

    def _command(self, python: str) -> str:
        environ = with_own_path(os.environ)
        kept = [f"{n}={environ[n]}" for n in ("PYTHONPATH", "PYTHONUSERBASE") if n in environ]
        argv = ["/usr/bin/env", *kept] if kept else []
        argv += [python, "-P", "-Xutf8", "-m", "dunscaith", "reconcile", "--cron"]
        command = shlex.join([*argv, "--root", str(self.root)])
        if "\\" in command or not command.isprintable():
            raise BadInputError("cron cannot carry a backslash or a control character in a path")
        if self.program == "crontab":
            return command.replace("%", "\\%")  # an unescaped % would end the command
        # scrontab mails the output to nobody, so keep it in a log.
        return f"{command} >>{shlex.quote(str(RootPaths(self.root).cron_log))} 2>&1"

    def _split(self) -> tuple[list[str], list[str], list[str]]:
        """Split the table into the lines before this root's entry, the entry, and those after."""
        lines = self.lines()
        if self._begin_marker not in lines:
            return lines, [], []
        start = lines.index(self._begin_marker)
        # Take only the directives and one command, so that a line added by hand is never removed.
        end = start + 1
        while end < len(lines) and lines[end].startswith("#") and lines[end] != self._end_marker:
            end += 1
        if end < len(lines) and "dunscaith reconcile" in lines[end]:
            end += 1
        if lines[end : end + 1] != [self._end_marker]:
            raise DunscaithError(f"dunscaith's entry was edited; remove it with {self.program} -e")
        return lines[:start], lines[start : end + 1], lines[end + 1 :]

    def _write(self, lines: Sequence[str]) -> None:
        process = self._run("-", os.fsencode("".join(f"{line}\n" for line in lines)))
        if process.returncode:
            raise self._failure(process)

    def _run(self, flag: str, table: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                [self.program, flag],
                input=table,
                capture_output=True,
                timeout=TIMEOUT,
                env={**os.environ, "LC_ALL": "C"},
            )
        except subprocess.TimeoutExpired:
            raise DunscaithError(f"{self.program} did not answer in {TIMEOUT}s") from None
        except FileNotFoundError:
            raise DunscaithError(f"{self.program} is not on PATH") from None

    def _failure(self, process: subprocess.CompletedProcess[bytes]) -> DunscaithError:
        output = " ".join((process.stderr or process.stdout).decode(errors="replace").split())
        return DunscaithError(f"{self.program} failed: {output}")
