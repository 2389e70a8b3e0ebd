"""Whatever an endpoint file holds and whatever a server says, the asker comes to an answer."""

import socket
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

import pytest

from dunscaith.groups.service.scaling import waiting_requests
from dunscaith.query import endpoint
from dunscaith.query.endpoint import ask, is_ready, ready_address
from tests import noise
from tests.records.making import RUNNING, lived

pytestmark = pytest.mark.usefixtures("no_hang")

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
HTTP_WORDS = ("Content-Length: ", "Transfer-Encoding: chunked", "\r\n", "\r\n\r\n", "f" * 20, ":")
HTTP_WORDS += ("\nvllm:num_requests_waiting ", "{", "}", "NaN", ".")


class Server:
    """Sends each caller the pieces of `answer`, and then says in `heard` whether it took all."""

    def __init__(self, listener):
        self.listener, self.answer, self.heard = listener, [OK + b"\r\n"], SimpleQueue()
        self.address = "{}:{}".format(*listener.getsockname())

    def serve(self):
        with suppress(OSError):
            while True:
                with self.listener.accept()[0] as caller:
                    self.heard.put(self._answer(caller))

    def _answer(self, caller):
        with suppress(OSError):
            caller.recv(65536)
            for piece in self.answer:
                caller.sendall(piece)
            return True
        return False


@pytest.fixture
def server(monkeypatch):
    """No name is looked up meanwhile, and no other address can be reached."""
    resolve = socket.getaddrinfo

    def only_ours(host, port, *more):
        found = resolve(host, port, *more, flags=socket.AI_NUMERICHOST)
        if found[0][4] != listener.getsockname():
            raise ConnectionRefusedError
        return found

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(socket, "getaddrinfo", only_ours)
        server = Server(listener)
        (thread := Thread(target=server.serve, daemon=True)).start()
        yield server
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


@pytest.fixture
def record(root):
    record = lived(root, RUNNING, server={"probe": "/", "readyWithin": "1m", "keyNames": []})
    record.paths.attempt(1).directory.mkdir(parents=True)
    return record


def test_only_an_endpoint_file_that_names_a_server_gives_an_address(record, server):
    path = record.paths.attempt(1).endpoint
    words = noise.random_text(200, ("127.0.0.1", ":", "[", "]", "..", "x" * 70, "99999", "/"))
    for data in (*noise.random_bytes(100), *map(str.encode, words)):
        path.write_bytes(data)
        assert ready_address(record) is None, data
    path.write_text(f"{server.address}\n")
    assert ready_address(record) == server.address


@pytest.mark.parametrize("impostor", noise.IMPOSTORS)
def test_an_endpoint_that_is_no_file_gives_none(record, server, impostor):
    noise.IMPOSTORS[impostor](record.paths.attempt(1).endpoint)
    assert ready_address(record) is None


def test_what_is_not_http_or_is_an_error_is_not_ready(server):
    lines = [b"HTTP/1.1 %b\r\n\r\n" % each for each in (b"503", b"99", b"-200", b"x", b"9" * 5000)]
    for data in (*noise.random_bytes(50), *lines, OK + b"a: b\r\n" * 200, OK + b"a" * 70_000):
        server.answer = [data]
        assert not is_ready(ask(server.address, "/")), data


@pytest.mark.parametrize("head", [OK, OK + b"\r\n", CHUNKED], ids=["headers", "body", "chunks"])
def test_any_answer_is_read_or_dropped(server, head):
    for text in noise.random_text(100, HTTP_WORDS):
        server.answer = [head + text.encode()]
        if answer := ask(server.address, "/metrics"):
            assert (answer.status, (waiting_requests(answer.text) or 0) >= 0) == (200, True), text


def test_only_the_start_of_a_long_answer_is_read(server):
    server.answer = [OK + b"\r\n", b"x" * (2 * endpoint.MOST_BYTES)]
    assert len(ask(server.address, "/").text) == endpoint.MOST_BYTES


@pytest.mark.parametrize(
    ("head", "piece"),
    [(OK + b"\r\n", b"x"), (OK + b"a: ", b"x"), (b"", b"HTTP/1.1 100 Continue\r\n\r\n")],
    ids=["a body", "a header", "continue"],
)
def test_an_answer_that_trickles_on_is_given_up(server, monkeypatch, head, piece):
    def trickle():
        yield head
        for _ in range(100):
            time.sleep(endpoint.TIMEOUT / 10)
            yield piece

    monkeypatch.setattr(endpoint, "TIMEOUT", 0.1)
    server.answer = trickle()
    ask(server.address, "/")
    assert not server.heard.get(), "it listened for ten times its time-out"
