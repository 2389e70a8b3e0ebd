"""The peak of memory, measured on real processes by a process that has had no other children."""

import subprocess
import sys

M = 1 << 20
START = """
import mmap, os, sys, time
from dunscaith.node import processes, usage
usage.SHORTEST_INTERVAL, usage.GLANCE_INTERVAL = 1000, 0.02
meter = usage.Meter({"gpus": 0, "idleAfter": None, "variables": {}}, processes.descendants)
meter.start(reads_gpus=False)
go, ready, end = os.pipe(), os.pipe(), os.pipe()

def run(count, work, is_seen):
    for _ in range(count):
        if not os.fork():
            os.read(go[0], 1)
            kept = work()
            os.write(ready[1], b"x")
            os.read(end[0], 1)
            os._exit(0)
    meter.sample(processes.descendants())
    os.write(go[1], b"x" * count)
    for _ in range(count):
        os.read(ready[0], 1)
    while not is_seen():
        time.sleep(0.02)
    os.write(end[1], b"x" * count)
    for _ in range(count):
        os.wait()
    meter.finish()
    print(meter.reading["peak"])
"""


def peak(code):
    return int(subprocess.check_output([sys.executable, "-c", START + code], timeout=60))


def test_workers_that_peak_together_between_two_samples_add_up():
    code = "run(4, lambda: b'x' * (50 << 20), lambda: meter.reading['peak'] > 200 << 20)"
    assert 200 * M < peak(code) < 320 * M


def test_a_mapped_file_does_not_count(tmp_path):
    (tmp_path / "data").write_bytes(b"x" * 200 * M)
    code = f"""
def work():
    data = mmap.mmap(os.open("{tmp_path}/data", os.O_RDONLY), 0, prot=mmap.PROT_READ)
    return data, data.find(b"y")
run(1, work, lambda: meter.sample(processes.descendants()) or True)
"""
    assert peak(code) < 50 * M
