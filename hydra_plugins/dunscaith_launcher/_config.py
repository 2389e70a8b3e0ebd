"""Composes each member's config once, so that all its attempts run what was submitted."""

import copy
import hashlib
import inspect
import os
import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf, open_dict

from dunscaith.functions.pickling import dump_beside_main
from dunscaith.records.disk import Disk
from hydra_plugins.dunscaith_launcher._batch import Batch


@dataclass(frozen=True)
class MemberConfig:
    config: DictConfig
    # What `${now:...}` gives.
    moment: datetime

    def freeze_now(self) -> None:
        """Make `${now:...}` give this member's moment in this process."""
        register: Any = OmegaConf.register_resolver
        if "use_cache" not in inspect.signature(register).parameters:  # before OmegaConf 2.4
            register = OmegaConf.register_new_resolver
        moment = self.moment
        register("now", lambda pattern: moment.strftime(pattern), use_cache=True, replace=True)

    def encode(self) -> bytes:
        """Pickle the config, compressed, since a sweep may hold thousands."""
        return zlib.compress(dump_beside_main(self, {}))


def compose(batch: Batch, overrides: Sequence[str], number: int, moment: datetime) -> MemberConfig:
    config = batch.config_of(overrides)
    with open_dict(config):
        config.hydra.job.num = number
    return MemberConfig(config, moment)


def decode(data: bytes) -> MemberConfig:
    member: MemberConfig = pickle.loads(zlib.decompress(data))
    return member


def recomposed(batch: Batch, directory: Path, overrides: list[str]) -> MemberConfig:
    """Compose this member's config in its job, and keep it in `directory` for later attempts."""
    index = int(os.environ["DISPATCH_SWEEP_INDEX"])
    digest = hashlib.sha256(ascii(overrides).encode()).hexdigest()
    disk, path = Disk(), directory / f"{index}-{digest[:16]}.config"
    if not path.exists():
        member = compose(batch, overrides, batch.first_number + index, datetime.now().astimezone())
        draft = disk.draft(path, member.encode(), 0o600)
        with suppress(FileExistsError):  # another rank came first, and all use its config
            disk.link(draft, path)
        disk.discard(draft)
    return decode(path.read_bytes())


class ConfigFiles:
    """Caches the config files as a multirun first read them, for its later batches."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._loader = loader
        self._read: dict[tuple[str, str], object] = {}
        self._groups: set[str] = set()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Serve each file from memory after its first reading.

        The classes are patched, since Hydra makes new sources for each config that it composes.
        """
        kinds = {type(each) for each in self._loader.get_sources()}
        with ExitStack() as stack:
            for kind in (each for each in kinds if each.scheme() in ("file", "pkg")):
                stack.enter_context(
                    patch.object(kind, "load_config", self._cached(kind.load_config))
                )
            yield

    def read_alternatives(self, config: DictConfig) -> None:
        """Read the other options of this config's groups, which a later batch may choose."""
        groups = {str(key).partition("@")[0] for key in config.hydra.runtime.choices}
        for group in (each for each in groups - self._groups if not each.startswith("hydra/")):
            for option in self._loader.get_group_options(group):
                for source in self._loader.get_sources():
                    with suppress(Exception):  # Hydra reports it if the option is ever chosen
                        source.load_config(f"{group}/{option}")
        self._groups |= groups

    def _cached(self, load: Any) -> Any:
        def load_config(source: Any, config_path: str) -> object:
            key = source.full_path(), config_path.removesuffix(".yaml")
            if key not in self._read:
                self._read[key] = load(source, config_path)
            return copy.deepcopy(self._read[key])

        return load_config
