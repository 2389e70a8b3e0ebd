"""Puts a resumed Lightning fit back at its place in the data and in the random numbers.

Lightning itself starts the interrupted epoch's data again, in a new order, and cuts off their end.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from dunscaith.hooks import randomness
from dunscaith.hooks.wrapping import replaced


def note_start(iterate: Any, fetcher: Any) -> Any:
    """Record the random state from before a pass over the data, since it decides the order."""
    loaders = fetcher.combined_loader.flattened
    has_workers = [getattr(loader, "_iterator", None) is not None for loader in loaders]
    fetcher.dunscaith = {"numbers": _capture(fetcher), "has_workers": has_workers}
    return iterate(fetcher)


class Position:
    """One rank's place in the training data."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}
        self.epoch: dict[str, Any] = {}
        self._validation: randomness.State = {}

    def dump(self, trainer: Any, before_validation: bool) -> str:
        """Return the position as JSON text, which `torch.load` accepts even with `weights_only`."""
        fetcher = trainer.fit_loop._data_fetcher
        now = self._validation if before_validation else _capture(fetcher)
        return json.dumps({**self.epoch, "now": now})

    def load(self, text: str) -> None:
        self._loaded = json.loads(text)

    def start_fit(self, fetcher: Any) -> None:
        if self._loaded:
            _restore(fetcher, self._loaded["now"])
            fetcher.dunscaith["stale"] = True

    def start_validation(self, trainer: Any) -> None:
        self._validation = _capture(trainer.fit_loop._data_fetcher)

    def start_epoch(self, trainer: Any, fetcher: Any) -> None:
        loaded, self._loaded = self._loaded, {}
        progress = trainer.fit_loop.epoch_loop.batch_progress
        done = progress.current.ready
        if done and "start" in loaded:
            self.epoch = {key: loaded[key] for key in ("start", "first")}
            if not progress.is_last_batch and _can_replay(trainer, fetcher):
                _replay(fetcher, loaded, done)
            return
        # The pass that Lightning began before the resume had the wrong numbers and epoch.
        if loaded and fetcher.dunscaith.get("stale") and _can_replay(trainer, fetcher):
            iter(fetcher)
        self.epoch = {"start": fetcher.dunscaith, "first": _capture(fetcher)}


def as_after_the_batch(checkpoint: Any, validates: bool) -> None:
    """Edit a checkpoint so that a resume goes on with what follows its batch, whatever that is."""
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]
    goes_on = not (validates or batches["is_last_batch"])
    for counts in (batches["total"], batches["current"]):
        counts["completed"] = counts["processed"] - 1 if goes_on else counts["processed"]
    if validates:
        repeat_validation(checkpoint)


def repeat_validation(checkpoint: Any) -> None:
    """Edit a checkpoint so that a resume repeats the validation from its first batch.

    Lightning resumes a validation only from inside a batch.
    """
    if loops := checkpoint.get("loops"):
        progress = loops["fit_loop"]["epoch_loop.val_loop.batch_progress"]
        done = progress["total"]["completed"]
        progress["total"].update(ready=done + 1, started=done + 1, processed=done)
        progress.update(current=dict.fromkeys(progress["current"], 0), is_last_batch=False)


def _can_replay(trainer: Any, fetcher: Any) -> bool:
    """Tell whether the data start anew at each pass, and keep no place of their own."""
    loaders = fetcher.combined_loader.flattened
    names = ("sampler", "batch_sampler", "dataset")
    parts = [*loaders, *(getattr(loader, name, None) for loader in loaders for name in names)]
    # Every stream of Hugging Face's `datasets` has the method, though nothing may call it.
    own = (part for part in parts if not type(part).__module__.startswith("datasets."))
    resumes = any(hasattr(part, "load_state_dict") for part in own)
    resumes = resumes or bool(trainer.datamodule and trainer.datamodule.state_dict())
    once = any(isinstance(loader, Iterator) for loader in loaders)
    return not (resumes or once) and hasattr(fetcher, "prefetch_batches")


def _replay(fetcher: Any, loaded: dict[str, Any], done: int) -> None:
    """Begin the epoch's pass as it first began, and go past the batches that were trained on."""
    now, loaders = randomness.capture(), fetcher.combined_loader.flattened
    for loader, had_workers in zip(loaders, loaded["start"]["has_workers"]):
        if not had_workers and getattr(loader, "_iterator", None) is not None:
            loader._iterator = None
    # One batch is always read, since a sampler draws its order only then.
    unread = done - 1 if len(loaders) == 1 and _has_indices(loaders[0]) else 0
    _restore(fetcher, loaded["start"]["numbers"])
    with ExitStack() as stack:
        if unread:
            name = "sampler" if loaders[0].batch_sampler is None else "batch_sampler"
            skipping = _Skipping(getattr(loaders[0], name), unread)
            stack.enter_context(replaced(loaders[0], **{name: skipping}))
            if (persistent := loaders[0]._iterator) is not None:
                persistent._index_sampler = skipping
        iter(fetcher)
    _restore(fetcher, loaded["first"])
    fetcher.fetched += unread
    for _ in range(done - unread):
        next(fetcher, None)
    randomness.restore(now)


def _has_indices(loader: Any) -> bool:
    data = sys.modules["torch.utils.data"]
    stock = type(loader).__iter__ is data.DataLoader.__iter__
    return stock and not isinstance(loader.dataset, data.IterableDataset)


class _Skipping:
    """A sampler whose first pass leaves out some batches, which are then never loaded."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from itertools.islice(self._sampler, count, None)

    def __len__(self) -> int:
        return len(self._sampler)


def _capture(fetcher: Any) -> randomness.State:
    return randomness.capture(generators(fetcher))


def _restore(fetcher: Any, state: randomness.State) -> None:
    randomness.restore(state, generators(fetcher))


def generators(fetcher: Any) -> list[Any]:
    """Find the generators that the loaders and their samplers were given."""
    found = []
    for loader in fetcher.combined_loader.flattened if fetcher else ():
        samplers = (getattr(each, "sampler", None) for each in (loader, _batches(loader)))
        found += [getattr(each, "generator", None) for each in (loader, *samplers)]
    return [each for each in found if isinstance(each, sys.modules["torch"].Generator)]


def _batches(loader: Any) -> Any:
    return getattr(loader, "batch_sampler", None)
