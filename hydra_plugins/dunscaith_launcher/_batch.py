"""The pickles that pass between the program that submits a multirun and its members."""

import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from dunscaith.records.disk import Disk
from hydra_plugins.dunscaith_launcher._main_module import dump_with_main, load_with_main

BATCH = "batch.pickle"


@dataclass(frozen=True)
class Batch:
    """One call of Hydra's launcher plugin. A sweeper such as Optuna's makes several."""

    context: HydraContext
    task: TaskFunction
    config: DictConfig
    first_number: int

    def config_of(self, overrides: Sequence[str]) -> DictConfig:
        return self.context.config_loader.load_sweep_config(self.config, list(overrides))

    def save(self, directory: Path) -> None:
        """Pickle the batch after `sys.path`, which unpickling needs for the program's modules."""
        rest = dump_with_main((self, Singleton.get_state()))
        Disk().write(directory / BATCH, pickle.dumps(sys.path) + rest, 0o600)


def load_batch(directory: Path) -> Batch:
    with (directory / BATCH).open("rb") as file:
        sys.path[:] = pickle.load(file)
        saved: tuple[Batch, object] = load_with_main(file)
    Singleton.set_state(saved[1])
    return saved[0]


def save_return(directory: Path, index: int, returned: JobReturn) -> None:
    Disk().write(directory / f"{index}.pickle", cloudpickle.dumps(returned), 0o600)


def load_return(directory: Path, index: int) -> JobReturn | None:
    data = Disk().read(directory / f"{index}.pickle")
    return None if data is None else pickle.loads(data)
