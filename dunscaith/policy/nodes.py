"""Which nodes an attempt uses, and which it stays away from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dunscaith.policy.evidence import Ending


@dataclass(frozen=True)
class BadNodes:
    """Each list has the latest offender first."""

    # Lost, or failed the health check.
    broken: tuple[str, ...] = ()
    # The first to fail in two attempts running, which a bug in the command can also cause.
    suspect: tuple[str, ...] = ()


def bad_nodes(endings: Sequence[Ending]) -> BadNodes:
    """Judge the nodes by a job's endings, oldest first."""
    broken = [node for ending in endings for node in ending.bad_nodes]
    first = [ending.failure.node if ending.failure else None for ending in endings]
    suspect = [node for node, again in pairwise(first) if node and node == again]
    return BadNodes(tuple(dict.fromkeys(reversed(broken))), tuple(dict.fromkeys(reversed(suspect))))


def choose(allocated: Sequence[str], count: int, bad: BadNodes, supervisor: str) -> tuple[str, ...]:
    """The best `count` nodes of an allocation to run on.

    A one-node job with spares runs away from its supervisor, so that each notices the other's loss.
    """

    def flaws(node: str) -> tuple[bool, ...]:
        return node in bad.broken, node in bad.suspect, (node == supervisor) == (count == 1)

    chosen = set(sorted(allocated, key=flaws)[:count])
    return tuple(node for node in allocated if node in chosen)


def shape(usable: Collection[str], count: int, spares: int, bad: BadNodes) -> tuple[list[str], int]:
    """The nodes to exclude from a new allocation, and how many spares to ask for.

    Neither may keep the job from starting on the nodes that are up. A broken node costs a spare,
    a suspect one does not.
    """
    room = max(len(usable) - count, 0)
    broken = [node for node in bad.broken if node in usable][:room]
    spares = min(spares, room - len(broken))
    suspect = [node for node in bad.suspect if node in usable and node not in bad.broken]
    return broken + suspect[: room - len(broken) - spares], spares
