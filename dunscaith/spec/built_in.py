"""The extensions that every job may have, whatever its adapter."""

from dunscaith.spec.extensions import Resilience
from dunscaith.spec.launch import Launch
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.sweep import SweepLimits, SweepOptions

LAUNCH = Namespace("launch", Launch, Launch)
RESILIENCE = Namespace("resilience", Resilience, Resilience)
SWEEP = Namespace("sweep", SweepOptions, SweepLimits)
BUILT_IN = (LAUNCH, RESILIENCE, SWEEP)
