"""One call of Hydra's launcher plugin. The pickles of release 0.2 name this module."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass(frozen=True)
class Batch:
    """A program's task and config. A sweeper such as Optuna's makes several batches."""

    context: HydraContext
    task: TaskFunction
    config: DictConfig
    first_number: int

    def config_of(self, overrides: Sequence[str]) -> DictConfig:
        return self.context.config_loader.load_sweep_config(self.config, list(overrides))
