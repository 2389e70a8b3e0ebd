"""Keeps the garbage collector from taking most of the simulation's time."""

import gc

import pytest


@pytest.fixture(autouse=True)
def rare_collections():
    """Collect rarely, and leave out what pytest and the earlier tests hold."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()
