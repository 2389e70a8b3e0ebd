"""Datagrams that are not the job's own, and the job's own that never arrive."""

import time
from datetime import timedelta

import pytest

from tests.cluster.handle import NODES, PYTHON
from tests.cluster.outages import udp_dropped
from tests.cluster.researcher import story, trainer

NODE_TIMEOUT = 6
# Longer than the others wait before they believe a shim that has given its supervisor up.
BETWEEN_EXITS = 8

# Sends to each UDP port that hpc has open on this node, and prints the port.
STRANGER = """
import json, pwd, socket
from pathlib import Path
rows = [row.split() for table in Path("/proc/net").glob("udp*") for row in table.open()]
uid = str(pwd.getpwnam("hpc").pw_uid)
kill = {"secret": "0" * 32, "order": 4, "sent": 1e9, "now": 0, "masters": [], "doubt": False}
for port in {int(row[1].split(":")[1], 16) for row in rows if row[7] == uid}:
    for data in (b"[" * 2000, b"", b"null", b"\\xff" * 60000, json.dumps(kill).encode()):
        socket.socket(type=socket.SOCK_DGRAM).sendto(data, ("127.0.0.1", port))
    print(port)
"""
# Each rank runs until it is told which code to exit with.
OBEDIENT = """
touch journal/1.$RANK.started
while :; do
  for code in 0 3; do [ ! -e journal/exit.$RANK.$code ] || exit $code; done
  sleep 0.2
done
"""


def test_datagrams_without_the_token_do_nothing(me, cluster):
    job = me.submit(trainer("train"))
    node = job.await_training()[0]["node"]
    ports = cluster.run(PYTHON, "-c", STRANGER, user="ops", host=node).stdout.split()
    assert len(ports) == 2, "the supervisor has one port, and the shim another"
    me.tell("finish")
    job.reconcile_until(lambda state: state.finished)
    assert story(job.status()) == ["succeeded", "none"]


def submit_two_ranks(me):
    """Returns the job and the node of rank 1, which is not the supervisor's."""
    job = me.submit(["sh", "-c", OBEDIENT], nodes=2, resilience={"nodeTimeout": f"{NODE_TIMEOUT}s"})
    job.await_training()
    claim = job.state.attempt.claim
    assert claim.nodes[0] == claim.supervisor_node
    return job, claim.nodes[1]


@pytest.mark.native
@pytest.mark.parametrize("ranks", [(1, 0), (0, 1)], ids=["silent-first", "silent-last"])
def test_a_silent_node_costs_nothing_without_a_rule_for_lost_nodes(me, cluster, ranks):
    job, node = submit_two_ranks(me)
    with udp_dropped(cluster, node):
        for pause, rank in zip((NODE_TIMEOUT + 1, BETWEEN_EXITS), ranks, strict=True):
            time.sleep(pause)
            me.tell(f"exit.{rank}.0")
        status = job.await_end()
    assert story(status) == ["succeeded", "none"], status["attempts"][0]["detail"]


@pytest.mark.native
def test_a_crash_on_a_silent_node_is_a_crash(me, cluster):
    job, node = submit_two_ranks(me)
    with udp_dropped(cluster, node):
        time.sleep(NODE_TIMEOUT + 1)
        me.tell("exit.1.3")
        status = job.await_end()
    assert story(status) == ["failed", "non-zero-exit"]
    [attempt] = status["attempts"]
    assert (attempt["exitCode"], attempt["failure"]["rank"]) == (3, 1)


@pytest.mark.native
def test_a_site_that_blocks_udp_is_told_to_allow_it(me, cluster):
    with udp_dropped(cluster, *NODES):
        job = me.submit(trainer("done"), nodes=2)
        status = job.await_end(180)
    assert story(status) == ["failed", "launch-failed"]
    assert "UDP" in status["attempts"][0]["detail"]
    assert "allow" in status["attempts"][0]["detail"]
    attempt = job.state.attempts[0]
    assert attempt.ended_at - attempt.claim.at < timedelta(seconds=100)
    assert job.marks(1, "started") == []
