"""For `lightning.pytorch`: `callbacks=[SaveOnStop()]`."""

from lightning import pytorch

from dunscaith.callbacks import fit


class _EpochEnd(fit.EpochEnd, pytorch.callbacks.Checkpoint):
    pass


class SaveOnStop(fit.Hooks, pytorch.Callback):
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    epoch_end = _EpochEnd


fit.adapt(pytorch)
