"""What an extension adds to the job file and to the settings."""

from dataclasses import dataclass

from dunscaith.spec.extensions import Resilience
from dunscaith.spec.launch import Launch
from dunscaith.spec.model import Model


@dataclass(frozen=True)
class Namespace:
    """`settings` is a subclass of `options`, and every key of both has a default."""

    name: str
    options: type[Model]
    settings: type[Model]


LAUNCH = Namespace("launch", Launch, Launch)
RESILIENCE = Namespace("resilience", Resilience, Resilience)
BUILT_IN = (LAUNCH, RESILIENCE)
