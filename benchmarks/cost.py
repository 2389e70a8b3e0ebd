"""What the supervisor and a shim cost while the job is healthy, and with 1,024 shims."""

import json
import os
import resource
import select
import socket
import sys
import time
from multiprocessing import Pipe, Process

from dunscaith.node.protocol import Order
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from dunscaith.supervisor.machine import BatchMachine
from tests.cluster.handle import Cluster, Site, wait_for
from tests.cluster.researcher import Researcher, rule

WINDOW = 60
SHIMS = 1024
NODE_TIMEOUT = 20
# Prints a line a second, and 1 GB once `flood` exists.
TALKER = """
until [ -e flood ]; do echo step; sleep 1; done
yes "step 1000 loss 0.1234 and a good deal more besides" | head -c 1G; touch flooded
while :; do echo step; sleep 1; done
"""


def usage(cluster, node, pattern):
    """Seconds of CPU so far, and the most megabytes ever resident."""
    pid = cluster.run("pgrep", "--full", pattern, host=node).stdout.strip()
    text = cluster.run("cat", f"/proc/{pid}/stat", f"/proc/{pid}/status", host=node).stdout
    ticks = sum(map(int, text.partition(") ")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK"), int(text.partition("VmHWM:")[2].split()[0]) / 1024


def healthy():
    with Cluster(Site(default_timers=True)) as cluster:
        me = Researcher(cluster, cluster.new_home())
        resilience = {"grace": "1m", "stallAfter": "5m"}
        job = me.submit(["sh", "-c", TALKER], rule("node-lost", "resubmit"), resilience=resilience)
        wait_for(lambda: "step" in job.run("logs").stdout)
        [node] = job.state.attempt.claim.nodes
        watched = {
            "supervisor": "^[^ ]*python.*runtime supervise",
            "shim": "^[^ ]*python.*node.zip",
        }
        for phase in ("quiet", "1 GB of output"):
            before = {name: usage(cluster, node, pattern) for name, pattern in watched.items()}
            if phase != "quiet":
                (me.home / "flood").touch()
            time.sleep(WINDOW)
            for name, pattern in watched.items():
                seconds, megabytes = usage(cluster, node, pattern)
                share = (seconds - before[name][0]) / WINDOW
                print(f"{name}, {phase}: {share:.2%} of a core, {megabytes:.1f} MB")
        assert (me.home / "flooded").exists()


def simulated_shims(port, secret, results):
    """Each has a socket of its own, and beats as a shim does. Gives the slowest answer."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * SHIMS, 2 * SHIMS))
    sockets = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(SHIMS)]
    by_number, poll = {each.fileno(): each for each in sockets}, select.epoll()
    for each in sockets:
        poll.register(each, select.EPOLLIN)
    beat = {"secret": secret, "lease": NODE_TIMEOUT, "via": "", "port": 0, "serverPort": 0}
    beat |= {"output": 0}
    beat |= {"ready": True, "signalled": False, "dumped": False, "failure": None, "report": None}
    start, delays, beats = time.monotonic(), [], 0
    while time.monotonic() < start + WINDOW:
        task = beats % SHIMS
        message = beat | {"task": task, "node": f"n{task}", "sent": time.monotonic()}
        sockets[task].sendto(json.dumps(message).encode(), ("127.0.0.1", port))
        beats += 1
        while (left := start + beats * NODE_TIMEOUT / 10 / SHIMS - time.monotonic()) > 0:
            for number, _ in poll.poll(left):
                delays.append(time.monotonic() - json.loads(by_number[number].recv(4096))["sent"])
    results.send((beats, len(delays), max(delays)))


def crowd():
    heartbeat, (ours, theirs) = Heartbeat(BatchMachine(), SHIMS, NODE_TIMEOUT), Pipe()
    heartbeat.give(Order.RUN)
    shims = Process(target=simulated_shims, args=(heartbeat.port, heartbeat.secret, theirs))
    shims.start()
    start, looked_at, lost = time.process_time(), 0, set()
    while ours not in select.select([heartbeat.socket, ours], [], [], 0.5)[0]:
        heartbeat.listen()
        if time.monotonic() - looked_at > 0.5:
            looked_at, lost = time.monotonic(), lost | set(heartbeat.timed_out_shims())
    share, (beats, answers, slowest) = (time.process_time() - start) / WINDOW, ours.recv()
    shims.join()
    print(
        f"{len(heartbeat.shims)} shims: {share:.2%} of a core, {answers} of {beats} beats "
        f"answered, the slowest in {slowest * 1000:.0f} ms, {len(lost)} taken for lost"
    )


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    healthy()
    crowd()
