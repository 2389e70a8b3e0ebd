"""A service's record: what its replicas are made from, and how many are wanted."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path

from dunscaith.errors import BadInputError, RecordError
from dunscaith.groups.record import Group
from dunscaith.policy.fact import Stored
from dunscaith.records.format import encode
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import find_job
from dunscaith.records.numbered import Numbered, read_last, write_next
from dunscaith.records.record import Record, new_nonce
from dunscaith.records.root import Root
from dunscaith.spec.duration import Duration


class Bounds(Stored):
    name: str
    min: int
    max: int
    cool_down: Duration


class Count(Numbered):
    wanted: int
    at: datetime
    reason: str
    by_owner: bool
    # The service is down, and no count follows.
    final: bool
    nonce: str


class Service(Group):
    """Its members are its replicas, of which there are never more than `max`."""

    def __init__(self, root: Root, service_id: str) -> None:
        self.paths = root.paths.service(service_id)
        super().__init__(root, service_id, self.paths.template)

    def create(
        self, bounds: Bounds, job: ResolvedJob, private: Mapping[Path, Mapping[str, str]]
    ) -> None:
        self.write_template(job, private)
        self.recount(None, bounds.min, "it was launched so", by_owner=True)
        self.root.disk.write(self.paths.service, encode(bounds))

    @cached_property
    def bounds(self) -> Bounds:
        try:
            return Bounds.model_validate_json(self.root.disk.read(self.paths.service) or b"")
        except ValueError:
            raise RecordError(f"{self.paths.service} is damaged") from None

    def lapse(self) -> str | None:
        """Says so if its ttl has passed, whether or not a pass has recorded that."""
        job = self.template.job
        return job.lapse(job.created, self.root.now()) if job.ttl else None

    def count(self) -> Count:
        if count := read_last(self.root.disk, self.paths.counts, Count):
            return count
        raise RecordError(f"{self.paths.counts / '1'} is missing")

    def recount(
        self, after: Count | None, wanted: int, reason: str, by_owner: bool, final: bool = False
    ) -> bool:
        """False if another count came first."""
        self.template.check_format()
        count = Count(
            number=after.number + 1 if after else 1,
            wanted=wanted,
            at=self.root.now(),
            reason=reason,
            by_owner=by_owner,
            final=final,
            nonce=new_nonce(),
        )
        return write_next(self.root.disk, self.paths.counts, count)

    def replicas(self) -> dict[int, Record]:
        found = ((number, self.member(number)) for number in range(self.bounds.max))
        return {number: record for number, record in found if record}


def services(root: Root) -> Iterator[Service]:
    """Newest first."""
    for name in reversed(root.ids_in(root.paths.services)):
        service = Service(root, name)
        with suppress(OSError):  # whoever goes on to read it says what is wrong
            if root.disk.modified(service.paths.service) is None:
                continue
        yield service


def find_service(root: Root, word: str) -> Service | None:
    """None where the word means a job. A name means the newer, unless only the service lives."""
    every = sorted(services(root), key=lambda each: each.is_cleared)
    exact = next((each for each in every if each.id == word.upper() or _is_named(each, word)), None)
    starting = [each for each in every if word and each.id.startswith(word.upper())]
    if not (exact or len(starting) == 1):
        return None
    try:
        job = find_job(root, word)
    except BadInputError:
        return exact or starting[0]
    outlives = exact and job.state.finished and not exact.is_cleared
    return exact if exact and (exact.id > job.id or outlives) else None


def living_service(root: Root, name: str) -> Service | None:
    named = (each for each in services(root) if not each.is_cleared and _is_named(each, name))
    return next((each for each in named if not (each.count().final or each.lapse())), None)


def stopped_services(root: Root) -> Iterator[tuple[str, str]]:
    """The id and name of each that wants no replica and is not down."""
    for service in (each for each in services(root) if not each.is_cleared):
        with suppress(RecordError, OSError):  # which a pass reports
            count = service.count()
            if not (count.wanted or count.final or service.lapse()):
                yield service.id, service.bounds.name


def _is_named(service: Service, name: str) -> bool:
    try:
        return service.bounds.name == name
    except (RecordError, OSError):
        return False  # one damaged service hides no job
