"""A small model server. `journal/waiting` holds its metric, and a request for /crash ends it."""

import json
import os
import socket
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

JOURNAL = Path(__file__).with_name("journal")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if (JOURNAL / f"hang.{os.environ['DISPATCH_ATTEMPT']}").exists():
            time.sleep(600)
        elif self.path == "/health":
            self.answer(503 if (JOURNAL / f"loading.{socket.gethostname()}").exists() else 200)
        elif self.headers["Authorization"] != f"Bearer {os.environ['DISPATCH_API_KEY']}":
            self.answer(401)
        elif self.path == "/crash":
            self.answer(200)
            os._exit(3)
        elif self.path != "/metrics":
            self.answer(200, json.dumps({"node": socket.gethostname(), **os.environ}))
        elif (waiting := JOURNAL / "waiting").exists():
            self.answer(200, f'vllm:num_requests_waiting{{engine="0"}} {waiting.read_text()}\n')
        else:
            self.answer(404)

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if os.environ["LWS_WORKER_INDEX"] != "0":
        names = ("LWS_WORKER_INDEX", "LWS_LEADER_ADDRESS", "NCCL_SOCKET_IFNAME")
        print(*map(os.environ.get, (*names, "GLOO_SOCKET_IFNAME")))
        time.sleep(600)
    ThreadingHTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
