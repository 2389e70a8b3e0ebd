"""Describes a training or a tracker's run, so that a later attempt can tell it from others."""

from __future__ import annotations

import hashlib
import itertools
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dunscaith.hooks import settings

DAY = 86400
# The ways of writing a day, with a year and without one, and the time that may follow a day.
DATES = ("(20)?%y_%m_%d", "%d_%m_(20)?%y", "%m_%d_(20)?%y", "(20)?%y_%b_%d", "%d_%b_(20)?%y")
DAYS = ("%m_%d", "%d_%m", "%b_%d", "%d_%b")
CLOCK = r"[-_T/ .]?[0-2]\d[-_:.h]?[0-5]\d([-_:.m]?[0-5]\d([._-]?\d{6})?)?"
# A time with no day, and the address of an object.
FLEETING = r"(?<!\d)[0-2]\d[-:][0-5]\d[-:][0-5]\d(?!\d)|0x[0-9a-f]{8,}"
# An argument that tells a program where it runs, or to resume.
INCIDENTAL_FLAG = re.compile(
    r" --?([\w-]*[-_])?(port|addr|address|host|endpoint|resume[\w-]*)([= ][^ -]\S*)?(?= |$)"
)
LONGEST_TEXT = 4000
# So many of a dataset's rows are looked at, within so many bytes, and so much of each.
MOST_ROWS, MOST_BYTES, ROW_LENGTH = 500, 20 << 20, 300
# Two samples of the same rows are expected to share so many, or their sharing none proves nothing.
LEAST_SHARED = 16
# Packing or filtering after a random split changes a dataset's length by less than this share.
LENGTH_TOLERANCE = 0.05


@dataclass
class Traits:
    # Its directory or its name, and digests of its model and of its hyperparameters.
    place: str = ""
    model: str = ""
    settings: str = ""
    # These may differ between two starts of one training: a digest of its seed and of whatever else
    # can be seen, and the program's arguments.
    hints: str = ""
    program: str = field(default_factory=lambda: program_of(sys.argv))
    # The length of its data, and the digests of their first rows.
    size: int | None = None
    rows: list[str] = field(default_factory=list)
    # The scheduler's id of the job, and the place and the program without the time of this start.
    job: str = ""
    timeless: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.timeless and (found := settings.read()):
            self.job = found.job
            self.timeless = {
                each: without_time(getattr(self, each)) for each in ("place", "program")
            }

    def agree(self, other: Traits, *names: str) -> bool:
        return all(self._is_same(other, name) for name in names)

    def may_have_data_of(self, other: Traits) -> bool:
        """Tell whether the data may be the same, allowing for an unseeded shuffle or split."""
        if not (self.size and other.size):
            return True
        if abs(self.size - other.size) > LENGTH_TOLERANCE * self.size:
            return False
        is_telling = len(self.rows) * len(other.rows) >= min(LEAST_SHARED, self.size) * self.size
        return not (is_telling and set(self.rows).isdisjoint(other.rows))

    def _is_same(self, other: Traits, name: str) -> bool:
        if getattr(self, name) == getattr(other, name):
            return True
        if name not in self.timeless:
            return False
        texts = (each.timeless.get(name, "") for each in (self, other))
        pairs = itertools.zip_longest(*(re.split(r"(\d+)", text) for text in texts))
        return all(a == b or (a, b) == (self.job, other.job) for a, b in pairs)


def program_of(arguments: list[str]) -> str:
    found = settings.read()
    if found and (added := found.resume_args) and arguments[-len(added) :] == added:
        arguments = arguments[: -len(added)]
    return INCIDENTAL_FLAG.sub("", " ".join(arguments)[:LONGEST_TEXT])


def without_time(text: str) -> str:
    """Replace each time of this attempt with #. An older date is kept, since it names some data."""
    now, found = time.time(), settings.read()
    first = max(found.began if found else now, now - 60 * DAY) - DAY
    days = [time.gmtime(each) for each in range(int(first), int(now) + DAY + 1, DAY // 2)]

    def spelt(forms: Iterable[str]) -> str:
        every = {time.strftime(form, day) for form in forms for day in days}
        return "|".join(sorted(every)).replace("_", "[-_./]?")

    def unless_old(match: re.Match[str]) -> str:
        return "#" if first <= int(match[1]) <= now + DAY else match[0]

    text = re.sub(r"(?<!\d)(1\d{9})(\.\d+|\d{3})?(?!\d)", unless_old, text)
    text = re.sub(rf"(?<!\d)(({spelt(DATES)})({CLOCK})?|({spelt(DAYS)}){CLOCK})(?!\d)", "#", text)
    return re.sub(FLEETING, "#", text)


def digest(*values: object) -> str:
    return _hash(without_time(repr(values)))


def shapes(parameters: Iterable[Any]) -> str:
    """Return a digest of a model's shape. A lazy parameter has none yet."""
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    return _hash(repr([() if is_lazy(each) else tuple(each.shape) for each in parameters]))


def sample(data: Any) -> tuple[int | None, list[str]]:
    """Return a dataset's length and, if no code of the script's has to run, its first rows."""
    size, rows = None, []
    with suppress(Exception):
        size = len(data)
        if _kind(data) == ("datasets", "Dataset"):
            table = data.with_format("arrow")
            count = min(MOST_ROWS, MOST_BYTES // max(table[:1].nbytes, 1))
            rows = table[:count].to_pylist()
        elif _kind(data) == ("torch", "Subset"):
            rows = list(data.indices[:MOST_ROWS])
        elif _kind(data) == ("torch", "TensorDataset"):
            rows = list(data.tensors[0][:MOST_ROWS])
        elif _kind(data) in (("builtins", "list"), ("torch", "Tensor")):
            rows = list(data[:MOST_ROWS])
    return size, [_hash(repr(glance(each, 3)))[:8] for each in rows]


def glance(value: Any, depth: int = 2) -> object:
    """Return the numbers and text near the top of a value. None of the script's code runs."""
    with suppress(Exception):
        if isinstance(value, (int, float, str, bytes)):
            return value[:ROW_LENGTH] if isinstance(value, (str, bytes)) else value
        if _kind(value) in (("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "memmap")):
            corner = value[(slice(8),) * min(value.ndim, 2) + (slice(1),) * (value.ndim - 2)]
            return tuple(value.shape), corner.tolist()
        if _kind(value) == ("pandas", "DataFrame"):
            return len(value), glance(value.iloc[:2].to_numpy().tolist())
        if isinstance(value, (list, tuple)) and depth:
            return len(value), [glance(each, depth - 1) for each in value[: 8 ** min(depth, 2)]]
        if depth and _kind(value)[0] not in ("datasets", "transformers", "tokenizers"):
            items = dict.items(value if isinstance(value, dict) else vars(value))
            public = ((k, v) for k, v in itertools.islice(items, 50) if not str(k).startswith("_"))
            return [(str(key), glance(each, depth - 1)) for key, each in public]
    return None


def _kind(value: object) -> tuple[str, str]:
    return type(value).__module__.partition(".")[0], type(value).__name__


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
