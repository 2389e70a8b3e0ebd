"""A shim's surroundings: its config, and machines that leave this process's signals alone."""

import json
import socket
from pathlib import Path

from dunscaith.node.machine import Machine
from dunscaith.node.protocol import Place

RECORDS = Path(__file__).parents[1] / "records/format-2"
LOOPBACK = "127.0.0.1"
# Seconds for a datagram on the loopback interface, however busy the machine is.
WAIT_TIMEOUT = 30


def shim_config(directory, **changes):
    """Return a stored config, changed for a task in this directory with no image or secrets."""
    [path] = RECORDS.glob("jobs/01MB6YQXPXV2KY1D24K5CEJF08/private/orders-1-0.json")
    config = json.loads(path.read_text())
    for name in ("logs", "ends", "stacks"):
        config[name] = str(directory / name)
        (directory / name).mkdir(exist_ok=True)
    config |= {"workDir": str(directory), "secrets": None, "rescue": ["/bin/true"]}
    config |= {"container": None, "limits": {}, "given": {}, "gpus": 0, "idleAfter": None}
    config["supervisor"] = {"node": "n1", "host": LOOPBACK, "port": 0}
    assert changes.keys() <= config.keys()
    return config | changes


def first_place(config):
    return Place(config, "n1", 0, 0, 0)


def loopback_socket():
    opened = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    opened.bind((LOOPBACK, 0))
    opened.settimeout(WAIT_TIMEOUT)
    return opened


class StillMachine(Machine):
    """Its clock stands still, it has no bell, and it listens on the loopback interface alone."""

    def __init__(self):
        pass

    def monotonic(self):
        return 100.0

    def sleep(self, seconds):
        pass

    def on_signal(self, number, handler):
        pass

    def wake_up(self):
        pass

    def listen(self):
        opened = loopback_socket()
        opened.setblocking(False)
        return opened
