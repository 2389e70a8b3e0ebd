"""Whatever reaches a supervisor's socket, it goes on listening, and believes only a sound beat."""

import json
import math
import select
from datetime import UTC, datetime

import pytest

from dunscaith.node.protocol import Order, seal
from dunscaith.policy.classify import classify
from dunscaith.policy.evidence import Evidence, SupervisorReport
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from tests import noise
from tests.node.standing_in import LOOPBACK, WAIT_TIMEOUT, StillMachine, loopback_socket

pytestmark = pytest.mark.timeout(120)

TIMEOUT = 20
FAILURE = {"node": "n1", "rank": 0, "exitCode": 3, "at": "2030-01-01T00:00:00Z", "log": "log"}
REPORT = {"task": 0, "node": "n1", "outcome": "failed", "failure": FAILURE, "message": ""}
BEAT = {"task": 0, "node": "n1", "sent": 5.0, "lease": 20.0, "via": LOOPBACK, "port": 5000}
BEAT |= {"serverPort": 0, "output": 0, "ready": True, "signalled": False, "dumped": False}
BEAT |= {"failure": FAILURE, "report": REPORT | {"signalledAt": "2030-01-01T00:00:01Z"}}


@pytest.fixture
def shim():
    with loopback_socket() as opened:
        yield opened


@pytest.fixture
def heartbeat():
    heartbeat = Heartbeat(StillMachine(), 1, TIMEOUT)
    with heartbeat.socket:
        yield heartbeat


def send(shim, heartbeat, datagram):
    shim.sendto(datagram[:60_000], (LOOPBACK, heartbeat.port))
    assert select.select([heartbeat.socket], [], [], WAIT_TIMEOUT)[0]
    heartbeat.listen()


def assert_unmoved_and_silent(shim, heartbeat):
    known = (heartbeat.shims, heartbeat.ready, heartbeat.failures, heartbeat.reports)
    assert not any((*known, heartbeat.signalled, heartbeat.dumped, heartbeat.has_news))
    # Datagrams keep their order here, so an answer to anything earlier would come before this one.
    send(shim, heartbeat, seal(heartbeat.secret, BEAT | {"sent": 77.0}))
    answer = json.loads(shim.recv(65536))
    assert (answer["sent"], answer["order"]) == (77, Order.WAIT)
    assert heartbeat.reports[0].failure.exit_code == 3


def test_without_the_token_nothing_is_parsed_changed_or_answered(shim, heartbeat, monkeypatch):
    secret = heartbeat.secret
    strangers = [seal(each, BEAT) for each in ("", secret[:-1], secret + "0", "f" * 32)]
    with monkeypatch.context() as patch:
        patch.delattr("dunscaith.supervisor.attempt.heartbeat.Beat")
        for datagram in (*noise.random_bytes(300), *strangers, json.dumps(BEAT).encode()):
            send(shim, heartbeat, datagram)
    assert_unmoved_and_silent(shim, heartbeat)


def test_the_token_and_then_no_beat_changes_nothing(shim, heartbeat):
    prefix = seal(heartbeat.secret, {})[:-1]
    tails = [joint + each for each in noise.random_bytes(200) for joint in (b"", b', "report": ')]
    strange = [seal(heartbeat.secret, each) for each in noise.random_json(300, BEAT)]
    cut = noise.truncations({"secret": heartbeat.secret} | BEAT)
    for datagram in (*(prefix + each for each in tails), *strange, *cut):
        send(shim, heartbeat, datagram)
    assert_unmoved_and_silent(shim, heartbeat)


@pytest.mark.parametrize(
    "changes",
    [{"task": -1}, {"task": 1}, {"report": REPORT | {"task": 1}}, {"sent": math.nan}],
    ids=["below the tasks", "above them", "another's report", "no time"],
)
def test_a_beat_that_no_shim_of_this_attempt_could_send_changes_nothing(shim, heartbeat, changes):
    send(shim, heartbeat, seal(heartbeat.secret, BEAT | changes))
    assert_unmoved_and_silent(shim, heartbeat)


def test_a_beat_with_any_field_changed_gives_no_success_and_no_longer_lease(shim):
    taken = 0
    for label, beat in noise.mutations(BEAT):
        heartbeat = Heartbeat(StillMachine(), 1, TIMEOUT)
        with heartbeat.socket:
            send(shim, heartbeat, seal(heartbeat.secret, beat))
        assert heartbeat.shims.keys() | heartbeat.reports.keys() <= {0}, label
        for known in heartbeat.shims.values():
            taken += 1
            assert math.isfinite(json.loads(shim.recv(65536))["sent"]), label
            assert known.expires_at <= 100 + TIMEOUT, label
        written = SupervisorReport(at=datetime.now(UTC), tasks=tuple(heartbeat.reports.values()))
        read = SupervisorReport.model_validate_json(written.model_dump_json())
        assert classify(Evidence(("n1",), "n1", 1, read.tasks, read)).cause is not None, label
    assert taken > 100
