"""Sorts the error at the end of a log: the node's fault, a victim's error, or the program's own.

tests/node/public_errors.jsonl has the public reports that these patterns are checked against.
"""

from __future__ import annotations

import re

# Bytes of a log to search. A C++ stack can follow an error.
LONG_TAIL = 65536
# Bytes at the end of a log in which a peer's error counts.
SHORT_TAIL = 8192
# A program that has printed more ordinary lines than this after an error has survived it.
LAST_WORDS = 20

# No program can cause these. Of the Xids, 13, 31, 43, 45 and others are left out, since a bug can.
HARDWARE = {
    "uncorrectable ECC error": r"uncorrectable ECC error(?!s)|ECC_?Uncorrectable",
    "uncorrectable NVLink error": r"uncorrectable NVLink error(?!s)|NVLink_?Uncorrectable",
    "GPU is lost": r"GPU.is.lost|fallen off the bus|determine the device handle for GPU",
    "GPU requires reset": r"GPU requires reset",
    "a fatal Xid": r"Xid \(PCI:[\w:.]+\): (48|64|74|79|94|95|119|120|140),",
}
# These are the node's fault unless they follow the job to other nodes.
BUSY = "CUDA device busy or unavailable"
NODE = {
    BUSY: r"busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE",
    "invalid access of peer GPU memory over NVLink": r"Invalid access of peer GPU memory",
    "CUDA system not yet initialized": r"system not yet initialized|SYSTEM_NOT_READY",
    "CUDA driver initialization failed": r"CUDA driver initialization failed",
    "CUDA unknown error": r"CUDA unknown error|cuInit.{0,40}CUDA_ERROR_UNKNOWN",
}
# Either end may be at fault, or the switch between them.
LINK = re.compile(r"NET/(IB\w? ?: ?Got completion|OFI Request \w+ completed with error)")
# Python's own broken pipe comes from a tracker or a loader's worker, and not from a rank.
PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|(?<!Errno 32\] )Broken pipe|remote process exited"
    r"|Dist(Network|Store)Error|RendezvousConnectionError|Watchdog caught collective"
    r"|Timed out waiting \d+ms for|socketStartConnect.{0,200}failed|connectFullMesh failed"
    r"|[Ff]ailed to recv, got 0 bytes|store->get\(\S+\) got error|" + LINK.pattern
)
# After one of these, other calls to CUDA fail in ways that look like the node's fault.
BUG = re.compile(
    r"illegal (memory access|instruction)|device-side assert triggered|misaligned address"
    r"|out of memory|Duplicate GPU|in forked subprocess|driver on your system is too old"
)
# The last line of a Python traceback, or what the C++ runtime says of an uncaught exception.
EXCEPTION = re.compile(
    r"^(?:\[\w+\]: ?)*+ *+((?:[\w.]*(?:Error|Exception)(?=:|\s*$)|what\(\):).*)", re.MULTILINE
)
# What a launcher raises when its child has failed.
CHILD_FAILED = re.compile(
    r"[\w.]*(ChildFailedError|CalledProcessError|Process(Exited|Raised)Exception)"
)
# torch marks only an uncaught exception with its rank.
UNCAUGHT = re.compile(r"\[rank\d+\]|what\(\):")
NEXT_ERROR = re.compile(r"Traceback \(most|terminate called|\[[EW]\d* |Error: ")
# A collective's error gives its reason some lines below, and that may be a peer.
COLLECTIVE = re.compile(r"(?!.*(cuda ?error|invalid ?usage)).*(nccl|gloo|Rendezvous)", re.I)
ABOUT_GPU = re.compile(r"cuda|gpu|nccl|cudnn|cublas|nvml", re.IGNORECASE)
# The lines that come with an error: stacks, advice, and the logs of torch, NCCL and srun.
WITH_ERROR = re.compile(
    r"\s|$|\[\w+\]:|\[?[EWI]\d{3,4} |\[[EW] |[-=]{5}|srun: |Traceback|terminate called"
    r"|Exception raised|CUDA kernel errors|For debugging|Compile with|Search for|Last error"
    r"|During handling|The above exception"
    r'|.{0,200}(NCCL|ERROR|frame #|File "|torch[./]distributed|core dumped)'
)
SOURCE_LINE = re.compile(r"(?:\[\w+\]: ?)*+(?: {4}|│)")
GPU_OUT_OF_MEMORY = re.compile(
    r"^(torch|cupy)[\w.]*\.OutOfMemoryError|(\b|_)(CUDA|HIP|XPU|NPU|MPS|GPU).{0,200}out.of.memory"
    r"|(\b|_)(cu|hip|roc|miopen)\w{0,40}(alloc(ation)?_?failed|memory_?(alloc|error)|OutOfMemory)"
    r"|RESOURCE_EXHAUSTED.{0,200}(out of memory|\bOOM\b|to allocate)",
    re.IGNORECASE,
)
# NCCL and TensorFlow give the reason some lines below the error.
GPU_REASON = re.compile(
    r"(Cuda|HIP) failure.{0,20}out of memory|OOM when allocating|Failed to CUDA calloc"
)


class Errors:
    """The errors in the log of a process that has failed, which other ranks may share.

    `has_root_cause` says that torchrun has named a worker in this log as the first to fail.
    """

    def __init__(self, text: str, has_root_cause: bool) -> None:
        self._text, self._has_root_cause = text, has_root_cause
        found = EXCEPTION.finditer(text)
        self._raised = [each for each in found if not CHILD_FAILED.match(each[1])]
        self._own = [each for each in self._raised if not PEER.search(each[1])]
        self._peer = PEER.search(text, max(len(text) - SHORT_TAIL, 0))
        self._culprit = self._find_culprit()

    def follow_a_peer(self) -> bool:
        """Tell whether the first error says that a peer went away."""
        return self._peer is not None and self._culprit is None

    def are_gpu_out_of_memory(self) -> bool:
        errors = self._own if self._has_root_cause else self._raised
        if (error := self._culprit or next(reversed(errors), None)) is None:
            return False
        below = GPU_REASON.search(self._text, error.start())
        return bool(below or GPU_OUT_OF_MEMORY.search(error[1][:1000]))

    def symptom(self) -> dict[str, str] | None:
        """Return the JSON of a `policy.evidence.Symptom`, if the errors point at the machine."""
        for kind, patterns in (("hardware", HARDWARE), ("node", NODE)):
            for name, pattern in patterns.items():
                found = [*re.finditer(pattern, self._text, re.IGNORECASE)]
                if any(self._has_ended_it(each, kind == "hardware") for each in found[-3:]):
                    return {"kind": kind, "error": name}
        if self.follow_a_peer() and LINK.search(self._text[-SHORT_TAIL:]):
            return {"kind": "link", "error": "a network transfer failed"}
        return None

    def _find_culprit(self) -> re.Match[str] | None:
        """Return the error that a rank died of, before the others in this log lost their peer."""
        if (peer := self._peer) is None:
            return None
        earlier = (each for each in reversed(self._own) if each.end() < peer.start())
        error = next((each for each in earlier if not COLLECTIVE.match(each[1])), None)
        if error is None or not NEXT_ERROR.search(self._text, error.end(), peer.end() + 2):
            return None
        between = self._text[error.end() : peer.start()].rpartition("\n")[0]
        if "The above exception was the direct cause" in between:
            return None  # both are one rank's account of losing its peer
        most = LAST_WORDS if self._has_root_cause or UNCAUGHT.search(error[0]) else 0
        return error if _ordinary_lines(between) <= most else None

    def _has_ended_it(self, found: re.Match[str], is_hardware: bool) -> bool:
        """Tell whether a match is the reason for the failure, and no warning or side effect."""
        text, start = self._text, self._text.rfind("\n", 0, found.start()) + 1
        if SOURCE_LINE.match(text, start):
            return False
        is_late = self._peer is not None and self._peer.start() < found.start()
        if not is_hardware and (is_late or BUG.search(text)):
            return False
        last = next((each for each in self._own[-1:] if each.start() > found.end()), None)
        if last and not ABOUT_GPU.search(last[1]):
            # An unrelated error counts instead, unless it came straight after this one was raised.
            between = text[found.end() : last.start()].partition("\n")[2]
            if not EXCEPTION.match(text, start) or _ordinary_lines(between):
                return False
        return _ordinary_lines(text[found.end() :]) <= LAST_WORDS


def _ordinary_lines(text: str) -> int:
    return sum(not (WITH_ERROR.match(line) or EXCEPTION.match(line)) for line in text.splitlines())
