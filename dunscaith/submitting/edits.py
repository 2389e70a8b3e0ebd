"""Finds what has been edited in a job's file since its submit, and turns that into a change."""

import os
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from difflib import SequenceMatcher

from dunscaith.adapter import namespaces
from dunscaith.errors import BadInputError, RecordError
from dunscaith.records.record import Record
from dunscaith.records.secrets import kept_secrets
from dunscaith.spec.built_in import BUILT_IN
from dunscaith.spec.job import Script
from dunscaith.spec.load import parse_file
from dunscaith.spec.reading.corrections import SECRET_KEYS
from dunscaith.spec.reading.document import Document, read_bytes
from dunscaith.spec.reading.layers import Override, node_of
from dunscaith.spec.reading.mistakes import MOST_SHOWN, excerpt
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.settings import load_settings
from dunscaith.spec.source import MANIFEST, Key, Source, SourceFile
from dunscaith.submitting.revise import CHANGEABLE, Change

FLAG = "--from-file"
_SWEEP_LIMITS = (("extensions", "sweep", "maxRunning"), ("extensions", "sweep", "maxFailed"))
_HIDDEN = {*SECRET_KEYS, "notify", "roles"}
LINES_SHOWN = 10


class Edits:
    """The differences between a job's file at its submit and now. `record` may be a sweep's."""

    def __init__(self, record: Record, old: Source) -> None:
        self._record, self._old, self.path = record, old, old.path
        with chdir(old.directory if os.path.isdir(old.directory) else "/"):
            data = read_bytes(old.kind, old.path)
            if old.kind == MANIFEST:
                document, script = Document(old.kind, old.path, data), None
            else:
                document, script = parse_file(data, old.path, namespaces())
            document.finish()
            self._file = SourceFile(old.kind, old.path, document.root, script)
            self._new = replace(self._file.source(), patched=old.patched)
        was, now = old.values, self._new.values
        is_same_script = script is not None and script == old.script
        keys = () if is_same_script else {**was, **now}
        self._keys = [key for key in keys if was.get(key) != now.get(key)]

    def differences(self, has_new_secrets: bool) -> list[str]:
        """Say what differs, without the value of any variable or secret."""
        found = [*map(self._describe, self._keys)]
        if self._new.script != self._old.script:
            found.append(f"its text, at {_changed_lines(self._old.script, self._new.script)}")
        is_rewritten = self._new.secrets_written != self._old.secrets_written
        if is_rewritten and not has_new_secrets and self._file.secrets_key not in self._keys:
            found.append("perhaps its secrets, whose file has been written")
        return found

    def add_to(self, change: Change) -> Change:
        """Return a change with the edits before its own flags. Raise if one cannot be made."""
        keys = [key for key in self._keys if key != self._file.secrets_key]
        if obstacles := [*self._obstacles(keys)]:
            again = f"{'launch' if self._old.kind == MANIFEST else 'submit'} {self._old.path}"
            raise BadInputError("\n".join([*obstacles, f"run `dunscaith {again}` for a new job"]))
        text = self._new.script if self._new.script != self._old.script else None
        # A secret that a flag gave at submit outranks the file's, until that is written again.
        is_rewritten = self._new.secrets_written != self._old.secrets_written
        kept = {} if is_rewritten else kept_secrets(self._record)
        secrets = {name: kept.get(name, value) for name, value in self._file.secrets.items()}
        return replace(
            change,
            overrides=[*(Override(key, self._node(key)) for key in keys), *change.overrides],
            secrets={**secrets, **change.secrets},
            script=None if text is None else Script(text, self._old.path)._asdict(),
        )

    def accept(self) -> None:
        """Note that the job now is as its file says."""
        self._record.disk.write(self._record.paths.source, self._new.encode(), 0o600)

    def _describe(self, key: Key) -> str:
        was, now = self._old.values.get(key), self._new.values.get(key)
        if _HIDDEN.intersection(key):
            return f"{'.'.join(key)} is {'gone' if not now else 'changed' if was else 'new'}"
        if was and now and excerpt(was) == excerpt(now):
            return f"{'.'.join(key)} is changed"
        return (
            f"{'.'.join(key)} was {excerpt(was or 'not set')}, and is {excerpt(now or 'not set')}"
        )

    def _obstacles(self, keys: list[Key]) -> Iterator[str]:
        adapters = (("extensions", each.name) for each in namespaces())
        allowed = () if self._old.kind == MANIFEST else (*CHANGEABLE, *_SWEEP_LIMITS, *adapters)
        if (self._old.script is None) != (self._new.script is None):
            yield "it has changed between a script and a job file"
        for key in keys:
            if not any(key[: len(path)] == path for path in allowed):
                yield f"a job's {'.'.join(key)} cannot be changed"
            elif key in self._old.patched:
                yield f"{'.'.join(key)} has been edited, and a flag had changed it at submit too"

    def _node(self, key: Key) -> Node:
        """Return a key's new value. One that has been taken out goes back to the settings'."""
        if key in self._new.values:
            return _layered(self._file.nodes[key])
        settings = load_settings(namespaces())
        spaces = (
            each for each in (*BUILT_IN, *namespaces()) if key[:2] == ("extensions", each.name)
        )
        defaults = (
            settings.section(each).model_dump(mode="json", exclude_unset=True) for each in spaces
        )
        return node_of(next(defaults, {}).get(key[-1]), FLAG)


def find_edits(record: Record) -> Edits | None:
    """Return None if the job was not made from a file, or that file is gone."""
    if (data := record.disk.read(path := record.paths.source)) is None:
        return None
    try:
        source = Source.decode(data)
    except (ValueError, LookupError, TypeError):
        raise RecordError(f"{path} is damaged") from None
    return Edits(record, source) if os.path.lexists(source.path) else None


def with_edits(
    record: Record, change: Change, from_file: bool | None
) -> tuple[Change, Edits | None]:
    """Return the change for a resubmit, and the edits that are in it.

    Unless the owner has said whether to take the file, raise if it has been edited.
    """
    if from_file is False:
        return change, None
    ignore = "pass --ignore-file to run it as it was"
    try:
        edits = find_edits(record)
    except BadInputError as error:
        raise BadInputError(f"{error}\nmend the job's file, or {ignore}") from None
    if from_file and edits:
        return edits.add_to(change), edits
    if from_file:
        raise BadInputError(f"job {record.id} has no file to take: it is gone, or there was none")
    if edits and (found := edits.differences(bool(change.secrets))):
        lines = [f"{edits.path} has changed since job {record.id} was submitted:"]
        lines += (f"  {each}" for each in found[:MOST_SHOWN])
        raise BadInputError("\n".join([*lines, f"pass {FLAG} to take the changes, or {ignore}"]))
    return change, None


def _layered(node: Node) -> Node:
    value = node.value
    if isinstance(value, list):
        value = [*map(_layered, value)]
    elif isinstance(value, dict):
        value = {key: _layered(each) for key, each in value.items()}
    return node._replace(value=value, layer=FLAG)


def _changed_lines(old: str | None, new: str | None) -> str:
    steps = SequenceMatcher(None, (old or "").split("\n"), (new or "").split("\n")).get_opcodes()
    spans = [(start + 1, end) for kind, _, _, start, end in steps if kind != "equal"]
    texts = [f"{start}-{end}" if end > start else str(start) for start, end in spans]
    several = "s" if texts[1:] or "-" in texts[0] else ""
    return f"line{several} {', '.join(texts[:LINES_SHOWN])}{', ...' if texts[LINES_SHOWN:] else ''}"
