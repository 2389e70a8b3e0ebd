"""A shim reads its own GPUs from nvidia-smi's text. No test has run the real program."""

import pytest

from dunscaith.node import gpus
from dunscaith.node.gpus import Gpus

NODE = "".join(f"{n}, GPU-{n}abc, {n * 10}, {n * 1000}, 81559\n" for n in range(4))
CONFINED = "0, GPU-2abc, 20, 2000, 81559\n1, GPU-3abc, 30, 3000, 81559\n"
LOST = "Unable to determine the device handle for GPU0000:07:00.0: Unknown Error\n"


@pytest.fixture
def sampled(monkeypatch):
    """Return the readings after each of these answers has come, ten seconds after the last."""

    def sampled(visible, *answers, count=2, gap=10):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        now = [0]
        monkeypatch.setattr(gpus.time, "monotonic", lambda: now[0])
        watched = Gpus(count, None)
        for answer in answers:
            now[0] += gap
            watched._add(answer)
        return watched.readings

    return sampled


@pytest.mark.parametrize(
    ("visible", "answer", "own"),
    [
        ("1,3", NODE, "13"),
        ("0,1", CONFINED, "23"),
        ("GPU-2a", NODE, "2"),
        (None, CONFINED, "23"),
        (None, NODE, ""),
        ("NoDevFiles", NODE, ""),
        ("MIG-1234", "0, GPU-0abc, [N/A], [Insufficient Permissions], 81559\n", ""),
        ("0", "0, GPU-0abc, [N/A], 4, 81559\n", ""),
        ("0,1", LOST, ""),
    ],
)
def test_only_the_jobs_own_gpus_count(sampled, visible, answer, own):
    assert "".join(each["id"][4] for each in sampled(visible, answer)) == own


def row(percent, memory=500):
    return f"0, GPU-a, {percent}, {memory}, 1000\n"


@pytest.mark.parametrize(
    ("answers", "idle"),
    [
        ((row(90), row(0), row(0)), 20),
        ((row(0), row(0), row(1)), 0),
        ((row(0), row(0), row(0, 600)), 0),
        ((row(0), row(0), LOST), 0),
        ((row(0), row(0), "", row(0)), 0),
    ],
    ids=["after work", "any work", "memory moves", "no answer", "a gap in the answers"],
)
def test_a_gpu_is_idle_only_while_it_is_seen_to_be(sampled, answers, idle):
    assert sampled("0", *answers, count=1)[0]["idle"] == idle


def test_a_suspended_job_was_not_idle(sampled):
    assert sampled("0", row(0), row(0), count=1, gap=3600)[0]["idle"] == 0


def test_the_samples_add_up(sampled):
    [gpu] = sampled("0", row(0, 1), row(100, 900), row(50), count=1)
    assert (gpu["busy"], gpu["peak"], gpu["total"]) == (0.75, 900 << 20, 1000 << 20)
