"""Whatever reaches a shim's socket, it goes on beating, and obeys only a sound answer."""

import json
import select
from contextlib import suppress
from unittest.mock import Mock

import pytest

from dunscaith.node.heartbeat import Heartbeat
from dunscaith.node.hooks import Listener
from dunscaith.node.protocol import Order, seal
from dunscaith.node.task import Task
from tests import noise
from tests.node.standing_in import (
    LOOPBACK,
    WAIT_TIMEOUT,
    StillMachine,
    first_place,
    loopback_socket,
    shim_config,
)

pytestmark = pytest.mark.timeout(120)

SECRET = "0123456789abcdef" * 2
ANSWER = {"order": 1, "sent": 100.0, "now": 1.9e9, "masters": [["n1", 5000]], "doubt": False}
PREFIX = seal(SECRET, {})[:-1]


class AllSentError(Exception):
    pass


class Feeder(StillMachine):
    """Each time that the shim waits, the supervisor's socket sends it one more datagram."""

    def __init__(self, supervisor, datagrams):
        self.supervisor, self.datagrams, self.address = supervisor, list(datagrams), None

    def background(self, work):
        return Mock()

    def wait(self, listener, seconds):
        self.address = self.address or self.supervisor.recvfrom(65536)[1]
        if not self.datagrams:
            raise AllSentError
        self.supervisor.sendto(self.datagrams.pop(0), self.address)
        assert select.select([listener], [], [], WAIT_TIMEOUT)[0]
        return False


@pytest.fixture
def after(tmp_path):
    """The heartbeat of a new shim that has been sent these datagrams, and has replied to none."""
    config = shim_config(tmp_path, secret=SECRET, leased=True)
    program = Mock(port=0, server_port=0, hooks=Listener({}), meter=Mock(reading=None))

    def after(datagrams):
        with loopback_socket() as supervisor:
            config["supervisor"]["port"] = supervisor.getsockname()[1]
            task = Task(config, first_place(config), program, Feeder(supervisor, datagrams))
            heartbeat = Heartbeat(task, LOOPBACK)
            with heartbeat.socket, suppress(AllSentError):
                heartbeat.run()
            assert not select.select([supervisor], [], [], 0)[0]
        return heartbeat

    return after


def is_unmoved(heartbeat):
    task = heartbeat.task
    now = (heartbeat.heard, task.order, task.masters, task.clock_offset, task.program.mock_calls)
    return now == (False, Order.WAIT, [], 0, [])


def test_a_sound_answer_is_obeyed(after):
    task = after([seal(SECRET, ANSWER)]).task
    assert (task.order, task.masters) == (Order.RUN, [("n1", 5000)])


def test_without_the_token_nothing_changes(after):
    strangers = [seal(each, ANSWER) for each in ("", SECRET[:-1], SECRET + "0", "f" * 32)]
    assert is_unmoved(after([*noise.random_bytes(300), *strangers, json.dumps(ANSWER).encode()]))


def test_the_token_and_then_no_json_changes_nothing(after):
    tails = [joint + each for each in noise.random_bytes(200) for joint in (b"", b', "order": ')]
    cut = noise.truncations({"secret": SECRET} | ANSWER)
    assert is_unmoved(after([*(PREFIX + each for each in tails), *cut]))


def test_an_answer_with_any_json_is_obeyed_whole_or_not_at_all(after):
    strange = [(ascii(each)[:200], each) for each in noise.random_json(300, ANSWER)]
    for label, answer in (*noise.mutations(ANSWER), *strange):
        heartbeat = after([seal(SECRET, answer)[:60_000]])
        task = heartbeat.task
        if not is_unmoved(heartbeat):
            assert (heartbeat.heard, task.order) == (True, answer["order"]), label
            assert task.masters or task.order is not Order.RUN, label
            task.stop()
            assert "1970" <= task.signalled_at < "3001", label
        assert heartbeat.answered_at == 100, f"the lease has grown when {label}"
        assert task.report is None, label


def test_a_sound_answer_is_still_obeyed_after_all_of_those(after):
    datagrams = [seal(SECRET, each) for _, each in noise.mutations(ANSWER)]
    last = seal(SECRET, ANSWER | {"order": Order.LEAVE})
    assert after([*datagrams, last]).task.order is Order.LEAVE
