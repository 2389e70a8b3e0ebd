"""Upload the files that have changed, as a process that reads its settings from stdin as JSON.

It is a process of its own so that boto3 is imported nowhere else, and the keys are in no argument.
An alarm ends it when the upload stops advancing, whatever call it is stuck in.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from threading import Lock, Thread

# Seconds between the touches of the journal, which show others that this process is alive.
HEARTBEAT_INTERVAL = 10
# Seconds for which nothing may be sent.
STALL_TIMEOUT = 60
# In bytes a second, the slowest that a server may join a large file's parts.
SLOWEST_JOIN = 20 * 1024**2


class Progress:
    """A progress callback that resets the stall alarm whenever more of a file has been sent."""

    def __init__(self, size: int, timeout: int) -> None:
        self._size, self._timeout, self._lock = size, timeout, Lock()
        self._sent = 0

    def __call__(self, count: int) -> None:
        """Count bytes. A part that is tried again is first taken back, with a negative count."""
        with self._lock:
            self._sent += count
            if count > 0:
                to_join = self._size // SLOWEST_JOIN if self._sent >= self._size else 0
                signal.alarm(self._timeout + to_join)


def files(directory: Path) -> Iterator[Path]:
    """Yield the regular files. Skip links, since one made in a container could lead anywhere."""
    for path in sorted(directory.iterdir()):
        if path.is_symlink():
            continue
        if path.is_dir():
            yield from files(path)
        elif path.is_file():
            yield path


def beat(journal: Path) -> None:
    while True:
        journal.touch()
        time.sleep(HEARTBEAT_INTERVAL)


def main() -> None:
    terms = json.load(sys.stdin)
    timeout = terms.get("timeout", STALL_TIMEOUT)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(STALL_TIMEOUT)
    import boto3  # under the alarm, since it reads hundreds of files
    from botocore.config import Config

    outputs, journal = Path(terms["outputs"]), Path(terms["journal"])
    journal.touch()
    Thread(target=beat, args=[journal], daemon=True).start()
    os.environ.pop("AWS_PROFILE", None)
    client = boto3.client(
        "s3",
        endpoint_url=terms["endpoint"],
        region_name=terms["region"] or "us-east-1",
        aws_access_key_id=terms["accessKey"],
        aws_secret_access_key=terms["secretKey"],
        config=Config(
            connect_timeout=10,
            # The alarm comes first, so that a silent server is not waited for three times.
            read_timeout=10 * STALL_TIMEOUT,
            retries={"mode": "standard", "total_max_attempts": 3},
            # Not every S3 server knows the newer checksums.
            request_checksum_calculation="when_required",
        ),
    )
    sent = set(journal.read_text().splitlines())
    for path in files(outputs):
        signal.alarm(timeout)
        name, status = str(path.relative_to(outputs)), path.stat()
        line = json.dumps([name, status.st_size, status.st_ctime_ns])
        if line not in sent:
            key, progress = (
                f"{terms['prefix']}/{name}".lstrip("/"),
                Progress(status.st_size, timeout),
            )
            client.upload_file(str(path), terms["bucket"], key, Callback=progress)
            with journal.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
