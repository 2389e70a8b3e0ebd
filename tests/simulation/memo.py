"""Remembers the results of pure functions, which a history's processes call again and again.

Every process reads the same events anew. Each text is still parsed, and each event folded, by the
real code, and every read of the disk is still a step at which a fault can strike.
"""

from functools import cache, lru_cache
from pathlib import PurePath
from unittest.mock import patch

from dunscaith.records import format as formats
from dunscaith.records import record
from dunscaith_slurm import tables

_join = lru_cache(4096)(PurePath.__truediv__)


def memos():
    """Yield the patches for one history."""
    yield patch.object(record, "decode_job", cache(record.decode_job))
    yield patch.object(record, "decode_event", cache(record.decode_event))
    yield patch.object(record, "fold", _once_for_each_state(record.fold))
    yield patch.object(
        formats, "_format_and_exclusions", _once_for_each_object(formats._format_and_exclusions)
    )
    yield patch.object(tables, "read_queue", _copied(cache(tables.read_queue)))
    yield patch.object(PurePath, "__truediv__", _join)


def _once_for_each_state(real):
    known = {}

    def fold(state, event):
        key = (state.version and id(state), id(event))
        if key not in known:  # the arguments are kept, so that their ids are not used again
            known[key] = (real(state, event), state, event)
        return known[key][0]

    return fold


def _once_for_each_object(real):
    known = {}

    def call(value):
        if id(value) not in known:
            known[id(value)] = (real(value), value)
        return known[id(value)][0]

    return call


def _copied(real):
    return lambda *arguments: list(real(*arguments))
