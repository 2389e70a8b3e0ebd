"""Sees which of a plain loop's saves and loads are of checkpoints."""

from __future__ import annotations

import inspect
import io
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dunscaith.hooks import channel, loop, loop_ledger, settings, tally
from dunscaith.hooks.watch import RENAME_TIME
from dunscaith.hooks.wrapping import wrap, wrap_all

# So many of the values in a save are looked at.
MOST_VALUES = 5000

# Whether a save is under way, whose parts are not saves of their own.
_is_saving = False


def adapt(torch: Any) -> None:
    loop.adapt(torch)
    # Both names get one wrapper, or the function could not be pickled.
    signature = inspect.signature(torch.save)
    wrap(torch.serialization, "save", _save)
    torch.save = torch.serialization.save
    torch.save.__signature__ = signature
    # `load` itself is left alone, since programs look into its code to see what it can do.
    wrap(torch.serialization, "_open_file_like", _open)


def adapt_safetensors(module: Any) -> None:
    wrap(module, "save_file", _save_weights)
    wrap(module, "load", _load_bytes)


def adapt_safe_open(module: Any) -> None:
    """Put a class in the place of the compiled one, which cannot be wrapped or derived from."""
    compiled = module.safe_open

    class Opener(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            _note_load(args[0] if args else kwargs.get("filename"))
            return compiled(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, compiled)

    module.safe_open = Opener("safe_open", (), {"__module__": module.__name__})


def adapt_sharded(module: Any) -> None:
    reader = sys.modules["torch.distributed.checkpoint.filesystem"].FileSystemReader
    wrap_all((module, "save", _save_shards), (reader, "read_metadata", _load_shards))


@contextmanager
def saving_whole(path: Any, is_guarded: bool = False) -> Iterator[None]:
    """Count the block as one save of a checkpoint, whatever it writes with."""
    global _is_saving
    if "torch" not in sys.modules or _is_saving:
        yield
        return
    with _saving({"param_groups": ()}, path, is_guarded):
        _is_saving = True
        try:
            yield
        finally:
            _is_saving = False


def _save(save: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("obj", "f"), args), **kwargs)
    with _saving(given.get("obj"), given.get("f"), is_guarded=True):
        return save(*args, **kwargs)


def _save_weights(save: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("tensors", "filename"), args), **kwargs)
    with _saving(given.get("tensors"), given.get("filename"), is_guarded=True):
        return save(*args, **kwargs)


def _save_shards(save: Any, *args: Any, **kwargs: Any) -> Any:
    place = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
    with saving_whole(place, is_guarded="://" not in str(place)):
        return save(*args, **kwargs)


def _open(open_file: Any, source: Any, mode: str) -> Any:
    if "r" in mode:
        _note_load(source)
    return open_file(source, mode)


def _load_bytes(load: Any, data: bytes, *args: Any, **kwargs: Any) -> Any:
    _note_load(io.BytesIO(data))
    return load(data, *args, **kwargs)


def _load_shards(read: Any, reader: Any, *args: Any, **kwargs: Any) -> Any:
    _note_load(reader.path)
    return read(reader, *args, **kwargs)


def _note_load(source: Any) -> None:
    # A DataLoader's worker may load a file for each example.
    data = sys.modules.get("torch.utils.data")
    if loop.is_watching() and not (data and data.get_worker_info()):
        with channel.standing_aside("loads"):
            loop_ledger.note_load(source)


@contextmanager
def _saving(content: Any, target: Any, is_guarded: bool) -> Iterator[None]:
    """Guard, time and note the block, if it saves a checkpoint to a file."""
    running, path, is_checkpoint = loop.current, loop_ledger.path_of(target), False
    with ExitStack() as stack:
        with channel.standing_aside("saves"):
            is_seen = path and not _is_saving and loop.is_watching() and settings.read()
            shape = running.shape if running else None
            is_checkpoint = bool(is_seen and _has_weights(content, shape))
            if is_checkpoint and running:
                running.saves.open()
            if is_checkpoint and is_guarded:
                loop_ledger.guard(path, running.tally if running else None)
            if is_checkpoint:
                stack.enter_context(_putting_off_sigterm())
            if is_checkpoint and running and running.thread == threading.get_ident():
                stack.enter_context(running.tally.phase(tally.SAVE))
        yield
        if is_checkpoint and running:
            with channel.standing_aside("saves"):
                getattr(target, "flush", lambda: None)()
                running.saves.note(path, is_guarded)


@contextmanager
def _putting_off_sigterm() -> Iterator[None]:
    """Let a save finish before SIGTERM kills the program, since it may be replacing the last."""
    caught: list[int] = []
    is_fatal = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if not (is_fatal and threading.current_thread() is threading.main_thread()):
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if caught:
            threading.Timer(RENAME_TIME, os.kill, [os.getpid(), signal.SIGTERM]).start()


def _has_weights(content: Any, shape: tuple[int, ...] | None) -> bool:
    """Tell whether a value holds a model, an optimizer's state, or a named tensor of this shape."""
    torch, waiting = sys.modules["torch"], [content]
    for value in itertools.islice(waiting, MOST_VALUES):
        if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)):
            return True
        if isinstance(value, (list, tuple)):
            waiting += value[:20]
        elif isinstance(value, dict):
            items = list(itertools.islice(dict.items(value), MOST_VALUES))
            tensors = (v for k, v in items if isinstance(k, str) and torch.is_tensor(v))
            if "param_groups" in value or any(shape in (None, tuple(t.shape)) for t in tensors):
                return True
            waiting += (each for _, each in items)
    return False
