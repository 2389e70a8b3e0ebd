"""What a job's events say of its submissions."""

from functools import reduce

import pytest

from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.records import events as e
from dunscaith.records.fold import fold
from dunscaith.records.state import JobState

FIRST, SECOND = "first", "second"
HANDLE = e.Handle(id="7")
FAILED = e.Ended(
    attempt=1, ending=Ending(cause="no-capacity", detail=""), decision=Decision(state="failed")
)


def folded(*events):
    return reduce(fold, (e.Opened(), *events), JobState())


def rebuffed(token, rebuff, held=False):
    return e.Intended(token=token, held=held), e.NotSubmitted(
        token=token, rebuff=rebuff, message=""
    )


def test_a_job_whose_first_submission_is_refused_was_never_queued():
    assert folded(*rebuffed(FIRST, "refused")).awaits_first_job
    assert folded(*rebuffed(FIRST, "refused"), FAILED).never_queued


def test_a_job_that_gave_its_first_slurm_job_up_has_been_queued_all_the_same():
    queued = (e.Intended(token=FIRST), e.Submitted(token=FIRST, handle=HANDLE))
    events = (*queued, e.HoldAsked(), e.Widened(reason=""), *rebuffed(SECOND, "busy", held=True))
    assert not folded(*events).awaits_first_job
    assert not folded(*events, FAILED).never_queued


@pytest.mark.parametrize(
    ("first", "second", "taken_as_held"),
    [(False, False, False), (True, True, True), (False, True, False), (True, False, True)],
)
def test_an_adopted_job_is_trusted_to_be_held_as_asked_only_if_every_try_agreed(
    first, second, taken_as_held
):
    wish = e.HoldAsked() if second else e.ReleaseAsked()
    tries = (*rebuffed(FIRST, "unclear", first), wish, *rebuffed(FIRST, "unclear", second))
    state = folded(*tries, e.Submitted(token=FIRST, handle=HANDLE, adopted=True))
    assert state.held_in_queue == taken_as_held
