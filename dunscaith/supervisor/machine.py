"""The supervisor's calls to the operating system: signals, a socket and child processes.

They are all here, as the shim's are in `node.machine`, so that the simulation can replace them.
"""

import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.machine import ENDING_SIGNALS, Machine

# Room for the replies of a few thousand shims to one order.
RECEIVE_BUFFER = 8 << 20

# A child process, and the thread that reads its output.
Child = tuple[subprocess.Popen[bytes], Thread]
Spawn = Callable[[Sequence[str], Mapping[str, str], Callable[[bytes], None], int], Child]


class BatchMachine(Machine):
    def __init__(self, hears_signals: bool = True) -> None:
        super().__init__(hears_signals)
        # When the first ending signal came, by the monotonic clock.
        self.terminated_at: float | None = None
        # SIGURG, the scheduler's notice that the time limit is near, has come or never will.
        self.has_notice = False
        # The signals that are meant for a batch job's script, and have not been passed on.
        self.user_signals: list[int] = []
        self._threads: list[BatchMachine] = []
        if hears_signals:
            self.on_signal(signal.SIGURG, self._on_notice)
            for number in ENDING_SIGNALS:
                self.on_signal(number, self._on_ending_signal)
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                self.on_signal(number, self.user_signals.append)

    def for_thread(self) -> "BatchMachine":
        """Return a machine for a supervisor in another thread, which is told of ending signals."""
        self._threads.append(machine := BatchMachine(hears_signals=False))
        machine.terminated_at = self.terminated_at
        return machine

    def listen(self) -> socket.socket:
        """Open a non-blocking UDP socket on a free port."""
        dual = socket.has_dualstack_ipv6()
        opened = socket.socket(socket.AF_INET6 if dual else socket.AF_INET, socket.SOCK_DGRAM)
        if dual:
            opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        opened.bind(("", 0))
        opened.setblocking(False)
        return opened

    def spawn(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        on_output: Callable[[bytes], None],
        stdin: int = subprocess.DEVNULL,
    ) -> Child:
        """Start a process as `spawn` does, and have its exit end a `wait`."""
        process, reader = spawn(argv, environment, on_output, stdin)

        def await_exit() -> None:
            process.wait()
            self.wake_up()

        self.background(await_exit)
        return process, reader

    def _on_notice(self, number: int) -> None:
        self.has_notice = True

    def _on_ending_signal(self, number: int) -> None:
        self.terminated_at = self.terminated_at or self.monotonic()
        for machine in self._threads:
            machine.terminated_at = machine.terminated_at or self.monotonic()
            machine.wake_up()


def spawn(
    argv: Sequence[str],
    environment: Mapping[str, str],
    on_output: Callable[[bytes], None],
    stdin: int = subprocess.DEVNULL,
) -> Child:
    """Start a process, and a thread that passes its stdout and stderr to `on_output`."""
    process = subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        bufsize=0,
    )

    def read_output() -> None:
        with process.stdout or nullcontext() as output:
            while output and (block := output.read(65536)):
                on_output(block)

    (thread := Thread(target=read_output, daemon=True)).start()
    return process, thread


def kill_srun(process: subprocess.Popen[bytes], keep_step: bool) -> None:
    """Kill an srun process, and with `keep_step` leave its job step running.

    srun has a child that asks Slurm to kill the step when srun dies, so that child is killed first.
    A job with roles needs `keep_step`, since Slurm 25.11 and 26.05 would cancel the whole job.
    """
    if keep_step and process.poll() is None:
        processes.send(processes.process_tree().get(process.pid, []), signal.SIGKILL)
    process.kill()
    process.wait()
