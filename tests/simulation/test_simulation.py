"""The guarantees hold through seeded histories."""

import pytest

from dunscaith.records import events
from dunscaith.spec.words import Action, Cause
from tests.simulation.history import live

BATCHES = 2
# With fewer, some rare event may never happen.
ENOUGH = 500


@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_guarantees_hold_and_everything_happens(batch, pytestconfig):
    count = pytestconfig.getoption("histories")
    met = set().union(*map(live, range(batch, count, BATCHES)))
    assert met >= {*Action, "success"} - {"hold"}
    if count // BATCHES >= ENOUGH:
        kinds = {kind.model_fields["kind"].default for kind in events.Event.__args__}
        assert met >= {*kinds, *Cause, *Action} - {"pruned"}
