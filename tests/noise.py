"""Bad input for the readers, which is the same on every run."""

import json
import math
import os
from copy import deepcopy
from random import Random

ABSENT = object()
DATES = (
    *("2030-01-01T00:00:00", "2030-01-01", "1970-01-01T00:00:00Z"),
    *("0001-01-01T00:00:00Z", "0001-01-01T00:00:00+23:59"),
    *("9999-12-31T23:59:59.999999Z", "9999-12-31T23:59:59-23:59"),
)
NUMBERS = (-1, 0, 1, 7, 0.5, 2**63, -(10**400), 10**400, 1e308, math.nan, math.inf, -math.inf)
TEXTS = ("", "word", "1", "a\0b", "\ud800", "\x1b[2J訓\n", "../..", "x" * 5000)
ODD = (None, True, False, *NUMBERS, *TEXTS, *DATES, [], [[]], [None], ["word"], {}, {"word": 1})
DEEP = (b"[" * 2000, b'{"a":' * 2000, b"[" * 20_000 + b"]" * 20_000)


def random_bytes(count):
    random = Random(0)
    sizes = (0, 1, 2, 10, 100, 2000)
    return [*DEEP, b"9" * 5000, *(random.randbytes(random.choice(sizes)) for _ in range(count))]


def random_json(count, keys):
    """Objects that have some of these keys."""
    random = Random(0)

    def value(depth):
        kind = random.random() if depth else 1
        if kind < 0.15:
            return [value(depth - 1) for _ in range(random.randrange(3))]
        return members(depth - 1) if kind < 0.3 else random.choice(ODD)

    def members(depth):
        return {key: value(depth) for key in keys if random.random() < (0.8 if depth > 1 else 0.2)}

    return [members(2) for _ in range(count)]


def random_text(count, pieces):
    """The words that a reader looks for, in any order and among others."""
    random = Random(0)
    pieces = [*pieces, " ", "\n", "\r", "\0", "\ufffd", "-", "1", "٣", "9" * 5000]
    return ["".join(random.choices(pieces, k=random.randrange(20))) for _ in range(count)]


def mutations(document, values=(ABSENT, *ODD)):
    """Copies that each have one field changed, at any depth, and a label that says how."""
    for path in _places(document):
        for value in values:
            changed = parent = deepcopy(document)
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = value
            if value is ABSENT:
                del parent[path[-1]]
            said = "absent" if value is ABSENT else ascii(value)[:40]
            yield f"{'.'.join(map(str, path))} is {said}", changed


def truncations(document, step=1):
    data = json.dumps(document).encode()
    return [data[:length] for length in range(0, len(data), step)]


def _places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from _places(value[key], (*path, key))


# Each puts something at a path where a reader expects a sound file or directory.
IMPOSTORS = {
    "an empty file": lambda path: path.write_bytes(b""),
    "random bytes": lambda path: path.write_bytes(Random(0).randbytes(500)),
    "brackets": lambda path: path.write_bytes(DEEP[0]),
    "a directory": lambda path: path.mkdir(),
    "a FIFO": os.mkfifo,
    "a dangling link": lambda path: path.symlink_to("nowhere"),
    "a looping link": lambda path: path.symlink_to(path.name),
}
