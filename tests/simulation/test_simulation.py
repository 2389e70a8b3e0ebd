"""The guarantees hold through seeded histories, and the simulation can tell when they do not."""

import pytest

from dunscaith.records import events, record
from dunscaith.runtime import attempts, claim
from dunscaith.spec.words import Action, Cause
from tests.simulation.guarantees import Broken
from tests.simulation.history import live

HISTORIES = 2000
BATCH = 1000


@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_the_guarantees_hold_and_everything_happens(first):
    met = set().union(*map(live, range(first, first + BATCH)))
    kinds = {kind.model_fields["kind"].default for kind in events.Event.__args__}
    assert met >= {*kinds, *Cause, *Action, "success"} - {"pruned"}


def some_history_breaks(guarantee=""):
    """One that breaks another guarantee first is passed over."""
    for seed in range(HISTORIES):
        try:
            live(seed)
        except Broken as broken:
            if guarantee in str(broken).partition("\n")[0]:
                return True
    return False


def test_it_turns_red_without_the_gate(monkeypatch):
    def walk_in(context, allocation, token):
        return claim._claim(context, allocation, context.view.run(allocation.handle, token))

    def try_claim(context, allocation, token):
        run = context.view.run(allocation.handle, token)
        return (walk_in if run and run.nodes else claim.try_claim)(context, allocation, token)

    monkeypatch.setattr(attempts, "try_claim", try_claim)
    assert some_history_breaks("an attempt is claimed after")


def test_it_turns_red_without_the_wait_for_earlier_tasks(monkeypatch):
    monkeypatch.setattr(claim, "_may_be_alive", lambda context, attempt: None)
    assert some_history_breaks("two attempts run at once")


def test_it_turns_red_without_the_nonce(monkeypatch):
    monkeypatch.setattr(record, "new_nonce", lambda: "")
    assert some_history_breaks("one intent is submitted twice")


def test_it_turns_red_when_a_failed_link_is_believed(monkeypatch):
    def publish(disk, path, data):
        try:
            disk.link(disk.draft(path, data), path)
        except FileExistsError:
            return False
        return True

    monkeypatch.setattr(record, "publish", publish)
    assert some_history_breaks()
