"""Time and processes. One seed decides who runs when, and who dies at which step."""

import heapq
import itertools
import random
from datetime import UTC, datetime, timedelta

from greenlet import GreenletExit, getcurrent, greenlet

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


class Broken(BaseException):
    """A guarantee does not hold. It is no Exception, so that no code under test can catch it."""


def require(condition, guarantee):
    if not condition:
        raise Broken(guarantee)


class Spells:
    """The times during which something was out of order."""

    def __init__(self, world):
        self.world, self.spans, self.until = world, [], -1.0

    def begin(self, seconds):
        self.spans.append((self.world.time, self.world.time + seconds))
        self.until = max(self.until, self.world.time + seconds)

    def __bool__(self):
        return self.world.time < self.until

    def touch(self, start, end):
        return any(begun <= end and start <= ended for begun, ended in self.spans)


class Process:
    def __init__(self, world, name):
        self.name, self.threads = name, []
        self.alive, self.killed, self.cut_off, self.may_crash = True, False, False, True
        self.author = self.machine = self.node = None
        self.known_format, self.code, self.step = 1, 1, "batch"
        self.on_exit = lambda: None
        # It was killed by bad luck, and not by Slurm.
        self.crashed, self.ended_at = False, None
        # When the world held it up or killed it, and when it could not run at all.
        self.troubles, self.frozen = Spells(world), Spells(world)
        # Those of its troubles that pass.
        self.stalls = Spells(world)
        # When each thread last asked for the queue, and which runs' fates it could be told then.
        self.looks, self.in_queue, self.in_accounts = {}, set(), set()

    @property
    def looked_at(self):
        return self.looks.get(getcurrent(), 0.0)

    def look(self, time):
        self.looks[getcurrent()] = time


class Thread(greenlet):
    def __init__(self, work, process):
        super().__init__()
        self.work, self.process = work, process
        # Counts its sleeps, so that a late alarm does not end a later one.
        self.nap, self.asleep = 0, False
        self.joiner = None

    def run(self):
        try:
            self.work()
        except Exception as error:
            raise Broken(f"a {self.process.name.partition('.')[0]} crashes: {error!r}") from error


def current():
    """The process that is running. None for the world's own doings."""
    return getattr(getcurrent(), "process", None)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.time = 0.0
        self.processes, self.trace = [], []
        # Called at each step of each process.
        self.on_step = lambda process: None
        self._main, self._runnable, self._timers = getcurrent(), [], []
        self._order = itertools.count()

    def now(self):
        return EPOCH + timedelta(seconds=self.time)

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, text):
        self.trace.append(f"{self.time:8.2f} {getattr(current(), 'name', '-'):<14} {text}")

    def after(self, seconds, callback, *arguments):
        heapq.heappush(self._timers, (self.time + seconds, next(self._order), callback, arguments))

    def spawn(self, name, work):
        process = Process(self, f"{name}.{len(self.processes)}")
        self.processes.append(process)
        self.start_thread(process, work)
        return process

    def start_thread(self, process, work):
        thread = Thread(work, process)
        thread.parent = self._main
        process.threads.append(thread)
        self._runnable.append(thread)
        return thread

    def kill(self, process):
        """As SIGKILL does: nothing more of it runs, not even a `finally`."""
        if process and process.alive:
            self.note(f"kills {process.name}")
            process.alive, process.killed, process.ended_at = False, True, self.time
            process.troubles.begin(float("inf"))
            self.after(0, process.on_exit)

    def crash(self, process):
        if process and process.alive:
            process.crashed = True
            self.kill(process)

    def step(self):
        """What a process calls before anything that another could see."""
        thread = getcurrent()
        if thread is self._main:
            return
        if not thread.process.alive:
            raise GreenletExit
        self.on_step(thread.process)
        if not thread.process.alive:
            self._main.switch()
        elif self._runnable and self.chance(0.4):
            self._runnable.append(thread)
            self._main.switch()

    def sleep(self, seconds):
        """Until woken, if `seconds` is None."""
        thread = getcurrent()
        if not thread.process.alive:
            raise GreenletExit
        thread.nap, thread.asleep = thread.nap + 1, True
        if seconds is not None:
            self.after(max(seconds, 0.001), self._alarm, thread, thread.nap)
        self._main.switch()

    def wake(self, thread):
        if thread is not None:
            self._alarm(thread, thread.nap)

    def run(self, seconds):
        until, runnable, timers = self.time + seconds, self._runnable, self._timers
        while runnable or (timers and timers[0][0] <= until):
            if timers and (not runnable or timers[0][0] <= self.time):
                self.time, _, callback, arguments = heapq.heappop(timers)
                callback(*arguments)
                continue
            thread = runnable.pop(int(self.random.random() * len(runnable)))
            process = thread.process
            if process.frozen.until > self.time:
                self.after(process.frozen.until - self.time, runnable.append, thread)
            elif process.alive:
                thread.switch()
                if thread.dead:
                    self._ended(thread)
        self.time = until

    def end(self):
        for process in self.processes:
            process.alive = False
        for process in self.processes:
            for thread in process.threads:
                thread.throw()

    def _ended(self, thread):
        process = thread.process
        self.wake(thread.joiner)
        if thread is process.threads[0] and process.alive:
            process.alive, process.ended_at = False, self.time
            process.on_exit()

    def _alarm(self, thread, nap):
        if thread.asleep and thread.nap == nap:
            thread.asleep = False
            self._runnable.append(thread)
