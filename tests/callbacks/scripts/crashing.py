"""Rank 1 crashes while rank 0 waits for ever, as in a collective."""

import os
import time
from pathlib import Path

from dunscaith.callbacks import should_stop

should_stop()
if os.environ["RANK"] == "0":
    Path("blocked").touch()
    while True:
        time.sleep(60)
while not Path("blocked").exists():
    time.sleep(0.05)
raise ValueError("the first error")
