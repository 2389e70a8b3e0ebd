"""Everything that knows Slurm."""

from dunscaith.adapter import Adapter
from dunscaith_slurm.adapter import SlurmAdapter

ADAPTER: Adapter = SlurmAdapter()
