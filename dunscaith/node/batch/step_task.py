"""The parent of one task of a script's step. To srun and to the task it is all but invisible.

It passes output, signals and the exit status through. It keeps the last lines, to record why the
task failed. And at a stop it keeps the scheduler's SIGTERM from the task's first process, which
may be a shell, so that the node's monitor can send the signal to the trainer instead.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

from dunscaith.node import hooks, processes
from dunscaith.node.batch.outcome import FAILURE_PREFIX, failure_files
from dunscaith.node.batch.tee import Tee
from dunscaith.node.errors import LONG_TAIL
from dunscaith.node.failure import MemoryKills, read_failure, shell_code
from dunscaith.node.gpus import Gpus
from dunscaith.node.protocol import (
    HAS_FAILED,
    HAS_PRINTED,
    HAS_READ_GPUS,
    HAS_USED,
    IS_RESCUED,
    MAY_EXIT,
    READ_GPUS,
    STOP_IS_HANDLED,
    own_environment,
)
from dunscaith.node.redirections import Redirections
from dunscaith.node.signal_handlers import handles, has_exit_trap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# Seconds for the monitor to get a SIGTERM that is for the whole job, and not for this step alone.
MONITOR_TIMEOUT = 1
# Seconds for the other ranks to save, after this one has failed.
RESCUE_TIMEOUT = 600
# Seconds between the messages that tell the monitor of output.
PROGRESS_INTERVAL = 0.5
FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGWINCH, signal.SIGABRT),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)


def main(orders: str, *command: str) -> int:
    processes.adopt_orphans()
    given = json.loads(orders)
    # In a pack it takes the name of srun, whose tasks the script's shim leaves to the monitor.
    processes.rename(given["standsFor"] or processes.OWN_NAME)
    status = StepTask(given).run(list(command))
    if status < 0:  # srun is to see the same death
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return shell_code(status)


class StepTask:
    def __init__(self, orders: Json) -> None:
        self._orders = orders
        self._environment = hooks.on_python_path(orders["hooks"] | own_environment())
        self._node = self._environment[orders["node"]]
        self._rank = int(self._environment[orders["task"]])
        self._monitor = socket.socket(socket.AF_UNIX)
        self._is_stop_handled, self._may_exit, self._is_rescued = Event(), Event(), Event()
        # The scheduler's SIGTERM would have killed the first process.
        self._would_have_died = False
        self._oom_kills, self._redirections = MemoryKills(), Redirections(os.fstat(1))
        self._tail, self._printed, self._child = b"", 0, 0

    def run(self, command: list[str]) -> int:
        """Run the task, and return its status as `subprocess` gives it."""
        try:
            self._monitor.connect(f"\0{self._orders['socket']}-{self._node}")
        except OSError:
            sys.exit("dunscaith: this step comes too late, since its attempt has ended")
        self._oom_kills.watch_own()
        (out, out_end), (err, err_end) = _stream_like(1), _stream_like(2)
        output = Tee(out, 1, self._keep)
        tees = output, Tee(err, 2, self._keep, after=output)
        try:
            status = self._run_child(command, out_end, err_end)
        except OSError as error:
            os.write(err_end, os.fsencode(f"error: execve(): {command[0]}: {error.strerror}\n"))
            status = error.errno or 1
        is_cut_short = shell_code(status) == 128 + signal.SIGTERM or processes.descendants()
        if self._orders["signalsEveryProcess"] and is_cut_short:
            # The scheduler's SIGTERM may have killed a shell here before it reached the monitor.
            self._is_stop_handled.wait(MONITOR_TIMEOUT)
        if self._is_stop_handled.is_set():
            # The script must not take a stop for success where it would not have under sbatch.
            status = status or (-signal.SIGTERM if self._would_have_died else 0)
            if status or processes.descendants():
                self._may_exit.wait()
        for tee in tees:
            tee.drain()
        self._tell_usage()
        if status:
            self._record_failure(shell_code(status))
        if status and self._orders["hooks"] and not self._is_stop_handled.is_set():
            self._await_rescue()
        return status

    def _tell_usage(self) -> None:
        """Give the monitor the totals that it can no longer sample once this process has gone."""
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        self._tell(HAS_USED, sum(os.times()[:4]), peak << 10)

    def _tell(self, *message: object) -> bool:
        with suppress(OSError):
            self._monitor.sendall(json.dumps(message).encode() + b"\n")
            return True
        return False

    def _watch_gpus(self) -> None:
        gpus = Gpus(0, self._orders["idleAfter"])
        gpus.watch(Event(), lambda: self._tell(HAS_READ_GPUS, gpus.readings))

    def _await_rescue(self) -> None:
        """Keep the failure from srun, which may kill the other ranks, until those have saved."""
        if self._tell(HAS_FAILED):
            self._is_rescued.wait(RESCUE_TIMEOUT)

    def _run_child(self, command: list[str], stdout: int, stderr: int) -> int:
        for number in (*FORWARDED, signal.SIGTERM):
            signal.signal(number, lambda number, frame: _in_thread(self._forward, number))
        # Like Slurm, look in the working directory last.
        folders = [*os.get_exec_path(self._environment), "."]
        paths = (os.path.join(folder, command[0]) for folder in folders if "/" not in command[0])
        program = next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)
        child = subprocess.Popen(
            command,
            executable=program,
            stdout=stdout,
            stderr=stderr,
            env=self._environment,
            close_fds=False,
            cwd=".",  # rules posix_spawn out, which would leave two signals ignored
        )
        self._child, stall_after = child.pid, self._orders["stallAfter"]
        _in_thread(self._obey_monitor)
        _in_thread(self._redirections.follow, child.pid, lambda: child.pid, stall_after)
        if stall_after:
            _in_thread(self._report_progress)
        while (ended := os.wait())[0] != child.pid:
            pass
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        return child.returncode

    def _forward(self, number: int) -> None:
        if self._orders["signalsEveryProcess"]:
            return
        if number != signal.SIGTERM or self._is_for_this_step_alone():
            while not self._child:
                time.sleep(0.01)
            processes.send([self._child], number)

    def _is_for_this_step_alone(self) -> bool:
        """Wait to see whether the monitor has had the SIGTERM too.

        After another task of the step has failed it is most likely srun's, so the wait is short.
        """
        if self._is_stop_handled.wait(MONITOR_TIMEOUT / 10):
            return False
        has_failed = self._orders["token"] in failure_files(self._orders["ends"])
        return has_failed or not self._is_stop_handled.wait(MONITOR_TIMEOUT)

    def _obey_monitor(self) -> None:
        """Act on the monitor's messages. If it dies, kill the task, which would have no lease."""
        with suppress(OSError):
            while message := self._monitor.recv(1):
                if message == STOP_IS_HANDLED and not self._is_stop_handled.is_set():
                    child = self._child
                    is_fatal = has_exit_trap(child) or not handles(child, signal.SIGTERM)
                    self._would_have_died = is_fatal and bool(processes.stat(child))
                    self._is_stop_handled.set()
                elif message == MAY_EXIT:
                    self._may_exit.set()
                elif message == IS_RESCUED:
                    self._is_rescued.set()
                elif message == READ_GPUS:
                    _in_thread(self._watch_gpus)
        processes.kill_all()
        self._is_rescued.set()
        self._may_exit.set()

    def _keep(self, block: bytes) -> None:
        self._tail, self._printed = (self._tail + block)[-LONG_TAIL:], self._printed + len(block)

    def _report_progress(self) -> None:
        reported = 0
        with suppress(OSError):
            while True:
                if (size := self._printed + self._redirections.size()) != reported:
                    reported = size
                    self._tell(HAS_PRINTED)
                time.sleep(PROGRESS_INTERVAL)

    def _record_failure(self, code: int) -> None:
        """Leave the failure among the attempt's reports, where `outcome` looks for it."""
        text, token = self._tail.decode(errors="replace"), self._orders["token"]
        text += self._redirections.ends(code, text)
        failure = read_failure(self._node, "", self._rank, code, "", "", text)
        failure["log"] = f"{self._node}.rank-{failure['rank']}.tail"
        found = {
            "step": token,
            "time": time.time(),
            "failure": failure,
            "outOfMemory": self._oom_kills.poll(),
            "tail": text[-LONG_TAIL // 4 :],
        }
        path = os.path.join(self._orders["ends"], f"{FAILURE_PREFIX}{token}.{self._rank}.json")
        with suppress(OSError), open(path, "w") as file:
            json.dump(found, file)


def _stream_like(descriptor: int) -> tuple[int, int]:
    """Return the two ends of a pipe, or of a terminal where `srun --unbuffered` has given one."""
    if not os.isatty(descriptor):
        return os.pipe()
    reading, writing = os.openpty()
    termios.tcsetattr(writing, termios.TCSANOW, termios.tcgetattr(descriptor))
    return reading, writing


def _in_thread(work: Callable[..., object], *arguments: object) -> None:
    Thread(target=work, args=arguments, daemon=True).start()
