"""This machine as a cluster, for trying a job and its rules."""

from dunscaith.adapter import Adapter
from dunscaith_local.adapter import LocalAdapter

ADAPTER: Adapter = LocalAdapter()
