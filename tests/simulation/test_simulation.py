"""The guarantees hold through seeded histories."""

import pytest

from dunscaith.records import events
from dunscaith.spec.words import Action, Cause
from tests.simulation.history import live

BATCHES = 2
# Enough for the rarest event to happen, whatever the seeds draw.
MOST_HISTORIES = 20_000


@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_guarantees_hold(batch, pytestconfig):
    count = pytestconfig.getoption("histories")
    met = set().union(*(live(seed).guarantees.met for seed in range(batch, count, BATCHES)))
    assert met >= {*Action, "success"} - {"hold"}


def test_every_event_cause_and_action_happens_in_some_history(pytestconfig):
    if pytestconfig.getoption("histories") < 1000:
        pytest.skip("the rare events need more histories")
    kinds = {kind.model_fields["kind"].default for kind in events.Event.__args__}
    unmet = {*kinds, *Cause, *Action, "takeover"} - {"pruned"}
    for seed in range(MOST_HISTORIES):
        if not (unmet := unmet - live(seed).guarantees.met):
            break
    assert not unmet
