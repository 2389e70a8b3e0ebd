"""Wraps a framework once it has been imported."""

from __future__ import annotations

import atexit
import sys
from importlib import import_module

from dunscaith.hooks import channel

# For each of `start.WATCHED`: its name in a message, and the file and the function that wrap it.
ADAPTERS = {
    "torch": ("PyTorch", "loop_saves", "adapt"),
    "safetensors": ("safetensors", "loop_saves", "adapt_safe_open"),
    "safetensors.torch": ("safetensors", "loop_saves", "adapt_safetensors"),
    "torch.distributed.checkpoint.state_dict_saver": ("PyTorch", "loop_saves", "adapt_sharded"),
    "transformers.trainer": ("Trainer", "trainer", "adapt"),
    "lightning.pytorch": ("Lightning", "fit_wrappers", "adapt"),
    "pytorch_lightning": ("Lightning", "fit_wrappers", "adapt"),
    "wandb": ("W&B", "trackers", "adapt_wandb"),
    "mlflow.tracking.client": ("MLflow", "trackers", "adapt_mlflow"),
    "torch.utils.tensorboard.writer": ("TensorBoard", "trackers", "adapt_tensorboard"),
    "tensorboardX.writer": ("TensorBoard", "trackers", "adapt_tensorboard"),
}
OLDEST_PYTHON = (3, 9)


def attach(name: str) -> None:
    subject, file, function = ADAPTERS[name]
    with channel.standing_aside(subject):
        if sys.version_info < OLDEST_PYTHON:
            raise channel.UnsupportedError("they need Python 3.9 or later")
        if name == "torch":
            atexit.register(import_module("dunscaith.hooks.ranks").await_gloo)
        getattr(import_module(f"dunscaith.hooks.{file}"), function)(sys.modules[name])
