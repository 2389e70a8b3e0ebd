"""Times the start of a Python that imports nothing, with the job's hooks and without, in turn."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
times = [], []
for _ in range(200):
    for variables, found in zip((os.environ, plain), times, strict=True):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env=variables, check=True)
        found.append(time.perf_counter() - began)
Path("starts.json").write_text(json.dumps(times))
