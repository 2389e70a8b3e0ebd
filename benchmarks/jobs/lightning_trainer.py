"""The same training as trainer.py, under Lightning."""

import lightning
import probe
import torch
from trainer import Model


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def on_train_start(self):
        self.first = self.global_step

    def training_step(self, numbers):
        return self.model(numbers)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop |= probe.end_step(self.first, self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
saves = lightning.pytorch.callbacks.ModelCheckpoint("saves", every_n_train_steps=probe.SAVE_STEPS)
trainer = lightning.Trainer(num_nodes=2, max_steps=10**6, callbacks=[saves], logger=False)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(4096, 16), batch_size=8))
