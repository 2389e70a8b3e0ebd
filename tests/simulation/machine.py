"""The clock, threads, signals and network on which the real supervisor and shims run."""

from collections import defaultdict, deque

from greenlet import getcurrent

from tests.simulation.world import EPOCH, Spells, current

START = EPOCH.timestamp()
# No host's monotonic clock starts at zero.
UPTIME = 1000


class Network:
    """Each allocation has its own. `dead` holds the nodes that are off or unplugged."""

    def __init__(self, world, dead):
        self.world, self.dead, self.sockets = world, dead, []
        # By node: when nothing that it sends gets through.
        self.dropped = defaultdict(lambda: Spells(world))

    def carries(self, source, target):
        cut = source in self.dead or target in self.dead
        return source == target or not (cut or self.dropped[source])


class Socket:
    def __init__(self, machine):
        self.machine, self.network, self.inbox = machine, machine.network, deque()
        self.address = (machine.node, len(self.network.sockets))
        self.network.sockets.append(self)

    def getsockname(self):
        return self.address

    def sendto(self, data, address):
        if self.network.carries(self.machine.node, address[0]):
            self.network.sockets[address[1]].deliver(data, self.address)

    def deliver(self, data, source):
        if self.inbox is not None and self.machine.process.alive and len(self.inbox) < 256:
            self.inbox.append((data, source))
            self.machine.wake()

    def recvfrom(self, size):
        if not self.inbox:
            raise BlockingIOError
        return self.inbox.popleft()

    def recv(self, size):
        return self.recvfrom(size)[0]

    def close(self):
        self.inbox = None


class Event:
    def __init__(self, world):
        self.world, self.flag, self.waiter = world, False, None

    def set(self):
        self.flag = True
        self.world.wake(self.waiter)

    def clear(self):
        self.flag = False

    def wait(self, seconds=None):
        if not self.flag:
            self.waiter = getcurrent()
            self.world.sleep(seconds)
            self.waiter = None
        return self.flag


class Background:
    def __init__(self, world, work):
        self.world, self.thread = world, world.start_thread(current(), work)

    def is_alive(self):
        return not self.thread.dead

    def join(self, seconds=None):
        if self.is_alive():
            self.thread.joiner = getcurrent()
            self.world.sleep(seconds)
            self.thread.joiner = None


class Machine:
    """Stands for both `node.machine.Machine` and `supervisor.machine.BatchMachine`."""

    def __init__(self, network, node, spawn=None, is_main=True):
        self.world, self.network, self.node, self.spawn = network.world, network, node, spawn
        self.process, self.terminated_at, self.has_notice = current(), None, False
        self.process.machine = self if is_main else self.process.machine
        self.user_signals, self._threads = [], []
        self._handlers, self._signals, self._rung, self._waiter = {}, [], False, None

    def for_thread(self):
        self._threads.append(machine := Machine(self.network, self.node, self.spawn, False))
        machine.terminated_at = self.terminated_at
        return machine

    def monotonic(self):
        return UPTIME + self.world.time

    def time(self):
        return START + self.world.time

    def sleep(self, seconds):
        self.world.sleep(seconds)

    def event(self):
        return Event(self.world)

    def background(self, work):
        return Background(self.world, work)

    def on_signal(self, number, handler):
        self._handlers[number] = handler

    def listen(self):
        return Socket(self)

    def socket_to(self, host, port):
        return Socket(self), (host, port)

    def wake_up(self):
        self._rung = True
        self.wake()
        for each in self._threads:
            each.wake_up()

    def wait(self, listener, seconds):
        if not (self._rung or listener.inbox):
            self._waiter = getcurrent()
            self.world.sleep(seconds)
            self._waiter = None
        while self._signals:
            number = self._signals.pop(0)
            self._handlers[number](number)
        rung, self._rung = self._rung, False
        return rung

    def wake(self):
        self.world.wake(self._waiter)

    def terminate(self, number):
        """Send it a signal that ends a job."""
        self.terminated_at = self.terminated_at or self.monotonic()
        for each in self._threads:
            each.terminate(number)
        self._signals += [number] * (number in self._handlers)
        self.wake_up()
