"""Makes the members that `resubmit --sweep` adds, and checks them as a submit would.

The sweep's template is read for its first member and for a new one, and only what differs is laid
over that first member as it was stored. So all else, such as the environment and the settings, is
as it was at submit. Nothing is written.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from typing import Any, NamedTuple

from dunscaith.adapter import namespaces
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError, RecordError
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import revised
from dunscaith.records.sweep import Blueprint, Private, Sweep
from dunscaith.spec.job import Job
from dunscaith.spec.load import job_reader
from dunscaith.spec.members import check_alike, read_members
from dunscaith.spec.points import Point, join, lacking_points
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import GRID, Override, node_of
from dunscaith.spec.settings import load_settings
from dunscaith.spec.sweep import Params, SweepOptions
from dunscaith.spec.sweep_size import SizeLimit
from dunscaith.spec.template import Template
from dunscaith.submitting import checks
from dunscaith.submitting.after_each import following
from dunscaith.submitting.plan import by_name, changeable_files, connect_all, role_files
from dunscaith.submitting.resolve import resolve, written_keys
from dunscaith.submitting.retry import with_retries
from dunscaith.submitting.revise import Change, Reviser

_ABSENT = object()


class NewMembers(NamedTuple):
    blueprints: list[Blueprint]
    # The template of the revision that is to have them.
    template: Template | None
    warnings: list[str]


def read_template(sweep: Sweep) -> Template | None:
    record = sweep.record
    path = revised(record.paths.sweep_template, record.next_job.revision)
    if path.name not in record.listing(path.parent):
        return None
    try:
        return Template.decode(record.disk.read(path) or b"")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RecordError(f"{path} is damaged") from None


def plan_new_members(
    host: Host, sweep: Sweep, axes: Sequence[Override], change: Change
) -> NewMembers:
    """Make the members that the sweep lacks for these axes, with the change. Raise if refused."""
    if (template := read_template(sweep)) is None:
        raise BadInputError(
            f"sweep {sweep.id} has not kept its file, since Hydra or an older release made or "
            "changed it; submit the new points as a sweep of their own"
        )
    present = [*map(sweep.params, range(sweep.terms.size))]
    lacking, warnings = lacking_points(present, _grid(sweep, axes))
    if not lacking:
        return NewMembers([], None, [*warnings, "it has all these points, so none is added"])
    if not os.path.isdir(template.directory):
        raise BadInputError(
            f"sweep {sweep.id} was submitted in {template.directory}, which is gone"
        )
    secrets = dict.fromkeys(sweep.record.next_job.secret_names, "") | dict(change.secrets)
    overrides = [*template.changes, *change.overrides]
    script = change.script or sweep.blueprint(0).private.get(sweep.record.paths.script.name)
    whole = replace(change, overrides=overrides, secrets=secrets, script=script)
    reviser = Reviser(host, sweep.record, whole)
    old, added = [sweep.blueprint(index).job for index in range(len(present))], []
    with chdir(template.directory):
        for each in _as_submitted(host, sweep, template, _with_counterparts(sweep, lacking), old):
            new = reviser.revise(each.job, each.private, each.params, like=old[0])
            added.append(each._replace(job=new.job, private=new.private))
    warnings += reviser.approve()
    jobs = [*old, *(each.job for each in added)]
    for obstacle in checks.shared_result_file(
        host, jobs, [*present, *(each.params for each in added)]
    ):
        raise BadInputError(obstacle)
    if left_out := {*template.partial_changes} - {".".join(each.path) for each in overrides}:
        keys = ", ".join(sorted(left_out))
        warnings.append(f"the new members lack what was changed for only some others: {keys}")
    return NewMembers(added, template.after(change.overrides, are_for_all=False), warnings)


def _grid(sweep: Sweep, axes: Sequence[Override]) -> Mapping[str, Sequence[str]]:
    """Return the values of each axis, checked as a job file's would be."""
    document = Document("sweep", sweep.id, node_of({}))
    document.lay(axes)
    document.keep_all_text((place := ("extensions", 0)) + GRID[-1:])
    options = document.check(SweepOptions, place, besides=["namespace"])
    document.finish()
    return options.grid


def _with_counterparts(sweep: Sweep, points: Sequence[Params]) -> list[Point]:
    if sweep.earlier is None:
        return [*map(Point, points)]
    return join(following(sweep.root, sweep.earlier.record), points)


def _as_submitted(
    host: Host,
    sweep: Sweep,
    template: Template,
    points: Sequence[Point],
    old: Sequence[ResolvedJob],
) -> list[Blueprint]:
    """Make the members for these points as the sweep's submit would have, before any change."""
    first, document = sweep.blueprint(0, revision=""), template.document()
    settings, adapter = load_settings(namespaces()), host.adapter(first.job.adapter)
    read, paths = job_reader(template.name, namespaces(), settings), sweep.record.paths
    size_limit = SizeLimit(document, len(points), (each.params for each in points))
    [model] = read_members(document, [Point(first.params)], read, size_limit)
    members = read_members(document, points, read, size_limit, first_index=len(old))
    connect_all(adapter, settings, [model, *members], os.environ)  # only for its check
    survey = host.scheduler(sweep.record).survey()

    def as_values(job: ResolvedJob, private: Private) -> dict[str, Any]:
        written = {key: json.loads(text) for key, text in private[paths.written.name].items()}
        keys = job.model_dump(mode="json", exclude={"id", "created", "name"})
        return {"job": keys, **private, paths.written.name: written}

    def read_now(job: Job) -> dict[str, Any]:
        job = with_retries(job, template.retries)
        files = changeable_files(job, paths, {}, written_keys(job, adapter, survey, {}))
        resolved = resolve(job, settings, None, adapter, survey, {})
        return as_values(resolved, by_name(files | role_files(job, paths)))

    stored, before = as_values(first.job, first.private), read_now(model.job)
    names, blueprints = {each.name for each in old}, []
    for index, member in enumerate(members, len(old)):
        check_alike(model.job, index, member)
        private = _merge(stored, before, after := read_now(member.job), "")
        own, name = private.pop("job"), member.job.name
        if not member.job.file.time_limit:
            own["timeLimit"] = after["job"]["timeLimit"]  # it is made from the ttl again
        is_numbered = first.job.name != model.job.name or name in names
        names.add(name := f"{name}-{index}" if is_numbered else name)
        written = private[paths.written.name]
        private[paths.written.name] = {key: json.dumps(written[key]) for key in written}
        job = first.job.patched({**own, "name": name})
        blueprints.append(Blueprint(member.params, job, private, member.counterpart))
    return blueprints


def _merge(stored: Any, before: Any, after: Any, key: str) -> Any:
    """Make in `stored` the changes that lead from `before` to `after`. Raise on a conflict."""
    if all(isinstance(each, dict) for each in (stored, before, after)):
        merged = dict(stored)
        for name in before | after:
            old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
            merged[name] = _merge(stored.get(name, _ABSENT), old, new, name)
        return {name: value for name, value in merged.items() if value is not _ABSENT}
    if before == after:
        return stored
    if stored in (before, after):
        return after
    if all(isinstance(each, list) and len(each) == len(stored) for each in (stored, before, after)):
        return [_merge(*items, key) for items in zip(stored, before, after, strict=True)]
    raise BadInputError(
        f"the settings now give the sweep's file another {key} than at its submit; restore them, "
        "or submit the new points as a sweep of their own"
    )
