"""The Slurm adapter. No other package runs Slurm's commands or reads their output."""

from dunscaith.adapter import Adapter
from dunscaith_slurm.adapter import SlurmAdapter

ADAPTER: Adapter = SlurmAdapter()
