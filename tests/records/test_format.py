"""Each job is stored in the lowest format that expresses it, and a later one is left alone."""

import json
from pathlib import Path
from typing import Annotated, get_args

import pytest
from pydantic import BaseModel

from dunscaith.adapter import Phase
from dunscaith.errors import NewerFormatError
from dunscaith.policy import rules
from dunscaith.policy.evidence import Ending, Failure
from dunscaith.policy.fact import Since, Stored
from dunscaith.records import events as e
from dunscaith.records import format, job
from dunscaith.records.summary import encode_summary, summarise
from dunscaith.spec import extensions, server
from dunscaith.spec.rules import Rule
from dunscaith_slurm.options import SlurmSettings
from dunscaith_slurm.stored import StoredOptions, read_options
from tests.records.making import RUNNING, ago, contents, lived, resolved

FIRST_RELEASE = Path(__file__).with_name("format-1") / "jobs"
NEWER = "needs a newer dunscaith"
NEXT = format.FORMAT + 1


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for each in get_args(annotation):
        yield from models_in(each)


def keys_of(model, prefix="", up_to=0):
    """Yield the path of each key of a model, except those with a `Since` above `up_to`."""
    for field in model.model_fields.values():
        if not any(isinstance(each, Since) and each.format > up_to for each in field.metadata):
            yield prefix + field.alias
            for inner in models_in(field.annotation):
                yield from keys_of(inner, f"{prefix}{field.alias}.", up_to)


def keys_of_format(number):
    """Return the paths of all keys that a job of this format may have, in job.json or an event."""
    events = {each.model_fields["kind"].default: each for each in get_args(e.Event)}
    models = {"job": job.ResolvedJob} | events
    known = {name: model for name, model in models.items() if number >= model.FORMAT}
    return {key for name, model in known.items() for key in keys_of(model, f"{name}.", number)}


def keys_in(value, prefix=""):
    for each in value if isinstance(value, list) else ():
        yield from keys_in(each, prefix)
    for key, each in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from keys_in(each, f"{prefix}{key}.")


def first_release(pattern):
    return [json.loads(path.read_text()) for path in sorted(FIRST_RELEASE.glob(pattern))]


def test_a_job_of_format_1_has_no_key_that_the_first_release_lacks():
    # It wrote these in one part or another, and a role has the same keys as a job's own part.
    known = {key.removeprefix("roles.") for key in keys_in(first_release("*/job.json"))}
    assert {key.removeprefix("roles.") for key in keys_of(job.ResolvedJob)} - known == set()


def test_an_event_of_format_1_has_no_key_that_the_first_release_lacks():
    written = first_release("*/events/*.json")
    for model in get_args(e.Event):
        kind = model.model_fields["kind"].default
        known = set(keys_in([each for each in written if each["kind"] == kind]))
        if model.FORMAT == 1 and model is not e.FormatRaised:
            assert set(keys_of(model)) - known == set(), kind


def test_format_2_has_exactly_the_keys_that_release_0_2_knows():
    # The file holds what `keys_of_format(2)` returned under commit a8645bf.
    assert keys_of_format(2) == set(Path(__file__).with_name("format-2.keys").read_text().split())


def test_the_first_releases_events_are_written_again_as_they_were():
    for stored in first_release("*/events/*.json"):
        event = format.decode_event(json.dumps(stored).encode(), known=1)
        assert (format.format_of(event), json.loads(format.encode(event))) == (1, stored)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (Rule, rules.Rule),
        (extensions.Resilience, rules.Resilience),
        (extensions.GrowMemory, rules.GrowMemory),
        (extensions.Notify, rules.Notify),
        (server.Server, job.Server),
        (SlurmSettings, StoredOptions),
    ],
    ids=lambda model: model.__name__,
)
def test_every_key_of_an_input_model_has_a_stored_twin_with_the_same_default(given, stored):
    def keys(model):
        return {name: (field.alias, field.default) for name, field in model.model_fields.items()}

    # The cluster is kept with the connection, and minTime among sbatchArgs.
    twins = keys(stored) | {"cluster": ("cluster", None), "min_time": ("minTime", None)}
    assert keys(given) == {name: twins.get(name) for name in given.model_fields}
    assert (issubclass(stored, Stored), issubclass(given, Stored)) == (True, False)


class LaterRule(rules.Rule):
    jitter: Annotated[int, Since(2)] = 0


class LaterJob(job.ResolvedJob):
    colour: Annotated[str | None, Since(2)] = None
    rules: tuple[LaterRule, ...] = ()


RULE = {"on": ["preempted"], "action": "escalate"}


def test_a_later_key_at_its_default_is_left_out():
    plain = resolved(rules=[RULE])
    later = LaterJob.model_validate(plain.model_dump())
    assert (format.format_of(later), format.encode_job(later)) == (1, format.encode_job(plain))


@pytest.mark.parametrize(
    "changes", [{"colour": "red"}, {"rules": [RULE, RULE | {"jitter": 1}]}], ids=["top", "nested"]
)
def test_a_later_key_that_is_used_puts_the_job_in_an_envelope(changes, monkeypatch):
    later = LaterJob.model_validate(resolved().model_dump() | changes)
    data = format.encode_job(later)
    assert json.loads(data).keys() == {"format", "job"}
    assert data.count(b'"colour"') + data.count(b'"jitter"') == 1
    with pytest.raises(NewerFormatError, match="has format 2") as caught:
        format.decode_job(data, known=1)
    assert caught.value.job_name == "fit"
    monkeypatch.setattr(format, "ResolvedJob", LaterJob)
    assert format.decode_job(data, known=2) == (later, 2)


def test_a_slurm_option_that_is_not_known_is_a_later_releases():
    with pytest.raises(NewerFormatError, match=NEWER):
        read_options({"novel": 1})


def rewrite_job(record, change):
    record.paths.job.write_text(json.dumps(change(json.loads(record.paths.job.read_text()))))


def add_event(record, **keys):
    stamp = json.loads(format.encode(e.Found(at=ago(8))))
    record.paths.event(record.state.version + 1).write_text(json.dumps(stamp | keys))


WAYS = {
    "an envelope": lambda r: rewrite_job(r, lambda old: {"format": NEXT, "job": old}),
    "a key of the job": lambda r: rewrite_job(r, lambda old: old | {"novel": 1}),
    "a key of resilience": lambda r: rewrite_job(r, lambda old: old | {"resilience": {"novel": 1}}),
    "a raised format": lambda r: add_event(r, kind="format-raised", format=NEXT),
    "a kind of event": lambda r: add_event(r, kind="novel"),
    "a key of an event": lambda r: add_event(r, novel=1),
}


@pytest.mark.timeout(120)
@pytest.mark.usefixtures("no_fsync")
@pytest.mark.parametrize("finished", [False, True], ids=["unfinished", "finished"])
@pytest.mark.parametrize("way", WAYS)
def test_a_later_releases_job_is_named_and_left_alone(root, run, scheduler, way, finished):
    failure = (0, 5, "non-zero-exit", "failed")
    namesake = lived(root, RUNNING, start=ago(10))
    newer = lived(root, failure if finished else RUNNING, start=ago(9), key="once")
    done = lived(root, failure, start=ago(8), name="done")
    scheduler.show(namesake, Phase.RUNNING)
    scheduler.show(newer, Phase.RUNNING)
    WAYS[way](newer)
    newer.paths.summary.write_bytes(encode_summary(summarise(newer.job, newer.state), NEXT))
    before = contents(newer.paths.directory), sorted(root.glob(f"*/{newer.id}*"))

    words = (newer.id, newer.id[:12], "fit")
    commands = [(verb, word) for verb in ("status", "cancel", "wait") for word in words]
    commands += [(verb, "fit") for verb in ("hold", "release", "resubmit", "logs")]
    commands += [] if finished else [("reconcile",)]
    for argv in (*commands, ("submit", "-", "--key", "once")):
        answer = run(*argv, input="command: [fit]\nnodes: 1\n")
        assert (answer.returncode, NEWER in answer.stderr) == (1, True), (argv, answer.stderr)
    checks = [c for c in json.loads(run("doctor", "--json").stdout) if c["name"] == "records"]
    assert [(NEWER in c["detail"], c["remedy"]) for c in checks] == [
        (True, "upgrade this dunscaith")
    ]

    states = {row["id"]: row["state"] for row in json.loads(run("list", "--json").stdout)}
    assert states == {namesake.id: "running", newer.id: "newer", done.id: "failed"}
    assert [row["id"] for row in json.loads(run("list", "--json", "--state", "newer").stdout)] == [
        newer.id
    ]
    assert NEWER in run("list").stderr
    assert len(json.loads(run("report", "--json").stdout)["jobs"]) == 2
    pruned = run("prune", "--older-than", "1d", "--with-keys")
    assert (pruned.returncode, pruned.stdout.split()) == (0, [done.id])
    assert ("need a newer dunscaith" in pruned.stderr) == finished
    scheduler.show(namesake, Phase.ENDED, note="attempt=1&succeeded=True")
    run("reconcile")
    assert namesake.refresh().state == "succeeded"

    assert (contents(newer.paths.directory), sorted(root.glob(f"*/{newer.id}*"))) == before
    assert scheduler.orders == []


def test_no_part_of_a_job_or_an_event_passes_over_a_key_that_it_does_not_know():
    models = [job.ResolvedJob, *get_args(e.Event)]
    for model in models:
        fields = model.model_fields.values()
        models += [m for field in fields for m in models_in(field.annotation) if m not in models]
    assert {Ending, Failure} <= set(models)
    assert [model for model in models if model.model_config.get("extra") != "forbid"] == []
