"""Makes the job of a call, or the sweep of a `map`, from a job's keys without `command`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dunscaith import api
from dunscaith.adapter import namespaces
from dunscaith.errors import BadInputError
from dunscaith.functions.worker import command
from dunscaith.spec.job import Job
from dunscaith.spec.load import SUBJECT, read_job
from dunscaith.spec.reading.document import Document, read_bytes
from dunscaith.spec.reading.layers import GRID, given, node_of
from dunscaith.spec.script import is_script
from dunscaith.submitting.retry import with_retries

# The axis of every sweep. Its values never repeat, so `${call}` gives each call a new checkpoint.
AXIS = "call"


class Template:
    """A job's keys, which are read and checked once."""

    def __init__(self, job: api.Source, set: Mapping[str, object], retry: Sequence[str]) -> None:
        api.expect(job, str | os.PathLike | Mapping, "a job is a file's path, or a mapping")
        api.expect(retry, list | tuple, "retry takes a list, such as ['time-limit:30']")
        if isinstance(job, Mapping):
            self._source, document = "job", Document(SUBJECT, "job", node_of(job))
        else:
            self._source = os.fspath(job)
            if is_script(data := read_bytes(SUBJECT, self._source), self._source):
                raise BadInputError(f"{self._source} is a script; give a function a job file")
            document = Document(SUBJECT, self._source, data)
        document.lay(api.overrides_of(set))
        if document.has("command"):
            document.reject(("command",), "remove it, since the function is the command")
        document.finish()
        self._document, self._retry = document, retry
        sweep = self.sweep("function", 1)
        if sweep.launch.image or sweep.roles:
            raise BadInputError("a function runs in this Python; remove image and roles")
        if sweep.sweep and [list(each.params) for each in sweep.sweep.members] != [[AXIS]]:
            raise BadInputError("`map` gives a sweep its values; remove grid and points")

    def job(self, name: str) -> Job:
        return replace(self.sweep(name, 1), sweep=None)

    def sweep(self, name: str, size: int) -> Job:
        defaults = {"name": name, "nodes": 1}
        overrides = [given([k], v) for k, v in defaults.items() if not self._document.has(k)]
        prefix = os.urandom(4).hex()
        overrides.append(given(["command"], command(f"${{{AXIS}}}")))
        overrides.append(given((*GRID, AXIS), [f"{prefix}-{index}" for index in range(size)]))
        job = read_job(self._document.root, self._source, namespaces(), api.settings(), overrides)
        # With no template it cannot gain members, which would have no call to make.
        members = job.sweep and replace(job.sweep, template=None)
        return with_retries(replace(job, sweep=members), self._retry)
