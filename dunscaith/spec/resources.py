"""What a manifest or a role asks of an adapter, in terms that every adapter knows."""

from dunscaith.spec.model import Line, Model, PositiveCount
from dunscaith.spec.size import Memory

# The type that `dunscaith gpus` gives to GPUs that have none.
ANY_GPU = "gpu"
HIGHEST_PRIORITY = 6


class Resources(Model):
    """What each node is to have. A value here overrides the adapter's own options."""

    gpu_type: Line | None = None
    cpus_per_node: PositiveCount | None = None
    memory: Memory | None = None
