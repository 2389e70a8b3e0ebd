"""Registers the plugin. Every Hydra program imports this, so dunscaith is imported lazily."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

if TYPE_CHECKING:
    from hydra_plugins.dunscaith_launcher._submit import Multirun


@dataclass
class DunscaithConfig:
    """A job file's keys, less `command`, and then those of `dunscaith.submit`."""

    _target_: str = f"{__name__}.DunscaithLauncher"
    _recursive_: bool = False

    name: str = "${hydra.job.name}"
    env: dict[str, str] = field(default_factory=dict)
    workDir: str | None = None
    nodes: int = 1
    gpusPerNode: int | None = None
    procsPerNode: int | None = None
    timeLimit: str | None = None
    checkpoint: str | None = None
    recovery: dict[str, Any] = field(default_factory=lambda: {"rules": []})
    extensions: list[Any] = field(default_factory=list)

    root: str | None = None
    adapter: str = "slurm"
    acceptUnenforced: list[int] = field(default_factory=list)
    acceptUnverified: list[int] = field(default_factory=list)


ConfigStore.instance().store(
    group="hydra/launcher", name="dunscaith", node=DunscaithConfig, provider="dunscaith"
)


class DunscaithLauncher(Launcher):
    def __init__(self, **keys: object) -> None:
        """Ignore the keys. They may refer to swept values, so they are read for each member."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._program = (hydra_context, task_function, config)
        self._multirun: Multirun | None = None

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hydra_plugins.dunscaith_launcher._batch import Batch
        from hydra_plugins.dunscaith_launcher._submit import Multirun

        batch = Batch(*self._program, initial_job_idx)
        self._multirun = self._multirun or Multirun(batch.context.config_loader)
        return self._multirun.run(batch, job_overrides)
