"""How often, and how soon, a delivery that has failed is tried again."""

from datetime import datetime, timedelta

MOST_TRIES = 8
FIRST_RETRY = timedelta(seconds=15)


def retry_at(failed_at: datetime, tries: int) -> datetime:
    return failed_at + FIRST_RETRY * (1 << max(tries - 1, 0))
