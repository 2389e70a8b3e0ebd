"""The scheduler of tests/scheduling.py keeps the contract that the real ones do."""

from tests.adapters.contract import keep_contract
from tests.scheduling import MemoryScheduler


def test_the_contract(tmp_path):
    scheduler = MemoryScheduler(keeps_accounts=True)
    keep_contract(scheduler, tmp_path, sleep=lambda seconds: scheduler.schedule())
