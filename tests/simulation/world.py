"""Time and processes. One seed decides who runs when, and who dies at which step."""

import heapq
import itertools
import random
from datetime import UTC, datetime, timedelta

from greenlet import GreenletExit, getcurrent, greenlet

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


class Process(greenlet):
    def __init__(self, work, name):
        super().__init__(work)
        self.name, self.author = name, None
        self.killed = self.cut_off = False
        self.on_exit = lambda: None
        # Counts its sleeps, so that a late alarm does not end a later one.
        self.nap, self.asleep, self.wakeable = 0, False, False

    @property
    def alive(self):
        return not (self.killed or self.dead)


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
        self.trace.append(f"{self.time:8.2f} {getattr(getcurrent(), 'name', '-'):<14} {text}")

    def after(self, seconds, callback, *arguments):
        heapq.heappush(self._timers, (self.time + seconds, next(self._order), callback, arguments))

    def spawn(self, name, work):
        process = Process(work, f"{name}.{len(self.processes)}")
        process.parent = self._main
        self.processes.append(process)
        self._runnable.append(process)
        return process

    def kill(self, process):
        """As SIGKILL does: nothing more of it runs, not even a `finally`."""
        if process and process.alive:
            self.note(f"kills {process.name}")
            process.killed = True
            self.after(0, process.on_exit)

    def step(self):
        """What a process calls before anything that another could see."""
        process = getcurrent()
        if process is self._main:
            return
        if process.killed:
            raise GreenletExit
        self.on_step(process)
        if process.killed:
            self._main.switch()
        elif self._runnable and self.chance(0.4):
            self._runnable.append(process)
            self._main.switch()

    def sleep(self, seconds, wakeable=False):
        process = getcurrent()
        process.nap, process.asleep, process.wakeable = process.nap + 1, True, wakeable
        self.after(max(seconds, 0.001), self._alarm, process, process.nap)
        self._main.switch()

    def wake(self, process):
        if process.wakeable:
            self._alarm(process, process.nap)

    def run(self, seconds):
        until = self.time + seconds
        while self._runnable or (self._timers and self._timers[0][0] <= until):
            if self._timers and (not self._runnable or self._timers[0][0] <= self.time):
                self.time, _, callback, arguments = heapq.heappop(self._timers)
                callback(*arguments)
                continue
            process = self._runnable.pop(self.random.randrange(len(self._runnable)))
            if process.alive:
                process.switch()
                if process.dead:
                    process.on_exit()
        self.time = until

    def end(self):
        for process in self.processes:
            process.killed = True
            process.throw()

    def _alarm(self, process, nap):
        if process.asleep and process.nap == nap:
            process.asleep = False
            self._runnable.append(process)
