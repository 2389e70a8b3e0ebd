"""What real processes are taken for, when their task is stopped."""

import os
import signal
import subprocess
import sys

import pytest

from dunscaith.node.signal_handlers import kind_of
from dunscaith.node.stop_sequence import Kind

HANDLER = "signal.signal(signal.SIGTERM, print)"
LISTENER = "server = socket.create_server(('127.0.0.1', 0))"
GROUP = "import torch.distributed as d; d.init_process_group('gloo', rank=0, world_size=1, store=d.HashStore())"  # noqa: E501
CASES = {
    "no handler": ([LISTENER], Kind.NO_HANDLER),
    "a handler": ([HANDLER], Kind.MAY_SAVE),
    "a handler and a port": ([HANDLER, LISTENER], Kind.SERVES),
    "a rank, which listens too": ([HANDLER, LISTENER, GROUP], Kind.MAY_SAVE),
    "the callbacks": ([LISTENER, "import dunscaith.callbacks as c; c.should_stop()"], Kind.SAVES),
}


@pytest.mark.parametrize(("lines", "kind"), CASES.values(), ids=CASES)
def test_the_kind_of_a_program(lines, kind):
    if GROUP in lines:
        pytest.importorskip("torch")
    code = "\n".join(["import signal, socket, sys", *lines, "print('up'); sys.stdin.read()"])
    environment = os.environ | {"DISPATCH_JOB_ID": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], env=environment, **pipes) as process:
        assert b"up\n" in process.stdout
        assert kind_of(process.pid, signal.SIGTERM) is kind
