"""The guarantees hold through seeded histories."""

import pytest

from dunscaith.adapter import Phase, Rebuff, SubmitError
from dunscaith.engine import reconcile, same_job
from dunscaith.errors import SchedulerError
from dunscaith.records import events
from dunscaith.runtime import supervisor
from dunscaith.spec.words import Action, Cause
from tests.simulation.aim import LASTING, TAKES_OVER, Aim, rules
from tests.simulation.history import live
from tests.simulation.slurm import Client

BATCHES = 2
# Enough for the rarest event to happen, whatever the seeds draw.
MOST_HISTORIES = 5000
# Each of these makes some events common that chance alone brings about once in hundreds of seeds.
AIMS = (
    Aim("owners_word", fates="crash", terms={"rules": []}, shape="sweep"),
    Aim("hold block", terms={"rules": rules(non_zero_exit="resubmit")}),
    Aim(fates="success", terms=TAKES_OVER, history=LASTING, timeline={5: "lose_supervisors_node"}),
)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_guarantees_hold(batch, pytestconfig):
    count = pytestconfig.getoption("histories")
    met = set().union(*(live(seed).guarantees.met for seed in range(batch, count, BATCHES)))
    assert "success" in met


def test_a_shim_that_cannot_submit_repeats_a_requeue_that_failed(monkeypatch):
    callers, requeue = [], same_job.requeue

    def fail_at_first(context):
        callers.append(context.record.author.role)
        if len(callers) == 1:
            raise SchedulerError("the controller does not answer")
        requeue(context)

    monkeypatch.setattr(same_job, "requeue", fail_at_first)
    terms = {"rules": rules(node_lost="requeue"), "nodes": 2, "spares": 0}
    site = LASTING | {"unattended": True, "same_job": False}
    timeline = {5: "lose_supervisors_node"}
    aim = Aim("", "success", terms, site, {"rule": "no-sbatch"}, timeline=timeline)
    repeated = 0
    for seed in range(20):
        callers.clear()
        live(seed, aim.tune)
        repeated += callers == ["shim", "shim"]
    assert repeated


def test_a_cancel_that_comes_while_slurm_is_slow_to_answer_stands(monkeypatch):
    histories, ask_bar = [], same_job.ask_bar

    def ask_slowly(context):
        if context.is_witness and context.run.phase is Phase.RUNNING:
            context.host.sleep(1.5)
            histories[-1].faults.cancel()
            context.host.sleep(1.5)
        return ask_bar(context)

    def tune(history):
        histories.append(history)
        terms, site = {"rules": rules(non_zero_exit="resubmit")}, {"unattended": True}
        Aim("", "crash", terms, site | {"same_job": False}, {"rule": "one-job"}).tune(history)

    monkeypatch.setattr(same_job, "ask_bar", ask_slowly)
    met = set().union(*(live(seed, tune).guarantees.met for seed in range(20)))
    assert Cause.CANCELLED in met


def test_a_chain_goes_on_when_a_follow_up_job_is_lost_and_no_supervisor_hands_over(monkeypatch):
    lost, submit, hand_over = [], Client.submit, supervisor._hand_over

    def lose_the_last_jobs_first(client, request):
        if request.follow_up and request.token.startswith(f"{2:026}") and not lost:
            lost.append(request)
            raise SubmitError(Rebuff.UNCLEAR, "lost")
        return submit(client, request)

    monkeypatch.setattr(Client, "submit", lose_the_last_jobs_first)
    monkeypatch.setattr(reconcile, "tries", lambda *arguments: [0])
    monkeypatch.setattr(supervisor, "_hand_over", lambda *terms: lost or hand_over(*terms))
    site = {"unattended": True, "lengths": [5], "same_job": False}
    for seed in range(10):
        lost.clear()
        live(seed, Aim("", "success", {"rules": []}, site, shape="job job job").tune)
        assert lost


def test_every_event_cause_and_action_happens_in_some_history():
    kinds = {kind.model_fields["kind"].default for kind in events.Event.__args__}
    unmet = {*kinds, *Cause, *Action, "takeover"} - {"pruned"}
    for seed in range(MOST_HISTORIES):
        history = live(seed, AIMS[seed // 3 % len(AIMS)].tune) if seed % 3 == 0 else live(seed)
        if not (unmet := unmet - history.guarantees.met):
            break
    assert not unmet
