"""An event raises its job's format only if all who have to go on with the job know that format."""

import json
from typing import Annotated

import pytest

from dunscaith.engine.host import Host
from dunscaith.engine.record_format import append
from dunscaith.errors import DunscaithError, NewerFormatError
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.policy.fact import Since
from dunscaith.records import events as e
from dunscaith.records.root import Root
from dunscaith.records.summary import read_summary
from tests.records.making import contents, opened


class LaterNotice(e.Noticed):
    colour: Annotated[str, Since(2)] = ""


PLAIN = LaterNotice(cause="no-capacity", detail="no room")
LATER = PLAIN.model_copy(update={"colour": "red"})


def queue(record):
    token = f"{record.id}-{record.state.version + 1}"
    record.commit(e.Intended(token=token))
    record.commit(e.Submitted(token=token, handle=e.Handle(id=str(record.state.version))))


def claim(known):
    def step(record):
        attempt, place = record.state.attempt, {"supervisor_node": "n1", "nodes": ["n1"]}
        run = {"token": attempt.token, "handle": attempt.handle, "restarts": 0}
        record.commit(e.Claimed(attempt=attempt.number, format=known, **run, **place))

    return step


def end(action):
    decision = Decision(state="pending" if action else "failed", action=action)
    ending = Ending(cause="non-zero-exit", detail="it failed")
    return lambda record: record.commit(e.Ended(attempt=1, ending=ending, decision=decision))


def prepared(root, steps, python_knows=2):
    """A job, and the host of a release that knows format 2."""
    job_id, host = opened(root).id, Host(Root(root, "test").open_to_act())
    host.root.known_format, host.known_format = 2, lambda python: python_knows
    record = host.root.record(job_id)
    record.refresh()
    for step in steps:
        step(record)
    return host, record


FREE = {
    "it is new": [],
    "it is queued": [queue],
    "a newer supervisor runs it": [queue, claim(2)],
    "it has finished": [queue, claim(1), end(None)],
    "the older supervisor has queued its successor": [queue, claim(1), end("resubmit"), queue],
}
HELD = {
    "an older supervisor runs it": [queue, claim(1)],
    "that one is to restart it": [queue, claim(1), end("restart")],
    "that one is to queue its successor": [queue, claim(1), end("resubmit")],
}


@pytest.mark.parametrize("steps", FREE.values(), ids=FREE)
def test_the_format_is_raised_once_and_older_releases_then_keep_off(root, steps):
    host, record = prepared(root, steps)
    assert append(host, record, LATER)
    assert append(host, record, LATER)
    assert [each.kind for each in record.events[-3:]] == ["format-raised", "noticed", "noticed"]
    assert (record.format, json.loads(record.paths.summary.read_text())["format"]) == (2, 2)
    assert read_summary(str(record.paths.directory)).version == record.state.version
    older = Root(root, "test")
    older.known_format = 1
    with pytest.raises(NewerFormatError, match="has format 2"):
        older.record(record.id).refresh()


@pytest.mark.parametrize(
    ("steps", "python_knows", "said"),
    [*((each, 2, "its supervisor knows format 1") for each in HELD.values()), ([], 1, "upgrade")],
    ids=[*HELD, "its Python is older"],
)
def test_it_is_not_raised_while_an_older_release_is_needed(root, steps, python_knows, said):
    host, record = prepared(root, steps, python_knows)
    before = contents(record.paths.directory)
    with pytest.raises(DunscaithError, match=said):
        append(host, record, LATER)
    assert contents(record.paths.directory) == before
    assert append(host, record, PLAIN)
    assert Root(root, "test").record(record.id).refresh().format == 1


@pytest.mark.parametrize("case", FREE)
def test_a_python_that_only_the_nodes_have_is_judged_by_its_last_claim(root, case):
    host, record = prepared(root, FREE[case], python_knows=None)
    if case == "the older supervisor has queued its successor":
        with pytest.raises(DunscaithError, match="its supervisor knows format 1"):
            append(host, record, LATER)
    else:
        assert append(host, record, LATER)


def test_a_claim_that_comes_first_keeps_the_format_down(root):
    host, record = prepared(root, [queue])
    other = Root(root, "test").record(record.id)
    other.refresh()
    claim(1)(other)
    assert not append(host, record, LATER)
    assert (record.format, record.events[-1].kind) == (1, "claimed")


def test_the_record_takes_no_event_above_its_format(root):
    _, record = prepared(root, [])
    with pytest.raises(ValueError, match="must be raised to format 2"):
        record.append(LATER)


def test_a_newer_supervisors_claim_leaves_the_job_at_format_1(root):
    _, record = prepared(root, [queue, claim(2)])
    state = Root(root, "test").record(record.id).refresh()
    assert (state.format, state.attempt.claim.format) == (1, 2)
