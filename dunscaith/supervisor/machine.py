"""The supervisor's calls to the operating system: signals, a socket and child processes.

They are all here, as the shim's are in `node.machine`, so that the simulation can replace them.
"""

import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.machine import ENDING_SIGNALS, Machine

# Room for the replies of a few thousand shims to one order.
RECEIVE_BUFFER = 8 << 20

# A child process, and the thread that reads its output.
Child = tuple[subprocess.Popen[bytes], Thread]
Spawn = Callable[[Sequence[str], Mapping[str, str], Callable[[bytes], None], int], Child]


class BatchMachine(Machine):
    def __init__(self) -> None:
        super().__init__()
        # When the first ending signal came, by the monotonic clock.
        self.terminated_at: float | None = None
        # SIGURG, the scheduler's notice that the time limit is near, has come or never will.
        self.has_notice = False
        self.on_signal(signal.SIGURG, self._on_notice)
        for number in ENDING_SIGNALS:
            self.on_signal(number, self._on_ending_signal)
        # The signals that are meant for a batch job's script, and have not been passed on.
        self.user_signals: list[int] = []
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            self.on_signal(number, self.user_signals.append)
        self.on_signal(signal.SIGCHLD, lambda number: None)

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

    @staticmethod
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
            while process.stdout and (block := process.stdout.read(65536)):
                on_output(block)

        (thread := Thread(target=read_output, daemon=True)).start()
        return process, thread

    def _on_notice(self, number: int) -> None:
        self.has_notice = True

    def _on_ending_signal(self, number: int) -> None:
        self.terminated_at = self.terminated_at or self.monotonic()


def kill_srun(process: subprocess.Popen[bytes], keep_step: bool) -> None:
    """Kill an srun process, and with `keep_step` leave its job step running.

    srun has a child that asks Slurm to kill the step when srun dies, so that child is killed first.
    A job with roles needs `keep_step`, since Slurm 25.11 and 26.05 would cancel the whole job.
    """
    if keep_step and process.poll() is None:
        processes.send(processes.process_tree().get(process.pid, []), signal.SIGKILL)
    process.kill()
    process.wait()
