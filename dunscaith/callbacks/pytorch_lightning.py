"""For `pytorch_lightning`: `callbacks=[SaveOnStop()]`."""

import pytorch_lightning

from dunscaith.hooks import fit, fit_wrappers


class SaveOnStop(fit.Hooks, pytorch_lightning.Callback):
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""


fit_wrappers.adapt_for_callback(pytorch_lightning)
