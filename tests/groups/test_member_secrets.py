"""Secrets that are given to one member of a sweep."""

import pytest

import dunscaith
from dunscaith.errors import BadInputError

SHARED = {"TOKEN": "for-all"}


@pytest.fixture
def sweep(bench):
    return bench.submit("abc", launch={"secrets": SHARED})


@pytest.mark.parametrize("own", [{"TOKEN": "for-one"}, {"EXTRA": "for-one"}], ids=["old", "new"])
def test_a_secret_that_resubmit_gives_a_member_is_its_alone_and_stays_so(bench, sweep, own):
    bench.run(sweep, "failed")
    a, b, _ = bench.members(sweep)
    dunscaith.resubmit(a, secrets=own)
    bench.end(b, "failed")
    c = bench.members(sweep)[2]
    assert [*map(bench.secrets, (a, c, sweep))] == [SHARED | own, SHARED, SHARED]

    bench.run(sweep, "succeeded", "failed")
    dunscaith.resubmit(sweep, failed=True)
    assert [*map(bench.secrets, (a, b))] == [SHARED | own, SHARED]
    bench.run(sweep, "succeeded", "succeeded")
    assert bench.holders_of("for-one") + bench.holders_of("for-all") == []


def test_update_gives_one_member_a_secret_until_the_sweep_is_given_another(bench, sweep):
    a = bench.members(sweep)[0]
    dunscaith.update(a, secrets={"TOKEN": "for-one"})
    bench.end(a, "failed")
    assert bench.secrets(bench.members(sweep)[1]) == SHARED
    dunscaith.resubmit(a)
    assert bench.secrets(a) == {"TOKEN": "for-one"}

    bench.run(sweep, "succeeded", "succeeded", "failed")
    dunscaith.resubmit(sweep, failed=True, secrets={"TOKEN": "renewed"})
    assert bench.secrets(a) == {"TOKEN": "renewed"}


def test_a_sweep_whose_secrets_are_gone_does_not_take_a_members(bench, sweep):
    bench.run(sweep, *["succeeded"] * 3)
    a, b, _ = bench.members(sweep)
    dunscaith.resubmit(a, secrets={"TOKEN": "for-one"})
    assert (bench.is_queued(a), bench.secrets(sweep)) == (True, {})
    with pytest.raises(BadInputError, match="give TOKEN again"):
        dunscaith.resubmit(b)
    bench.end(a)
    with pytest.raises(BadInputError, match="give TOKEN again"):
        dunscaith.resubmit(sweep)
    assert dunscaith.status(sweep).state == "succeeded"
