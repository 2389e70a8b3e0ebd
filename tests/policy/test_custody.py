import pytest

from dunscaith.policy.custody import (
    FORBIDDEN,
    Custodian,
    Duty,
    Site,
    SubmitLimit,
    can_rely_on_follow_up,
    custodian,
    duties,
    must_stay,
)
from tests.policy.rules import policy

RECOVER, DELIVER, START, RETRY = Duty
USUAL, WATCHED = Site(), Site(has_watcher=True)
NO_FOLLOW_UP = Site(allows_follow_up=False)
FULL = Site(limit=SubmitLimit("MaxSubmitJobs", is_count=True))
NO_SBATCH = Site(limit=SubmitLimit("sbatch cannot be run"))

DUTIES = {
    "no rules": ((), {}, Duty.NONE),
    "the supervisor sees a crash itself": (["non-zero-exit restart"], {}, Duty.NONE),
    "a lost node can take the supervisor": (["node-lost resubmit"], {}, RECOVER),
    "a preemption can come before the supervisor": (["preempted requeue"], {}, RECOVER),
    "so can a failed launch": (["launch-failed resubmit"], {}, RECOVER),
    "a notification": ((), {"has_deliveries": True}, DELIVER),
    "a job that waits for others": ((), {"is_deferred": True}, START),
    "all at once": (
        ["node-lost resubmit"],
        {"has_deliveries": True, "is_deferred": True, "needs_retry": True},
        RECOVER | DELIVER | START | RETRY,
    ),
    "a finished job": (
        ["node-lost resubmit"],
        {"has_deliveries": True, "is_deferred": True, "is_finished": True},
        Duty.NONE,
    ),
    "a finished job whose notifier failed": (
        (),
        {"has_deliveries": True, "is_finished": True, "needs_retry": True},
        RETRY,
    ),
    "a crash that is not acted on yet": (["non-zero-exit resubmit"], {"needs_retry": True}, RETRY),
    "a retry that no rule could use": ((), {"needs_retry": True}, Duty.NONE),
}
CUSTODIANS = {
    "nothing is owed": (Duty.NONE, USUAL, Custodian.UNNEEDED),
    "nothing is owed, with cron": (Duty.NONE, WATCHED, Custodian.UNNEEDED),
    "the usual case": (RECOVER, USUAL, Custodian.FOLLOW_UP),
    "a delivery is worth a follow-up job": (DELIVER, USUAL, Custodian.FOLLOW_UP),
    "so is a retry": (RETRY, USUAL, Custodian.FOLLOW_UP),
    "cron is cheaper": (RECOVER, WATCHED, Custodian.WATCHER),
    "cron needs no compute node": (START, Site(True, False, FORBIDDEN), Custodian.WATCHER),
    "the settings forbid follow-up jobs": (RECOVER, NO_FOLLOW_UP, Custodian.REQUEUE),
    "one job at a time": (RECOVER, FULL, Custodian.REQUEUE),
    "no sbatch on the nodes": (RECOVER, NO_SBATCH, Custodian.REQUEUE),
    "nor a requeue": (RECOVER, Site(False, False, None, False), Custodian.OWNER),
    "a delivery is not worth a requeue": (DELIVER | RETRY, FULL, Custodian.OWNER),
    "a requeued job can start the next": (START, FULL, Custodian.REQUEUE),
    "unless it cannot submit": (START, NO_SBATCH, Custodian.OWNER),
    "or may not": (START, Site(limit=FORBIDDEN), Custodian.OWNER),
}


@pytest.mark.parametrize("name", DUTIES)
def test_duties(name):
    rules, circumstances, expected = DUTIES[name]
    assert duties(policy(*rules), **circumstances) == expected


@pytest.mark.parametrize("name", CUSTODIANS)
def test_custodian(name):
    owed, site, expected = CUSTODIANS[name]
    assert custodian(owed, site) is expected


@pytest.mark.parametrize(
    ("site", "is_queued", "is_blocked", "expected"),
    [
        pytest.param(USUAL, True, False, True, id="it is queued"),
        pytest.param(USUAL, False, False, True, id="it can still be submitted"),
        pytest.param(USUAL, True, True, False, id="it can never start"),
        pytest.param(FULL, True, False, True, id="it has the last place"),
        pytest.param(FULL, False, False, False, id="there is no place for it"),
        pytest.param(NO_SBATCH, True, False, False, id="it could not submit the next attempt"),
    ],
)
def test_whether_a_follow_up_job_can_be_relied_on(site, is_queued, is_blocked, expected):
    assert can_rely_on_follow_up(site, is_queued=is_queued, is_blocked=is_blocked) is expected


@pytest.mark.parametrize(
    ("site", "is_refused", "is_followed", "expected"),
    [
        pytest.param(USUAL, False, False, True, id="nobody else would come"),
        pytest.param(FULL, False, False, True, id="a place may come free"),
        pytest.param(USUAL, False, True, False, id="a follow-up job comes"),
        pytest.param(WATCHED, False, False, False, id="cron comes"),
        pytest.param(USUAL, True, False, False, id="the scheduler has refused it"),
        pytest.param(NO_SBATCH, False, False, False, id="this node will never submit"),
    ],
)
def test_whether_a_supervisor_stays_for_the_next_attempt(site, is_refused, is_followed, expected):
    assert must_stay(site, is_refused=is_refused, is_followed=is_followed) is expected
