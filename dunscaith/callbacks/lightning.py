"""For `lightning.pytorch`: `callbacks=[SaveOnStop()]`."""

from lightning import pytorch

from dunscaith.hooks import fit, fit_wrappers


class SaveOnStop(fit.Hooks, pytorch.Callback):
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""


fit_wrappers.adapt_for_callback(pytorch)
