"""A service's record: what its replicas are made from, and how many are wanted."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from ulid import ULID

from dunscaith.errors import BadInputError, RecordError
from dunscaith.policy.fact import Stored
from dunscaith.records import keys
from dunscaith.records.format import encode, encode_job
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import find_job
from dunscaith.records.numbered import Numbered, read_last, write_next
from dunscaith.records.record import Record, new_nonce
from dunscaith.records.root import Root
from dunscaith.spec.duration import Duration


class Bounds(Stored):
    """A service's name, its least and most replicas, and the least time between two scalings."""

    name: str
    min: int
    max: int
    cool_down: Duration


class Count(Numbered):
    """How many replicas are wanted, since when and why. The count with the highest number holds."""

    wanted: int
    at: datetime
    reason: str
    by_owner: bool
    # The service is down, and no count follows.
    final: bool
    nonce: str


class Service:
    """A service's directory in the record root. It never has more than `bounds.max` replicas."""

    def __init__(self, root: Root, service_id: str) -> None:
        self.root, self.id, self.paths = root, service_id, root.paths.service(service_id)
        self.template = root.record_at(service_id, self.paths.template)

    def create(
        self, bounds: Bounds, job: ResolvedJob, private: Mapping[Path, Mapping[str, str]]
    ) -> None:
        """Write the template, the first count, and last the bounds, by which a service exists."""
        paths = self.template.paths
        self.root.disk.make_directory(paths.private, 0o700)
        for path, values in private.items():
            self.template.write_private(paths.private / path.name, values)
        self.root.disk.write(paths.job, encode_job(job))
        self.set_count(None, bounds.min, "it was launched so", by_owner=True)
        self.root.disk.write(self.paths.service, encode(bounds))

    @cached_property
    def bounds(self) -> Bounds:
        try:
            return Bounds.model_validate_json(self.root.disk.read(self.paths.service) or b"")
        except ValueError:
            raise RecordError(f"{self.paths.service} is damaged") from None

    @property
    def is_cleaned_up(self) -> bool:
        """Tell whether the service is down, its replicas are cancelled and its secrets are gone."""
        try:
            return self.root.disk.modified(self.template.paths.private) is None
        except OSError:
            return False

    def expiry_reason(self) -> str | None:
        """Return the reason to take the service down if its ttl has passed, recorded or not."""
        job = self.template.job
        return job.lapse(job.created, self.root.now()) if job.ttl else None

    def count(self) -> Count:
        if count := read_last(self.root.disk, self.paths.counts, Count):
            return count
        raise RecordError(f"{self.paths.counts / '1'} is missing")

    def set_count(
        self, after: Count | None, wanted: int, reason: str, by_owner: bool, final: bool = False
    ) -> bool:
        """Record the count that follows `after`. Return False if another count came first."""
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

    def replica(self, number: int) -> Record | None:
        return keys.member(self.root, self.id, number)

    def replicas(self) -> dict[int, Record]:
        """Return every replica that has a job, finished or not, by its number."""
        found = ((number, self.replica(number)) for number in range(self.bounds.max))
        return {number: record for number, record in found if record}

    def new_replica(self, number: int) -> tuple[ResolvedJob, dict[Path, dict[str, str]]]:
        """Return the job and the private files with which to open a replica."""
        template, key = self.template, keys.member_key(self.id, number)
        own = {"id": str(ULID()), "created": datetime.now(UTC), "key": key}
        job = template.job.model_copy(update=own | {"name": f"{template.job.name}-{number}"})
        old, new = template.paths, self.root.paths.job(job.id).private
        files = [old.environment, old.connection, old.notify_urls, old.secrets(1)]
        if old.limits.name in template.listing(old.private):  # which raises during an outage
            files.append(old.limits)
        return job, {new / path.name: template.read_private(path) for path in files}


def services(root: Root) -> Iterator[Service]:
    """Yield the root's services, the newest first."""
    for name in reversed(root.ids_in(root.paths.services)):
        service = Service(root, name)
        with suppress(OSError):  # the caller reports the error when it reads the service
            if root.disk.modified(service.paths.service) is None:
                continue
        yield service


def find_service(root: Root, reference: str) -> Service | None:
    """Find a service by its id, the start of its id, or its name. Return None for a job's.

    Where a service and a job both match, the newer is meant, unless the job has finished and the
    service has not.
    """
    every = sorted(services(root), key=lambda each: each.is_cleaned_up)
    exact = next(
        (each for each in every if each.id == reference.upper() or _is_named(each, reference)), None
    )
    starting = [each for each in every if reference and each.id.startswith(reference.upper())]
    if not (exact or len(starting) == 1):
        return None
    try:
        job = find_job(root, reference)
    except BadInputError:
        return exact or starting[0]
    outlives = exact and job.state.finished and not exact.is_cleaned_up
    return exact if exact and (exact.id > job.id or outlives) else None


def live_service_named(root: Root, name: str) -> Service | None:
    """Find the service of this name that is neither down nor past its ttl."""
    named = (each for each in services(root) if not each.is_cleaned_up and _is_named(each, name))
    return next((each for each in named if not (each.count().final or each.expiry_reason())), None)


def stopped_services(root: Root) -> Iterator[tuple[str, str]]:
    """Yield the id and the name of each service that wants no replica and is not down."""
    for service in (each for each in services(root) if not each.is_cleaned_up):
        with suppress(RecordError, OSError):  # a pass reports the error
            count = service.count()
            if not (count.wanted or count.final or service.expiry_reason()):
                yield service.id, service.bounds.name


def prune_services(root: Root, age: timedelta, dry_run: bool) -> Iterator[str]:
    """Remove the records of services that have been down for `age`, and yield their ids.

    A service stays while any replica has a record, since a pass over that job may need it.
    """
    for service in services(root):
        with suppress(RecordError, OSError):
            is_old = service.is_cleaned_up and root.now() - service.count().at >= age
            if is_old and (dry_run or not service.replicas()):
                if not dry_run:
                    root.disk.remove(service.paths.service)
                    root.disk.remove_tree(service.paths.directory)
                yield service.id


def _is_named(service: Service, name: str) -> bool:
    try:
        return service.bounds.name == name
    except (RecordError, OSError):
        return False  # a damaged service must not hide a job of that name
