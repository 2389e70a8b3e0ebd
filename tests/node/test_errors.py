"""Whose fault an error is: the node's, a link's, a peer's or the program's.

public_errors.jsonl holds a few lines of error output from each of 70 public reports, with its
address as credit. They are model-labelled: from the cause that the thread gives (`labelledFrom` is
"thread"), or else from what the text means. The patterns were written from `half` 1.
"""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from dunscaith.node.failure import LONG_TAIL, read_failure
from dunscaith.policy.faults import Fault, believed

REPORTS = [
    *map(json.loads, Path(__file__).with_name("public_errors.jsonl").read_text().splitlines())
]
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
BUSY = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable\n"
PEER_MEMORY = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink\n"
ADVICE = "CUDA kernel errors might be asynchronously reported at some other API call\n\n"
BUG = "ValueError: loss is NaN\n"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1\n"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:317, {}\nLast error:\n{}\n"
ABORT = "socketStartConnect: Connect to 10.0.0.2<1> failed : Software caused connection abort"
SUMMARY = (
    f"{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    "Root Cause (first observed failure):\n[0]:\n  rank      : 1 (local_rank: 1)\n  exitcode  : 1\n"
)
STEPS = "step 7, loss 0.3\n" * 30


def read(text, code=1):
    return read_failure("n1", "", 0, code, "", "log", text[-LONG_TAIL:])


def sort(text, code=1):
    found = read(text, code)
    kind = found.get("symptom", {}).get("kind")
    return {"hardware": "node"}.get(kind, kind) or ("victim" if found["followsPeer"] else "program")


def of_rank(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


CASES = {
    "ECC": (ECC + ADVICE, "node"),
    "NVLink": ("RuntimeError: CUDA error: uncorrectable NVLink error detected\n", "node"),
    "a peer GPU's memory": (PEER_MEMORY, "node"),
    "busy": (BUSY, "node"),
    "ECC under a long stack": (ECC + "frame #0: c10::Error::Error + 0x96\n" * 400, "node"),
    "ECC as NCCL allocates": (
        NCCL.format("unhandled cuda error", "uncorrectable ECC error\nFailed to CUDA calloc 8"),
        "node",
    ),
    "a link": (
        NCCL.format("remote process exited", "NET/IB: Got completion from peer 10.0.0.2<1>"),
        "link",
    ),
    "a peer that has gone": (NCCL.format("unhandled system error", ABORT), "victim"),
    "the same, uncaught": (of_rank(1, NCCL.format("unhandled system error", ABORT)), "victim"),
    "ECC, then a sibling": (ECC + ADVICE + TRACEBACK + PEER, "node"),
    "a bug, then a sibling": (BUG + TRACEBACK + PEER, "program"),
    "the same, with output": (
        of_rank(1, BUG) + "step 8\n" + of_rank(0, TRACEBACK + PEER),
        "program",
    ),
    "the same, under torchrun": (BUG + "step 8\n" + TRACEBACK + PEER + SUMMARY, "program"),
    "a peer, then a failed clean-up": (PEER + TRACEBACK + BUG, "victim"),
    "an error survived, then a peer": (BUG + STEPS + TRACEBACK + PEER, "victim"),
    "the same, in torchrun's log": (BUG + STEPS + TRACEBACK + PEER + SUMMARY, "victim"),
    "a peer, and how that showed": (
        f"RuntimeError: Socket Timeout\n\nThe above exception was the direct cause\n{TRACEBACK}"
        "RendezvousConnectionError: The connection to the C10d store has failed\n",
        "victim",
    ),
    "ECC survived": (ECC + STEPS, "program"),
    "ECC survived, then a bug": (ECC + "trying again\n" + TRACEBACK + BUG, "program"),
    "a monitor's warning, then a bug": ("warning: GPU is lost\n" + TRACEBACK + BUG, "program"),
    "ECC in a line of source": (
        '    if "uncorrectable ECC error" in text:\nKeyError: 0',
        "program",
    ),
    "a count of ECC errors": ("uncorrectable ECC errors: 0\n", "program"),
    "a bug's side effect": (
        "RuntimeError: CUDA error: an illegal memory access was encountered\n" + PEER_MEMORY,
        "program",
    ),
    "a peer's side effect": (PEER + TRACEBACK + PEER_MEMORY, "victim"),
    "a bug's Xid": ("NVRM: Xid (PCI:0000:01:00): 31, pid=4124, MMU Fault\n", "program"),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_whose_fault_it_is(text, expected):
    assert sort(TRACEBACK + text) == expected


@pytest.mark.parametrize(
    "text",
    [
        NCCL.format("unhandled cuda error", "Failed to CUDA calloc 10485760 bytes"),
        OUT_OF_MEMORY + TRACEBACK + PEER,
    ],
)
def test_these_are_a_gpus_memory(text):
    assert (read(TRACEBACK + text)["gpuOutOfMemory"], sort(TRACEBACK + text)) == (True, "program")


def test_a_crash_of_any_kind_counts_and_a_kill_does_not():
    assert [sort(ECC, code) for code in (134, 139, 255, 137, 143)] == ["node"] * 3 + ["program"] * 2


def test_the_public_reports_by_their_text_alone():
    wrong = [each for each in REPORTS if sort(each["text"]) != each["label"]]
    assert (len(REPORTS), len({each["source"] for each in REPORTS}), len(wrong)) == (70, 70, 5)


def test_no_bug_is_blamed_where_the_gpus_compute_mode_is_known(tmp_path, monkeypatch):
    (stand_in := tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "$MODE"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    wrong = []
    for each in REPORTS:
        monkeypatch.setenv("MODE", each.get("computeMode", "Default"))
        wrong += [each["label"]] if sort(each["text"]) != each["label"] else []
    assert wrong == ["node", "link"]


def test_no_reported_bug_is_left_on_a_node_once_a_second_node_has_given_it():
    def is_blamed(text):
        symptom = read(text).get("symptom")
        facts = {"at": datetime.now(UTC), "job": "j", "attempt": 1, "scheduler_id": "1", "log": ""}
        return symptom and believed([Fault(node=n, symptom=symptom, **facts) for n in "ab"])

    bugs = [each for each in REPORTS if each["label"] == "program"]
    assert bugs
    assert [each["source"] for each in bugs if is_blamed(each["text"])] == []


@pytest.mark.timeout(120)
@pytest.mark.parametrize("piece", [ECC, BUSY, "cuInit", "NET/OFI ", "store->get(", BUG + PEER])
def test_a_log_that_repeats_itself_is_read_to_its_end(piece):
    assert not read(piece * LONG_TAIL)["gpuOutOfMemory"]
