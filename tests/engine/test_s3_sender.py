"""The real sender, against servers on loopback that are slow or never finish an answer."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from dunscaith.engine.s3_sender import SLOWEST_JOIN, Progress


class Endpoint(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        with suppress(OSError):
            if self.path.startswith("/silent/"):
                self.rfile.read()
                return
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nPadding: ")
            while self.path.startswith("/trickling/"):
                self.wfile.write(b"a")
                time.sleep(0.1)
            self.wfile.write(b"a\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("bucket", "timeout", "code"),
    [("silent", 1, -signal.SIGALRM), ("trickling", 1, -signal.SIGALRM), ("sound", 60, 0)],
)
@pytest.mark.timeout(120)
def test_an_upload_that_hangs_is_ended(tmp_path, bucket, timeout, code):
    pytest.importorskip("boto3")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/file").write_text("weights")
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        terms = {"endpoint": f"http://127.0.0.1:{server.server_port}", "bucket": bucket}
        terms |= {"prefix": "", "region": None, "accessKey": "a", "secretKey": "b"}
        terms |= {"outputs": "out", "journal": "journal", "timeout": timeout}
        done = subprocess.run(
            (sys.executable, "-m", "dunscaith.engine.s3_sender"),
            input=json.dumps(terms).encode(),
            env={"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"},
            cwd=tmp_path,
        )
        server.shutdown()
    assert (done.returncode, "file" in (tmp_path / "journal").read_text()) == (code, not code)


def test_bytes_that_are_sent_put_the_alarm_off_and_a_large_file_gets_time_to_be_joined(monkeypatch):
    monkeypatch.setattr(signal, "alarm", (alarms := []).append)
    progress = Progress(100 * SLOWEST_JOIN, 60)
    for count in (10, 10, -20, 20, 10):
        progress(count)
    assert alarms == [60] * 4
    progress(100 * SLOWEST_JOIN - 30)
    assert alarms[4:] == [160]
