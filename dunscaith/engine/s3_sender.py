"""Uploads the files that have changed, on the terms that it reads from stdin as JSON.

It is a process of its own so that boto3 is imported nowhere else, and the keys are in no argument.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from threading import Thread

import boto3
from botocore.config import Config

PULSE = 10
CONFIG = Config(
    connect_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 3},
    # Not every S3 server knows the newer checksums.
    request_checksum_calculation="when_required",
)


def files(directory: Path) -> Iterator[Path]:
    """A bucket has no links, and one that a container made could lead anywhere on the host."""
    for path in sorted(directory.iterdir()):
        if not path.is_symlink():
            yield from files(path) if path.is_dir() else [path] * path.is_file()


def beat(journal: Path) -> None:
    while True:
        journal.touch()
        time.sleep(PULSE)


def main() -> None:
    terms = json.load(sys.stdin)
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
        config=CONFIG,
    )
    sent = set(journal.read_text().splitlines())
    for path in files(outputs):
        name, status = str(path.relative_to(outputs)), path.stat()
        line = json.dumps([name, status.st_size, status.st_ctime_ns])
        if line not in sent:
            client.upload_file(str(path), terms["bucket"], f"{terms['prefix']}/{name}".lstrip("/"))
            with journal.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
