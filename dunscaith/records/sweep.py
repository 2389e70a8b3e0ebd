"""A sweep's record: what its members are made from, and which of them may be in the queue.

A sweep is a job that runs nothing, so it has a job's events, key and marker. What happens to each
member is kept out of those events, since every supervisor that leaves has to read them all.
"""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from dunscaith.errors import RecordError
from dunscaith.policy.fact import Since
from dunscaith.records import keys
from dunscaith.records.events import Turn
from dunscaith.records.job import ResolvedJob, SweepTerms, difference
from dunscaith.records.numbered import Numbered, read_last, write_next
from dunscaith.records.paths import JobPaths, revised
from dunscaith.records.record import Record, new_nonce
from dunscaith.records.root import Root

Private = Mapping[str, Mapping[str, str]]
"""The content of a job's private files by their names, less its secrets."""

# The keys that are never stored as a member's difference, since each member has its own or none.
_OWN = {"id", "created", "key", "after", "sweep", "member", "revision"}


class Blueprint(NamedTuple):
    """Everything that is needed to open one member of a sweep."""

    params: Mapping[str, str]
    job: ResolvedJob
    private: Private
    # With `--after-each`, the index of the earlier sweep's member that this one waits for.
    counterpart: int | None = None


class Slots(Numbered):
    """Which members of a sweep may be in the queue.

    A member is opened only in a slot. Racing passes write the same number, so only one of them
    hands a slot out.
    """

    number: int = 0
    # How many turns have been given a slot, dropped or passed over, and how many there were in all.
    next: int = 0
    turns: int = 0
    taken: tuple[Turn, ...] = ()
    # The turns before `next` that still wait, since their counterparts had not finished.
    passed: Annotated[tuple[Turn, ...], Since(3)] = ()
    # How many turns have failed since the last turn was added.
    failed: int = 0
    nonce: str = ""

    def is_given_up(self, terms: SweepTerms, more: int = 0) -> bool:
        """Tell whether maxFailed is exceeded. `more` counts failed members still in their slots."""
        return terms.max_failed is not None and self.failed + more > terms.max_failed


def member_files(
    paths: JobPaths, sweep: ResolvedJob, private: Private, members: Iterable[Blueprint]
) -> dict[Path, bytes]:
    """Return both members.jsonl files, with a line for how each member differs from the sweep."""
    base, lines, private_lines = sweep.model_dump(mode="json"), [], []
    for params, job, files, counterpart in members:
        own = {key: value for key, value in difference(base, job).items() if key not in _OWN}
        after = {} if counterpart is None else {"counterpart": counterpart}
        lines.append(json.dumps({"params": params, "job": own, **after}))
        changes = {name: _changes(private.get(name, {}), files[name]) for name in files}
        private_lines.append(json.dumps(changes))
    texts = {paths.members: lines, paths.private_members: private_lines}
    return {path: "\n".join([*text, ""]).encode() for path, text in texts.items()}


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    return {name: new.get(name) for name in {**old, **new} if old.get(name) != new.get(name)}


class Sweep:
    def __init__(self, root: Root, record: Record) -> None:
        self.root, self.record, self.id = root, record, record.id
        self._slots = Slots()
        self._lines: dict[Path, list[bytes]] = {}
        self._counterparts: dict[int, int] = {}

    @property
    def terms(self) -> SweepTerms:
        if (terms := self.record.next_job.sweep) is None:
            raise RecordError(f"job {self.id} is not a sweep")
        return terms

    @cached_property
    def first_size(self) -> int:
        """The number of members that the sweep was submitted with."""
        return (self.record.job_at(0).sweep or self.terms).size

    @cached_property
    def earlier(self) -> "Sweep | None":
        """The sweep that has the members' counterparts, not yet read."""
        job_id = self.terms.after_each
        return Sweep(self.root, self.root.record(job_id)) if job_id else None

    @property
    def turn_count(self) -> int:
        return self.first_size + len(self.record.state.turns)

    def turns(self, start: int, stop: int | None = None) -> list[Turn]:
        """Return a range of the sweep's turns, in the order in which they get a slot."""
        size, later = self.first_size, self.record.state.turns
        positions = range(self.turn_count)[start:stop]
        return [Turn(at, 0) if at < size else later[at - size] for at in positions]

    def coming_turns(self, slots: Slots) -> list[Turn]:
        """Return the turns that have been neither given a slot nor dropped."""
        return [] if self.record.state.finished else [*slots.passed, *self.turns(slots.next)]

    def count_coming(self, slots: Slots) -> int:
        return len(slots.passed) + self.turn_count - slots.next

    def waiting_turns(self, slots: Slots) -> tuple[Turn, ...]:
        """Return the coming turns, less most first turns, whose members have no job to reopen."""
        state = self.record.state
        later = state.turns[max(slots.next - self.first_size, 0) :]
        return () if state.finished else (*slots.passed, *later)

    def refresh(self) -> Slots:
        """Read the slots and then the events, so that the events are never older than the slots."""
        found = read_last(self.root.disk, self.record.paths.slots, Slots, self._slots.number)
        self._slots = found or self._slots
        self.record.refresh()
        return self._slots

    def replace(self, slots: Slots) -> bool:
        """Write slots derived from those last read. Return False if another pass came first."""
        self.record.check_format()
        self.record.make_directory(self.record.paths.slots)
        following = slots.model_copy(update={"number": slots.number + 1, "nonce": new_nonce()})
        return write_next(self.root.disk, self.record.paths.slots, following)

    def member(self, index: int) -> Record | None:
        return keys.member(self.root, self.id, index)

    def member_id(self, index: int) -> str | None:
        claim = keys.last_claim(self.root, keys.member_key(self.id, index))
        return claim.job if claim else None

    def confirm_unopened(self, indices: Iterable[int]) -> None:
        """Raise if these members seemed to have no job only because the root was unreachable."""
        paths = [self.root.paths.key(keys.member_key(self.id, index)) for index in indices]
        if paths and {path.name for path in paths} & {*self.record.listing(paths[0].parent)}:
            raise OSError(f"a member of sweep {self.id} cannot be read")

    def params(self, index: int) -> dict[str, str]:
        return dict(self._line(self.record.paths.members, index)["params"])

    def counterpart(self, index: int) -> int:
        """Return the index in the earlier sweep of the member that this one waits for."""
        if index not in self._counterparts:
            self._counterparts[index] = self._line(self.record.paths.members, index)["counterpart"]
        return self._counterparts[index]

    def blueprint(self, index: int, revision: str | None = None) -> Blueprint:
        """Return a member as it was last changed, or as a revision has it. The first one is ""."""
        line = self._line(self.record.paths.members, index, revision)
        private = {}
        for name, changes in self._line(self.record.paths.private_members, index, revision).items():
            values = {**self.private.get(name, {}), **changes}
            private[name] = {key: value for key, value in values.items() if value is not None}
        job = self.record.job_at(0).patched({**line["job"], "sweep": None, "after": []})
        return Blueprint(line["params"], job, private, line.get("counterpart"))

    @cached_property
    def private(self) -> Private:
        paths = self.record.paths
        files = (
            paths.environment,
            paths.connection,
            paths.limits,
            paths.notify_urls,
            paths.written,
            *([paths.script] if self.record.job.launch.script else []),
        )
        return {path.name: self.record.read_private(path) for path in files}

    def _line(self, path: Path, index: int, revision: str | None = None) -> Any:
        path = revised(path, self.record.next_job.revision if revision is None else revision)
        if path not in self._lines:
            self._lines[path] = self.record.read_lines(path)
        try:
            return json.loads(self._lines[path][index])
        except (ValueError, IndexError):
            raise RecordError(f"{path} is damaged at line {index + 1}") from None


def sweep_of(root: Root, record: Record) -> Sweep | None:
    """Return the sweep that a job is, or is a member of."""
    if member := record.job.member:
        record = root.record(member.sweep)
        record.refresh()
    return Sweep(root, record) if record.job.sweep else None
