"""What an extension adds to the job file and to the settings."""

from dataclasses import dataclass

from dunscaith.spec.extensions import Resilience
from dunscaith.spec.launch import Launch
from dunscaith.spec.model import Model
from dunscaith.spec.sweep import SweepLimits, SweepOptions


@dataclass(frozen=True)
class Namespace:
    """An extension's name, and its models for the job file and for the settings.

    Every key has a default. An adapter's `settings` is a subclass of its `options`.
    """

    name: str
    options: type[Model]
    settings: type[Model]


LAUNCH = Namespace("launch", Launch, Launch)
RESILIENCE = Namespace("resilience", Resilience, Resilience)
SWEEP = Namespace("sweep", SweepOptions, SweepLimits)
BUILT_IN = (LAUNCH, RESILIENCE, SWEEP)
