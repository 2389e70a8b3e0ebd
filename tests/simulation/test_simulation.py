"""The guarantees hold through seeded histories."""

import pytest

from dunscaith.records import events
from dunscaith.spec.words import Action, Cause
from tests.simulation.aim import LASTING, TAKES_OVER, Aim, rules
from tests.simulation.history import live

BATCHES = 2
# Enough for the rarest event to happen, whatever the seeds draw.
MOST_HISTORIES = 5000
COMMANDS_AFTER_THE_END = dict.fromkeys(range(100, 300, 10), "owners_word")
# Each of these makes some events common that chance alone brings about once in hundreds of seeds.
AIMS = (
    Aim(fates="crash", terms={"rules": []}, shape="sweep", timeline=COMMANDS_AFTER_THE_END),
    Aim(fates="success", packed=True, timeline=COMMANDS_AFTER_THE_END),
    Aim("block", history={"fault_rate": 0.1, "whiles": [30]}),
    Aim("kill_supervisor", "crash", {"rules": rules(non_zero_exit="restart")}),
    Aim("hold block", terms={"rules": rules(non_zero_exit="resubmit")}),
    Aim(fates="success", terms=TAKES_OVER, history=LASTING, timeline={5: "lose_supervisors_node"}),
)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_guarantees_hold(batch, pytestconfig):
    count = pytestconfig.getoption("histories")
    met = set().union(*(live(seed).guarantees.met for seed in range(batch, count, BATCHES)))
    assert "success" in met


def test_every_event_cause_and_action_happens_in_some_history():
    kinds = {kind.model_fields["kind"].default for kind in events.Event.__args__}
    unmet = {*kinds, *Cause, *Action, "takeover"} - {"pruned", "idled"}
    for seed in range(MOST_HISTORIES):
        is_aimed = seed % 2 == 0
        history = live(seed, AIMS[seed // 2 % len(AIMS)].tune) if is_aimed else live(seed)
        if not (unmet := unmet - history.guarantees.met):
            break
    assert not unmet
