"""Finds what has been edited in a job's file since its submit, and turns that into a change."""

import os
from collections.abc import Collection, Iterator
from contextlib import chdir, suppress
from dataclasses import replace
from difflib import SequenceMatcher

from dunscaith.adapter import namespaces
from dunscaith.errors import BadInputError, RecordError
from dunscaith.records.record import Record
from dunscaith.records.secrets import kept_secrets
from dunscaith.spec.built_in import BUILT_IN
from dunscaith.spec.job import Script
from dunscaith.spec.load import parse_file
from dunscaith.spec.reading.corrections import PRIVATE_KEYS
from dunscaith.spec.reading.document import Document, read_bytes
from dunscaith.spec.reading.layers import GRID, SECRETS, Override, node_of
from dunscaith.spec.reading.mistakes import MOST_SHOWN, excerpt
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.settings import load_settings
from dunscaith.spec.source import MANIFEST, Key, Source, SourceFile
from dunscaith.spec.sweep import PLACEHOLDER
from dunscaith.submitting.retry import RULES
from dunscaith.submitting.revise import CHANGEABLE, Change

FLAG = "--from-file"
_SWEEP_LIMITS = (("extensions", "sweep", "maxRunning"), ("extensions", "sweep", "maxFailed"))
_HIDDEN = {*PRIVATE_KEYS, "roles"}
# Stands for a script's text among the keys.
_TEXT = ("its text",)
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
            self._file = SourceFile(old, _layered(document.root), script)
        self._new = self._file.source
        was, now = old.values, self._new.values
        is_same_script = script is not None and script == old.script
        keys = [k for k in (() if is_same_script else {**was, **now}) if was.get(k) != now.get(k)]
        keys += [_TEXT] if script != old.script else []
        self._keys = [*dict.fromkeys([*keys, *old.uneven])]
        self._is_rewritten = not self._new.secrets_written.items() <= old.secrets_written.items()
        self._gone_secrets = [e for e in old.secret_names if e not in self._new.secret_names]

    def differences(self, has_new_secrets: bool) -> list[str]:
        """Say what differs, without the value of any variable or secret."""
        found = [*map(self._describe, self._keys)]
        found += (f"secret {name} is gone" for name in self._gone_secrets)
        if self._is_rewritten and not has_new_secrets:
            found.append("perhaps its secrets, whose file has been written")
        return found

    def add_to(self, change: Change) -> Change:
        """Return a change with the edits before its own flags. Raise if one cannot be made."""
        old, keys = self._old, [key for key in self._keys if key != _TEXT]
        # To take a key out of the file leaves the flag that has replaced it.
        keys = [key for key in keys if key in self._new.values or not old.is_set_by_flag(key)]
        if obstacles := [*self._obstacles(keys)]:
            again = f"{'launch' if old.kind == MANIFEST else 'submit'} {old.path}"
            raise BadInputError("\n".join([*obstacles, f"run `dunscaith {again}` for a new job"]))
        text = self._new.script if _TEXT in self._keys else None
        return replace(
            change,
            overrides=[*(Override(key, self._node(key)) for key in keys), *change.overrides],
            secrets={**self._secrets(change.secrets), **change.secrets},
            script=None if text is None else Script(text, old.path)._asdict(),
        )

    def accept(self, is_for_all: bool) -> None:
        """Note that the job now is as its file says, or that some members of the sweep are."""
        _write(self._record, self._new if is_for_all else replace(self._old, uneven=self._keys))

    def _secrets(self, given: Collection[str]) -> dict[str, str]:
        """Return the file's secrets, less those that a flag or a placeholder has given a value."""
        kept, found = kept_secrets(self._record), dict[str, str]()
        for name, value in self._file.secrets.items():
            varies = self._record.job.sweep and PLACEHOLDER.search(value)
            if not (varies or self._old.is_set_by_flag((*SECRETS, name))):
                found[name] = value
            elif self._is_rewritten and name not in given and kept.get(name, value) != value:
                raise BadInputError(
                    f"the job's secret {name} differs from the file's; say which with --secret"
                )
        return found

    def _describe(self, key: Key) -> str:
        was, now = self._old.values.get(key), self._new.values.get(key)
        if key == _TEXT and self._new.script != self._old.script:
            return f"its text, at {_changed_lines(self._old.script, self._new.script)}"
        if was == now:
            return f"{'.'.join(key)}, of which some members have taken an edit that is undone"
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
        yield from (f"a job's secret {name} cannot be taken out" for name in self._gone_secrets)
        for key in keys:
            if not any(key[: len(path)] == path for path in allowed):
                how = "; to add points, pass --sweep NAME=A,B --ignore-file" if key == GRID else ""
                yield f"a job's {'.'.join(key)} cannot be changed{how}"
            elif self._old.is_patched_by_flag(key):
                yield f"{'.'.join(key)} has been edited, and a flag had changed it too"

    def _node(self, key: Key) -> Node:
        """Return a key's new value. One that has been taken out goes back to the settings'."""
        if key in self._new.values:
            return self._file.nodes[key]
        settings = load_settings(namespaces())
        spaces = (
            each for each in (*BUILT_IN, *namespaces()) if key[:2] == ("extensions", each.name)
        )
        defaults = (
            settings.section(each).model_dump(mode="json", exclude_unset=True) for each in spaces
        )
        return node_of(next(defaults, {}).get(key[-1]), FLAG)


def note_flags(record: Record, change: Change) -> None:
    """Remember what the flags of a change have set, so that no later edit undoes it unasked."""
    paths = [*(each.path for each in change.overrides), *((*SECRETS, k) for k in change.secrets)]
    paths += [RULES] if change.retries else []
    with suppress(RecordError):  # which `with_edits` raises where it matters
        if paths and (source := _read(record)):
            _write(record, source.with_flags(paths))


def _write(record: Record, source: Source) -> None:
    record.disk.write(record.paths.source, source.encode(), 0o600)


def _read(record: Record) -> Source | None:
    if (data := record.disk.read(path := record.paths.source)) is None:
        return None
    try:
        return Source.decode(data)
    except (ValueError, LookupError, TypeError):
        raise RecordError(f"{path} is damaged") from None


def with_edits(
    record: Record, change: Change, from_file: bool | None
) -> tuple[Change, Edits | None]:
    """Return the change for a resubmit, and the edits that are in it.

    Unless the owner has said whether to take the file, raise if it has been edited.
    """
    if from_file is False:
        return change, None
    source, ignore = _read(record), "pass --ignore-file to run it as it was"
    try:
        edits = Edits(record, source) if source and os.path.lexists(source.path) else None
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
