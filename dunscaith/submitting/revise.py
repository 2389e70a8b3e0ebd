"""Applies a change to a job that has been submitted, and checks the result as a submit would."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property

from pydantic import JsonValue

from dunscaith.adapter import Connection
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.policy.grade import WATCHER_REMEDY, Capabilities, Grading, grade
from dunscaith.records.job import Part, ResolvedJob, difference
from dunscaith.records.record import Record, new_nonce
from dunscaith.records.secrets import secret_names
from dunscaith.records.sweep import Private
from dunscaith.spec.built_in import RESILIENCE
from dunscaith.spec.job import Job, Script
from dunscaith.spec.load import read_job
from dunscaith.spec.members import fill_changes
from dunscaith.spec.model import Model
from dunscaith.spec.reading.layers import GRID, SECRETS, Override, flag, node_of
from dunscaith.spec.reading.remedies import keys_at
from dunscaith.spec.settings import DEFAULT_TRANSPORT, Settings
from dunscaith.submitting.examine import Examiner
from dunscaith.submitting.packing import pack_obstacle
from dunscaith.submitting.plan import by_name, changeable_files, raise_objections
from dunscaith.submitting.resolve import resolve, written_keys

# The keys of a job file that can be changed, besides those of the adapter's extension.
CHANGEABLE = (
    *(("command",), ("env",), ("nodes",), ("gpusPerNode",), ("procsPerNode",), ("timeLimit",)),
    *(("recovery",), ("extensions", "resilience")),
    *(("extensions", "launch", "setup"), ("extensions", "launch", "launcher")),
)
_PART_KEYS = {each.alias for each in Part.model_fields.values()}


@frozen
class Change:
    """What the owner asks for in an update or a resubmit, and the flaws that they accept."""

    overrides: Sequence[Override] = ()
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    unenforced: Collection[int] = ()
    unverified: Collection[int] = ()
    # What `--retry` asks for, which `retry.retrying` turns into an override.
    retries: Sequence[str] = ()
    # A script's new text and path.
    script: Mapping[str, str] | None = field(default=None, repr=False)


@frozen
class Revision:
    job: ResolvedJob
    private: Private
    # The differences in words, or empty if there is none.
    summary: str


class Reviser:
    """Applies one change to a job, or to all the members of a sweep. Nothing is written."""

    def __init__(self, host: Host, record: Record, change: Change) -> None:
        self._host, self._record, self.change = host, record, change
        self._adapter = host.adapter(record.job.adapter)
        # The flaws that the change adds to those with which the job was accepted.
        self._gradings: dict[Grading, None] = {}
        # The most rules that a revised job has. None until a job has been revised.
        self._rule_count: int | None = None
        allowed = (*CHANGEABLE, ("extensions", self._adapter.namespace.name))
        for each in change.overrides:
            if each.path[:-1] == GRID:
                raise BadInputError(f"job {record.id} is not a sweep, so it can gain no members")
            if not any(each.path[: len(path)] == path for path in allowed):
                names = ", ".join(".".join(path) for path in allowed)
                remedy = f"only these can be changed: {names}"
                for space in (self._adapter.namespace, RESILIENCE):
                    if each.path[0] in keys_at(space.options):
                        remedy = f"write --set extensions.{space.name}.{'.'.join(each.path)}=VALUE"
                raise BadInputError(f"{each.node.layer}: {remedy}")

    def touches(self, job: ResolvedJob) -> bool:
        """Tell whether the change needs checking. A new value for a known secret does not."""
        change = self.change
        return bool(change.overrides or change.script or change.secrets.keys() - secret_names(job))

    def revise(
        self,
        job: ResolvedJob,
        private: Private,
        params: Mapping[str, str],
        like: ResolvedJob | None = None,
    ) -> Revision:
        """Return the changed job and its private files. `params` are a member's parameters.

        A new member is checked even without a change. It may have the flaws of the member `like`.
        """
        if not (like or self.touches(job)):
            return Revision(job, private, "")
        paths, new_secrets = self._record.paths, self.change.secrets.keys() - secret_names(job)
        old, before = self._read(job, private, Change(), params)
        secrets = {name: self.change.secrets[name] for name in sorted(new_secrets)}
        new, after = self._read(job, private, replace(self.change, secrets=secrets), params)
        differences = difference(before.model_dump(mode="json"), after)
        differences = {key: differences[key] for key in differences.keys() - {"id", "created"}}
        if "launch" in differences:  # `_as_file` gives only these two of its keys
            start = {"setup": after.launch.setup, "launcher": after.launch.launcher}
            differences["launch"] = job.launch.model_copy(update=start).model_dump(mode="json")
        self._refuse_unchangeable(job, old, new, differences.keys())
        not_inherited = {*job.env_names, *new_secrets}
        inheritance = {
            k: v for k, v in private[paths.environment.name].items() if k not in not_inherited
        }
        as_written = written_keys(new, self._adapter, self._examiner.survey, {})
        files = by_name(changeable_files(new, paths, inheritance, as_written))
        if script := self.change.script:
            new = replace(new, script=Script(**script))
        revised, here = self._examiner.examine(
            new, job.patched({**differences, "revision": new_nonce()})
        )
        terms = self._record.job.sweep
        if (job.is_packed or (terms and terms.packed)) and (
            why := pack_obstacle(self._host, revised)
        ):
            raise BadInputError(f"{why}; submit a new sweep for that")
        self._add_new_flaws(like or job, revised, here)
        phrases = [_summary(old, new, self._adapter.namespace.name)]
        if script and script != private[paths.script.name]:
            files[paths.script.name] = script
            phrases.append("the script")
        return Revision(revised, {**private, **files}, ", ".join(filter(None, phrases)))

    def approve(self) -> list[str]:
        """Raise unless every revised job can run as changed. Return the warnings."""
        if self._rule_count is None:
            return []
        change = self.change
        raise_objections(
            self._examiner.obstacles,
            self._gradings,
            self._rule_count,
            change.unenforced,
            change.unverified,
        )
        return list(self._examiner.warnings)

    @cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self._host, self._host.scheduler(self._record))

    def _read(
        self, job: ResolvedJob, private: Private, change: Change, params: Mapping[str, str]
    ) -> tuple[Job, ResolvedJob]:
        """Rebuild a stored job's file with the change applied, and return it read and resolved.

        The present settings play no part: a job keeps those that it was submitted with.
        """
        adapter, namespace = self._adapter, self._adapter.namespace
        kept = {
            key: json.loads(text) for key, text in private[self._record.paths.written.name].items()
        }
        options = adapter.as_settings(kept.pop("options", job.options))
        own = {key: options[key] for key in options if key in keys_at(namespace.options)}
        site = namespace.settings.model_validate({k: options[k] for k in options.keys() - own})
        settings = Settings(sections={namespace.name: site})
        file = self._as_file(job, private, {"namespace": namespace.name, **own})
        file |= {"command": ["true"]} if job.roles else kept
        stored, subject = node_of(file), f"of {job.id}"
        overrides = [fill_changes(stored, subject, change.overrides, params)]
        overrides += [flag("--secret", (*SECRETS, k), v) for k, v in change.secrets.items()]
        read = read_job(stored, subject, [namespace], settings, overrides)
        return read, resolve(read, settings, None, adapter, self._examiner.survey, {})

    def _as_file(
        self, job: ResolvedJob, private: Private, options: Mapping[str, JsonValue]
    ) -> dict[str, object]:
        """Rebuild as much of a stored job's file as can be changed."""
        paths = self._record.paths
        resilience = job.resilience.model_dump(mode="json", exclude_defaults=True)
        if job.resilience.notify:
            urls = list(private[paths.notify_urls.name].values())
            resilience["notify"] = resilience.get("notify", {}) | {"urls": urls}
        secrets = dict.fromkeys(job.secret_names, "")
        launch = {"setup": job.launch.setup, "launcher": job.launch.launcher, "secrets": secrets}
        return {
            "command": job.command,
            "procsPerNode": job.tasks_per_node if job.tasks_per_node > 1 else 0,
            "nodes": job.nodes,
            "gpusPerNode": job.gpus_per_node,
            "timeLimit": job.time_limit,
            "checkpoint": job.checkpoint,
            "env": {name: private[paths.environment.name][name] for name in job.env_names},
            "recovery": {"rules": [each.model_dump(mode="json") for each in job.rules]},
            "extensions": [
                options,
                {"namespace": "launch", **launch},
                {"namespace": "resilience", **resilience},
            ],
        }

    def _refuse_unchangeable(
        self, job: ResolvedJob, old: Job, new: Job, keys: Collection[str]
    ) -> None:
        if job.roles and _PART_KEYS.intersection(keys):
            raise BadInputError(
                "the commands and resources of roles cannot be changed; submit a new job"
            )
        before, after = (each.options[self._adapter.namespace.name] for each in (old, new))
        if before != after and self._connection_for(before) != self._connection_for(after):
            raise BadInputError("a job cannot move to another cluster; submit a new job")

    def _connection_for(self, options: Model) -> Connection:
        environ = {**os.environ, **self._record.read_private(self._record.paths.connection)}
        return self._adapter.locate(environ, options, DEFAULT_TRANSPORT)

    def _add_new_flaws(self, old: ResolvedJob, new: ResolvedJob, here: Capabilities) -> None:
        accepted = {
            (each.position, flaw) for each in grade(old.policy, here) for flaw in each.flaws
        }
        self._rule_count = max(self._rule_count or 0, len(new.rules))
        for each in grade(new.policy, here):
            flaws = tuple(flaw for flaw in each.flaws if (each.position, flaw) not in accepted)
            self._gradings[replace(each, flaws=flaws)] = None
        if old.allocation != new.allocation and not (here.submit_from_compute or here.watcher):
            needed = "new resources need a new job, which only a reconcile can submit here"
            self._examiner.warnings[f"{needed}; {WATCHER_REMEDY}"] = None


def _summary(old: Job, new: Job, adapter: str) -> str:
    """List the differences in words, without the value of a variable, a secret or `notify`."""
    phrases = []
    pairs = ((old.file, new.file), (old.options[adapter], new.options[adapter]))
    for before, after in (*pairs, (old.launch, new.launch), (old.resilience, new.resilience)):
        was, now = before.model_dump(mode="json"), after.model_dump(mode="json")
        for key, value in ((key, now[key]) for key in now if now[key] != was[key]):
            if key in ("env", "secrets"):
                phrases += [
                    f"{key} {name}"
                    for name in was[key] | value
                    if value.get(name) != was[key].get(name)
                ]
            else:
                phrases.append(key if isinstance(value, dict | list) else f"{key} {value}")
    return ", ".join(phrases)
