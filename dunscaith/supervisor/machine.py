"""The supervisor's node: its signals, its socket and its children. The simulation replaces it."""

import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.machine import ENDING_SIGNALS, Machine

# Room for the answers of some thousand shims to one order.
RECEIVE_BUFFER = 8 << 20


class BatchMachine(Machine):
    def __init__(self) -> None:
        super().__init__()
        # When the scheduler told this process to end.
        self.terminated_at: float | None = None
        # The scheduler has given notice that the time limit is near, or can give none.
        self.has_notice = False
        self.on_signal(signal.SIGURG, self._noticed)
        for number in ENDING_SIGNALS:
            self.on_signal(number, self._terminated)
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2):
            self.on_signal(number, lambda number: None)

    def listen(self) -> socket.socket:
        """A UDP socket on a free port, which never blocks."""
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
        heard: Callable[[bytes], None],
        stdin: int = subprocess.DEVNULL,
    ) -> tuple[subprocess.Popen[bytes], Thread]:
        """The thread gives `heard` all that the process prints."""
        process = subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            bufsize=0,
        )

        def relay() -> None:
            while process.stdout and (block := process.stdout.read(65536)):
                heard(block)

        (thread := Thread(target=relay, daemon=True)).start()
        return process, thread

    def _noticed(self, number: int) -> None:
        self.has_notice = True

    def _terminated(self, number: int) -> None:
        self.terminated_at = self.terminated_at or self.monotonic()


def kill_launcher(process: subprocess.Popen[bytes], spare_step: bool) -> None:
    """A launcher's child outlives it to ask the scheduler to kill the step, unless it goes first.

    A job with roles needs that, since Slurm 25.11 and 26.05 answer by cancelling the job.
    """
    if spare_step and process.poll() is None:
        processes.send(processes.children().get(process.pid, []), signal.SIGKILL)
    process.kill()
    process.wait()
