"""For Hugging Face's Trainer: `callbacks=[SaveOnStop()]`."""

# This import comes first, since it makes the hooks load the files below.
import transformers.trainer

from dunscaith.hooks import asking, trainer
from dunscaith.hooks.trainer import SaveOnStop
from dunscaith.hooks.trainer_saves import last_checkpoint
from dunscaith.hooks.wrapping import require_version

__all__ = ["SaveOnStop", "last_checkpoint"]

if asking.under_dunscaith():
    require_version("transformers", transformers.__version__, trainer.OLDEST)
    trainer.wrap_trainer()
