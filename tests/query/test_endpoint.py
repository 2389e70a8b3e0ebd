"""Which servers count as open, on a node whose own name is loopback."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from dunscaith.query.endpoint import unguarded_paths


@pytest.mark.parametrize(
    ("listens_on", "statuses", "found"),
    [
        ("127.0.0.1", {"/v1/models": 200}, []),
        ("127.0.0.2", {"/v1/models": 200}, ["/v1/models"]),
        ("127.0.0.2", {}, ["/v1/models"]),
        ("127.0.0.2", {"/v1/models": 401}, []),
        ("127.0.0.2", {"/v1/models": 403, "/pause": 405}, ["/pause"]),
    ],
)
def test_a_server_that_others_can_reach_must_ask_for_its_key(listens_on, statuses, found):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(statuses.get(self.path, 404))
            self.end_headers()

    with HTTPServer((listens_on, 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert unguarded_paths(f"127.0.0.1:{server.server_port}") == found
        server.shutdown()
