"""Imported by training code, to save when dunscaith asks for a stop.

It needs only the standard library of Python 3.9, the DISPATCH_* variables and signals.
"""

from dunscaith.hooks import asking
from dunscaith.hooks.attempt import mark_done, should_stop
from dunscaith.hooks.checkpoints import Checkpoint, last_checkpoint, saving
from dunscaith.hooks.clock import should_save

__all__ = ["Checkpoint", "last_checkpoint", "mark_done", "saving", "should_save", "should_stop"]

asking.listen_from_the_start()
