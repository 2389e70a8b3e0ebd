"""A group's record: the template of its members, and the numbered keys that they hold."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from ulid import ULID

from dunscaith.records import keys
from dunscaith.records.format import encode_job
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import JobPaths
from dunscaith.records.record import Record
from dunscaith.records.root import Root


class Group:
    def __init__(self, root: Root, group_id: str, paths: JobPaths) -> None:
        self.root, self.id = root, group_id
        self.template = root.record_at(group_id, paths)

    def write_template(self, job: ResolvedJob, private: Mapping[Path, Mapping[str, str]]) -> None:
        paths = self.template.paths
        self.root.disk.make_directory(paths.private, 0o700)
        for path, values in private.items():
            self.template.write_private(paths.private / path.name, values)
        self.root.disk.write(paths.job, encode_job(job))

    @property
    def is_cleared(self) -> bool:
        """It is over, and its members and secrets have been seen to."""
        try:
            return self.root.disk.modified(self.template.paths.private) is None
        except OSError:
            return False

    def key(self, number: int) -> str:
        return keys.member_key(self.id, number)

    def member(self, number: int) -> Record | None:
        return keys.member(self.root, self.id, number)

    def new_member(self, number: int) -> tuple[ResolvedJob, dict[Path, dict[str, str]]]:
        """The job and the private files with which to open it."""
        template = self.template
        own = {"id": str(ULID()), "created": datetime.now(UTC), "key": self.key(number)}
        job = template.job.model_copy(update=own | {"name": f"{template.job.name}-{number}"})
        old, new = template.paths, self.root.paths.job(job.id).private
        files = [old.environment, old.connection, old.notify_urls, old.secrets(1)]
        files += [old.limits] * bool(self.root.disk.modified(old.limits))
        return job, {new / path.name: template.read_private(path) for path in files}
