"""Reads what sinfo says of the cluster's GPUs."""

import re
from collections import Counter, defaultdict

from dunscaith.adapter import Gpus
from dunscaith.spec.resources import ANY_GPU
from dunscaith_slurm.site import UNUSABLE

FORMAT = "NodeList:|,PartitionName:|,StateLong:|,Gres:|,GresUsed:"


def read(text: str) -> list[Gpus]:
    """Sum the GPUs by type. sinfo lists a node once for each of its partitions."""
    nodes: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    partitions: dict[str, dict[str, None]] = defaultdict(dict)
    for line in (line for line in text.splitlines() if line.count("|") == 4):
        node, partition, state, gres, used = line.split("|")
        taken = _counts(used)
        for kind, count in _counts(gres).items():
            nodes[kind][node] = count, 0 if UNUSABLE.search(state) else count - taken[kind]
            partitions[kind][partition] = None
    found = []
    for kind, counts in sorted(nodes.items()):
        totals, free = zip(*counts.values(), strict=True)
        found.append(Gpus(kind, max(totals), sum(totals), sum(free), tuple(partitions[kind])))
    return found


def _counts(gres: str) -> Counter[str]:
    counts = Counter[str]()
    for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?([0-9]+)(?=[,( ]|$)", gres):
        counts[ANY_GPU if kind in ("", "(null)") else kind] += int(count)
    return counts
