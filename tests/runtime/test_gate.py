"""The gate before a server, on the loopback interface."""

import socket
import subprocess
import sys
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from threading import Thread

import pytest

from dunscaith.runtime import gate
from tests.cluster.handle import wait_for
from tests.cluster.like_vllm import Handler

OUTSIDE, KEY = "127.0.0.2", {"Authorization": "Bearer sesame"}


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        argv = [sys.executable, "-I", "-S", gate.__file__, str(server.server_port), OUTSIDE]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, bufsize=0) as process:
            process.stdin.write(b"sesame\n")
            wait_for(lambda: is_listening(server.server_port))
            yield server.server_port
            process.kill()
        server.shutdown()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((OUTSIDE, port)) == 0


@pytest.mark.parametrize(("headers", "status"), [(KEY, 200), ({}, 401)])
def test_a_large_request_gets_its_whole_answer(port, headers, status):
    connection, body = HTTPConnection(OUTSIDE, port, timeout=60), b"x" * 20_000_000
    connection.request("POST", "/invocations", body, headers)
    answer = connection.getresponse()
    expected = body if headers else b'{"error":"Unauthorized"}'
    assert (answer.status, answer.read() == expected) == (status, True)


def test_a_second_request_cannot_ride_on_the_first_ones_key(port):
    first = b"GET /a HTTP/1.1\r\nConnection: keep-alive\r\nAuthorization: Bearer sesame\r\n\r\n"
    with socket.create_connection((OUTSIDE, port), 60) as line:
        line.sendall(first + b"GET /pause HTTP/1.1\r\n\r\n")
        assert line.makefile("rb").read().count(b"HTTP/1.1 200") == 1


@pytest.mark.parametrize(
    ("header", "admitted"),
    [
        (b"authorization:bearer sesame ", True),
        (b"Authorization: Bearer sesam", False),
        (b"Authorization: Bearer sesame2", False),
        (b"Authorization: Basic sesame", False),
        (b"X-Authorization: Bearer sesame", False),
    ],
)
def test_only_the_key_itself_is_admitted(header, admitted):
    assert bool(gate.admit(b"sesame", b"GET / HTTP/1.1\r\n" + header + b"\r\n\r\n")) == admitted
