"""Reads batches from a DataLoader's worker, and exits while that worker is still waiting."""

from plan import PLAN, reach
from torch.utils.data import DataLoader

import dunscaith.callbacks  # noqa: F401

if __name__ == "__main__":
    loader = DataLoader(range(1, 99), num_workers=1, multiprocessing_context=PLAN["method"])
    batches = iter(loader)
    for _ in range(8):
        reach(f"batch {int(next(batches))}")
