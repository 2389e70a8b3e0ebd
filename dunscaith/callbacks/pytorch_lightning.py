"""For `pytorch_lightning`: `callbacks=[SaveOnStop()]`."""

import pytorch_lightning

from dunscaith.callbacks import fit


class _EpochEnd(fit.EpochEnd, pytorch_lightning.callbacks.Checkpoint):
    pass


class SaveOnStop(fit.Hooks, pytorch_lightning.Callback):
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    epoch_end = _EpochEnd


fit.adapt(pytorch_lightning)
